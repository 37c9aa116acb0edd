"""How a step rounds: a command's precision, keeping Lightning's autocast out, and a fixed order for sums."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.accelerators import CUDAAccelerator


def compute_dtype(precision: str) -> torch.dtype:
    return torch.float32 if precision == "32-true" else torch.bfloat16


def weight_dtype(precision: str, has_adapter: bool) -> torch.dtype:
    """Return the dtype of the model's own weights. If they train, bfloat16 would round most of RL's updates away."""
    return torch.float32 if precision == "bf16-mixed" and not has_adapter else compute_dtype(precision)


def default_precision(accelerator: Any = "auto", devices: Any = 1) -> str:
    """Return `bf16-mixed` if all the cards that these Trainer settings choose have native bfloat16, else `32-true`."""
    may_use_cuda = accelerator in ("auto", "gpu", "cuda") or isinstance(accelerator, CUDAAccelerator)
    if not (may_use_cuda and torch.cuda.is_available()):
        return "32-true"
    cards = CUDAAccelerator.parse_devices(-1 if devices == "auto" else devices) or []
    # Reading a card's properties makes no context on it. `is_bf16_supported` may, and it counts emulation too.
    return "bf16-mixed" if all(torch.cuda.get_device_properties(card).major >= 8 for card in cards) else "32-true"


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Undo Lightning's precision, which spans a whole step. The policy opens its own autocast for single passes."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_default_dtype(default)


@contextmanager
def deterministic(device: torch.device, strictly: bool = False) -> Iterator[None]:
    """Make CUDA take the kernels that add in a fixed order. An operator with none warns or, `strictly`, raises."""
    if device.type != "cuda":
        yield
        return
    settings: Any = torch.utils.deterministic
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=not strictly and (only_warned or not was_on))
    settings.fill_uninitialized_memory = False  # that would write every new tensor twice
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        settings.fill_uninitialized_memory = filled
