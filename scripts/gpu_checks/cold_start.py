"""Timing `rlreason fit` from the command to the end of step 1, with nothing compiled yet."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from gpu_checks import workloads
from gpu_checks.bench import Bench, Figures, need_packages, verified
from gpu_checks.processes import environment
from gpu_checks.speed import FULL_WEIGHTS_BYTES
from gpu_checks.training import fallbacks

RESULT = "first-step.json"


class ExitAfterStep(Callback):
    """Writes down when the first step ended, and ends the process before it saves anything."""

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        result = {
            "ended": time.time(),
            "step_seconds": outputs["rollout"].metrics["time/step"],
            "faults": fallbacks(module.policy, trainer.precision),
        }
        Path(trainer.default_root_dir, RESULT).write_text(json.dumps(result))
        os._exit(0)


def first_step(bench: Bench, workload: workloads.Workload) -> Figures:
    """Empty the shared cache of kernels and run the command. The checks that follow reuse what it compiles."""
    need_packages("jsonargparse", "tensorboard")
    bench.need_bfloat16()
    bench.need_memory(workload, FULL_WEIGHTS_BYTES)
    folder = bench.folder()
    command = [
        *(sys.executable, "-m", "rlreason", "fit"),
        "--advantage=grpo",
        f"--model.name={bench.model(workload)}",
        f"--model.rewards={json.dumps([f'{workloads.__file__}:alternating'])}",
        f"--model.group_size={workload.group_size}",
        f"--model.max_new_tokens={workload.max_new_tokens}",
        f"--data.train={bench.data(workload)}",
        f"--data.prompts_per_step={workload.prompts}",
        f"--trainer.accelerator={bench.device}",
        "--trainer.precision=bf16-mixed",
        "--trainer.max_steps=2",  # a last step would be followed by saving the model
        f"--trainer.default_root_dir={folder}",
        f"--trainer.callbacks+={__name__}.ExitAfterStep",
    ]
    shutil.rmtree(bench.cache, ignore_errors=True)
    started = time.time()
    subprocess.run(command, env=environment(bench.device, bench.cache), check=True)
    result = json.loads((folder / RESULT).read_text())
    figures = {"start_seconds": result["ended"] - started, "first_step_seconds": result["step_seconds"]}
    return verified(figures, result["faults"])
