"""What a user names as data, turned into problems."""

import functools
import glob
import math
import os
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlreason.data.mix import OWN_KEYS, OwnSettings, short_names, split_settings, stated_source
from rlreason.data.read.columns import COLUMN_SETTINGS, Columns
from rlreason.data.read.files import Row, Rows, is_readable, read_rows
from rlreason.data.read.hub import dataset_rows, open_dataset
from rlreason.data.read.prompts import columns_in, with_instructions
from rlreason.data.read.rows import Table, read_problems
from rlreason.data.sequences import concatenate
from rlreason.errors import RLReasonError, suggestion
from rlreason.problem import Problem
from rlreason.tasks import TASK_NAMES, generate_problems, is_task
from rlreason.tasks.sequences import LazyProblems

Spec = str | os.PathLike[str] | Mapping[str, Any]

SOURCE_KEYS = ("path", "task", "subset", "split", "weight", *COLUMN_SETTINGS)
_HUB_ID = re.compile(r"\w[\w-]*/\w[\w.-]*")


@dataclass
class Source:
    name: str
    problems: Sequence[Problem]
    weight: float | None
    generated: bool
    checksum: int  # of the rows after any map, or of a task's first problems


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
    choices_column: str | None = None,
    answer_form: str | None = None,
    unanswered: str | None = None,
    last_turn: str | None = None,
    map: str | Callable[[Row], Any] | None = None,
) -> Sequence[Problem]:
    """Return the problems of one source or several, in order, as training would see them.

    Args:
        sources: A file, glob, Hugging Face data set or task, a mapping with `path` or `task`, or a list of these.
        split: "train" or "val". It chooses the part of a task or a Hugging Face data set.
        prompt_column: The column, or dotted path, of the prompt, if it has no usual name.
        answer_column: The same for the gold answer.
        image_column: The same for the images.
        system_prompt: Replaces the rows' own system message.
        prompt_template: Text around `{prompt}`.
        require_prompt: Whether a row without a prompt is an error. If not, its prompt is "".
        choices_column: The column of multiple-choice options, if it has no usual name, or "none".
        answer_form: How gold answers name an option: "letter", "text", "index_from_0" or "index_from_1".
        unanswered: "drop" leaves out the rows that lack a gold answer, which are otherwise an error.
        last_turn: "continue" or "drop", for an assistant's turn at the end of a prompt that may or may not solve it.
        map: A function, or `file.py:function`, that turns a stored row into one with the usual columns.
    """
    columns = Columns(
        prompt_column=prompt_column,
        answer_column=answer_column,
        image_column=image_column,
        choices_column=choices_column,
        answer_form=answer_form,
        unanswered=unanswered,
        last_turn=last_turn,
        map=map,
        require_prompt=require_prompt,
    )
    loaded = load_sources(sources, split, columns, system_prompt, prompt_template)
    return concatenate([source.problems for source in loaded])


def load_sources(
    specs: Spec | Sequence[Spec], purpose: str, columns: Columns, system_prompt: str | None, template: str | None
) -> list[Source]:
    """Load each source, with its own settings in place of the run's. `purpose` is "train" or "val"."""
    if purpose not in ("train", "val"):
        raise RLReasonError(f"split is 'train' or 'val', not {purpose!r}; name others as {{path: ..., split: ...}}.")
    sources = []
    settings = []
    for spec, own in map(split_settings, specs if isinstance(specs, list | tuple) else [specs]):
        if own.system_prompt is None:
            own.system_prompt = system_prompt
        if own.prompt_template is None:
            own.prompt_template = template
        if own.prompt_template and "{prompt}" not in own.prompt_template:
            raise RLReasonError("prompt_template must contain {prompt}, where each row's prompt goes.")
        in_template = columns_in(own.prompt_template or "")
        sources.append(_load(spec, purpose, replace(columns, in_template=in_template)))
        settings.append(own)
    if not sources:
        raise RLReasonError("The list of data sources is empty; name a file or a task.")
    is_mix = len(sources) > 1 or _mixes_data_sets(sources[0])
    names = short_names([source.name for source in sources])
    for source, own, name in zip(sources, settings, names, strict=True):
        _apply_settings(source, own, name if is_mix else "")
    return sources


def _mixes_data_sets(source: Source) -> bool:
    return not source.generated and len(set(map(stated_source, source.problems))) > 1


def _apply_settings(source: Source, own: OwnSettings, name_in_mix: str) -> None:
    """Give a source's problems its name, rewards, answer marker, system prompt and template."""
    mark = functools.partial(_marked, own, name_in_mix)
    if not source.generated:
        source.problems = [mark(problem) for problem in source.problems]
    elif name_in_mix or own.name or own.rewards or own.answer_marker:
        source.problems = _lazily(mark, source.problems)
    if own.system_prompt or own.prompt_template:
        system_prompt = own.system_prompt or None
        instruct = functools.partial(with_instructions, system_prompt=system_prompt, template=own.prompt_template)
        source.problems = _lazily(instruct, source.problems)


def _marked(own: OwnSettings, name_in_mix: str, problem: Problem) -> Problem:
    problem.source = own.name or (name_in_mix and (stated_source(problem) or name_in_mix))
    problem.rewards = own.rewards
    problem.answer_marker = own.answer_marker
    return problem


def _lazily(change: Callable[[Problem], Problem], problems: Sequence[Problem]) -> Sequence[Problem]:
    return LazyProblems(functools.partial(_changed, change, problems), range(len(problems)))


def _changed(change: Callable[[Problem], Problem], problems: Sequence[Problem], index: int) -> Problem:
    return change(problems[index])


def _load(spec: Any, purpose: str, columns: Columns) -> Source:
    if hasattr(spec, "with_format") and hasattr(spec, "iter"):  # a datasets.Dataset, told without importing it
        name = f"the {purpose} data set"
        problems, checksum = read_problems([Table(name, Path.cwd(), dataset_rows(spec))], columns)
        return Source(name, problems, None, generated=False, checksum=checksum)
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
        task = generate_problems(name, **{"split": purpose, **options})
        first = repr([(problem.prompt, problem.columns.get("question")) for problem in task[:2]])
        return Source(name, task, weight, generated=True, checksum=zlib.crc32(first.encode()))
    if options.keys() & {"prompt", "messages", "question", "problem"}:
        raise RLReasonError("A data source needs 'path' or 'task'. To pass rows, use datasets.Dataset.from_list(rows).")
    for key in spec:
        if key not in SOURCE_KEYS:
            hint = suggestion(str(key), [*SOURCE_KEYS, *OWN_KEYS])
            raise RLReasonError(f"A data source has no setting {key!r}. {hint}")
    if "task" in options or "path" not in options:
        raise RLReasonError(f"The data source {dict(spec)} needs either 'path' or 'task'.")
    if not isinstance(options["path"], str | os.PathLike):
        raise RLReasonError(f"'path' is one name or glob, not {options['path']!r}; list several sources instead.")
    text: dict[str, Any] = {key: value if callable(value) else str(value) for key, value in options.items()}
    columns = replace(columns, **{key: text[key] for key in COLUMN_SETTINGS if key in text})
    tables = _tables(text["path"], text.get("subset"), text.get("split"), purpose, columns)
    problems, checksum = read_problems(tables, columns)
    return Source(text["path"], problems, weight, generated=False, checksum=checksum)


def _tables(name: str, subset: str | None, split: str | None, purpose: str, columns: Columns) -> list[Table]:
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
        return [Table(name, path, found)]
    return [Table(str(file), file.parent, read_rows(file, columns.headers, bool(columns.map))) for file in found]


def _is_hub_id(name: str) -> bool:
    """Tell whether `owner/name` is unlike a mistyped path: no such folder is here, and it has no file ending."""
    path = Path(name)
    has_ending = is_readable(path) or path.suffix[1:].isalpha()
    return bool(_HUB_ID.fullmatch(name)) and not path.parent.exists() and not has_ending


def _no_such_file(path: Path) -> RLReasonError:
    neighbours = sorted(file.name for file in path.parent.glob("*") if is_readable(file))
    hint = suggestion(path.name, [*neighbours, *TASK_NAMES])
    if not hint.startswith("Did you mean"):
        hint = f"Paths are relative to {Path.cwd()}, and a hub data set is written owner/name."
    return RLReasonError(f"{path}: no such file, folder or task. {hint}")
