"""Reinforcement learning with verifiable rewards for language models, on Lightning."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that the command line and `rlreason.functional` start without Lightning or transformers.
_HOMES = {
    "AdvantageCallback": "advantage",
    "AdvantageWrapper": "advantage",
    "FSDP2Strategy": "strategy",
    "LoRA": "policy.source",
    "PolicyLoss": "loss",
    "ProblemData": "data.module",
    "RLReasonError": "errors",
    "ReasoningModule": "module",
    "Rewards": "rollout",
    "Rollout": "rollout",
    "ValidationSampling": "sampling",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlreason' has no attribute '{name}'")
    return getattr(import_module(f"rlreason.{_HOMES[name]}"), name)


class _CheckoutFinder:
    """In a checkout, `callbacks/` and `configs/` lie beside this package. Installing moves them inside it."""

    root = Path(__file__).parents[1]

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        beside = name in ("rlreason.callbacks", "rlreason.configs")
        return PathFinder.find_spec(name, [str(self.root)]) if beside else None


if not Path(__file__).with_name("callbacks").exists():
    sys.meta_path.insert(0, _CheckoutFinder())
