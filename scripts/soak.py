"""Two long checks on a small model: kills at random moments, and 1,000 steps with flat memory.

python scripts/soak.py [--kills 20] [--steps 1000]
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file
from small_model import addition_rows, warmed_up_adder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--model", type=Path, default=Path("runs/soak/adder"), help="where to keep the small model")
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for split in ("train", "val"):
            (root / f"{split}.json").write_text(json.dumps(addition_rows(split)))
        command = [
            sys.executable,
            "-m",
            "rlreason",
            "fit",
            f"--model.name={warmed_up_adder(settings.model)}",
            "--ckpt_path=last",
        ]
        command += [
            f"--data.train={root}/train.json",
            f"--data.val={root}/val.json",
            "--data.val_limit=16",
            "--data.prompts_per_step=4",
        ]
        command += [
            "--model.answer_marker=whole",
            "--model.max_new_tokens=4",
            "--model.learning_rate=1e-4",
            "--trainer.accelerator=cpu",
        ]
        command += [
            f"--trainer.max_steps={settings.steps}",
            "--trainer.val_check_interval=10",
            "--trainer.enable_progress_bar=false",
        ]
        unbroken(command, root / "unbroken", settings.steps)
        killed([*command, "--checkpoints.every_n_steps=2"], root / "killed", settings.kills, settings.steps)
        weights = [load_file(root / name / "model/model.safetensors") for name in ("unbroken", "killed")]
        torch.testing.assert_close(*weights, atol=0, rtol=0)
        assert results(root / "unbroken") == results(root / "killed"), "the logs differ"
        print(f"After {settings.kills} kills, the weights, metrics and samples equal the unbroken run's exactly.")


def unbroken(command: list[str], folder: Path, steps: int) -> None:
    process, memory, children = start(command, folder), {}, set()
    while (step := last_step(folder)) < steps:
        assert process.poll() is None, "the run failed"
        memory[step] = process.memory_info().rss / 2**20
        children.update(process.children(recursive=True))
        time.sleep(0.1)
    assert process.wait() == 0
    assert_ended(children)
    early, late = (max(mib for step, mib in memory.items() if step <= share * steps) for share in (0.2, 1))
    print(
        f"Peak memory: {early:.0f} MiB by step {steps // 5}, {late:.0f} MiB by step {steps}. "
        f"None of {len(children)} workers leaked."
    )
    assert late < 1.02 * early, "memory grows"


def killed(command: list[str], folder: Path, kills: int, steps: int) -> None:
    """Each restart resumes from what the last kill left, so a fault at any one shows in the final weights."""
    rng = random.Random(0)
    for target in sorted(rng.sample(range(5, steps - 50, 20), kills)):
        process = start(command, folder)
        while last_step(folder) < target:
            assert process.poll() is None, "the run failed"
            time.sleep(0.02)
        children = process.children(recursive=True)
        time.sleep(rng.uniform(0, 0.15))
        process.kill()
        process.wait()
        assert_ended(children)
        saving = any(folder.glob("checkpoints/.*partial"))
        print(f"Killed after step {last_step(folder)}{', during a save' if saving else ''}", flush=True)
    assert start(command, folder).wait() == 0


def start(command: list[str], folder: Path) -> psutil.Popen:
    return psutil.Popen([*command, f"--trainer.default_root_dir={folder}"], stdout=subprocess.DEVNULL)


def assert_ended(processes: set[psutil.Process] | list[psutil.Process]) -> None:
    _, alive = psutil.wait_procs(processes, timeout=3)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive), f"leaked: {alive}"


def last_step(folder: Path) -> int:
    whole_lines = (folder / "metrics.csv").read_text().split("\n")[1:-1] if (folder / "metrics.csv").exists() else []
    return int(whole_lines[-1].partition(",")[0]) if whole_lines else -1


def results(folder: Path) -> tuple[list[dict[str, str]], str]:
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    timeless = [
        {name: value for name, value in row.items() if not name.startswith(("time/", "tokens/per"))} for row in rows
    ]
    return timeless, (folder / "samples.jsonl").read_text()


if __name__ == "__main__":
    main()
