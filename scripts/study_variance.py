"""Does BNPO lower the gradient's noise, and learn faster than other estimators?"""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.special import betaln
from study import (
    Method,
    addition_study,
    command_line,
    difference,
    draw,
    finished_run,
    first,
    interval,
    last,
    later,
    print_table,
    rate_of,
)

from rlreason.callbacks import BNPO, GRPO, RLOO, GradientNoise, Reinforce, ReinforcePlusPlus, ReMax
from rlreason.functional import bnpo_weights

METHODS = {
    "BNPO": Method("bnpo", BNPO()),
    "GRPO": Method("grpo", GRPO()),
    "REINFORCE with baseline": Method("reinforce", Reinforce()),
    "RLOO": Method("rloo", RLOO()),
    "ReMax": Method("remax", ReMax()),
    "REINFORCE++": Method("reinforce++", ReinforcePlusPlus()),
}
SIGNAL = "gradient_noise/signal_share"
QUICKSTART_STEPS = 20


def small_transformer(folder: Path) -> None:
    study = addition_study(folder, later("val/accuracy"), [GradientNoise(every_n_steps=20, rollouts=16)])
    groups = study.compare(METHODS)
    measures = {
        "Signal share at the start": first(SIGNAL),
        "Signal share later": later(SIGNAL),
        "Accuracy over training": later("val/accuracy"),
        "Final accuracy": last("val/accuracy"),
    }
    rows = [
        {"Estimator": label, "Rate": rate_of(runs)}
        | {name: interval(list(map(measure, runs)), ".1%") for name, measure in measures.items()}
        for label, runs in groups.items()
    ]
    print_table("The small transformer", rows)
    rows = [
        {"BNPO minus": label} | {name: difference(groups["BNPO"], runs, m, ".1%") for name, m in measures.items()}
        for label, runs in groups.items()
        if label != "BNPO"
    ]
    print_table("Paired differences", rows)
    panels = {SIGNAL: "Share of the gradient that is signal", "val/accuracy": "Validation accuracy of samples"}
    draw(groups, panels, folder / "variance.png")


def smollm(folder: Path) -> None:
    def fit(advantage: str, seed: int, run: Path) -> None:
        options = f"fit --config quickstart --advantage {advantage} --seed_everything {seed}".split()
        subprocess.run([sys.executable, "-m", "rlreason", *options, "--trainer.default_root_dir", run], check=True)

    groups = {
        name.upper(): [finished_run(folder / f"{name}-{s}", QUICKSTART_STEPS, partial(fit, name, s)) for s in (1, 2, 3)]
        for name in ("bnpo", "grpo")
    }
    rows = []
    for name, measure in {
        "Accuracy before": first("val/accuracy"),
        "Accuracy over training": later("val/accuracy"),
        "Final accuracy": last("val/accuracy"),
        "Mean training reward": later("reward/mean"),
    }.items():
        cells = {label: interval(list(map(measure, runs)), ".1%") for label, runs in groups.items()}
        rows.append(
            {"": name} | cells | {"BNPO minus GRPO": difference(groups["BNPO"], groups["GRPO"], measure, ".1%")}
        )
    print_table("SmolLM2-135M at the quickstart's settings", rows)
    panels = {"val/accuracy": "Validation accuracy, greedy", "reward/mean": "Training reward"}
    draw(groups, panels, folder / "variance_smollm.png")


def second_moment(alpha: float, beta: float, a: float, b: float) -> float:
    """`E[A^2] = E[p (1 - p) / BetaPdf(p; alpha, beta)^2]` for true success rates `p ~ Beta(a, b)`."""
    x, y = a + 3 - 2 * alpha, b + 3 - 2 * beta
    return float(np.exp(2 * betaln(alpha, beta) + betaln(x, y) - betaln(a, b))) if min(x, y) > 0 else np.inf


def fit_from_groups(a: float = 2, b: float = 3, prompts: int = 16, steps: int = 2000) -> None:
    """Simulates steps with known success rates, and fits them with BNPO's own code."""
    rng, optimum = np.random.default_rng(0), (1 + a / 3, 1 + b / 3)

    def excess(alpha: float, beta: float) -> float:
        return second_moment(alpha, beta, a, b) / second_moment(*optimum, a, b) - 1

    rows = []
    for size in (4, 8, 16, 64):
        rewards = torch.tensor(rng.random((steps, prompts, size)) < rng.beta(a, b, (steps, prompts, 1))).double()
        _, alpha, beta = bnpo_weights(rewards.flatten(0, 1))
        by_step = [excess(*bnpo_weights(step)[1:]) for step in rewards]
        rows.append(
            {
                "Group size": str(size),
                "Fit on all prompts": f"{alpha:.2f}, {beta:.2f}",
                "Its excess": f"{excess(alpha, beta):.1%}",
                f"Median excess with {prompts} prompts": f"{np.median(by_step):.1%}",
                "Steps where it is infinite": f"{np.isinf(by_step).mean():.1%}",
            }
        )
    print_table(
        f"Excess E[A^2] over the optimum ({optimum[0]:.2f}, {optimum[1]:.2f}) for Beta({a}, {b}). "
        f"GRPO's is {excess(1.5, 1.5):.1%}, and REINFORCE's {excess(1, 1):.1%}",
        rows,
    )


def main() -> None:
    parser = command_line(__doc__, "variance")
    parser.add_argument("--skip-smollm", action="store_true", help="leave out the six runs of SmolLM2-135M")
    arguments = parser.parse_args()
    small_transformer(arguments.output)
    fit_from_groups()
    if not arguments.skip_smollm:
        smollm(arguments.output)


if __name__ == "__main__":
    main()
