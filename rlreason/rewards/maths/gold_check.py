"""Trying the gold answers before training: can each be given at all, and does it differ from the others?"""

import itertools
import random
import re
import warnings
from collections.abc import Iterable

from rlreason.rewards.answers import final_answer, marked, plain_number, tidy
from rlreason.rewards.maths.verifier import Case, Verifier

_MOST_CHECKED = 200
_DECIMAL_COMMA = re.compile(
    r"[+-]?(?![1-9]\d{0,2},\d{3}(?!\d))(?:\d{1,3}(?:[.\s']\d{3})+|\d+),\d+(?:\s*[^\d\s,][^\d,]*)?"
)
_LIST = re.compile(r"^[^a-zA-Z]*\d, +-?\d|[(\[][^()\[\]]*\d,")


def check_golds(golds: Iterable[str], marker: str, verifier: Verifier) -> None:
    """Warn of each kind of trouble among distinct gold answers. The verifier sees only a sample of them."""
    others = [gold for gold in golds if plain_number(gold) is None]
    commas = [gold for gold in others if _DECIMAL_COMMA.fullmatch(gold)]
    if commas and len(commas) >= sum(bool(_LIST.search(gold)) for gold in others):  # among lists, -2,1 is one more
        warnings.warn(
            f"{len(commas)} of the gold answers may have decimal commas, such as {commas[0]!r:.60}, which is read as "
            "a list. Write numbers with a decimal point.",
            stacklevel=3,
        )
    # Answers of the same characters end up side by side, and those are the ones that could be confused.
    others.sort(key=lambda gold: sorted(re.findall(r"[^\W_]", gold[:100].lower())))
    pairs = list(itertools.zip_longest(others, others[1:]))
    sample = dict(random.Random(0).sample(pairs, min(len(pairs), _MOST_CHECKED)))
    as_given = {gold: Case(tidy(gold), final_answer(marked(gold, marker), marker) or "") for gold in sample}
    rivals = {
        gold: Case(tidy(gold), tidy(other))
        for gold, other in sample.items()
        if other is not None and ("%" in gold) == ("%" in other)  # 17 is meant to be paid for 17%
    }
    results = verifier.compare([*as_given.values(), *rivals.values()])

    def report(found: list[str], trouble: str) -> None:
        if found:
            share = f"{len(found)} of the {len(sample)} gold answers checked ({len(found) / len(sample):.1%}"
            warnings.warn(f"{share}, plain numbers aside) {trouble.format(found[0])}", stacklevel=4)

    report(
        [f"{case.gold!r:.60}" for case in as_given.values() if results[case].gold_is_text or results[case].timed_out],
        "cannot be read as mathematics and are compared as text, such as {}.",
    )
    report(
        [f"{gold!r:.60}" for gold, case in as_given.items() if not (case.answer and results[case].correct)],
        "do not match themselves, such as {}: a completion that gives one scores 0. Mend it, or change answer_marker.",
    )
    report(
        [
            f"{case.answer!r:.60} is paid for {case.gold!r:.60}"
            for gold, case in rivals.items()
            if results[case].correct and (results[case].key != results[as_given[gold]].key or _is_reordered(case))
        ],
        "are not told apart from another: {}. If those differ, put lists whose order counts in brackets, or write "
        "a reward of your own.",
    )


def _is_reordered(case: Case) -> bool:
    first, second = ([item.strip() for item in text.split(",")] for text in case[:2])
    return first != second and sorted(first) == sorted(second)
