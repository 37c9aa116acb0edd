"""With two rewards of very different frequency or scale, does decomposing the advantage beat summing the rewards?"""

from study import Method, addition_study, command_line, correct, difference, draw, interval, later, print_table, rate_of

from rlreason.callbacks import BNPO, GRPO, Decomposed
from rlreason.report import Run

EXACT, NEAR = later("val/reward/correct"), later("val/reward/near")


def near(completions: list[str], answer: list[str]) -> list[bool]:
    """Within 10 of the sum, which is far more common than being right."""
    return [text.isdigit() and abs(int(text) - int(gold)) <= 10 for text, gold in zip(completions, answer, strict=True)]


def both(run: Run) -> float:
    return (EXACT(run) + NEAR(run)) / 2


def methods() -> dict[str, Method]:
    """Decomposition removes a reward's scale, so its runs stand for both scales. In a sum, a scale is a weight."""
    equal, unequal = ({"rewards": [correct, {"function": near, "weight": scale}]} for scale in (1, 100))
    found = {}
    for label, estimator in {"BNPO": BNPO(), "GRPO": GRPO()}.items():
        found[f"{label}, decomposed"] = Method(f"{label.lower()}-decomposed", Decomposed(estimator), equal)
        found[f"{label}, sum"] = Method(f"{label.lower()}-sum", estimator, equal)
        found[f"{label}, sum with near x 100"] = Method(f"{label.lower()}-sum-100", estimator, unequal)
    return found


def main() -> None:
    folder = command_line(__doc__, "decomposition").parse_args().output
    groups = addition_study(folder, both).compare(methods())
    measures = {"Exact": EXACT, "Near": NEAR}
    rows = []
    for label, runs in groups.items():
        decomposed = groups[f"{label.partition(',')[0]}, decomposed"]
        rows.append(
            {"Method": label, "Rate": rate_of(runs)}
            | {name: interval(list(map(measure, runs)), ".1%") for name, measure in measures.items()}
            | {
                f"Decomposition's gain, {name.lower()}": ""
                if runs is decomposed
                else difference(decomposed, runs, m, ".1%")
                for name, m in measures.items()
            }
        )
    print_table("Validation scores, averaged over training", rows)
    panels = {"val/reward/correct": "Exactly right", "val/reward/near": "Within 10"}
    draw(groups, panels, folder / "decomposition.png")


if __name__ == "__main__":
    main()
