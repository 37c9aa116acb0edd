"""`scripts/check_gpu.py`, on the CPU with its small shape."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch
from lightning.pytorch import Trainer
from pretend_gpu import CPU, pretend_gpu, trainer_arguments

from rlreason.lifecycle import Lifecycle
from rlreason.policy import compiling, head, probe
from rlreason.sampling import BuiltinSampler, step

SCRIPT = Path(__file__).parents[1] / "scripts" / "check_gpu.py"
# What rlreason or its tests install, and torch, transformers, Lightning and peft do not.
ABSENT = [
    *("bitsandbytes", "datasets", "docstring_parser", "jsonargparse", "math_verify", "matplotlib", "ortools", "pandas"),
    *("PIL", "pyarrow", "pytest", "reasoning_gym", "scipy", "sklearn", "tensorboard", "torchvision", "trl", "vllm"),
]
BARE = f"""
import runpy, sys
from importlib.metadata import Distribution
sys.modules.update(dict.fromkeys({ABSENT}))
find = Distribution.from_name  # some libraries ask for a package's version, and import it if there is one
Distribution.from_name = lambda name: find("no-such-package" if name in {ABSENT} else name)
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder)]  # as if it were not installed
sys.path[0] = {str(SCRIPT.parent)!r}
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs some checks in this process. Gives the exit status and the report."""
    monkeypatch.syspath_prepend(SCRIPT.parent)

    def run(*names, device="cpu"):
        arguments = [f"--device={device}", "--shape=small", f"--report={tmp_path / 'report.json'}", "--only", *names]
        return importlib.import_module("check_gpu").main(arguments), json.loads((tmp_path / "report.json").read_text())

    return run


@pytest.mark.multiprocess
def test_it_runs_uninstalled_with_four_packages_and_names_what_it_skips(tmp_path):
    done = subprocess.run([sys.executable, "-E", "-c", BARE, "--device=cpu"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    report = json.loads((tmp_path / "runs/check_gpu.json").read_text())
    checks = report["checks"]
    assert (report["failed"], report["skipped"], report["not_reached"]) == ([], ["train_qlora", "compiled_qlora"], [])
    assert "bitsandbytes" in checks["train_qlora"]["reason"]
    for name in ("time_generate", "time_step", "time_compiled_step"):
        assert 12 < checks[name]["tokens"] < 12 * 24  # completions end by themselves, and padding is not counted
        assert checks[name]["sampled_tokens_per_second"] > 0
    assert checks["time_compiled_step"]["compile_seconds"] > 0
    assert checks["time_compiled_step"]["compiled_graphs"] > 0
    assert 0.1 < report["peak_host_gb"] < 10


def test_its_cuda_branches_run_on_a_pretend_device(check, monkeypatch):
    cuda = create_autospec(torch.cuda)  # refuses a name or an argument that the real one lacks
    cuda.get_device_properties.return_value = SimpleNamespace(name="pretend", total_memory=24e9)
    cuda.max_memory_allocated.return_value, cuda.max_memory_reserved.return_value = 2e9, 3e9
    for name in ("check_gpu", "gpu_checks.bench", "gpu_checks.speed"):  # only the script: Lightning would believe it
        monkeypatch.setattr(f"{name}.torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    bench = sys.modules["gpu_checks.bench"]
    save = bench._save_model
    monkeypatch.setattr(bench, "_save_model", lambda shape, folder, _: save(shape, folder, CPU))
    monkeypatch.setattr(
        bench, "Trainer", lambda **o: Trainer(**o | (trainer_arguments() if o["accelerator"] == "cuda" else {}))
    )
    with pretend_gpu():
        status, report = check("samples", "time_generate", "time_step", device="cuda")
    checks = report["checks"]
    assert status == 0, checks
    assert report["machine"]["gpu_gb"] == 24
    assert "the CPU" in checks["samples"]["compared_with"]
    assert (checks["time_step"]["weights"], checks["time_step"]["precision"]) == ("lora", "bf16-mixed")
    assert checks["time_step"]["peak_gpu_gb"] == 2
    assert cuda.synchronize.called


def test_a_wrong_gradient_fails_its_check_and_the_rest_still_run(check, monkeypatch):
    backward = head._SlicedHead.backward
    monkeypatch.setattr(head._SlicedHead, "backward", lambda context, by_scores: backward(context, by_scores * 1.001))
    status, report = check("exact_fp32", "train_qlora")
    assert (status, report["failed"]) == (1, ["exact_fp32"])
    assert "gradient_error" in report["checks"]["exact_fp32"]["reason"]
    assert report["checks"]["train_qlora"]["status"] == "passed"


def test_samples_that_depend_on_the_batch_size_fail(check, monkeypatch):
    sample = BuiltinSampler.sample

    def mistaken(self, prompts, seeds, settings):
        return sample(self, prompts, [[seed ^ self.batch_size for seed in row] for row in seeds], settings)

    monkeypatch.setattr(BuiltinSampler, "sample", mistaken)
    assert "With 3 slots" in check("samples")[1]["checks"]["samples"]["reason"]


def test_a_resume_that_loses_the_optimisers_state_fails(check, monkeypatch):
    monkeypatch.setattr(Lifecycle, "on_train_start", lambda self: self.trainer.optimizers[0].state.clear())
    assert "update differs" in check("train_lora")[1]["checks"]["train_lora"]["reason"]


def test_a_fall_back_to_the_plain_path_fails(check, monkeypatch):
    monkeypatch.setattr(probe, "_architectural_obstacle", lambda _: "it was refused")
    assert "fast path" in check("time_step")[1]["checks"]["time_step"]["reason"]


@pytest.mark.compiled
def test_the_compiled_qlora_check_passes(check):
    result = check("compiled_qlora")[1]["checks"]["compiled_qlora"]
    assert result["status"] == "passed", result
    assert result["compiled_graphs"] == 1


def test_a_compiled_step_that_reads_an_old_adapter_fails(check, monkeypatch):
    first = {}

    def stale(route, *arguments):
        adapter = {name: (weight, weight.data) for name, weight in route.model.named_parameters() if "lora" in name}
        for name, (weight, current) in adapter.items():
            weight.data = first.setdefault(name, current.clone())
        results = step.decode_step(route, *arguments)
        for weight, current in adapter.values():
            weight.data = current
        return results

    monkeypatch.setattr(step, "compiled", lambda *_: stale)
    assert "sampler's log-probabilities" in check("compiled_qlora")[1]["checks"]["compiled_qlora"]["reason"]


def refusing(*_):
    raise compiling.CompileError("no compiler")


@pytest.mark.parametrize(
    ("name", "stand_in", "reason"),
    [
        ("time_compiled_step", refusing, "model.compile has no effect"),
        ("compiled_samples", step.decode_step, "Nothing was compiled"),
    ],
    ids=["with-a-warning", "in-silence"],
)
def test_a_step_that_runs_uncompiled_fails(check, monkeypatch, name, stand_in, reason):
    monkeypatch.setattr(step, "compiled", lambda *_: stand_in)
    status, report = check(name)
    assert (status, report["failed"]) == (1, [name])
    assert reason in report["checks"][name]["reason"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_it_does_not_quietly_check_the_cpu_instead(check, capsys):
    with pytest.raises(SystemExit, match="2"):
        importlib.import_module("check_gpu").main([])
    assert "--device cpu" in capsys.readouterr().err
