"""Two long checks on a small model.

python scripts/soak.py interruptions [--runs 20]   # each is stopped at a random moment, resumed and compared
python scripts/soak.py memory [--steps 1000]       # memory stays flat
"""

import argparse
import csv
import functools
import itertools
import json
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import psutil
import torch
from jobs import Job
from safetensors.torch import load_file
from small_model import addition_rows, warmed_up_adder

STEPS = 40
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
RANKS = {"auto": 1, "ddp": 2, "fsdp": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["interruptions", "memory"])
    parser.add_argument("--runs", type=int, default=20, help="how many to interrupt")
    parser.add_argument("--seed", type=int, default=0, help="of the moments at which they are interrupted")
    parser.add_argument("--steps", type=int, default=1000, help="how long to watch the memory")
    parser.add_argument("--model", type=Path, default=Path("runs/soak/adder"), help="where to keep the small model")
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for split in ("train", "val"):
            (root / f"{split}.json").write_text(json.dumps(addition_rows(split)))
        model = {"name": warmed_up_adder(settings.model), "answer_marker": "whole", "max_new_tokens": 4}
        config = {
            "model": model | {"learning_rate": 1e-4},
            "data": {"train": f"{root}/train.json", "val": f"{root}/val.json", "val_limit": 16, "prompts_per_step": 4},
            "trainer": {"accelerator": "cpu", "val_check_interval": 10},
        }
        (root / "config.yaml").write_text(json.dumps(config))
        if settings.check == "memory":
            watch_memory(root, settings.steps)
        else:
            interrupt_runs(root, settings.runs, random.Random(settings.seed))


def command(folder: Path, strategy: str, steps: int = STEPS, save_every: int = 3) -> list[str]:
    trainer = {"default_root_dir": folder, "strategy": strategy, "max_steps": steps}
    options = [f"--config={folder.parent / 'config.yaml'}", f"--checkpoints.every_n_steps={save_every}"]
    return ["fit", "--ckpt_path=last", *options, *(f"--trainer.{name}={value}" for name, value in trainer.items())]


def interrupt_runs(root: Path, runs: int, rng: random.Random) -> None:
    """Every eight runs bring each signal to one rank and to two, under DDP and FSDP in turn."""
    unbroken = functools.cache(lambda strategy: finished(root / strategy, strategy))
    layouts = ["auto", "ddp", "auto", "fsdp", "ddp", "auto", "fsdp", "auto"]
    layouts += [{"ddp": "fsdp", "fsdp": "ddp"}.get(strategy, strategy) for strategy in layouts]
    for run, number, strategy in zip(range(1, runs + 1), itertools.cycle(SIGNALS), itertools.cycle(layouts)):
        folder = root / f"run-{run}"
        how = interrupted(folder, strategy, number, rng)
        (weights, *logs), (expected, *expected_logs) = finished(folder, strategy), unbroken(strategy)
        torch.testing.assert_close(weights, expected, atol=0, rtol=0)
        assert logs == expected_logs, "the logs differ"
        print(f"{run}: {number.name}, {strategy if RANKS[strategy] > 1 else 'one rank'}: {how}", flush=True)
    print(f"All {runs} ended with exactly the unbroken run's weights, metrics and samples, and left no process.")


def interrupted(folder: Path, strategy: str, number: signal.Signals, rng: random.Random) -> str:
    """SIGKILL and SIGTERM go to the first process, SIGINT to all of `rlreason | tee`, and SIGUSR1 to SLURM's tasks."""
    launcher, target = "slurm" if number == signal.SIGUSR1 else "shell", rng.randrange(1, STEPS // 2)
    words, log = command(folder, strategy), folder.with_suffix(".log")
    with Job(words, log, RANKS[strategy], launcher, tee=number == signal.SIGINT) as job:
        job.until(lambda: last_step(folder) >= target)
        time.sleep(rng.uniform(0, 0.1))
        for pid in job.pids:
            (os.killpg if number == signal.SIGINT else os.kill)(pid, number)
        statuses = job.wait(60)
    assert set(statuses) == {-number if number == signal.SIGKILL else 128 + number}, f"{statuses}\n{log.read_text()}"
    assert job.requeued.exists() == (number == signal.SIGUSR1), "only SIGUSR1 requeues"
    saved = (folder / "checkpoints/last.ckpt").resolve().name
    assert number == signal.SIGKILL or saved == f"step={last_step(folder):06d}.ckpt", "the last whole step is not saved"
    saving = ", during a save" * any(folder.glob("checkpoints/.*partial"))
    return f"status {statuses[0]} after step {last_step(folder)}{saving}"


def finished(folder: Path, strategy: str) -> tuple[dict[str, torch.Tensor], list[dict[str, str]], str]:
    """Run or resume to the end. Returns the weights, the metrics other than times, and the samples."""
    with Job(command(folder, strategy), folder.with_suffix(".log"), RANKS[strategy]) as job:
        assert set(job.wait()) == {0}, job.log.read_text()
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    timeless = [
        {name: value for name, value in row.items() if not name.startswith(("time/", "tokens/per"))} for row in rows
    ]
    return load_file(folder / "model/model.safetensors"), timeless, (folder / "samples.jsonl").read_text()


def watch_memory(root: Path, steps: int) -> None:
    folder, memory = root / "long", {}
    with Job(command(folder, "auto", steps, save_every=50), root / "long.log", launcher="shell") as job:
        for step in range(0, steps, max(steps // 100, 1)):
            job.until(lambda step=step: last_step(folder) >= step)
            memory[step] = psutil.Process(job.pids[0]).memory_info().rss / 2**20
        assert job.wait() == [0], job.log.read_text()
    early, late = (max(mib for step, mib in memory.items() if step <= share * steps) for share in (0.2, 1))
    print(f"Peak memory: {early:.0f} MiB by step {steps // 5}, {late:.0f} MiB by step {steps}. No process was left.")
    assert late < 1.02 * early, "memory grows"


def last_step(folder: Path) -> int:
    file = folder / "metrics.csv"
    whole_lines = file.read_bytes().split(b"\n")[1:-1] if file.exists() else []
    return int(whole_lines[-1].partition(b",")[0]) if whole_lines else -1


if __name__ == "__main__":
    main()
