"""How a step rounds: undoing Lightning's precision, as the policy opens its own autocast, and fixing sums' order."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_default_dtype(default)


@contextmanager
def deterministic(device: torch.device, strictly: bool = False) -> Iterator[None]:
    """Inside, CUDA takes the kernels that add in a fixed order. An operator with none warns or, `strictly`, raises."""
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
