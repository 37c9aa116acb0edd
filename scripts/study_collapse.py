"""Does DMPO keep many good solutions of an NP-hard problem, where GRPO keeps one?"""

import itertools
import random
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from lightning.pytorch import Callback, Trainer
from small_model import warmed_up
from study import (
    SEEDS,
    Method,
    Study,
    command_line,
    difference,
    draw,
    interval,
    last,
    later,
    print_table,
    rate_of,
    write_rows,
)

from rlreason.callbacks import DMPO, GRPO, Evaluation, Reinforce
from rlreason.callbacks.training_metrics import log_metrics
from rlreason.learn.loss import PolicyLoss
from rlreason.metrics import best_of_k
from rlreason.problem import Problem
from rlreason.report import Run
from rlreason.sampling import ValidationSampling
from rlreason.tasks import generate_problems

INSTANCES, ITEMS, SAMPLES = 8, 12, 128
TOKEN = r"\d+:\d+ |<=\d+|Answer:\[|\d+,|\]"
SCORES = {  # each column's title and format
    "val/distinct_good": ("Distinct good", ".1f"),
    "val/quality": ("Mean quality", ".3f"),
    "val/best_quality@8": ("Best of 8", ".3f"),
    f"val/best_quality@{SAMPLES}": (f"Best of {SAMPLES}", ".3f"),
}

GRPO_ALONE, ENTROPY = "GRPO", "GRPO + entropy"
PUBLISHED, KL, KL_SUM, DIVERSE = "DMPO", "DMPO, kl", "DMPO, kl, sum", "dmpo_diverse"
DMPO_OPTIONS: dict[str, dict[str, Any]] = {
    PUBLISHED: {},
    KL: {"divergence": "kl"},
    KL_SUM: {"divergence": "kl", "logprobs": "sum", "weight": 1.0},
    DIVERSE: {"divergence": "kl", "logprobs": "sum", "weight": 0.25, "estimator": Reinforce()},
}
SWEEPS = [  # one factor at a time, at the rate that the method was given
    *((label, "group_size", size) for label in (GRPO_ALONE, PUBLISHED, KL, DIVERSE) for size in (4, 16, 64)),
    *((PUBLISHED, "weight", weight) for weight in (20, 200)),
    (KL, "weight", 10),
    *((DIVERSE, "weight", weight) for weight in (0.1, 1)),
    *((ENTROPY, "weight", weight) for weight in (0.1, 0.2)),
    *((label, "temperature", 0.5) for label in (PUBLISHED, KL, DIVERSE)),
    (DIVERSE, "temperature", 0.02),
    (GRPO_ALONE, "rate", 1e-3),  # is slower learning enough to keep variety?
    *((label, "steps", 300) for label in (KL_SUM, DIVERSE)),  # and does variety last?
]


def method(label: str, **changes: Any) -> Method:
    name = "-".join([label.lower().replace(" + ", "_").replace(", ", "_"), *(f"{k}-{v}" for k, v in changes.items())])
    model: dict[str, Any] = {"group_size": changes.pop("group_size", 8)}
    if label == ENTROPY:
        model["loss"] = PolicyLoss(entropy_weight=changes.get("weight", 0.05))
    if label in (KL_SUM, DIVERSE):
        model["loss"] = PolicyLoss(aggregation="sequence_sum")
    return Method(name, DMPO(**DMPO_OPTIONS[label] | changes) if label in DMPO_OPTIONS else GRPO(), model)


class BestOfEight(Callback):
    """The pool is a single validation batch."""

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        qualities = ([judgement.verdict.quality for judgement in group.judgements] for group in outputs["groups"])
        log_metrics(trainer, {"val/best_quality@8": fmean(best_of_k(each, 8) for each in qualities)})


def bare_prompt(problem: Problem) -> str:
    """Each item's weight and value, then the capacity."""
    sack = problem.columns["question"]
    return "".join(f"{item['weight']}:{item['value']} " for item in sack["items"].values()) + f"<={sack['capacity']}"


def solutions(problem: Problem) -> Iterator[tuple[str, float]]:
    """Every feasible answer, with its ids in order, and its quality."""
    assert problem.checker
    for size in range(1, ITEMS + 1):
        for chosen in itertools.combinations(range(ITEMS), size):
            text = f"Answer:[{''.join(f'{item},' for item in chosen)}]"
            if (verdict := problem.checker.judge(text)).feasible:
                yield text, verdict.quality


def knapsack_study(folder: Path) -> Study:
    """The warm-up shows feasible answers drawn evenly, so it teaches the form and nothing about quality."""
    pool = generate_problems("knapsack", split="train", size=INSTANCES, good=4, decoys=ITEMS - 4)
    feasible = {bare_prompt(problem): dict(solutions(problem)) for problem in pool}
    good = [sum(quality >= Evaluation().good_quality for quality in each.values()) for each in feasible.values()]
    print(f"Feasible solutions: {list(map(len, feasible.values()))}. Good ones: {good}.")
    rng = random.Random(0)
    examples = [(prompt, text) for prompt, texts in feasible.items() for text in rng.choices(list(texts), k=1000)]
    model = {
        "name": warmed_up(folder / "model", examples, TOKEN, steps=400),
        "rewards": ["quality"],
        "max_new_tokens": 10,
        "validation": ValidationSampling(SAMPLES),
    }
    rows = write_rows(folder / "pool.jsonl", (problem.columns | {"prompt": bare_prompt(problem)} for problem in pool))
    warnings.filterwarnings("ignore", ".*also occur in the training data")  # deliberate: the pool is fixed
    return Study(folder, model, rows, rows, 100, (1e-3, 3e-3, 1e-2), last("val/quality"), measurements=[BestOfEight()])


def varied(study: Study, label: str, factor: str, value: Any) -> list[Run]:
    usual, seeds = method(label), SEEDS[:3]
    rate = study.best_rate(usual)
    if factor == "rate":
        return study.runs(usual, value, seeds)
    if factor == "steps":
        return replace(study, steps=value).runs(replace(usual, name=f"{usual.name}-steps-{value}"), rate, seeds)
    return study.runs(method(label, **{factor: value}), rate, seeds)


def scores(runs: list[Run]) -> dict[str, str]:
    cells = {title: interval(list(map(last(metric), runs)), form) for metric, (title, form) in SCORES.items()}
    ratio = "dmpo/gradient_ratio"
    return cells | {"Gradient ratio": f"{fmean(map(later(ratio), runs)):.2g}" if ratio in runs[0].metrics else ""}


def main() -> None:
    folder = command_line(__doc__, "collapse").parse_args().output
    study = knapsack_study(folder)
    groups = study.compare({label: method(label) for label in (GRPO_ALONE, ENTROPY, *DMPO_OPTIONS)})
    rows = [{"Method": label, "Rate": rate_of(runs)} | scores(runs) for label, runs in groups.items()]
    print_table("After training", rows)
    rows = [
        {"Minus GRPO": label}
        | {title: difference(runs, groups[GRPO_ALONE], last(metric), form) for metric, (title, form) in SCORES.items()}
        for label, runs in groups.items()
        if label != GRPO_ALONE
    ]
    print_table("Paired differences", rows)
    panels = {metric: title for metric, (title, _) in SCORES.items()}
    draw(groups, panels | {"entropy": "Entropy", "groups/no_signal": "Share of tied groups"}, folder / "collapse.png")

    longer = {label: varied(study, label, factor, value) for label, factor, value in SWEEPS if factor == "steps"}
    draw(longer, dict(list(panels.items())[:3]), folder / "collapse_longer.png")
    rows = [
        {"Method": label, "Change": f"{factor} {value}"} | scores(varied(study, label, factor, value))
        for label, factor, value in SWEEPS
    ]
    print_table("One factor at a time, on three seeds", sorted(rows, key=lambda row: list(groups).index(row["Method"])))


if __name__ == "__main__":
    main()
