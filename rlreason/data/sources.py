"""What a user names as data, turned into problems."""

import functools
import glob
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlreason.data.columns import Columns, dress, expose_completion
from rlreason.data.files import Rows, is_readable, read_rows
from rlreason.data.hub import dataset_rows, open_dataset
from rlreason.data.sequences import concatenate
from rlreason.errors import RLReasonError, suggestion
from rlreason.problem import Problem
from rlreason.tasks import TASK_NAMES, generate_problems, is_task, problem_from_record
from rlreason.tasks.sequences import LazyProblems

Spec = str | os.PathLike[str] | Mapping[str, Any]

_COLUMN_KEYS = ("prompt_column", "answer_column", "image_column")
SOURCE_KEYS = ("path", "task", "subset", "split", "weight", *_COLUMN_KEYS)
_HUB_ID = re.compile(r"\w[\w-]*/\w[\w.-]*")


@dataclass
class Source:
    name: str
    problems: Sequence[Problem]
    weight: float | None
    generated: bool


def load_problems(
    sources: Spec | Sequence[Spec],
    *,
    split: str = "train",
    prompt_column: str | None = None,
    answer_column: str | None = None,
    image_column: str | None = None,
    system_prompt: str | None = None,
    prompt_template: str | None = None,
    require_prompt: bool = True,
) -> Sequence[Problem]:
    """The problems of one source or several, in order, as training would see them.

    Args:
        sources: A file, glob, Hugging Face data set or task, a mapping with `path` or `task`, or a list of these.
        split: "train" or "val". It chooses the part of a task or a Hugging Face data set.
        prompt_column: The column, or dotted path, of the prompt, if it has no usual name.
        answer_column: The same for the gold answer.
        image_column: The same for the images.
        system_prompt: Replaces the rows' own system message.
        prompt_template: Text around `{prompt}`.
        require_prompt: Whether a row without a prompt is an error. If not, its prompt is "".
    """
    columns = Columns(prompt_column, answer_column, image_column, require_prompt)
    return concatenate([s.problems for s in load_sources(sources, split, columns, system_prompt, prompt_template)])


def load_sources(
    specs: Spec | Sequence[Spec], purpose: str, columns: Columns, system_prompt: str | None, template: str | None
) -> list[Source]:
    if purpose not in ("train", "val"):
        raise RLReasonError(f"split is 'train' or 'val', not {purpose!r}; name others as {{path: ..., split: ...}}.")
    if template and "{prompt}" not in template:
        raise RLReasonError("prompt_template must contain {prompt}, where each row's prompt goes.")
    sources = [_load(spec, purpose, columns) for spec in (specs if isinstance(specs, list | tuple) else [specs])]
    if not sources:
        raise RLReasonError("The list of data sources is empty; name a file or a task.")
    if system_prompt or template:
        for source in sources:
            dressed = functools.partial(_dressed, source.problems, system_prompt or None, template)
            source.problems = LazyProblems(dressed, range(len(source.problems)))
    return sources


def _dressed(problems: Sequence[Problem], system_prompt: str | None, template: str | None, index: int) -> Problem:
    return dress(problems[index], system_prompt, template)


def _load(spec: Any, purpose: str, columns: Columns) -> Source:
    if hasattr(spec, "with_format") and hasattr(spec, "iter"):  # a datasets.Dataset, told without importing it
        problems = _problems(dataset_rows(spec), f"the {purpose} data set", Path.cwd(), columns)
        return Source(f"the {purpose} data set", problems, None, generated=False)
    if isinstance(spec, str | os.PathLike):
        spec = {"task" if isinstance(spec, str) and is_task(spec) else "path": spec}
    if not isinstance(spec, Mapping):
        raise RLReasonError(f"A data source is a name or a mapping with 'path' or 'task', not {spec!r}.")
    options = {key: value for key, value in spec.items() if value is not None}
    weight = options.pop("weight", None)
    if weight is not None and not (isinstance(weight, int | float) and 0 < weight < math.inf):
        raise RLReasonError(f"A data source's weight must be a number above 0, such as 0.5, not {weight!r}.")
    if "task" in options and "path" not in options:
        name = str(options.pop("task"))
        return Source(name, generate_problems(name, **{"split": purpose, **options}), weight, generated=True)
    if options.keys() & {"prompt", "messages", "question", "problem"}:
        raise RLReasonError("A data source needs 'path' or 'task'. To pass rows, use datasets.Dataset.from_list(rows).")
    for key in spec:
        if key not in SOURCE_KEYS:
            raise RLReasonError(f"A data source has no setting {key!r}. {suggestion(str(key), SOURCE_KEYS)}")
    if "task" in options or "path" not in options:
        raise RLReasonError(f"The data source {dict(spec)} needs either 'path' or 'task'.")
    if not isinstance(options["path"], str | os.PathLike):
        raise RLReasonError(f"'path' is one name or glob, not {options['path']!r}; list several sources instead.")
    text: dict[str, Any] = {key: str(value) for key, value in options.items()}
    columns = replace(columns, **{key: text[key] for key in _COLUMN_KEYS if key in text})
    problems = _read(text["path"], text.get("subset"), text.get("split"), purpose, columns)
    return Source(text["path"], problems, weight, generated=False)


def _read(name: str, subset: str | None, split: str | None, purpose: str, columns: Columns) -> list[Problem]:
    path = Path(name).expanduser()
    found: list[Path] | Rows
    if name and (path.is_dir() or _is_hub_id(name)):
        found = open_dataset(str(path), subset, split, purpose)
    else:
        found = [path] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
        if not name or not found:
            raise _no_such_file(path)
        if subset or split:
            raise RLReasonError(f"{name}: only Hugging Face data sets have a 'subset' or 'split'; remove the setting.")
    if not isinstance(found, list):
        return _problems(found, name, path, columns)
    return [p for file in found for p in _problems(read_rows(file, columns.headers), str(file), file.parent, columns)]


def _is_hub_id(name: str) -> bool:
    """Whether `owner/name` is unlike a mistyped path: no such folder is here, and it has no file ending."""
    path = Path(name)
    has_ending = is_readable(path) or path.suffix[1:].isalpha()
    return bool(_HUB_ID.fullmatch(name)) and not path.parent.exists() and not has_ending


def _no_such_file(path: Path) -> RLReasonError:
    neighbours = sorted(file.name for file in path.parent.glob("*") if is_readable(file))
    hint = suggestion(path.name, [*neighbours, *TASK_NAMES])
    if not hint.startswith("Did you mean"):
        hint = f"Paths are relative to {Path.cwd()}, and a hub data set is written owner/name."
    return RLReasonError(f"{path}: no such file, folder or task. {hint}")


def _problems(rows: Rows, name: str, folder: Path, columns: Columns) -> list[Problem]:
    problems = []
    for place, row in rows:
        origin = f"{name}, {place}"
        expose_completion(row)
        problems.append(problem_from_record(row, origin) or columns.problem(row, origin, folder))
    if not problems:
        raise RLReasonError(f"{name} has no rows; add some or name another source.")
    unanswered = [problem for problem in problems if problem.answer is None and problem.checker is None]
    if unanswered and any(problem.answer is not None and problem.checker is None for problem in problems):
        raise RLReasonError(
            f"{unanswered[0].origin}: the gold answer is missing, though other rows have one; add it or remove the row."
        )
    return problems
