"""Running the command line in a folder like a user's."""

from pathlib import Path

import pytest
from support import write_rows

from rlreason.cli import main

REWARDS = """
def short(prompts, completions, **columns):
    return [1 - min(len(text), 20) / 20 for text in completions]

def broken(completions, answer):
    return [1 / 0 for _ in completions]
"""
ESTIMATOR = """
from rlreason import AdvantageCallback

class Scaled(AdvantageCallback):
    def __init__(self, scale: float = 1.0):
        self.scale = scale

    def advantages(self, rewards):
        return self.scale * rewards.total
"""


@pytest.fixture
def fit(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("train.jsonl")
    write_rows("test.jsonl", [{"prompt": "5+5?", "answer": "10"}, {"prompt": "6+6?", "answer": "12"}])
    Path("my_rewards.py").write_text(REWARDS)
    Path("mine.py").write_text(ESTIMATOR)
    usual = [
        "--model.name",
        tiny(),
        "--data.train",
        "train.jsonl",
        "--data.prompts_per_step",
        "3",
        "--model.group_size",
        "4",
    ]
    usual += ["--model.max_new_tokens", "8", "--model.rewards", "[my_rewards.py:short]", "--trainer.accelerator", "cpu"]
    return lambda *options: main(
        ["fit", *usual, "--trainer.max_steps", "2", "--trainer.default_root_dir", "run", *options]
    )


def refusal(capsys, call, *options):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        call(*options)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 1, lines
    assert stopped.value.code == 2
    return lines[0]
