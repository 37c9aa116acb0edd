"""Reference optima, solved once and then kept in memory and on disk."""

import hashlib
import json
import os
import uuid
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rlreason.errors import RLReasonError
from rlreason.tasks.base import Task
from rlreason.tasks.solver import EFFORT, NoSolution


class Reference(NamedTuple):
    value: float
    proved: bool  # otherwise it is the best known


_loaded: dict[Path, Reference] = {}


def fingerprint(data: Any) -> str:
    """A hash of JSON data that is the same in every process."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def find_reference(task: Task, question: Any, origin: str) -> Reference:
    key = fingerprint([type(task).__module__, task.name, task.version, EFFORT, question])
    file = _cache_folder() / "references" / key[:2] / f"{key}.json"
    if file not in _loaded:
        with suppress(OSError, ValueError, TypeError):  # a missing or damaged entry is solved again
            _loaded[file] = Reference(**json.loads(file.read_text()))
    if file not in _loaded:
        _loaded[file] = _solve(task, task.read(question), origin)
        _save(_loaded[file], file)
    return _loaded[file]


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlreason")
    return Path(os.environ.get("RLREASON_CACHE") or default).expanduser()


def _solve(task: Task, instance: Any, origin: str) -> Reference:
    try:
        answer, proved = task.solve(instance)
    except NoSolution as error:
        raise RLReasonError(
            f"{origin}: the solver found no answer within its effort. Give a ground_truth, or use a smaller instance."
        ) from error
    value = task.evaluate(instance, answer)
    if value is None or not value >= 0:
        raise RLReasonError(
            f"{origin}: evaluate gives {value} for the answer from solve. Make it a feasible answer worth 0 or more."
        )
    return Reference(float(value), bool(proved))


def _save(reference: Reference, file: Path) -> None:
    draft = file.with_suffix(f".{uuid.uuid4().hex}")  # renamed when whole, so other processes never see half of it
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(reference._asdict()))
        draft.replace(file)
    except OSError as error:
        warnings.warn(
            f"Cannot keep optima in {_cache_folder()} ({error.strerror}). Set RLREASON_CACHE to a writable folder.",
            stacklevel=2,
        )
