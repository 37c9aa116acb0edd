"""Checkers and references against plain rules, written here on the questions' JSON, and against known optima."""

import json
from itertools import combinations, pairwise, permutations, product
from random import Random

import pytest

from rlreason.tasks import generate_problems, problem_from_record
from rlreason.tasks.catalogue import TASKS

# An answer that beats the reference scores 1 and warns, so the warning is what must fail a test.
pytestmark = pytest.mark.filterwarnings("error:.*beats the reference")


def joined(q, u, v):
    return v in map(int, q.get(str(u), ()))


def pairs(q):
    return [(u, v) for u, v in combinations(range(len(q)), 2) if joined(q, u, v)]


def subsets(count):
    return [list(chosen) for size in range(count + 1) for chosen in combinations(range(count), size)]


def set_rule(count, allowed, value=lambda q, chosen: len(chosen)):
    def rule(q, answer):
        known = len(set(answer)) == len(answer) and all(0 <= item < count(q) for item in answer)
        return value(q, answer) if known and allowed(q, answer) else None

    return rule, lambda q: subsets(count(q))


def acyclic_without(q, removed):
    left = set(range(len(q))) - set(removed)
    while leaves := {u for u in left if len(left.intersection(q[str(u)])) < 2}:
        left -= leaves
    return not left


def cycle(q, walk):
    simple = len(walk) >= 4 and walk[0] == walk[-1] and len(set(walk[1:])) == len(walk[1:])
    return len(walk) if simple and all(joined(q, u, v) for u, v in pairwise(walk)) else None


def tour(q, walk):
    return sum(q[str(u)][str(v)] for u, v in pairwise(walk)) if cycle(q, walk) == len(q) + 1 else None


def walks(q):
    return [[s[0], *rest, s[0]] for s in subsets(len(q))[1:] for rest in permutations(s[1:])]


def colouring(q, colours):
    proper = (
        len(colours) == len(q) and all(c > 0 for c in colours) and all(colours[u] != colours[v] for u, v in pairs(q))
    )
    return len(set(colours)) if proper else None


def bisection(q, sides):
    a, b = sides
    valid = sorted(a + b) == list(range(len(q))) and abs(len(a) - len(b)) < 2
    return sum(q[str(u)].get(str(v), 0) for u in a for v in b) if valid else None


def cut(q, sides):
    a, b = sides
    valid = sorted(a + b) == list(range(q["num_vertices"]))
    return sum(q["edges"].get(f"{min(u, v)}-{max(u, v)}", 0) for u in a for v in b) if valid else None


def splits(count):
    return [[side, [u for u in range(count) if u not in side]] for side in subsets(count)]


def schedule(q, rows):
    claims = []
    for key, room, start in rows:
        meeting = q["meetings"].get(str(key))
        if meeting is None or q["rooms"].get(str(room), 0) < len(meeting["attendees"]):
            return None
        minutes = range(start, start + meeting["duration"])
        for person in meeting["attendees"]:
            if not any(minutes[0] >= a and minutes[-1] < b for a, b in q["attendee_availability"][str(person)]):
                return None
        claims += [key, *product([f"room {room}", *meeting["attendees"]], minutes)]
    return (
        sum(len(q["meetings"][str(row[0])]["attendees"]) for row in rows) if len(set(claims)) == len(claims) else None
    )


def schedules(q):
    """Windows and durations are in half hours, so some best schedule is too."""
    places = list(product(range(len(q["rooms"])), range(540, 720, 30)))
    options = [[None, *([key, *at] for at in places if schedule(q, [[key, *at]]))] for key in range(len(q["meetings"]))]
    return [[row for row in rows if row] for rows in product(*options)]


def total(field):
    return lambda q, chosen: sum(q["items"][str(item)][field] for item in chosen)


# For each task: the objective (None if infeasible), and every answer worth trying.
RULES = {
    "TSP": (tour, walks),
    "hamiltonian-cycle": (cycle, walks),
    "GCP-D": (colouring, lambda q: [list(c) for c in product(*(range(1, u + 2) for u in range(len(q))))]),
    "maximum_clique_problem": set_rule(len, lambda q, s: s and all(joined(q, u, v) for u, v in combinations(s, 2))),
    "maximum-set": set_rule(len, lambda q, s: not any(joined(q, u, v) for u, v in combinations(s, 2))),
    "minimum-cut": (bisection, lambda q: splits(len(q))),
    "set-cover": set_rule(lambda q: len(q["S"]), lambda q, s: all(any(e in q["S"][str(i)] for i in s) for e in q["U"])),
    "subset-sum": set_rule(
        lambda q: len(q["numbers"]), lambda q, s: s and sum(q["numbers"][str(i)] for i in s) == q["target"]
    ),
    "knapsack": set_rule(
        lambda q: len(q["items"]), lambda q, s: s and total("weight")(q, s) <= q["capacity"], total("value")
    ),
    "meeting-schedule": (schedule, schedules),
    "vertex-cover": set_rule(len, lambda q, s: all(u in s or v in s for u, v in pairs(q))),
    "dominating-set": set_rule(len, lambda q, s: all(u in s or any(joined(q, u, v) for v in s) for u in range(len(q)))),
    "feedback-vertex-set": set_rule(len, acyclic_without),
    "maximum-cut": (cut, lambda q: splits(q["num_vertices"])),
}
MINIMISED = {"TSP", "GCP-D", "minimum-cut", "set-cover", "vertex-cover", "dominating-set", "feedback-vertex-set"}
HARDER_THAN_TINY = {
    "TSP": {"cities": [3, 6]},
    "GCP-D": {"colours": [2, 6], "density": 0.7},
    "maximum_clique_problem": {"vertices": [4, 8]},
    "minimum-cut": {"vertices": [4, 8]},
    "set-cover": {"elements": 7, "sets": 6},
    "meeting-schedule": {"meetings": 3, "people": [2, 4]},
    "feedback-vertex-set": {"vertices": [5, 8], "density": 0.55},
    "maximum-cut": {"vertices": [4, 8]},
}


def mutate(answer, rng):
    """The answer with one id changed, added, repeated, dropped or moved."""
    answer = json.loads(json.dumps(answer))
    row = rng.choice([answer, *answer]) if answer and isinstance(answer[0], list) else answer
    if not row:
        return answer
    index, kind = rng.randrange(len(row)), rng.randrange(4)
    if kind == 0:
        del row[index]
    elif kind == 1:
        row.insert(rng.randrange(len(row)), row.pop(index))
    elif kind == 2 or isinstance(row[index], list):
        row.append(row[index])
    else:
        row[index : index + rng.randrange(2)] = [row[index] + rng.choice([-30, -2, -1, 1, 2, 30])]
    return answer


def objective(name, question, answer):
    if name == "meeting-schedule" and any(len(row) != 3 for row in answer):
        return None
    return None if name.endswith("-cut") and len(answer) != 2 else RULES[name][0](question, answer)


def best_by_brute_force(name, question):
    values = [objective(name, question, answer) for answer in RULES[name][1](question)]
    return (min if name in MINIMISED else max)(value for value in values if value is not None)


def test_there_are_rules_for_every_task():
    assert list(RULES) == [task.name for task in TASKS.values()]


@pytest.mark.parametrize("name", RULES)
def test_reference_and_verdicts_equal_brute_force(name):
    rng = Random(0)
    for problem in generate_problems(name, split="train", level="tiny", size=20, **HARDER_THAN_TINY.get(name, {})):
        question, checker = problem.columns["question"], problem.checker
        best = best_by_brute_force(name, question)
        assert checker.reference == (best, True)
        solution, _ = checker.rules.solve(checker.instance)
        assert checker.judge(f"Answer: {solution}").quality == 1
        candidates = RULES[name][1](question)
        for answer in rng.choices(candidates, k=30) + [mutate(solution, rng) for _ in range(30)]:
            value, verdict = objective(name, question, answer), checker.judge(f"Answer: {answer}")
            expected = 0 if value is None else 1 if value == best else min(value, best) / max(value, best)
            assert (verdict.feasible, verdict.quality) == (value is not None, expected), (question, answer)


@pytest.mark.parametrize("name", RULES)
def test_no_mutation_beats_the_reference_of_an_easy_instance(name):
    rng = Random(1)
    for problem in generate_problems(name, split="val", level="easy", size=2):
        question, checker = problem.columns["question"], problem.checker
        solution, _ = checker.rules.solve(checker.instance)
        assert objective(name, question, solution) == checker.reference.value
        for answer in (mutate(solution, rng) for _ in range(100)):
            assert checker.judge(f"Answer: {answer}").feasible == (objective(name, question, answer) is not None)


@pytest.mark.parametrize("name", RULES)
def test_worked_example_is_optimal(name):
    question, answer = TASKS[name.casefold()].example
    spelt_as_json = json.loads(answer.replace("(", "[").replace(")", "]"))
    assert objective(name, question, spelt_as_json) == best_by_brute_force(name, question)
    assert record(name, question).judge(f"Answer: {answer}").quality == 1


def record(name, question):
    return problem_from_record({"task_type": name, "question": question}, "test").checker


def tsplib(text):
    size = int(text.split("DIMENSION:")[1].split()[0])
    numbers = iter(text.split("EDGE_WEIGHT_SECTION")[1].split())
    lengths = range(1, size + 1) if "LOWER_DIAG_ROW" in text else [size] * size
    return {str(u): {str(v): int(next(numbers)) for v in range(length)} for u, length in enumerate(lengths)}


def dimacs(text):
    lines = [line.split() for line in text.splitlines() if line.strip()]
    size = next(int(line[2]) for line in lines if line[0] == "p")
    edges = [(int(line[1]) - 1, int(line[2]) - 1) for line in lines if line[0] == "e"]
    return {str(u): [b for a, b in edges if a == u] for u in range(size)}


def knapsack(text):
    count, capacity, *rest = map(int, text.split())
    return {"capacity": capacity, "items": {i: {"value": rest[2 * i], "weight": rest[2 * i + 1]} for i in range(count)}}


@pytest.mark.parametrize(
    ("file", "name", "read", "optimum"),
    [
        ("gr17.tsp", "TSP", tsplib, 2085),
        ("gr24.tsp", "TSP", tsplib, 1272),
        ("bays29.tsp", "TSP", tsplib, 2020),
        ("myciel4.col", "GCP-D", dimacs, 5),
        ("queen5_5.col", "GCP-D", dimacs, 5),
        ("johnson8-2-4.clq", "maximum_clique_problem", dimacs, 4),
        ("f2_l-d_kp_20_878", "knapsack", knapsack, 1024),
        ("knapPI_3_100_1000_1", "knapsack", knapsack, 2397),
    ],
)
def test_classic_optima_are_proved(shared_data, file, name, read, optimum):
    assert record(name, read((shared_data / "np" / file).read_text())).reference == (optimum, True)


@pytest.mark.parametrize(("file", "name"), [("np_engine_tsp.json", "TSP"), ("np_engine_knapsack.json", "knapsack")])
def test_authors_generator_samples_are_read_and_solved(shared_data, file, name):
    for question in json.loads((shared_data / "np" / file).read_text())["questions"].values():
        checker = record(name, question)
        solution, proved = checker.rules.solve(checker.instance)
        assert proved
        assert objective(name, question, solution) == checker.reference.value


def test_longest_cycle_need_not_cover_the_graph():
    two_triangles = {"0": [1, 2], "1": [2], "2": [3], "3": [4, 5], "4": [5], "5": []}
    assert record("hamiltonian-cycle", two_triangles).reference == (4, True)


def test_search_cut_short_is_best_known_and_repeatable(monkeypatch):
    monkeypatch.setattr("rlreason.tasks.solver.EFFORT", 0.2)
    checker = generate_problems("maximum-cut", split="val", vertices=40, density=0.5)[0].checker
    solution, proved = checker.rules.solve(checker.instance)
    assert not proved
    assert checker.rules.solve(checker.instance) == (solution, False)
