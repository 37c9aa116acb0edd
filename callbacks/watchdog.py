import warnings
from collections import Counter
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from rlreason.rollout import Rollout

_PATIENCE = 5


class Watchdog(Callback):
    """Warns, once for each, of the signs that a run cannot learn, when one lasts five steps or a whole shorter run."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._streaks: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._values: dict[str, set[float]] = {}

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        self._streaks = Counter({sign: self._streaks[sign] + 1 for sign in self._signs(outputs["rollout"])})
        patience = trainer.max_steps if 0 < trainer.max_steps < _PATIENCE else _PATIENCE
        for sign, steps in self._streaks.items():
            if steps >= patience and sign not in self._warned and trainer.is_global_zero:
                self._warned.add(sign)
                warnings.warn(sign, stacklevel=1)

    def _signs(self, rollout: Rollout) -> list[str]:
        signs = []
        for name, values in zip(rollout.rewards.names, rollout.rewards.values.unbind(dim=-1), strict=True):
            seen = self._values.setdefault(name, set())
            if len(seen) < 2:
                seen.update(values[~values.isnan()].unique()[:2].tolist())
            if len(seen) < 2:
                signs.append(
                    f"The reward '{name}' never varies (always {next(iter(seen), None)}), so it teaches nothing. "
                    "Read samples.jsonl, and check model.answer_marker and the prompt."
                )
        if rollout.truncated.double().mean() >= 0.95:
            signs.append("Nearly every completion is cut off. Raise model.max_new_tokens, or set model.stop_tokens.")
        if rollout.rewards.tied.all():
            signs.append(
                "No group has signal: in each, all rewards are equal. The problems may be too hard or too easy."
            )
        return signs
