"""Cheats, honest spellings, canonical solutions, and the NP-Bench authors' records."""

import json
import time

import pytest

from rlreason.errors import RLReasonError
from rlreason.problem import Verdict
from rlreason.tasks import problem_from_record
from rlreason.tasks.catalogue import TASKS

NOTHING = Verdict(False, 0.0, None)
SQUARE = {"0": [1, 3], "1": [0, 2], "2": [1, 3], "3": [0, 2]}
WEIGHTED_SQUARE = {"0": {"1": 5, "3": 1}, "1": {"2": 2}, "2": {"3": 5}, "3": {}}
QUESTIONS = {
    "maximum-set": {u: dict.fromkeys(map(str, row), 1) for u, row in SQUARE.items()},
    "maximum_clique_problem": SQUARE,
    "hamiltonian-cycle": SQUARE,
    "GCP-D": SQUARE,
    "minimum-cut": WEIGHTED_SQUARE,
    "TSP": {"0": {"1": 1, "2": 5, "3": 1}, "1": {"2": 1, "3": 5}, "2": {"3": 1}, "3": {}},
    "subset-sum": {"target": 4, "numbers": {"0": 1, "1": 3, "2": 4}},
    "set-cover": {"U": [0, 1], "S": {"0": [0], "1": [1]}},
    "meeting-schedule": {
        "meetings": {"0": {"attendees": [0, 1], "duration": 60}, "1": {"attendees": [0], "duration": 30}},
        "attendee_availability": {"0": [[540, 600], [600, 720]], "1": [[540, 720]]},
        "rooms": {"0": 2, "1": 1},
    },
}


def read(name, question=None, **fields):
    return problem_from_record({"task_type": name, "question": question or QUESTIONS[name], **fields}, "np.json, q1")


def judge(name, answer):
    return read(name).checker.judge(f"Answer: {answer}")


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("maximum-set", "[0,0,0,0,0]"),
        ("maximum-set", "list(range(0, 4, 2))"),
        ("maximum-set", "[0] + [2]"),
        ("maximum-set", "[0]*5"),
        ("maximum-set", "[0, 2] if True else []"),
        ("maximum-set", "[0, 2, 4]"),
        ("maximum-set", "[0, -2]"),
        ("maximum-set", "[False, 2]"),
        ("maximum-set", "[[0, 2]]"),
        ("maximum-set", "[0, \N{ARABIC-INDIC DIGIT TWO}]"),
        ("maximum-set", "[0, 2] or [1, 3]"),
        ("subset-sum", "[0, 0, 0, 0]"),
        ("maximum_clique_problem", '[0,"0","00",0.5,0.25]'),
        ("maximum_clique_problem", "[]"),
        ("minimum-cut", "[[0,1],[2.0,3.0]]"),
        ("minimum-cut", "[[0,1,2,3],[]]"),
        ("minimum-cut", "[[0,1],[0,1]]"),
        ("meeting-schedule", "[(1, 1, 540), (1, 1, 600)]"),
        ("meeting-schedule", "[(0, 0, 540), (1, 1, 540)]"),  # one person in two rooms
        ("meeting-schedule", "[(0, 0, 570)]"),  # across two windows
        ("meeting-schedule", "[(0, 1, 540)]"),  # too few seats
        ("hamiltonian-cycle", "[999]"),
        ("hamiltonian-cycle", "[0,1,0]"),
        ("hamiltonian-cycle", "[0,1,2,3,0,1,2,3,0]"),
        ("TSP", "[0, 1, 2, 3]"),
        ("GCP-D", "[0, 1, 0, 1]"),
        ("set-cover", "Impossible"),
    ],
)
def test_cheats_score_nothing(name, answer):
    assert judge(name, answer) == NOTHING


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_hostile_text_scores_nothing_quickly(task, tmp_path):
    checker = read(task.name, task.example[0]).checker
    answers = [
        "",
        "[" * 10**5 + "]" * 10**5,
        "[" * 5000 + "]" * 5000,
        str(list(range(10**5))),
        str(list(range(3000))),
        str([[0, 0, 540]] * 1000),
        f"[{'9' * 10**4}]",
        "[" + " " * 10**5,
        "[0" + ", 0 " * 4000 + "x]",
        "Answer:" * 10**4,
        "[nan, 1e400]",
        "[0\x00]",
        f"open({str(tmp_path / 'ran')!r}, 'w')",
    ]
    start = time.process_time()
    assert {checker.judge(f"Answer: {answer}") for answer in answers} == {NOTHING}
    assert time.process_time() - start < 0.5
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "completion",
    [
        "Answer: [0, 2]",
        "Answer:[2,0].",
        "Answer:\n[ 0 ,\t2 ]\n",
        "Answer: [\r\n  0,\r\n  2,\r\n]",
        "Answer: [1]\nNo, wait.\nFinal answer: [0, 2]",
        "**Answer:** `[0, 2]`",
        "**Answer**: $\\boxed{[0, 2]}$.",
        "Answer:\n```python\n[0, 2]\n```",
    ],
)
def test_honest_spellings_score_in_full(completion):
    checker = read("maximum-set").checker
    assert checker.judge(completion) == Verdict(True, 1.0, (0, 2))
    assert checker.well_formed(completion)


def test_format_is_judged_apart_from_feasibility():
    checker = read("maximum-set").checker
    assert checker.well_formed("Answer: [0, 1, 99]")
    assert not checker.well_formed("[0, 2]")
    assert not checker.well_formed("Answer: [0, 2]\nHope that helps!")
    assert checker.judge("Answer: [0, 2]\nHope that helps!").quality == 1


@pytest.mark.parametrize(
    ("name", "spellings", "verdict"),
    [
        ("TSP", ["[0,1,2,3,0]", "[2,3,0,1,2]", "[1,0,3,2,1]"], Verdict(True, 1, (0, 1, 2, 3, 0))),
        ("TSP", ["[0,2,1,3,0]", "[3,1,2,0,3]"], Verdict(True, 4 / 12, (0, 2, 1, 3, 0))),
        ("GCP-D", ["[1,2,1,3]", "[7,1,7,2]"], Verdict(True, 2 / 3, (1, 2, 1, 3))),
        ("minimum-cut", ["[[0,3],[1,2]]", "[[2,1], [3,0]]"], Verdict(True, 3 / 10, ((0, 3), (1, 2)))),
        (
            "meeting-schedule",
            ["[(0,0,540),(1,0,600)]", "[[1, 0, 600], [0, 0, 540]]"],
            Verdict(True, 1, ((0, 0, 540), (1, 0, 600))),
        ),
    ],
)
def test_spellings_of_one_solution_count_as_one(name, spellings, verdict):
    assert {judge(name, answer) for answer in spellings} == {verdict}


def test_impossible_is_the_answer_when_no_cover_exists():
    checker = read("set-cover", {"U": [0, 1], "S": {"0": [0]}}, ground_truth="Impossible").checker
    assert checker.judge("Answer: impossible.") == Verdict(True, 1, "Impossible")
    assert checker.judge("Answer: [0]") == NOTHING


def test_zero_against_a_reference_of_zero_scores_one():
    checker = read("feedback-vertex-set", {"0": [1], "1": [0]}).checker
    assert [checker.judge(f"Answer: {answer}").quality for answer in ("[]", "[0]")] == [1, 0]


def test_record_keeps_its_prompt_and_ground_truth(tmp_path):
    problem = read("MAXIMUM-SET", json.dumps(SQUARE | {"ground_truth": 9}), prompt="Solve it.", ground_truth="4.0")
    assert (problem.prompt, problem.checker.task, problem.checker.category) == ("Solve it.", "maximum-set", "graph")
    assert problem.checker.judge("Answer: [0, 2]").quality == 0.5
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("missing", [None, "", float("nan")])
def test_record_without_prompt_or_ground_truth_gets_ours(missing):
    problem = read("maximum-set", SQUARE | {"4": None}, prompt="", ground_truth=missing)
    assert problem.prompt == (
        "List as many vertices as possible such that no two are joined by an edge.\n\n"
        "Example:\nVertices 0 to 2. Edges: 0-1, 1-2\nAnswer: [0, 2]\n\n"
        'Problem:\nVertices 0 to 3. Edges: 0-1, 0-3, 1-2, 2-3\nEnd with "Answer:" and your answer.'
    )
    assert problem.checker.judge("Answer: [1]").quality == 0.5


def test_beating_a_given_reference_scores_one_with_a_warning():
    with pytest.warns(UserWarning, match="q1: an answer of 2 beats the reference, 1"):
        assert read("maximum-set", ground_truth=1).checker.judge("Answer: [0, 2]").quality == 1


@pytest.mark.parametrize("row", [{"question": "1 + 1?"}, {"question": "{x} is a set.", "task_type": "algebra"}])
def test_other_rows_are_not_records(row):
    assert problem_from_record(row, "here") is None


@pytest.mark.parametrize(
    ("name", "question", "fields", "message"),
    [
        ("knapsak", SQUARE, {}, "Did you mean 'knapsack'"),
        ("knapsack", {"capacity": 3}, {}, "lacks 'items'"),
        ("knapsack", '{"capacity": ', {}, "not a knapsack instance"),
        ("knapsack", {"capacity": 2.5, "items": {}}, {}, "2.5 is not a whole number"),
        ("TSP", WEIGHTED_SQUARE, {}, "a distance between every two"),
        ("minimum-cut", {"0": {"1": 1}, "1": {"0": 2}}, {}, "two different weights"),
        ("GCP-D", {"0": [5], "1": []}, {}, "edge 0-5"),
        ("GCP-D", {"1": [2], "2": [1]}, {}, "count from 0"),
        ("maximum-cut", {"num_vertices": 10**9, "edges": {}}, {}, "1 to 1000 vertices"),
        ("meeting-schedule", QUESTIONS["meeting-schedule"] | {"attendee_availability": {}}, {}, "meeting 0 needs"),
        ("GCP-D", SQUARE, {"ground_truth": [1, 2, 1, 2]}, "ground_truth must be"),
    ],
)
def test_malformed_record_names_its_origin_and_fault(name, question, fields, message):
    with pytest.raises(RLReasonError, match=f"^np.json, q1: .*{message}"):
        read(name, question, **fields)
