"""The PNG figures."""

import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy import stats

from rlreason.errors import import_extra, printable, require, suggestion
from rlreason.intervals import mean_with_interval
from rlreason.report.runs import Groups, Run, logged_metrics, reading, records, seed_means, spread

_STYLE = {
    "text.parse_math": False,  # a `$` in a name is a dollar sign
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def draw_curves(
    groups: Groups, metrics: Sequence[str] | Mapping[str, str], file: str | Path, columns: int = 3, points: int = 100
) -> Any:
    """Write a panel for each metric, with each group's mean and 95% interval over its runs, and return the Figure.

    Args:
        groups: The runs behind each curve, by its label.
        metrics: Columns of `metrics.csv`, or a mapping from them to the panels' titles.
        file: The PNG to write.
        columns: Panels in a row.
        points: Longer curves are cut to this many, by averaging each run over neighbouring steps.
    """
    known = logged_metrics(groups)
    require(metrics and min(columns, points) > 0, "Name at least one metric, and set columns and points above 0.")
    for metric in metrics:
        require(metric in known, f"No run has logged '{metric}'. {suggestion(metric, known)}")
    palettes = import_extra("matplotlib", "report").colormaps
    count = len(groups)
    colours = palettes["tab10"](range(count)) if count <= 10 else palettes["turbo"](np.linspace(0, 1, count))
    labels = [f"{k} ({len(v)} seeds)" if len(v) > 1 else f"{k} (one seed: no interval)" for k, v in groups.items()]
    legend = {label: {"color": colour} for label, colour in zip(labels, colours, strict=True)}
    with _figure(file, len(metrics), min(columns, len(metrics)), legend) as figure:
        for panel, metric in zip(figure.axes, metrics, strict=True):
            longest = max(len(run.metrics.get(metric, ())) for runs in groups.values() for run in runs)
            window = math.ceil(longest / points)
            title = _wrapped(metrics[metric] if isinstance(metrics, Mapping) else metric, 40)
            panel.set(title=title, xlabel=f"step (means of {window})" if window > 1 else "step")
            panel.locator_params(axis="x", integer=True, nbins=6, min_n_ticks=1)
            panel.grid(alpha=0.25)
            values = []
            for runs, colour in zip(groups.values(), colours, strict=True):
                values += _curve(panel, runs, metric, window, colour)
            margin = (max(values) - min(values)) / 8
            if margin > 1e-9 * abs(values[0]):
                panel.set_ylim(min(values) - margin, max(values) + margin)  # or two seeds' band flattens every curve
    return figure


def draw_bnpo(run: Run, file: Path, moments: int = 5) -> Any:
    """Draw BNPO's densities over the prompts' success rates: a row for each fit, a column for each moment."""
    fits = {name.removeprefix("bnpo/alpha"): log for name, log in run.metrics.items() if name.startswith("bnpo/alpha")}
    steps = spread(sorted({step for log in fits.values() for step in log}), moments)
    rates = _success_rates(run, steps)
    fixed = any(re.fullmatch(r"advantage.*\.(alpha|beta)", key) and value for key, value in run.settings.items())
    size = min(run.settings.get("model.group_size", 8), 16)
    edges = np.clip((np.arange(size + 2) - 0.5) / size, 0, 1)  # one bar for each mean that a binary reward can give
    grid = np.linspace(0, 1, 401)[1:-1]
    bars = {"color": "#c4c9d0", "lw": 6}
    fit = {"color": "C0"}
    norm = {"color": "C1", "ls": "--"}
    legend: dict[str, Any] = {"prompts' success rates": bars} if rates else {}
    legend |= {"fitted Beta(a, b)": fit, "normalising Beta(alpha, beta)": norm}
    with _figure(file, len(fits) * len(steps), len(steps), legend, width=2.3) as figure:
        for panel, (suffix, step) in zip(figure.axes, ((s, step) for s in fits for step in steps), strict=True):
            alpha = fits[suffix].get(step, math.nan)
            beta = run.metrics.get(f"bnpo/beta{suffix}", {}).get(step, math.nan)
            density = stats.beta.pdf(grid, alpha, beta)
            panel.plot(grid, density, **norm)
            top = max(2, density.max())
            means = rates.get((step, suffix))
            if means:
                heights, *_ = panel.hist(np.clip(means, 0, 1), edges, density=True, color=bars["color"])
                top = max(top, heights.max())
            note = "fixed: no fit" if fixed else "no fit"
            if not fixed and alpha > 1 and beta > 1:
                a = 3 * (alpha - 1)
                b = 3 * (beta - 1)
                density = stats.beta.pdf(grid, a, b)
                panel.plot(grid, density, **fit)
                top = max(top, density.max()) if min(a, b) >= 1 else top  # otherwise it has no bound
                note = f"a {a:.3g}, b {b:.3g}"
            panel.set_title(f"step {step}\n{note}\nalpha {alpha:.3g}, beta {beta:.3g}", size=9)
            panel.set(xlim=(0, 1), ylim=(0, 1.15 * top), xlabel=_wrapped(suffix[1:] or "success rate", 25))
    return figure


def _success_rates(run: Run, steps: Sequence[int]) -> dict[tuple[int, str], list[float]]:
    """Return the groups' mean rewards, by step and by the suffix of a reward's fit. The total's suffix is empty."""
    file = run.folder / "groups.jsonl"
    rates = {}
    with reading(file):
        for line in records(file):
            if line["step"] in steps:
                by_suffix = {"": line["total"]} | {f"/{name}": means for name, means in line["rewards"].items()}
                for suffix, means in by_suffix.items():
                    rates[line["step"], suffix] = [float(mean) for mean in means if mean is not None]
    return rates


def _curve(panel: Any, runs: Sequence[Run], metric: str, window: int, colour: Any) -> list[float]:
    """Draw one group, and return its seeds' values."""
    steps = sorted({step for run in runs for step in run.metrics.get(metric, ())})
    if not steps:
        return []
    windows = [steps[start : start + window] for start in range(0, len(steps), window)]
    x = list(map(fmean, windows))
    seeds = [seed_means(runs, metric, each) for each in windows]
    mean, low, high = np.array(list(map(mean_with_interval, seeds))).T
    complete = [len(values) == len(runs) for values in seeds]
    panel.plot(x, mean, ":", color=colour, lw=1.2, marker="." if len(x) < 30 else "")
    panel.plot(x, np.where(complete, mean, np.nan), color=colour, lw=1.4)
    panel.fill_between(x, low, high, color=colour, alpha=0.18, lw=0)
    if len(x) < 30:  # a band needs two points
        panel.vlines(x, low, high, color=colour, alpha=0.4, lw=1)
    return [value for values in seeds for value in values]


@contextmanager
def _figure(file: str | Path, panels: int, columns: int, legend: dict[str, Any], width: float = 3.8) -> Iterator[Any]:
    """Yield a figure to draw in, and then save it. It uses no pyplot, so the caller's figures stay as they are."""
    matplotlib = import_extra("matplotlib", "report")
    rows = math.ceil(panels / columns)
    letters = int(13 * max(width * columns, 6))
    labels = [_wrapped(label, letters) for label in legend]
    across = max(1, letters // (max(map(len, labels)) + 6))
    lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / across)
    with matplotlib.rc_context(_STYLE):
        size = (max(width * columns, 6), 2.6 * rows + 0.2 * lines + 0.2)
        figure = import_extra("matplotlib.figure", "report").Figure(size, dpi=120, layout="constrained")
        for index in range(panels):
            figure.add_subplot(rows, columns, index + 1)
        handles = [matplotlib.lines.Line2D([], [], **style) for style in legend.values()]
        figure.legend(handles, labels, loc="outside lower center", ncols=across)
        yield figure
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file)


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width)
