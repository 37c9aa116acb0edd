"""The rows of one source as problems. Some things, such as the base of an index, only all the rows together tell."""

import functools
import itertools
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from rlreason.data.read import context, gold_answers
from rlreason.data.read.columns import (
    ANSWERS,
    CHOICES,
    CHOSEN_ANSWERS,
    CONVERSATIONS,
    IMAGES,
    PROMPTS,
    Cell,
    Columns,
    find,
    head_of,
    lookup,
    no_column,
)
from rlreason.data.read.countdown import countdown_checker
from rlreason.data.read.files import Row, Rows, column_key, is_blank
from rlreason.data.read.gold_answers import marked_answer, read_gold
from rlreason.data.read.images import lazy_images
from rlreason.data.read.mapping import mapped_rows
from rlreason.data.read.options import Options, listed_options, option_columns, order_shown, read_options, with_options
from rlreason.data.read.prompts import question_of, read_prompt, whole_text, with_question
from rlreason.data.read.storage import CellStore
from rlreason.errors import RLReasonError, require
from rlreason.problem import Message, Problem, message_text
from rlreason.tasks import problem_from_record

_UNFINISHED_ENDINGS = (" ", "{", "<think>", "<think>\n")
_COUNT = "\0"  # stands for the number of rows in a warning, which may also quote a column's name
_OR_DROP = "or leave such rows out with --data.unanswered drop."


class Table(NamedTuple):
    """A file or a data set."""

    name: str
    folder: Path  # where the paths of its images start
    rows: Rows


class _NoGold(RLReasonError):
    """A fault for which the setting `unanswered` may drop the row."""


class _Warnings:
    """Gives each warning once for a source, with its number of rows and the first of them."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_origins: dict[str, str] = {}

    def add(self, text: str, origin: str) -> None:
        self._counts[text] += 1
        self._first_origins.setdefault(text, origin)

    def emit(self, total_rows: int) -> None:
        for text, count in self._counts.items():
            message = text.replace(_COUNT, f"{count} of {total_rows} rows", 1)
            warnings.warn(f"{self._first_origins[text]}: {message}", stacklevel=1)


def read_problems(tables: Sequence[Table], columns: Columns) -> tuple[list[Problem], int]:
    """Return the problems of one source, and a checksum of its rows as any map has left them."""
    store = CellStore(_kept_in_memory(columns))
    source_warnings = _Warnings()
    readers = []
    checksum = 0
    for table in tables:
        rows = []
        for origin, row in mapped_rows(table.name, table.rows, columns.map):
            checksum = zlib.crc32(repr(row).encode(), checksum)
            rows.append((origin, store.offload(row)))
        if rows:
            readers.append(_TableReader(rows, table.folder, columns, source_warnings))
    require(readers, f"data.map left no row of {tables[0].name}; let it keep some, or name another source.")

    chosen_answers = itertools.chain.from_iterable(reader.chosen_answers() for reader in readers)
    form = columns.answer_form or gold_answers.choose_form(chosen_answers)
    problems = [problem for reader in readers for problem in reader.problems(form)]
    first_origin, _ = readers[0].rows[0]
    require(problems, f"{first_origin}: no row has a usable gold answer; name them with answer_column.")
    source_warnings.emit(sum(len(reader.rows) for reader in readers))
    return problems, checksum


def _kept_in_memory(columns: Columns) -> set[str]:
    """Name the columns of pictures, and the structs in which a stored gold answer such as 1.50 would become 1.5."""
    names = {*IMAGES, "reward_model"}
    if columns.image_column:
        names.add(head_of(columns.image_column))
    if columns.answer_column and "." in columns.answer_column:
        names.add(head_of(columns.answer_column))
    return names


class _TableReader:
    """Turns the rows of one table, each with its origin, into problems."""

    def __init__(self, rows: list[tuple[str, Row]], folder: Path, columns: Columns, source_warnings: _Warnings) -> None:
        self.rows = rows
        self._folder = folder
        self._columns = columns
        self._warnings = source_warnings
        self._not_shown: dict[str, str] = {}  # each column that the model is not shown, and its first such row

        keys = tuple({key for _, row in rows for key in row})
        self._names = set(map(column_key, keys))
        self._prompt_names = self._names_in_table(PROMPTS)
        self._image_names = self._names_in_table(IMAGES)
        self._choices_names = self._names_in_table(CHOICES)
        is_alpaca = not columns.prompt_column and self._prompt_names[:1] in (("instruction",), ("input",))
        self._answer_names = self._names_in_table((*ANSWERS, "output") if is_alpaca else ANSWERS)
        self._chosen_answer_names = self._names_in_table(CHOSEN_ANSWERS)

        # Most tables have none of these, and are read in half the time if no row is searched for them.
        self._has_options = bool(columns.choices_column or self._choices_names or option_columns(keys))
        self._has_context = not self._names.isdisjoint([*context.PASSAGES, *context.SYSTEM_PROMPTS])
        self._has_other_columns = any((each.name,) != self._prompt_names for each in context.candidates(keys))

    def _names_in_table(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Return those of the names that the table has. A column that is empty throughout comes last."""

        def cells(name: str) -> Iterator[Cell]:
            return filter(None, (lookup(row, (name,)) for _, row in self.rows))

        def is_empty(name: str) -> bool:
            return all(is_blank(cell.value) for cell in cells(name))

        present = [name for name in names if {name, head_of(name)} & self._names and any(cells(name))]
        return tuple(sorted(present, key=is_empty))

    def chosen_answers(self) -> Iterator[tuple[str, Options, str]]:
        """Yield the gold answer, the options and the origin of each multiple-choice row."""
        if not self._has_options:
            return
        for origin, row in self.rows:
            options, names = self._read_options(row, origin)
            if not options or self._in_template(names):
                continue
            gold = self._chosen_answer(row, origin)
            if gold:
                yield gold, options, origin

    def _chosen_answer(self, row: Row, origin: str) -> str:
        cell = find(row, self._columns.answer_column, self._chosen_answer_names, "answer_column", origin)
        return read_gold(cell.value) if cell else ""

    def problems(self, form: str) -> list[Problem]:
        """Read all the rows. `form` says how gold answers name options."""
        problems = []
        for origin, row in self.rows:
            try:
                problems.append(problem_from_record(row, origin) or self._problem(row, origin, form))
            except _NoGold as fault:
                self._drop_or_refuse(origin, str(fault))
        self._warn_of_columns_not_shown()
        if any(problem.answer is not None and problem.checker is None for problem in problems):
            return self._answered(problems)
        return problems

    def _answered(self, problems: list[Problem]) -> list[Problem]:
        answered = []
        for problem in problems:
            if problem.answer is None and problem.checker is None:
                fault = f"{problem.origin}: the gold answer is missing, though other rows have one; add it, {_OR_DROP}"
                self._drop_or_refuse(problem.origin, fault)
            else:
                answered.append(problem)
        return answered

    def _drop_or_refuse(self, origin: str, fault: str) -> None:
        if self._columns.unanswered != "drop":
            raise RLReasonError(fault) from None
        self._warnings.add(f"Dropped {_COUNT}, which have no usable gold answer. This is the first.", origin)

    def _problem(self, row: Row, origin: str, form: str) -> Problem:
        columns = self._columns
        problem = Problem("", columns=row, origin=origin)
        images = find(row, columns.image_column, self._image_names, "image_column", origin)
        if images:
            problem.images = lazy_images(images.value, self._folder, f"{origin}, field '{images.name}'")
        prompt_name, replies = self._read_prompt(problem)
        options, option_names = self._read_options(row, origin) if self._has_options else (None, [])
        answer_name = self._read_answer(problem, self._chosen_answer_names if options else self._answer_names, replies)
        if options:
            self._add_options(problem, options, form, self._in_template(option_names))
        elif problem.answer and columns.choices_column != "none":
            _take_listed_options(problem)
        if replies and column_key(prompt_name) not in CONVERSATIONS:
            self._keep_begun_reply(problem, replies, prompt_name)
        if columns.require_prompt and self._has_other_columns:
            self._find_columns_not_shown(problem, [prompt_name, answer_name, *option_names])
        return problem

    def _read_prompt(self, problem: Problem) -> tuple[str, list[Message]]:
        """Set the prompt. Return its column's name, and the assistant's turns that were cut from its end."""
        columns = self._columns
        origin = problem.origin
        cell = find(problem.columns, columns.prompt_column, self._prompt_names, "prompt_column", origin)
        if not cell and columns.require_prompt:
            raise no_column(problem.columns, "no prompt column", "prompt_column", origin)
        if not cell or (not columns.require_prompt and is_blank(cell.value)):
            return "", []
        if problem.images and is_blank(cell.value):
            text = f"in {_COUNT} the prompt is only a picture, as the field {cell.name!r} is empty."
            self._warnings.add(text, origin)
            return cell.name, []
        problem.prompt, replies = read_prompt(cell.value, f"{origin}, field '{cell.name}'", len(problem.images))
        if self._has_context and not columns.prompt_column:  # a column that the user named is the whole prompt
            context.add_context(problem, cell.name, columns.in_template)
        return cell.name, replies

    def _in_template(self, names: Sequence[str]) -> bool:
        return not self._columns.in_template.isdisjoint(names)

    def _read_options(self, row: Row, origin: str) -> tuple[Options | None, Sequence[str]]:
        """Return the row's options, and the normalised names of the columns that they use up."""
        named = self._columns.choices_column
        if named == "none":
            return None, CHOICES
        cell = find(row, named, self._choices_names, "choices_column", origin)
        if cell:
            options = read_options(cell.value)
            names = [head_of(cell.name)]
            if named and not options and not is_blank(cell.value):
                raise RLReasonError(f"{origin}, field '{named}': these are no options; give two or more in a list.")
        else:
            keys = option_columns(tuple(row))
            names = list(map(column_key, keys))
            if not keys or (names[0] == "a" and not self._letter_columns_hold_options):
                return None, []
            options = read_options([row[key] for key in keys])
        if not options:
            return None, []
        if len(options.texts) <= len(LETTERS):
            return options, names
        if self._in_template(names):
            return None, names
        raise RLReasonError(
            f"{origin}: {len(options.texts)} options are more than the {len(LETTERS)} letters; "
            "show them with --data.prompt_template, or set --data.choices_column none."
        )

    @functools.cached_property
    def _letter_columns_hold_options(self) -> bool:
        """Tell options from operands a and b: a gold answer names one by its letter, or A to C hold words."""
        for origin, row in self.rows:
            keys = option_columns(tuple(row))
            options = read_options([row[key] for key in keys])
            if not options:
                continue
            if gold_answers.option_index(self._chosen_answer(row, origin), options, "letter") is not None:
                return True
            if len(keys) > 2 and keys[0].isupper() and any(map(str.isalpha, "".join(options.texts))):
                return True
        return False

    def _read_answer(self, problem: Problem, usual_names: tuple[str, ...], replies: list[Message]) -> str:
        """Set the gold answer, and return its column's name."""
        row = problem.columns
        cell = find(row, self._columns.answer_column, usual_names, "answer_column", problem.origin)
        if not cell:
            if replies:
                problem.answer = marked_answer(message_text(replies[-1])) or None
            return ""
        gold = read_gold(cell.value)
        if gold:
            problem.answer = gold
            problem.checker = countdown_checker(cell.value)
            self._warn_of_target(problem, cell)
        elif not _is_judged_by_model(row):
            raise _NoGold(f"{problem.origin}, field '{cell.name}': the gold answer is empty; fill it in, {_OR_DROP}")
        return cell.name

    def _warn_of_target(self, problem: Problem, cell: Cell) -> None:
        """Warn if the gold answer is a target that the question gives, with numbers from which to reach it."""
        siblings: Any = cell.value
        if cell.name == "target" and not isinstance(siblings, dict):
            siblings = problem.columns
        if problem.checker:
            self._warnings.add(
                f"the target is no answer, so {_COUNT} are scored as Countdown, by the reward 'quality' and not by "
                "'correct': an expression must reach the target with each number once.",
                problem.origin,
            )
        elif lookup(siblings, ("numbers", "nums")) and problem.answer in re.findall(r"\d+", whole_text(problem.prompt)):
            self._warnings.add(
                f"in {_COUNT} the target is in the question, so it may be no answer, yet repeating it earns "
                "'correct'. Name the answers with answer_column, or score with a reward of your own.",
                problem.origin,
            )

    def _add_options(self, problem: Problem, options: Options, form: str, in_template: bool) -> None:
        """Put the options into the prompt, and make the gold answer a letter."""
        gold = problem.answer
        texts = options.texts
        chosen = gold_answers.chosen_option(gold, options, form) if gold else None
        if in_template:  # the user shows them in a way of their own, and the gold answer is as they want it
            if chosen and gold == LETTERS[chosen.place]:
                problem.choices = texts
            return
        order = order_shown(question_of(problem.prompt), texts)
        if order is None:
            problem.prompt = with_question(problem.prompt, lambda question: with_options(question, texts))
            shown = texts
        else:
            shown = tuple(texts[index] for index in order)
        if chosen:
            place = chosen.place if chosen.form == "letter" else shown.index(texts[chosen.place])
            problem.answer = LETTERS[place]
        elif gold and gold_answers.names_several(gold, options):
            text = f"in {_COUNT} the gold answer names several options, and is compared as text."
            self._warnings.add(text, problem.origin)
            return
        elif gold:
            raise _NoGold(
                f"{problem.origin}: the gold answer {gold!r:.40} names none of the {len(texts)} options; mend it, "
                f"set --data.choices_column none if this is no multiple choice, {_OR_DROP}"
            )
        problem.choices = shown

    def _keep_begun_reply(self, problem: Problem, replies: list[Message], name: str) -> None:
        """Give the prompt back its last turn, if that only begins the reply."""
        assert isinstance(problem.prompt, list)
        setting = self._columns.last_turn
        reply = message_text(replies[-1])
        if setting == "drop" or (len(replies) == 1 and not reply.strip()):
            return
        if len(replies) > 1 or marked_answer(reply):
            self._warnings.add(
                f"Assistant turns at the end of '{name}' are left out of the prompts in {_COUNT}, as worked solutions.",
                problem.origin,
            )
        elif setting == "continue" or (reply.endswith(_UNFINISHED_ENDINGS) and not _holds_gold(reply, problem)):
            problem.prompt = problem.prompt + replies
        else:
            raise RLReasonError(
                f"{problem.origin}, field '{name}': the last turn, {reply!r:.40}, is the assistant's. Set "
                "--data.last_turn continue if such turns begin the reply, or --data.last_turn drop if they solve it."
            )

    def _find_columns_not_shown(self, problem: Problem, names_read: list[str]) -> None:
        columns = self._columns
        used = {*columns.in_template, *map(head_of, names_read), *IMAGES, head_of(columns.image_column or "")}
        prompt_is_whole = bool(columns.prompt_column) or not isinstance(problem.prompt, str)
        for key in context.columns_not_shown(problem, used, prompt_is_whole):
            self._not_shown.setdefault(key, problem.origin)

    def _warn_of_columns_not_shown(self) -> None:
        if not self._not_shown:
            return
        names = ", ".join(f"{key!r:.60}" for key in self._not_shown)
        first_origin = next(iter(self._not_shown.values()))
        self._warnings.add(
            f"the model is not shown {names}. Name each column that belongs to the question in "
            "--data.prompt_template, or for pictures in --data.image_column. If none does, name the whole prompt "
            "with --data.prompt_column, or remove them with --data.map.",
            first_origin,
        )


def _is_judged_by_model(row: Row) -> bool:
    """Tell whether verl's layout leaves the row to a reward model, so that it needs no gold answer."""
    style = lookup(row, ("reward_model.style",))
    return style is not None and style.value == "model"


def _holds_gold(text: str, problem: Problem) -> bool:
    """Tell whether the text holds the gold answer or, in multiple choice, the right option."""
    if not problem.answer:
        return False
    golds = [problem.answer]
    if problem.choices:
        golds.append(problem.choices[LETTERS.index(problem.answer)])
    return any(gold.casefold() in text.casefold() for gold in golds)


def _take_listed_options(problem: Problem) -> None:
    """Make a question that lists its own options multiple choice, if the gold answer is one of their letters."""
    letter = re.fullmatch(r"\(?([A-Z])\)?", problem.answer or "")
    if not letter:
        return
    listed = listed_options(question_of(problem.prompt))
    if LETTERS.index(letter[1]) < len(listed):
        problem.answer = letter[1]
        problem.choices = listed
