"""The rows of one source as problems. Some things, such as the base of an index, only all the rows together tell."""

import functools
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

_BREAKS_OFF = (" ", "{", "<think>", "<think>\n")
_COUNT = "\0"  # stands for the number of rows in a note, which may also quote a column's name
_OR_DROP = "or leave such rows out with --data.unanswered drop."


class Table(NamedTuple):
    """A file or a data set."""

    name: str
    folder: Path  # where the paths of its images start
    rows: Rows


class _NoGold(RLReasonError):
    """A fault for which the setting `unanswered` may drop the row."""


class _Notes:
    """One warning for each kind of doubt in a source, with its number of rows and the first of them."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, text: str, origin: str) -> None:
        self._counts[text] += 1
        self._first.setdefault(text, origin)

    def warn(self, rows: int) -> None:
        for text, count in self._counts.items():
            warnings.warn(f"{self._first[text]}: {text.replace(_COUNT, f'{count} of {rows} rows', 1)}", stacklevel=1)


def read_problems(tables: Sequence[Table], columns: Columns) -> tuple[list[Problem], int]:
    """The problems of one source, and a checksum of its rows."""
    # Pictures are held in any case, and a number in a stored struct would lose its spelling.
    structs = [head_of(name) for name in ("reward_model.", columns.answer_column or "") if "." in name]
    store, notes = CellStore({*IMAGES, head_of(columns.image_column or "image"), *structs}), _Notes()
    readers, checksum = [], 0
    for table in tables:
        rows = []
        for origin, row in mapped_rows(table.name, table.rows, columns.map):
            checksum = zlib.crc32(repr(row).encode(), checksum)
            rows.append((origin, store.lighten(row)))
        if rows:
            readers.append(_TableReader(rows, table.folder, columns, notes))
    require(readers, f"data.map left no row of {tables[0].name}; let it keep some, or name another source.")
    form = columns.answer_form or gold_answers.choose_form(
        each for reader in readers for each in reader.chosen_answers()
    )
    problems = [problem for reader in readers for problem in reader.problems(form)]
    require(problems, f"{readers[0].rows[0][0]}: no row has a usable gold answer; name them with answer_column.")
    notes.warn(sum(len(reader.rows) for reader in readers))
    return problems, checksum


class _TableReader:
    def __init__(self, rows: list[tuple[str, Row]], folder: Path, columns: Columns, notes: _Notes) -> None:
        self.rows, self._folder, self._columns, self._notes = rows, folder, columns, notes
        keys = tuple({key for _, row in rows for key in row})
        self._heads = set(map(column_key, keys))
        self._prompts, self._images, self._choices = map(self._filled_first, (PROMPTS, IMAGES, CHOICES))
        instructed = not columns.prompt_column and self._prompts[:1] in (("instruction",), ("input",))
        self._answers = self._filled_first((*ANSWERS, "output") if instructed else ANSWERS)
        self._chosen_answers = self._filled_first(CHOSEN_ANSWERS)
        # Most tables have none of these, and are read in half the time if no row is searched for them.
        self._has_options = bool(columns.choices_column or self._choices or option_columns(keys))
        self._has_context = not self._heads.isdisjoint([*context.PASSAGES, *context.SYSTEM_PROMPTS])
        prompt = self._prompts[0] if len(self._prompts) == 1 else ""
        self._has_suspects = any(name != prompt for _, name, _ in context.suspects(keys))
        self._left_out: dict[str, str] = {}  # each column that the model is not shown, and its first such row

    def _filled_first(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """The names in the table. A column that is empty throughout, as merged data sets have, yields to the others."""

        def cells(name: str) -> Iterator[tuple[str, Any]]:
            return filter(None, (lookup(row, (name,)) for _, row in self.rows))

        present = [name for name in names if {name, head_of(name)} & self._heads and any(cells(name))]
        return tuple(sorted(present, key=lambda name: all(is_blank(value) for _, value in cells(name))))

    def chosen_answers(self) -> Iterator[tuple[str, Options, str]]:
        for origin, row in self.rows if self._has_options else []:
            options, names = self._options(row, origin)
            if options and not self._in_template(names):
                found = find(row, self._columns.answer_column, self._chosen_answers, "answer_column", origin)
                if found and (gold := read_gold(found[1])):
                    yield gold, options, origin

    def problems(self, form: str) -> list[Problem]:
        problems, answered = [], False
        for origin, row in self.rows:
            try:
                problem = problem_from_record(row, origin) or self._problem(row, origin, form)
            except _NoGold as fault:
                self._drop(origin, fault)
            else:
                problems.append(problem)
                answered |= problem.answer is not None and problem.checker is None
        if self._left_out:
            self._notes.add(
                f"the model is not shown {', '.join(f'{key!r:.60}' for key in self._left_out)}. Name each column that "
                "belongs to the question in --data.prompt_template, or for pictures in --data.image_column. If none "
                "does, name the whole prompt with --data.prompt_column, or remove them with --data.map.",
                next(iter(self._left_out.values())),
            )
        return [problem for problem in problems if not answered or self._is_answered(problem)]

    def _is_answered(self, problem: Problem) -> bool:
        if problem.answer is None and problem.checker is None:
            fault = f"{problem.origin}: the gold answer is missing, though other rows have one; add it, {_OR_DROP}"
            self._drop(problem.origin, _NoGold(fault))
            return False
        return True

    def _drop(self, origin: str, fault: _NoGold) -> None:
        if self._columns.unanswered != "drop":
            raise RLReasonError(str(fault)) from None
        self._notes.add(f"Dropped {_COUNT}, which have no usable gold answer. This is the first.", origin)

    def _problem(self, row: Row, origin: str, form: str) -> Problem:
        columns, problem = self._columns, Problem("", columns=row, origin=origin)
        if found := find(row, columns.image_column, self._images, "image_column", origin):
            problem.images = lazy_images(found[1], self._folder, f"{origin}, field '{found[0]}'")
        name, replies = self._read_prompt(problem)
        options, option_names = self._options(row, origin) if self._has_options else (None, [])
        answer_name = self._read_answer(problem, self._chosen_answers if options else self._answers, replies)
        if options:
            self._offer(problem, options, form, self._in_template(option_names))
        elif problem.answer and columns.choices_column != "none":
            _take_listed_options(problem)
        if replies and column_key(name) not in CONVERSATIONS:
            self._continue(problem, replies, name)
        if columns.require_prompt and self._has_suspects:
            self._note_left_out(problem, [name, answer_name, *option_names])
        return problem

    def _read_prompt(self, problem: Problem) -> tuple[str, list[Message]]:
        """Gives the column's name, and the assistant's turns at its end."""
        row, origin, columns = problem.columns, problem.origin, self._columns
        found = find(row, columns.prompt_column, self._prompts, "prompt_column", origin)
        if not found and columns.require_prompt:
            raise no_column(row, "no prompt column", "prompt_column", origin)
        if not found or (not columns.require_prompt and is_blank(found[1])):
            return "", []
        name, value = found
        if problem.images and is_blank(value):
            self._notes.add(f"in {_COUNT} the prompt is only a picture, as the field {name!r} is empty.", origin)
            return name, []
        problem.prompt, replies = read_prompt(value, f"{origin}, field '{name}'", len(problem.images))
        if self._has_context and not columns.prompt_column:  # a column that the user named is the whole prompt
            if isinstance(problem.prompt, str) and name in context.BARE_QUESTIONS:
                problem.prompt = context.with_passages(problem.prompt, name, row, columns.in_template)
            system = lookup(row, context.SYSTEM_PROMPTS)
            is_free = system and system[0] not in columns.in_template and problem.messages[0]["role"] != "system"
            if system and is_free and isinstance(system[1], str) and system[1].strip():
                problem.system_prompt = system[1]
        return name, replies

    def _in_template(self, names: Sequence[str]) -> bool:
        return not self._columns.in_template.isdisjoint(names)

    def _options(self, row: Row, origin: str) -> tuple[Options | None, Sequence[str]]:
        """The row's options, and the folded names of the columns that they use up."""
        named = self._columns.choices_column
        if named == "none":
            return None, CHOICES
        options, names = None, []
        if found := find(row, named, self._choices, "choices_column", origin):
            options, names = read_options(found[1]), [head_of(found[0])]
            if named and not options and not is_blank(found[1]):
                raise RLReasonError(f"{origin}, field '{named}': these are no options; give two or more in a list.")
        elif (keys := option_columns(tuple(row))) and (column_key(keys[0]) != "a" or self._letters_hold_options):
            options, names = read_options([row[key] for key in keys]), list(map(column_key, keys))
        if options and len(options.texts) > len(LETTERS):
            if self._in_template(names):
                return None, names
            raise RLReasonError(
                f"{origin}: {len(options.texts)} options are more than the {len(LETTERS)} letters; "
                "show them with --data.prompt_template, or set --data.choices_column none."
            )
        return options, names if options else []

    @functools.cached_property
    def _letters_hold_options(self) -> bool:
        """Columns a and b may as well be operands. Options are named by a gold answer, or are words in A to C."""
        for origin, row in self.rows:
            keys = option_columns(tuple(row))
            if options := read_options([row[key] for key in keys]):
                found = find(row, self._columns.answer_column, self._chosen_answers, "answer_column", origin)
                if found and gold_answers.place_of(read_gold(found[1]), options, "letter") is not None:
                    return True
                if len(keys) > 2 and keys[0].isupper() and any(map(str.isalpha, "".join(options.texts))):
                    return True
        return False

    def _read_answer(self, problem: Problem, usual: tuple[str, ...], replies: list[Message]) -> str:
        """Gives the column's name."""
        row, origin = problem.columns, problem.origin
        if not (found := find(row, self._columns.answer_column, usual, "answer_column", origin)):
            problem.answer = (marked_answer(message_text(replies[-1])) if replies else None) or None
            return ""
        name, value = found
        if not (gold := read_gold(value)):
            if lookup(row, ("reward_model.style",)) == ("reward_model.style", "model"):  # verl: a model judges it
                return name
            raise _NoGold(f"{origin}, field '{name}': the gold answer is empty; fill it in, {_OR_DROP}")
        problem.answer, problem.checker = gold, countdown_checker(value)
        holder = value if isinstance(value, dict) else row if name == "target" else None
        if problem.checker:
            self._notes.add(
                f"the target is no answer, so {_COUNT} are scored as Countdown, by the reward 'quality' and not by "
                "'correct': an expression must reach the target with each number once.",
                origin,
            )
        elif lookup(holder, ("numbers", "nums")) and gold in re.findall(r"\d+", whole_text(problem.prompt)):
            self._notes.add(
                f"in {_COUNT} the target is in the question, so it may be no answer, yet repeating it earns "
                "'correct'. Name the answers with answer_column, or score with a reward of your own.",
                origin,
            )
        return name

    def _offer(self, problem: Problem, options: Options, form: str, in_template: bool) -> None:
        """Put the options into the prompt, and make the gold answer a letter."""
        gold, texts = problem.answer, options.texts
        chosen = gold_answers.chosen_place(gold, options, form) if gold else None
        if in_template:  # the user shows them in a way of their own, and the gold answer is as they want it
            if gold and chosen and gold == LETTERS[chosen[0]]:
                problem.choices = texts
            return
        order = order_shown(question_of(problem.prompt), texts)
        if order is None:
            problem.prompt = with_question(problem.prompt, lambda question: with_options(question, texts))
        order = order or list(range(len(texts)))
        if gold and chosen:
            place, form = chosen
            shown = [texts[index] for index in order]
            problem.answer = LETTERS[place if form == "letter" else shown.index(texts[place])]
        elif gold and gold_answers.names_several(gold, options):
            self._notes.add(
                f"in {_COUNT} the gold answer names several options, and is compared as text.", problem.origin
            )
            return
        elif gold:
            raise _NoGold(
                f"{problem.origin}: the gold answer {gold!r:.40} names none of the {len(texts)} options; mend it, "
                f"set --data.choices_column none if this is no multiple choice, {_OR_DROP}"
            )
        problem.choices = tuple(texts[index] for index in order)

    def _continue(self, problem: Problem, replies: list[Message], name: str) -> None:
        """Give the prompt back its last turn, if that only begins the reply."""
        assert isinstance(problem.prompt, list)
        reply, golds = message_text(replies[-1]), [problem.answer] if problem.answer else []
        if problem.answer and problem.choices:
            golds.append(problem.choices[LETTERS.index(problem.answer)])
        if self._columns.last_turn == "drop" or (len(replies) == 1 and not reply.strip()):
            return
        is_beginning = reply.endswith(_BREAKS_OFF) and not any(gold.casefold() in reply.casefold() for gold in golds)
        if len(replies) > 1 or marked_answer(reply):
            self._notes.add(
                f"Assistant turns at the end of '{name}' are left out of the prompts in {_COUNT}, as worked solutions.",
                problem.origin,
            )
        elif is_beginning or self._columns.last_turn == "continue":
            problem.prompt = problem.prompt + replies
        else:
            raise RLReasonError(
                f"{problem.origin}, field '{name}': the last turn, {reply!r:.40}, is the assistant's. Set "
                "--data.last_turn continue if such turns begin the reply, or --data.last_turn drop if they solve it."
            )

    def _note_left_out(self, problem: Problem, used: list[str]) -> None:
        columns = self._columns
        placed = {*columns.in_template, *map(head_of, used), *IMAGES, head_of(columns.image_column or "")}
        is_whole = bool(columns.prompt_column) or not isinstance(problem.prompt, str)
        for key in context.left_out(problem, placed, is_whole):
            self._left_out.setdefault(key, problem.origin)


def _take_listed_options(problem: Problem) -> None:
    """A question that lists its own options is multiple choice if the gold answer is one of their letters."""
    if letter := re.fullmatch(r"\(?([A-Z])\)?", problem.answer or ""):
        listed = listed_options(question_of(problem.prompt))
        if LETTERS.index(letter[1]) < len(listed):
            problem.answer, problem.choices = letter[1], listed
