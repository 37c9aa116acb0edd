"""Comparing answers with gold answers: in this process where that is exact, otherwise in worker processes."""

from __future__ import annotations

import json
import os
import queue
import re
import subprocess
import sys
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlreason.errors import RLReasonError
from rlreason.rewards.answers import LONGEST_MATHS, answer_key, fold, plain_number

_WORKERS = min(4, os.cpu_count() or 1)


@dataclass(frozen=True)
class Comparison:
    correct: bool
    key: str
    gold_is_text: bool = False
    timed_out: bool = False


class Verifier:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._make_pool()

    def __reduce__(self) -> tuple[type[Verifier], tuple[float]]:
        return Verifier, (self._timeout,)

    def start(self) -> None:
        """Let the workers load in the background."""
        self._leave_parents_pool()
        for worker in self._workers:
            worker.start()

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def compare(self, pairs: Iterable[tuple[str, str]]) -> dict[tuple[str, str], Comparison]:
        """One comparison for each distinct pair of tidied gold answer and answer."""
        quick = {pair: _compare_here(*pair) for pair in pairs}
        results = {pair: result for pair, result in quick.items() if result}
        if hard := [pair for pair in quick if pair not in results]:
            self._leave_parents_pool()
            with ThreadPoolExecutor(_WORKERS) as threads:
                results.update(zip(hard, threads.map(self._compare_in_worker, hard), strict=True))
        return results

    def _compare_in_worker(self, pair: tuple[str, str]) -> Comparison:
        gold, answer = pair
        worker = self._idle.get()
        try:
            reply = worker.ask(_as_latex(gold), _as_latex(answer))
        finally:
            self._idle.put(worker)
        same_text = fold(gold) == fold(answer)
        if reply is None:
            return Comparison(same_text, answer_key(answer), timed_out=not same_text)
        correct, key, gold_is_maths = reply
        return Comparison(correct or same_text, key or answer_key(answer), gold_is_text=not gold_is_maths)

    def _make_pool(self) -> None:
        self._pid = os.getpid()
        self._workers = [_Worker(self._timeout) for _ in range(_WORKERS)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def _leave_parents_pool(self) -> None:
        """Forked ranks that shared a worker would read each other's replies."""
        if self._pid != os.getpid():
            self._make_pool()


def _compare_here(gold: str, answer: str) -> Comparison | None:
    expected, given = plain_number(gold), plain_number(answer)
    if expected is not None and given is not None:
        return Comparison(expected == given, answer_key(answer))
    gold_is_text = len(gold) > LONGEST_MATHS or _is_words(gold)
    if gold_is_text or len(answer) > LONGEST_MATHS:
        return Comparison(fold(gold) == fold(answer), answer_key(answer), gold_is_text)
    return None


def _is_words(gold: str) -> bool:
    """As mathematics, a word is a product of its letters, and "dog" would equal "god"."""
    only_letters = re.fullmatch(r"(?:[^\W\d_]|[\s'.,!?-])+", gold)
    return bool(only_letters and re.search(r"\w{3}|^\w\w$", gold))


def _as_latex(answer: str) -> str:
    number = plain_number(answer)
    return answer if number is None else f"{number:f}"


class _Worker:
    """A plain subprocess. Unlike one from multiprocessing, it neither forks CUDA nor imports the user's script."""

    def __init__(self, timeout: float) -> None:
        self._command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), str(timeout)]
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> subprocess.Popen[str]:
        if self._process is None or self._process.poll() is not None:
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
        """The worker's reply, or None if the work killed it."""
        process = self.start()
        assert process.stdin and process.stdout
        self._ready = self._ready or "ready\n" in process.stdout
        if not self._ready:
            self.stop()
            raise RLReasonError("The maths verifier did not start. Check that `import math_verify` works.")
        with suppress(BrokenPipeError):
            print(json.dumps([gold, answer]), file=process.stdin, flush=True)
        if reply := process.stdout.readline():
            return tuple(json.loads(reply))
        self.stop()
        self.start()
        return None


def _end(process: subprocess.Popen[str]) -> None:
    # In a forked child, Popen finds that the process is not its own and sends no signal.
    with suppress(BrokenPipeError), process:
        process.kill()
