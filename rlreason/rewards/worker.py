"""The Math-Verify process: a line of JSON in, a line of JSON out. It is run as a script and never imported."""

import json
import logging
import re
import resource
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, grader, parser, verify
from sympy.parsing import sympy_parser

_RELATIVE_TOLERANCE = 1e-4
_MEMORY_LIMIT = 2**31
_CLEANING = replace(LatexExtractionConfig().normalization_config, boxed="none")
_numerically_equal = grader.sympy_numeric_eq


def read_numeral(text: str, *args: Any, **kwargs: Any) -> sympy.Number:
    """Stands in for SymPy's string parser, which calls eval. The LaTeX parser hands it every numeral."""
    return sympy.Integer(int(text)) if text.removeprefix("-").isdecimal() else sympy.Float(text)


def relatively_equal(first: Any, second: Any, *precision: int) -> bool:
    """Math-Verify's tolerances are absolute, which makes all tiny values equal."""
    if not _numerically_equal(first, second, *precision):
        return False
    if not all(isinstance(side, sympy.Expr) and not side.has(sympy.UnevaluatedExpr) for side in (first, second)):
        return True  # matrices were compared entry by entry, and 9% may be written 9
    if first.is_infinite:
        return True
    if first.free_symbols or second.free_symbols:
        return False  # left to the exact symbolic comparison that comes next
    return bool(abs((first - second).evalf()) <= _RELATIVE_TOLERANCE * abs(first.evalf()))


def parse(answer: str) -> list[Any]:
    """The expression, if all of the answer is one, and its cleaned LaTeX.

    `math_verify.parse` would search the text for something that parses, and so pick stray numbers.
    """
    # Trailing \text is dropped as a unit, which must not swallow the rest of "4 \text{ or maybe 5}".
    more_than_unit = re.search(r"\\(?:text|mbox|math).*(?:\bor\b|(?<![\^{])\d|(?<!\^)\{\d)", answer, re.DOTALL)
    latex = answer
    try:
        latex = parser.normalize_latex(answer, replace(_CLEANING, units=not more_than_unit))
        expression = parser.parse_latex_cached(latex)
    except Exception:  # the parser raises plain exceptions
        return [latex]
    # The parser adds up "4 5", and reads "x=5 \text{ or maybe } x=4" as one chain that ends in 4.
    side_by_side = re.fullmatch(r"[\d.]+(?:\s+[\d.]+)+", answer)
    lost_choice = re.search(r"\bor\b", answer) and not isinstance(expression, sympy.Set | sympy.Tuple)
    return [latex] if side_by_side or lost_choice else [expression, latex]


def key(parsed: Any) -> str:
    """The same text for different spellings of one value."""
    if isinstance(parsed, str):
        return parsed
    if isinstance(parsed, sympy.Eq) and (parsed.lhs.is_Symbol or not parsed.free_symbols):
        parsed = parsed.rhs
    exact = parsed.xreplace({number: sympy.Rational(str(number)) for number in parsed.atoms(sympy.Float)})
    return str(exact.doit())


def judge(gold: str, answer: str) -> tuple[bool, str | None, bool]:
    """Whether the answer is right, its key, and whether the gold answer is mathematics."""
    expected, given = parse(gold), parse(answer)
    try:
        answer_key = key(given[0])
    except Exception:  # such as an integer too long to print
        answer_key = None
    return verify(expected, given, timeout_seconds=None), answer_key, not isinstance(expected[0], str)


def serve(timeout: float) -> None:
    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr
    # SymPy's lazy imports need its own string parser, and must not count against the first answer.
    judge(r"\frac{x}{2} + 1", r"\sqrt{2} x")
    sympy_parser.parse_expr = read_numeral
    grader.sympy_numeric_eq = relatively_equal
    with suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    print("ready", file=replies, flush=True)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:  # ends when the parent does
        # The kernel ends this process at the limit, whatever it is stuck in and whether or not the parent lives.
        # The clock counts processor time, so a busy machine fails no good answer.
        signal.setitimer(signal.ITIMER_PROF, timeout)
        reply = judge(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly if the parent went first
    serve(float(sys.argv[1]))
