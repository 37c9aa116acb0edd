"""Files, data sets and tasks as problems. `ProblemData` is in `rlreason.data.module`, since it needs Lightning."""

from rlreason.data.batch import TrainingBatch
from rlreason.data.sources import load_problems

__all__ = ["TrainingBatch", "load_problems"]
