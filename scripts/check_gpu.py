"""Check and time rlreason on this machine's GPU, with random models and no network.

    python scripts/check_gpu.py

It runs from a checkout, installed or not, and needs only torch, transformers, Lightning and peft. It writes one JSON
report, goes on after a check that fails, and then exits with 1. Choose a GPU with CUDA_VISIBLE_DEVICES.
"""

import os
import sys
from pathlib import Path

if __name__ == "__main__":  # before the imports that these affect
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import gc
import json
import logging
import platform
import resource
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec

import torch
import transformers
from gpu_checks import equality, speed
from gpu_checks.bench import QWEN_1_5B, SMALL, Bench, Figures, Shape, Skipped

import rlreason
from rlreason import LoRA

SHAPES = {"1.5b": QWEN_1_5B, "small": SMALL}
PACKAGES = ["torch", "transformers", "lightning", "peft", "bitsandbytes"]

Check = Callable[[Bench], Figures]


def checks(timed: Shape) -> dict[str, Check]:
    """The slowest and the least certain come last."""
    return {
        "exact_fp32": partial(equality.against_plain, precision="32-true"),
        "exact_bf16": partial(equality.against_plain, precision="bf16-mixed"),
        "samples": equality.samples,
        "train_full": equality.train_and_resume,
        "train_lora": partial(equality.train_and_resume, lora=LoRA(4)),
        "train_qlora": partial(equality.train_and_resume, lora=LoRA(4), quantization="nf4"),
        "time_generate": partial(speed.generate, shape=timed),
        "time_step": partial(speed.step, shape=timed, compile=False),
        "compiled_samples": equality.compiled_samples,
        "time_compiled_step": partial(speed.step, shape=timed, compile=True),
        "compiled_qlora": equality.compiled_qlora,
    }


def outcome(check: Check, bench: Bench) -> Figures:
    started, on_gpu = time.perf_counter(), bench.device.type == "cuda"
    try:
        gc.collect()  # a finished Trainer holds its model in a cycle
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        result = {"status": "passed", **check(bench)}
        if on_gpu:
            result["peak_gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
            result["peak_gpu_reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
    except Skipped as reason:
        result = {"status": "skipped", "reason": str(reason)}
    except Exception as error:
        result = {"status": "failed", "reason": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    return result | {"seconds": time.perf_counter() - started}


def machine(device: torch.device) -> Figures:
    versions = {name: version(name) if find_spec(name) else None for name in PACKAGES}
    found = {"device": device.type, "python": platform.python_version(), "rlreason": rlreason.__version__, **versions}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        found |= {"gpu": gpu.name, "gpu_gb": gpu.total_memory / 1e9, "cuda": torch.version.cuda}
    return found


def summary(result: Figures) -> str:
    if "reason" in result:
        return result["reason"].splitlines()[0]
    return ", ".join(f"{name} {value:.4g}" for name, value in result.items() if isinstance(value, float))


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shape", choices=SHAPES, help="of the timed model: 1.5b on a GPU and small on a CPU")
    parser.add_argument("--only", nargs="+", choices=checks(SMALL), metavar="CHECK", help="any of %(choices)s")
    parser.add_argument("--report", type=Path, default=Path("runs/check_gpu.json"), help="by default %(default)s")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. To try the script without one, add --device cpu.")
    options.shape = options.shape or ("1.5b" if options.device == "cuda" else "small")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options, started = parse(arguments), time.perf_counter()
    device, shape = torch.device(options.device), SHAPES[options.shape]
    results: dict[str, Figures] = {}
    report = {"machine": machine(device), "timed_shape": asdict(shape), "checks": results}
    options.report.parent.mkdir(parents=True, exist_ok=True)
    chosen = {name: check for name, check in checks(shape).items() if name in (options.only or [name])}
    with tempfile.TemporaryDirectory() as root:
        bench = Bench(device, Path(root))
        for name, check in chosen.items():
            print(f"{name:20}", end="", flush=True)
            results[name] = outcome(check, bench)
            print(f"{results[name]['status']:9}{summary(results[name])}", flush=True)
            report |= {
                status: [n for n in results if results[n]["status"] == status] for status in ("failed", "skipped")
            }
            report["not_reached"] = [later for later in chosen if later not in results]
            report["seconds"] = time.perf_counter() - started
            report["peak_host_gb"] = peak_host_bytes() / 1e9
            options.report.write_text(json.dumps(report, indent=2) + "\n")  # each time, in case the next one crashes
    print(f"{len(report['failed'])} failed and {len(report['skipped'])} skipped. The report is {options.report}.")
    return 1 if report["failed"] else 0


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    sys.exit(main())
