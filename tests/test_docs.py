"""The manual's commands and snippets run, with a tiny model in place of the real ones."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import read_metrics, write_rows

from rlreason.cli import main
from rlreason.commands.train import CLI

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL = [
    "--model.max_new_tokens=4",
    "--model.validation.max_new_tokens=4",
    "--data.val_limit=2",
    "--data.prompts_per_step=2",
]
SMALL += ["--trainer.max_steps=2", "--trainer.accelerator=cpu"]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_command(words, tiny):
    line = " ".join(words)
    if words[0] not in ("fit", "validate"):
        main(words)
    elif "vllm" in line:  # `make test-vllm` runs these samplers
        CLI(words[1:])
    else:
        local = ["--data.train=train.jsonl", "--data.val=test.jsonl"] if "math" in line else []
        main([*words, f"--model.name={tiny('vision' if 'vision' in line else 'llama')}", *SMALL, *local])


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("train.jsonl")
    Path("run.yaml").write_text("data: {train: train.jsonl}")
    write_rows("test.jsonl", [{"prompt": "5+5?", "answer": "10"}])
    Path("my_rewards.py").write_text(
        "def short(completions, limit=3, **_):\n    return [float(len(c) < limit) for c in completions]"
    )


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
def test_a_pages_examples_run_in_order(page, tiny, users_folder):
    if page.stem == "reports":
        for folder in ("bnpo", "grpo"):
            run_command(
                ["fit", "--config=quickstart", f"--advantage={folder}", f"--trainer.default_root_dir=runs/{folder}"],
                tiny,
            )
    for language, text in blocks(page):
        if language == "python":
            if name := re.match(r"# (\w+\.py)\n", text):
                Path(name[1]).write_text(text)
            exec(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny()), {"__name__": "example"})
        elif language == "yaml":
            Path("example.yaml").write_text(text)
            CLI(["--config", "example.yaml"])
        elif language == "json":
            json.loads(text)
        elif language == "bash":
            for line in text.replace("\\\n", " ").splitlines():
                if line.startswith("rlreason "):
                    run_command(shlex.split(line, comments=True)[1:], tiny)
    if page.stem == "README":
        assert "median/step" in read_metrics("runs/median")[1]


def test_the_python_example_runs_in_a_notebooks_kernel(tiny, tmp_path):
    (code,) = (text for language, text in blocks(ROOT / "docs/training.md") if language == "python")
    cell = {"cell_type": "code", "id": "1", "metadata": {}, "outputs": [], "execution_count": None}
    cell["source"] = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny())
    (tmp_path / "example.ipynb").write_text(
        json.dumps({"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5})
    )
    execute = "import nbclient, nbformat; nbclient.execute(nbformat.read('example.ipynb', 4), kernel_name='python3')"
    subprocess.run([sys.executable, "-c", execute], cwd=tmp_path, check=True, timeout=300)
    assert [row["step"] for row in read_metrics(tmp_path / "runs/python")] == [0, 1, 2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_table_for_newcomers_names_only_real_settings():
    named = set(
        re.findall(
            r"`((?:model|data)\.[\w.]+)`",
            re.sub(r"(?m)^(\|[^|]*)\|.*", r"\1", (ROOT / "docs/migrating.md").read_text()),
        )
    )
    assert len(named) > 20
    assert [name for name in named if name not in CLI([]).config] == []
