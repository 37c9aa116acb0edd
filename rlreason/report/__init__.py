"""Reading run folders, and drawing them with intervals over seeds. Nothing here imports torch."""

from rlreason.report.figures import draw_curves
from rlreason.report.grouping import group_runs
from rlreason.report.runs import Run, load_runs

__all__ = ["Run", "draw_curves", "group_runs", "load_runs"]
