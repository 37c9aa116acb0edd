import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from rlreason.callbacks.trackers import log_table
from rlreason.errors import require, writing
from rlreason.rollout import Group, Rewards
from rlreason.runtime.folder import FolderWriter, read_log, replacing


class SampleLog(FolderWriter):
    """Writes some of each step's completions to `samples.jsonl`, and as a table to W&B, MLflow or TensorBoard.

    `groups.jsonl` gets every group's mean reward, rescaled from its declared range to [0, 1], as BNPO sees it.

    Args:
        groups: How many whole groups to write at each step, from the start of the global batch.
    """

    def __init__(self, groups: int = 2) -> None:
        require(groups >= 0, f"samples.groups must be 0 or more, not {groups}.")
        self.groups = groups

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._samples = Path(trainer.default_root_dir, "samples.jsonl")
        self._means = self._samples.with_name("groups.jsonl")
        self._first_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        """Drop what an interrupted run wrote after its checkpoint, once no callback can refuse this run any more."""
        if trainer.global_step != self._first_step or not trainer.is_global_zero:
            return
        for file in (self._samples, self._means):
            if file.is_file():
                with replacing(file) as stream:
                    stream.writelines(line for step, line in read_log(file, _with_step) if step <= trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if not trainer.is_global_zero:
            return
        rollout = outputs["rollout"]
        step = trainer.global_step
        records = []
        for index, group in enumerate(rollout.groups[: self.groups]):
            advantages = rollout.advantages[index].tolist()
            for record, advantage in zip(completion_records(group, rollout.rewards.names), advantages, strict=True):
                records.append({"step": step, "group": index, **record, "advantage": advantage})
        append_lines(self._samples, records)
        each = {name: _rescaled_means(rollout.rewards.only(k)) for k, name in enumerate(rollout.rewards.names)}
        append_lines(self._means, [{"step": step, "total": _rescaled_means(rollout.rewards), "rewards": each}])
        if records:
            for logger in trainer.loggers:
                log_table(logger, "samples", [_table_row(record) for record in records], step)


def _table_row(record: dict[str, Any]) -> dict[str, Any]:
    row = {key: record[key] for key in ("step", "group", "prompt", "answer", "completion", "truncated", "advantage")}
    if isinstance(row["prompt"], list):
        row["prompt"] = "\n\n".join(f"{message['role']}: {message.get('content')}" for message in row["prompt"])
    row |= {f"reward/{name}": value for name, value in record["rewards"].items()}
    episode = record.get("episode")
    if episode:
        row |= {key: episode[key] for key in ("observation", "turns", "calls")}
        row["errors"] = ", ".join(episode["errors"])
    return row | {f"extra/{name}": value for name, value in record.get("extras", {}).items()}


def _with_step(line: str) -> tuple[int, bytes]:
    return int(json.loads(line)["step"]), f"{line.rstrip()}\n".encode()


def _rescaled_means(rewards: Rewards) -> list[float | None]:
    low, high = rewards.total_range
    means = ((rewards.total - low) / (high - low)).nanmean(dim=-1)
    return [round(mean, 6) if math.isfinite(mean) else None for mean in means.tolist()]


def completion_records(group: Group, reward_names: list[str]) -> Iterator[dict[str, Any]]:
    for text, sample, judgement in zip(group.texts, group.samples, group.judgements, strict=True):
        record = {
            "prompt": group.problem.prompt,
            "answer": group.problem.answer,
            "completion": text,
            "truncated": sample.truncated,
            "rewards": dict(zip(reward_names, judgement.rewards, strict=True)),
        }
        if sample.episode:
            record["episode"] = {"turns": sample.episode.turns, **vars(sample.episode)}
        if judgement.extras:
            record["extras"] = judgement.extras
        yield record


def append_lines(file: Path, records: list[dict[str, Any]]) -> None:
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as stream:
            stream.writelines(json.dumps(record, default=str) + "\n" for record in records)
