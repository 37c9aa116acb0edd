"""The reward `tests`: a completion's program, run in the sandbox against its row's tests."""

import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rlreason.errors import RLReasonError, require
from rlreason.problem import Completion, Problem
from rlreason.rewards.answers import after_thinking
from rlreason.rewards.base import BuiltIn, ParsedCompletion
from rlreason.rewards.code.suites import COLUMNS, Asserts, Pairs, Unusable, read_suite
from rlreason.sandbox import judge
from rlreason.sandbox.box import Limits, Sandbox, check
from rlreason.sandbox.tool import WORKERS

_FENCE = re.compile(r"(`{3,})[ \t]*([\w+#-]*)\s*\Z")
_DECIMAL = re.compile(r"-?\d+\.\d+")
_SKIP = "or leave such rows unscored with {function: tests, options: {skip_unusable: true}}."


@dataclass
class PassesTests(BuiltIn):
    """1 if the program passes all of its row's tests, else 0."""

    seconds: float = 10.0
    memory_mb: int = 1024
    processes: int = 16
    output_mb: float = 16.0
    tolerance: float = 1e-6
    workers: int = 0
    skip_unusable: bool = False

    def __post_init__(self) -> None:
        self._limits = Limits(self.seconds, self.memory_mb, self.processes, self.output_mb)
        for name in ("tolerance", "workers"):
            require(
                0 <= getattr(self, name) < math.inf, f"The option '{name}' of the reward 'tests' must be 0 or more."
            )

    def check_problems(self, problems: Sequence[Problem]) -> None:
        """Refuse unusable tests, or a machine without the sandbox."""
        faults = [fault for problem in problems if (fault := _suite(problem, self.skip_unusable)[1])]
        if len(faults) == len(problems):
            raise RLReasonError(f"The reward 'tests' has no row that it can score. The first is {faults[0]}.")
        if faults:
            warnings.warn(
                f"'tests' does not apply to {len(faults)} of {len(problems)} rows checked. The first is {faults[0]}.",
                stacklevel=2,
            )
        check(self._limits)

    def __call__(self, parsed_completions: Sequence[ParsedCompletion]) -> list[float | None]:
        completions = [parsed.completion for parsed in parsed_completions]
        problems = {id(completion.problem): completion.problem for completion in completions}
        suites = {key: _suite(problem, self.skip_unusable)[0] for key, problem in problems.items()}
        jobs = []
        for completion in completions:
            key = id(completion.problem)
            suite = suites[key]
            jobs.append((key, _program(completion, suite) if suite else ""))

        def score(job: tuple[int, str]) -> float | None:
            key, program = job
            suite = suites[key]
            if suite is None:
                return None
            if not program.strip():
                return 0.0
            with Sandbox(self._limits) as sandbox:
                if isinstance(suite, Pairs):
                    return float(_passes_pairs(sandbox, program, suite, self.tolerance))
                return float(_passes_asserts(sandbox, program, suite, self.tolerance, problems[key].origin))

        distinct = list(dict.fromkeys(jobs))
        pool = ThreadPoolExecutor(self.workers or WORKERS)
        try:
            scores = dict(zip(distinct, pool.map(score, distinct), strict=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # a signal should not have to wait for programs
        return [scores[job] for job in jobs]


def _suite(problem: Problem, skip_unusable: bool) -> tuple[Asserts | Pairs | None, str]:
    """Return the row's tests, or else why it is left unscored."""
    try:
        if suite := read_suite(problem.columns):
            return suite, ""
        fault = f"{problem.origin}: it has no tests in any of the columns {', '.join(COLUMNS)}"
        skip_unusable |= problem.answer is not None or problem.checker is not None  # another reward can score it
    except Unusable as reason:
        fault = f"{problem.origin}: {reason}"
    require(skip_unusable, f"The reward 'tests' cannot score {fault}. Mend the row, {_SKIP}")
    return None, fault


def _program(completion: Completion, suite: Asserts | Pairs) -> str:
    """The last block of Python. One that defines what is tested goes before any other, such as an example of use."""
    if completion.episode is not None and completion.episode.out_of_turns:
        return ""  # its last turn was a call, not an answer
    opening = completion.prefill.rpartition("</think>")[2]
    opening = opening if opening.count("```") % 2 else ""  # the prompt began the block
    text = opening + after_thinking(completion.text, completion.prefill)
    names = suite.names + suite.imported if isinstance(suite, Asserts) else ()
    found = [(language, code) for language, code in _blocks(text) if not language or language.startswith("py")]
    _, code = max(reversed(found), key=lambda block: (_defines(block[1], names), bool(block[0])), default=("", text))
    if isinstance(suite, Asserts) and suite.stub and code.strip() and not _defines(code, [suite.entry_point]):
        return f"{suite.stub.rstrip()}\n{code}"  # it is the function's body
    return textwrap.dedent(code) if re.match(r"\n*[ \t]", code) else code


def _blocks(text: str) -> list[tuple[str, str]]:
    """The language and content of each fenced block. The last may be left open, as a stop string leaves it."""
    blocks: list[tuple[str, list[str]]] = []
    fence = None
    for line in text.split("\n"):
        if fence and line.strip().startswith(fence):
            fence = None
        elif fence:
            blocks[-1][1].append(line)
        elif opening := _FENCE.search(line[-80:]):
            fence = opening[1]
            blocks.append((opening[2].lower(), []))
    return [(language, "\n".join(lines)) for language, lines in blocks]


def _defines(code: str, names: Sequence[str]) -> bool:
    return any(re.search(rf"\b(?:def|class) +{re.escape(name)}\b", code) for name in names)


def _passes_asserts(sandbox: Sandbox, program: str, suite: Asserts, tolerance: float, origin: str) -> bool:
    # The tests take a stub's helpers from the stub, so that the program cannot replace them.
    setup = f"{suite.stub}\nglobals().pop({suite.entry_point!r}, None)\n_tolerance = {float(tolerance)}"
    job = {"setup": setup, "names": suite.names, "tests": suite.code, "collected": suite.collected}
    status = sandbox.judge(program, suite.stub + suite.prelude, job).status
    if status == judge.CANNOT_SEND:
        warnings.warn(
            f"{origin}: the tests hand the program a function or an object of their own, which cannot be copied to "
            "its process, so no program can pass. Have the tests pass plain data, or remove the row.",
            stacklevel=1,
        )
    return status == judge.PASSED


def _passes_pairs(sandbox: Sandbox, program: str, suite: Pairs, tolerance: float) -> bool:
    """The expected outputs never enter the sandbox."""
    for given, expected in suite.cases:
        outcome = sandbox.run(program, given)
        if outcome.status != 0 or not _same_output(outcome.stdout, expected, tolerance):
            return False
    return True


def _same_output(output: str, expected: str, tolerance: float) -> bool:
    ours, theirs = (re.findall(r"\S+|\n", text.strip()) for text in (output, expected))
    return len(ours) == len(theirs) and all(
        word == wanted or _is_near(word, wanted, tolerance) for word, wanted in zip(ours, theirs, strict=True)
    )


def _is_near(word: str, wanted: str, tolerance: float) -> bool:
    if not (tolerance and _DECIMAL.fullmatch(wanted)):
        return False
    try:
        return math.isclose(float(word), float(wanted), rel_tol=tolerance, abs_tol=tolerance)
    except ValueError:
        return False
