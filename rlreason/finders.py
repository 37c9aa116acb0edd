"""Finding the modules that are not where their import path says."""

import sys
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

# Released import paths, which programs and stored configurations may name, and where each module lives.
MOVED = {
    **{name: f"learn.{name}" for name in ("batching", "loss", "optimization", "update")},
    **{name: f"runtime.{name}" for name in ("checkpoint", "distributed", "loop", "strategy")},
}


class _MovedFinder(Loader):
    """Both paths give the same module object, so its classes are the same under either."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        package, _dot, module = name.partition(".")
        return ModuleSpec(name, self) if package == "rlreason" and module in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"rlreason.{MOVED[module.__name__.removeprefix('rlreason.')]}")


class _CheckoutFinder:
    """In a checkout, `callbacks/` and `configs/` lie beside this package. Installing moves them inside it."""

    root = Path(__file__).parents[1]

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        beside = name in ("rlreason.callbacks", "rlreason.configs")
        return PathFinder.find_spec(name, [str(self.root)]) if beside else None


def install_finders() -> None:
    sys.meta_path.append(_MovedFinder())
    if not Path(__file__).with_name("callbacks").exists():
        sys.meta_path.insert(0, _CheckoutFinder())
