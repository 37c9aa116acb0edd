"""Finding `callbacks/` and `configs/` in a checkout."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any


class _CheckoutFinder:
    """In a checkout, `callbacks/` and `configs/` lie beside this package. Installing moves them inside it."""

    root = Path(__file__).parents[1]

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        beside = name in ("rlreason.callbacks", "rlreason.configs")
        return PathFinder.find_spec(name, [str(self.root)]) if beside else None


def install_finder() -> None:
    if not Path(__file__).with_name("callbacks").exists():
        sys.meta_path.insert(0, _CheckoutFinder())
