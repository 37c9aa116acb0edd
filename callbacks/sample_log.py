import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from rlreason.errors import require
from rlreason.rollout import Group


class SampleLog(Callback):
    """Writes some of each step's completions to `samples.jsonl`, and one group to TensorBoard.

    Args:
        groups: How many whole groups to write at each step, from the start of the global batch.
    """

    def __init__(self, groups: int = 2) -> None:
        require(groups >= 0, f"samples.groups must be 0 or more, not {groups}.")
        self.groups = groups

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Drop what an interrupted run wrote after its checkpoint."""
        self._file = Path(trainer.default_root_dir, "samples.jsonl")
        if trainer.is_global_zero and self._file.exists():
            with self._file.open("rb") as lines:
                kept = (
                    line for line in lines if line.endswith(b"\n") and json.loads(line)["step"] <= trainer.global_step
                )
                os.truncate(self._file, sum(map(len, kept)))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if not trainer.is_global_zero:
            return
        rollout, step = outputs["rollout"], trainer.global_step
        records = [
            {"step": step, "group": index, **record, "advantage": advantage}
            for index, group in enumerate(rollout.groups[: self.groups])
            for record, advantage in zip(
                completion_records(group, rollout.rewards.names), rollout.advantages[index].tolist(), strict=True
            )
        ]
        append_lines(self._file, records)
        for logger in trainer.loggers:
            if records and (add_text := getattr(getattr(logger, "experiment", None), "add_text", None)):
                shown = [json.dumps(record) for record in records if record["group"] == 0]
                add_text("samples", "\n".join(f"    {line}" for line in shown), step)  # indented: code, not markup


def completion_records(group: Group, reward_names: list[str]) -> Iterator[dict[str, Any]]:
    for text, sample, judgement in zip(group.texts, group.samples, group.judgements, strict=True):
        yield {
            "prompt": group.problem.prompt,
            "answer": group.problem.answer,
            "completion": text,
            "truncated": sample.truncated,
            "rewards": dict(zip(reward_names, judgement.rewards, strict=True)),
        }


def append_lines(file: Path, records: list[dict[str, Any]]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as stream:
        stream.writelines(json.dumps(record, default=str) + "\n" for record in records)
