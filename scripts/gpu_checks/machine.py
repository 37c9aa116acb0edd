"""The card, its rates, and the versions of the packages."""

import os
import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec

import torch

import rlreason
from gpu_checks.bench import Figures
from gpu_checks.floors import Rates

PACKAGES = ["torch", "triton", "transformers", "lightning", "peft", "bitsandbytes", "trl", "vllm"]
# The targets were set against these, so a slow measurement must not make them easier.
LISTED_RATES = {"H100": Rates(3.0e12, 790e12), "H200": Rates(4.3e12, 790e12)}


def describe(device: str) -> Figures:
    found: Figures = {"device": device, "name": platform.machine(), "cores": os.cpu_count() or 1}
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        found |= {"name": gpu.name, "gpu_gb": gpu.total_memory / 1e9, "cuda": torch.version.cuda}
    found |= {"python": platform.python_version(), "rlreason": rlreason.__version__}
    return found | {name: version(name) if find_spec(name) else None for name in PACKAGES}


def measure_rates(device: str) -> Rates:
    """Time a large copy and a large product in bfloat16."""
    side = 8192 if device == "cuda" else 256
    matrices = torch.randn(8, side, side, dtype=torch.bfloat16, device=device)
    copying = _best_seconds(matrices.clone, device)
    multiplying = _best_seconds(lambda: matrices[0] @ matrices[1].T, device)
    return Rates(bytes_per_second=2 * matrices.nbytes / copying, flops_per_second=2 * side**3 / multiplying)


def choose_rates(name: str, measured: Rates) -> tuple[Rates, str]:
    """Return the rates for the floors, and where they come from."""
    for card, listed in LISTED_RATES.items():
        if card in name:
            rates = Rates(
                bytes_per_second=max(listed.bytes_per_second, measured.bytes_per_second),
                flops_per_second=max(listed.flops_per_second, measured.flops_per_second),
            )
            source = f"listed for an {card}" if rates == listed else f"the higher of an {card}'s and the measured"
            return rates, source
    return measured, "measured"


def _best_seconds(work: Callable[[], object], device: str) -> float:
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return min(seconds)
