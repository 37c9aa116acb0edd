"""`rlreason recipes`, and finding a shipped configuration by its name."""

import argparse
from importlib import import_module
from pathlib import Path

from rlreason.errors import require, suggestion


def recipes(options: list[str]) -> None:
    parser = argparse.ArgumentParser("rlreason recipes", description="Use one with: rlreason fit --config NAME")
    parser.add_argument("name", nargs="?", help="print this one; without a name, list them all")
    if name := parser.parse_args(options).name:
        print(find_config(name).read_text(), end="")
    else:
        for name, path in _shipped().items():
            print(f"{name:28}{path.read_text().splitlines()[0].removeprefix('# ')}")


def find_config(name: str) -> Path:
    """A file, or else a shipped configuration."""
    if Path(name).is_file():
        return Path(name)
    shipped, stem = _shipped(), name.removeprefix("configs/").removesuffix(".yaml")
    require(stem in shipped, f"There is no file or recipe '{name}'. {suggestion(Path(name).stem, shipped)}")
    return shipped[stem]


def _shipped() -> dict[str, Path]:
    folder = Path(next(iter(import_module("rlreason.configs").__path__)))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
