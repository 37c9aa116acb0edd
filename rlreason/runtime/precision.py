"""Choosing a command's precision, and keeping Lightning's autocast out of a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.accelerators import CUDAAccelerator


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
