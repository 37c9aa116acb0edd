import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only


class CSVMetrics(Logger):
    """A logger that keeps `metrics.csv` current, with one row a step, across interruptions.

    Lightning's CSVLogger deletes the file when a run resumes. This one drops only the rows that will be computed again.
    """

    def __init__(self, save_dir: str | Path) -> None:
        super().__init__()
        self._file = Path(save_dir, "metrics.csv")
        self._columns: list[str] = []
        self._last_step: int | None = None

    @property
    def save_dir(self) -> str:
        return str(self._file.parent)

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """They are in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step = step or 0
        row = {"step": step} | {name: float(value) for name, value in metrics.items() if name not in ("step", "epoch")}
        if self._last_step is not None and step > self._last_step and row.keys() <= set(self._columns):
            with self._file.open("a", newline="", encoding="utf-8") as stream:
                csv.DictWriter(stream, self._columns).writerow(row)
            self._last_step = step
        else:
            self._rewrite(step, row)

    def _rewrite(self, step: int, row: dict[str, Any]) -> None:
        self._last_step = max(step, self._last_step or 0)
        lines = self._file.read_text(encoding="utf-8").split("\n")[:-1] if self._file.exists() else []  # whole lines
        rows = {int(old["step"]): old for old in csv.DictReader(lines) if int(old["step"]) <= self._last_step}
        rows[step] = rows.get(step, {}) | row
        self._columns = list(dict.fromkeys(name for each in rows.values() for name in each))
        partial = self._file.with_name(".metrics.csv.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", newline="", encoding="utf-8") as stream:
            writer = csv.DictWriter(stream, self._columns)
            writer.writeheader()
            writer.writerows(rows[number] for number in sorted(rows))
        partial.replace(self._file)
