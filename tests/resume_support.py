"""Runs that crash and resume."""

import pytest
from lightning.pytorch import Callback
from support import assert_same, fit, read_lines, read_metrics, write_rows

from rlreason import LoRA, PolicyLoss
from rlreason.callbacks import (
    Checkpoints,
    CSVMetrics,
    standard_callbacks,
)

KINDS = {
    "full": {},
    "lora": {"lora": LoRA(rank=4)},
    "qlora": {"lora": LoRA(rank=4), "quantization": "nf4", "optimizer": "adamw_8bit"},
}


class Crash(Callback):
    """Between a rollout's two updates, where nothing can be saved."""

    def __init__(self, step):
        self.step = step

    def on_before_optimizer_step(self, trainer, module, *_):
        if trainer.global_step == self.step and module.is_mid_update:
            raise ZeroDivisionError


def logged_fit(model, folder, extra=(), **options):
    callbacks = [*standard_callbacks()[:3], Checkpoints(every_n_steps=3, keep=None), *extra]
    trainer = {"logger": CSVMetrics(folder), "val_check_interval": 2}
    data = {"val": write_rows(folder / "val.jsonl", [{"prompt": "5+5"}]), **options.pop("data", {})}
    return fit(model, folder, callbacks=callbacks, trainer=trainer, data=data, **options)


def without_times(rows):
    return [
        {name: value for name, value in row.items() if not name.startswith(("time/", "tokens/per"))} for row in rows
    ]


def assert_resumes_exactly(tiny, tmp_path, kind, prompts_per_step):
    options = {
        "steps": 6,
        "schedule": "cosine",
        "warmup_steps": 2,
        "passes_per_rollout": 2,
        "loss": PolicyLoss(kl_weight=0.1),
        **KINDS[kind],
    }
    options["data"] = {"prompts_per_step": prompts_per_step}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    unbroken = logged_fit(tiny(), whole, **options)
    with pytest.raises(ZeroDivisionError):
        logged_fit(tiny(), broken, [Crash(5)], **options)
    resumed = logged_fit(tiny(), broken, ckpt_path="last", **options)

    assert resumed.tokens == unbroken.tokens[3:]
    assert resumed.validated_at == [4, 6]
    assert_same(resumed.weights, unbroken.weights, tolerance=0)
    assert without_times(read_metrics(broken)) == without_times(read_metrics(whole))
    assert read_lines(broken / "samples.jsonl") == read_lines(whole / "samples.jsonl")
