import json
import sys
import warnings
from pathlib import Path

import datasets
import pytest
from support import write_rows

from rlreason import ProblemData
from rlreason.commands.check import inspect, score
from rlreason.commands.train import CLI
from rlreason.data import load_problems
from rlreason.errors import RLReasonError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SUMS = [{"x": 1, "y": 2}, {"x": 3, "y": 4}]
READ = [("1+2?", "3"), ("3+4?", "7")]
MAPS = """
def add(row):
    return {"prompt": f"{row['x']}+{row['y']}?", "answer": row["x"] + row["y"], "completion": r"\\boxed{3}"}
"""


def add(row):
    return row | {"prompt": f"{row['x']}+{row['y']}?", "answer": row["x"] + row["y"]}


def pairs(problems):
    return [(problem.prompt, problem.answer) for problem in problems]


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("sums.jsonl", SUMS)
    write_rows("plain.jsonl", [{"prompt": "Q", "answer": "1"}])
    Path("my_maps.py").write_text(MAPS)


@pytest.mark.parametrize("function", [add, "my_maps.py:add"])
def test_a_map_is_the_runs_or_one_sources(function):
    assert pairs(load_problems("sums.jsonl", map=function)) == READ
    assert pairs(load_problems(datasets.Dataset.from_list(SUMS), map=function)) == READ
    assert pairs(load_problems([{"path": "sums.jsonl", "map": function}, "plain.jsonl"])) == [*READ, ("Q", "1")]
    mix = ["sums.jsonl", {"path": "plain.jsonl", "map": ""}, {"task": "arithmetic", "size": 1}]
    assert pairs(load_problems(mix, map=function))[:3] == [*READ, ("Q", "1")]


def test_rewards_get_the_columns_that_the_map_returns():
    assert load_problems("sums.jsonl", map=add)[0].columns == add(SUMS[0])
    assert "x" not in load_problems("sums.jsonl", map="my_maps.py:add")[0].columns


def test_a_map_may_leave_a_row_out_or_make_several():
    problems = load_problems("sums.jsonl", map=lambda row: [] if row["x"] == 1 else [add(row)] * 2)
    assert [problem.origin for problem in problems] == ["sums.jsonl, line 2, row 1", "sums.jsonl, line 2, row 2"]
    assert pairs(load_problems("*.jsonl", map=lambda row: [add(row)] if "x" in row else [])) == READ


def test_the_commands_take_a_map(capsys):
    inspect(["sums.jsonl", "--data.map=my_maps.py:add"])
    assert [(row["prompt"], row["answer"]) for row in printed(capsys)] == READ
    score(["sums.jsonl", "--data.map=my_maps.py:add"])
    assert [row["rewards"]["correct"] for row in printed(capsys)] == [1, 0]
    with warnings.catch_warnings(action="ignore"):
        cli = CLI(["--data.train=sums.jsonl", "--data.val={map: sums.jsonl}", "--data.map=my_maps.py:add"])
        cli.datamodule.setup("fit")
    assert pairs(cli.datamodule.train_set) == pairs(cli.datamodule.val_sets["map"]) == READ
    assert "map: my_maps.py:add\n" in cli.parser.dump(cli.config)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda row: add(row) | {"z": 1 / (row["x"] - 3)}, "sums.jsonl, line 2: data.map raised ZeroDivisionError"),
        (lambda row: row["z"], r"line 1: data.map raised KeyError .'z'. in .*. The row has the columns \['x', 'y'\]"),
        (lambda row: sys.exit(0), "line 1: data.map raised SystemExit"),
        (lambda row: None, "line 1: data.map returned None. It must return a dict"),
        (lambda row: ["1+2?", 3], r"line 1: data.map returned '1\+2\?'"),
        (lambda row: {0: "1+2?"}, "line 1: data.map returned .* from column names"),
        (lambda row: {"text": "1+2?"}, "line 1: no prompt column among 'text'"),
        (lambda row: [], "data.map left no row of sums.jsonl"),
        ("my_maps.py:ad", "Did you mean 'add'"),
        ("math:pi", "data.map must name a function"),
        (3, "data.map must name a function"),
    ],
)
def test_a_mistake_in_a_map_is_named_with_its_row(function, message):
    with pytest.raises(RLReasonError, match=message):
        load_problems("sums.jsonl", map=function)


def test_resuming_compares_the_rows_that_the_map_returns():
    def order(**settings):
        data = ProblemData("plain.jsonl", **settings)
        data.setup("fit")
        return data.state_dict()["order"]

    assert order()["rows"] == [1783751317]  # as released checkpoints hold it
    assert order(map=dict) == order()
    assert order(map=lambda row: row | {"answer": "2"}) != order()


def test_the_recipe_for_skywork_unwraps_a_list_of_one_answer(capsys):
    truths = ['["15625"]', json.dumps([r"\frac{1}{2}"]), "[3]", '["a", "b"]', '["a']
    write_rows("rows.jsonl", [{"prompt": "q", "reward_model": {"ground_truth": truth}} for truth in truths])
    with pytest.raises(RLReasonError, match=r"line 1: .*--data.map rlreason.data.maps:skywork_or1.*builtins:dict"):
        load_problems("rows.jsonl")
    inspect(["rows.jsonl", "--config=skywork_or1"])
    assert [row["answer"] for row in printed(capsys)] == ["15625", r"\frac{1}{2}", *truths[2:]]
    assert [problem.answer for problem in load_problems("rows.jsonl", map="builtins:dict")] == truths
    write_rows("rows.jsonl", [{"prompt": "What does this print?", "answer": '["a"]'}])
    assert load_problems("rows.jsonl")[0].answer == '["a"]'


def test_the_recipe_for_asdiv_drops_the_unit(capsys):
    row = {"body": "A shelf holds 6 jars and a second holds 9.", "question": "How many?", "solution_type": "Addition"}
    write_rows("rows.jsonl", [row | {"answer": "Tom"}, row | {"answer": "15 (jars)"}])
    with pytest.raises(RLReasonError, match=r"line 2: .*--data.map rlreason.data.maps:asdiv"):
        load_problems("rows.jsonl")
    inspect(["rows.jsonl", "--config=asdiv"])
    prompt = f"{row['body']}\n\nHow many?"
    assert printed(capsys) == [{"prompt": prompt, "answer": "Tom"}, {"prompt": prompt, "answer": "15"}]


def test_the_recipe_for_aqua_drops_a_second_label(capsys):
    options = [["A)A)21", "B)B)22"], ["A)21", "B)22"]]
    write_rows("rows.jsonl", [{"question": "Which?", "options": each, "correct": "B"} for each in options])
    inspect(["rows.jsonl", "--config=aqua"])
    assert printed(capsys) == [{"prompt": "Which?\n\nA. 21\nB. 22", "answer": "B"}] * 2


@pytest.mark.parametrize("recipe", ["skywork_or1", "asdiv", "aqua"])
def test_a_data_sets_recipe_leaves_other_rows_alone(recipe, capsys):
    write_rows("rows.jsonl", [{"prompt": "Q", "answer": "9 (apples)"}])
    inspect(["rows.jsonl", f"--config={recipe}"])
    assert printed(capsys) == [{"prompt": "Q", "answer": "9 (apples)"}]
