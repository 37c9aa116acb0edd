"""Check and time rlreason on this machine's GPU, with random models and no network.

    python scripts/check_gpu.py

It runs from a checkout, installed or not, and writes one JSON report. It exits with 1 if a check failed, and with 3
if a check of correctness ran out of time. A missed target fails nothing. Choose a GPU with CUDA_VISIBLE_DEVICES.
"""

import sys
import time
from pathlib import Path

LAUNCHED = time.monotonic()  # the budget includes the imports
if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

# ruff: noqa: E402
import argparse
import json
import signal
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict

import torch
from gpu_checks import machine, plan, targets
from gpu_checks.bench import Bench, Figures
from gpu_checks.schedule import run_tasks
from gpu_checks.workloads import SIZES

UNFINISHED = ("cut off", "not reached")


def main(arguments: Sequence[str] | None = None, started: float | None = None) -> int:
    started = started or time.monotonic()
    options = parse(arguments)
    description = machine.describe(options.device)
    measured = machine.measure_rates(options.device)
    torch.cuda.empty_cache()
    rates, source = machine.choose_rates(description["name"], measured)
    print(
        f"{description['name']}: the floors use {rates.bytes_per_second / 1e12:.3g} TB/s and "
        f"{rates.flops_per_second / 1e12:.3g} TFLOP/s ({source}). The sizes are {options.size}.\n",
        flush=True,
    )

    everything = plan.tasks(SIZES[options.size])
    chosen = [task for task in everything if not options.only or task.name in options.only]
    results = {task.name: {"status": "not reached" if task in chosen else "not chosen"} for task in everything}
    heading = {
        "machine": description,
        "rates": {"used": asdict(rates), "source": source, "measured": asdict(measured)},
        "workloads": {name: asdict(workload) for name, workload in SIZES[options.size].items()},
    }
    write_report(options.report, heading, results, started)
    with tempfile.TemporaryDirectory() as root:
        bench = Bench(options.device, rates, Path(root), options.profile)
        seconds = options.budget - (time.monotonic() - started)
        side_by_side = options.side_by_side or default_side_by_side(description)
        with closing(run_tasks(chosen, bench, seconds, side_by_side)) as ending:
            for name, result in ending:
                results[name] = result
                print(f"{name:23}{result['status']:9}{result['seconds']:4.0f} s  {summary(result)}", flush=True)
                write_report(options.report, heading, results, started)

    print_tables(results)
    print(f"The report is {options.report}.")
    if with_status(results, "failed"):
        return 1
    if any(results[task.name]["status"] in UNFINISHED for task in chosen if not task.is_timing):
        return 3
    return 0


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    names = [task.name for task in plan.tasks(SIZES["tiny"])]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--size", choices=SIZES, help="of models and rollouts: full on a GPU, and tiny on a CPU")
    parser.add_argument("--only", nargs="+", choices=names, metavar="CHECK", help="any of %(choices)s")
    parser.add_argument("--budget", type=float, default=600, help="seconds for the whole script (%(default)s)")
    parser.add_argument("--profile", action="store_true", help="report the top kernels of sampling and of the update")
    parser.add_argument("--side_by_side", type=int, help="how many checks of correctness may run at once")
    parser.add_argument("--report", type=Path, default=Path("runs/check_gpu.json"), help="by default %(default)s")
    options = parser.parse_args(arguments)
    if not options.budget > 0:
        parser.error("--budget must be above 0.")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. To try the script without one, add --device cpu.")
    options.size = options.size or ("full" if options.device == "cuda" else "tiny")
    return options


def default_side_by_side(description: Figures) -> int:
    """Allow each check two cores and 16 GB of the GPU."""
    count = description["cores"] // 2
    if "gpu_gb" in description:
        count = min(count, int(description["gpu_gb"] // 16))
    return max(count, 1)


def write_report(file: Path, heading: Figures, results: targets.Results, started: float) -> None:
    report = heading | {
        "seconds": time.monotonic() - started,
        "targets": [asdict(row) for row in targets.table(results)],
        "exactness": findings(results),
        "checks": results,
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(report, indent=2) + "\n")


def print_tables(results: targets.Results) -> None:
    print(f"\n{'':36}{'Measured':10}{'Target':13}Verdict")
    for row in targets.table(results):
        value = "" if row.value is None else f"{row.value:.2f}"
        print(f"{row.name:36}{value:10}{row.target:13}{row.verdict:13}{row.detail}".rstrip())
    print()
    for finding in findings(results):
        verdict = "holds" if finding["holds"] else "does not hold"
        print(f"{finding['claim']}: {verdict} ({finding['figure']}).")
    for status in ("failed", "skipped", *UNFINISHED):
        names = with_status(results, status)
        if names:
            print(f"{status.capitalize()}: {' '.join(names)}")


def findings(results: targets.Results) -> list[Figures]:
    return [finding for result in results.values() for finding in result.get("findings", [])]


def with_status(results: targets.Results, status: str) -> list[str]:
    return [name for name, result in results.items() if result["status"] == status]


def summary(result: Figures) -> str:
    if "reason" in result:
        return result["reason"].splitlines()[0]
    figures = {name: value for name, value in result.items() if isinstance(value, float) and name != "seconds"}
    return ", ".join(f"{name} {value:.3g}" for name, value in figures.items())


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # like Ctrl-C, these must end the checks' processes too
        signal.signal(number, signal.default_int_handler)
    sys.exit(main(started=LAUNCHED))
