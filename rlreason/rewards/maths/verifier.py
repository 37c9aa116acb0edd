"""Comparing answers with gold answers: in this process where that is exact, otherwise in worker processes."""

from __future__ import annotations

import json
import os
import queue
import re
import signal
import subprocess
import sys
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

from rlreason.errors import RLReasonError
from rlreason.rewards.answers import LONGEST_MATHS, answer_key, fold, plain_number, tidy
from rlreason.rewards.maths.chosen_letter import Choice, chosen_option, labelled_choice, names_a_letter, without_letter
from rlreason.rewards.maths.notation import as_text, respell, squeezed, words

_WORKERS = min(4, os.cpu_count() or 1)
_Pair = tuple[str, str]


class Case(NamedTuple):
    """A tidied gold answer and answer, with the options if the question is multiple choice."""

    gold: str
    answer: str
    options: tuple[str, ...] = ()


@dataclass(frozen=True)
class Comparison:
    correct: bool
    key: str
    gold_is_text: bool = False
    timed_out: bool = False


class Verifier:
    """Compares answers with gold answers. Threads may share it."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._workers = [_Worker(timeout) for _ in range(_WORKERS)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def __reduce__(self) -> tuple[type[Verifier], tuple[float]]:
        return Verifier, (self._timeout,)

    def start(self) -> None:
        """Let the workers load in the background."""
        for worker in self._workers:
            worker.start()

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def compare(self, cases: Iterable[Case]) -> dict[Case, Comparison]:
        """Compare each distinct case once."""
        plans = {case: _compare_letters(case) for case in dict.fromkeys(cases)}
        values = self._compare_values(pair for _, pair in plans.values() if pair)
        results = {case: by_letter for case, (by_letter, _) in plans.items() if by_letter}
        for case, (by_letter, pair) in plans.items():
            if pair and not by_letter:
                results[case] = values[pair]
            elif pair and (not values[pair].correct or self._fits_another_option(case, pair)):
                # A letter with a text that is not its own chooses nothing.
                results[case] = Comparison(False, answer_key(case.answer), timed_out=values[pair].timed_out)
        return results

    def _fits_another_option(self, case: Case, pair: _Pair) -> bool:
        """Return whether a value that came without a letter equals more than one option."""
        if not case.options or pair[1] != case.answer:
            return False
        pairs = [(tidy(text), case.answer) for text in case.options]
        found = self._compare_values(pairs)
        return sum(found[each].correct for each in pairs) > 1

    def _compare_values(self, pairs: Iterable[_Pair]) -> dict[_Pair, Comparison]:
        quick = {pair: _compare_here(*pair) for pair in pairs}
        results = {pair: result for pair, result in quick.items() if result}
        if hard := [pair for pair in quick if pair not in results]:
            with ThreadPoolExecutor(_WORKERS) as threads:
                results.update(zip(hard, threads.map(self._compare_in_worker, hard), strict=True))
        return results

    def _compare_in_worker(self, pair: _Pair) -> Comparison:
        gold, answer = pair
        worker = self._idle.get()
        try:
            reply = worker.ask(_as_latex(gold), _as_latex(answer))
        finally:
            self._idle.put(worker)
        same_text = squeezed(gold) == squeezed(answer)
        if reply is None:
            return Comparison(same_text, answer_key(answer), gold_is_text=same_text, timed_out=not same_text)
        correct, key, gold_is_maths = reply
        correct = correct or same_text or (not gold_is_maths and as_text(respell(gold)) == as_text(respell(answer)))
        return Comparison(correct, key or answer_key(answer), gold_is_text=not gold_is_maths)


def _compare_letters(case: Case) -> tuple[Comparison | None, _Pair | None]:
    """Return the result by letter, if it is multiple choice, and any two texts that must yet prove equal."""
    gold, answer, options = case
    expected = Choice(gold) if options and len(gold) == 1 and gold.isupper() else labelled_choice(gold)
    if expected is None:
        return None, (gold, without_letter(answer))
    if options:
        given = chosen_option(answer, options)
        value = "" if names_a_letter(answer, options) else tidy(_option(expected.letter, options))
    else:
        given = labelled_choice(answer.upper() if re.fullmatch(r"\([a-j]\)", answer) else answer)
        value = expected.text
    if given is None:
        if value:  # 7, where the right option is "C. 7"
            return Comparison(True, expected.letter), (value, answer)
        return Comparison(False, answer_key(answer)), None
    result = Comparison(given.letter == expected.letter, given.letter)
    if given.text and options:
        return result, (tidy(_option(given.letter, options)), given.text)
    return result, (expected.text, given.text) if given.text and expected.text and result.correct else None


def _option(letter: str, options: tuple[str, ...]) -> str:
    return dict(zip(ascii_uppercase, options, strict=False)).get(letter, "")


def _compare_here(gold: str, answer: str) -> Comparison | None:
    """Compare plain numbers, words and very long texts. Return None for whatever needs a worker."""
    expected = plain_number(gold)
    given = plain_number(answer)
    if expected is not None and given is not None:
        return Comparison(expected == given, answer_key(answer))
    if max(len(gold), len(answer)) > LONGEST_MATHS:
        return Comparison(fold(gold) == fold(answer), answer_key(answer), len(gold) > LONGEST_MATHS)
    text = respell(gold)
    if _is_words(text):
        given_text = as_text(respell(answer))
        return Comparison(as_text(text) == given_text, given_text if given is None else answer_key(answer), True)
    return None


def _is_words(gold: str) -> bool:
    """As mathematics, a word is a product of its letters, and "dog" would equal "god"."""
    return bool(re.fullmatch(r"(?:[^\W\d_]|[\s'.,!?-])+", gold) and words(gold))


def _as_latex(answer: str) -> str:
    number = plain_number(answer)
    return answer if number is None else f"{number:f}"


class _Worker:
    """A plain subprocess. Unlike one from multiprocessing, it neither forks CUDA nor imports the user's script."""

    def __init__(self, timeout: float) -> None:
        self._command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), str(timeout)]
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> subprocess.Popen[str]:
        if self._process is None or self._process.poll() is not None:  # to a fork, its parent's worker has ended
            self.stop()
            # Ctrl-C does not reach a session of its own.
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
            )
            self._end = weakref.finalize(self, _end, self._process)
            self._ready = False
        return self._process

    def stop(self) -> None:
        if self._process is not None:
            self._process = None
            self._end()

    def ask(self, gold: str, answer: str) -> tuple[bool, str | None, bool] | None:
        """The worker's reply, or None if the work killed it. A death that is not the time limit's gets a second try."""
        for _ in range(2):
            process = self.start()
            assert process.stdin and process.stdout
            self._ready = self._ready or "ready\n" in process.stdout
            ready = self._ready
            with suppress(BrokenPipeError):
                print(json.dumps([gold, answer]), file=process.stdin, flush=True)
            reply = process.stdout.readline()
            if reply.endswith("\n"):
                return tuple(json.loads(reply))
            timed_out = process.wait() == -signal.SIGPROF
            self.stop()
            if timed_out:
                break
        if not ready:
            raise RLReasonError("The maths verifier did not start. Check that `import math_verify` works.")
        self.start()
        return None


def _end(process: subprocess.Popen[str]) -> None:
    # In a forked child, Popen finds that the process is not its own and sends no signal.
    with suppress(BrokenPipeError), process:
        process.kill()
