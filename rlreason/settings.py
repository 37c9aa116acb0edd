"""Reading a configuration from its file or, if it is a shipped one, its name."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from rlreason.errors import RLReasonError, require, suggestion

# Modules that a released config.yaml may name in a class path, and where those classes are now.
_RELEASED_MODULES = {
    "rlreason.checkpoint": "rlreason.runtime.checkpoint",
    "rlreason.sampling.vllm_colocated": "rlreason.sampling",
    "rlreason.sampling.vllm_server": "rlreason.sampling",
    "rlreason.strategy": "rlreason",
}


def read_config(name: str) -> dict[str, Any]:
    path = find_config(name)
    try:
        config = get_loader("yaml")(path.read_text(encoding="utf-8-sig"))  # unlike PyYAML's, it reads 1e-6 as a number
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise RLReasonError(f"{path} is not valid YAML in UTF-8: {error}") from error
    require(isinstance(config, dict), f"{path} must hold settings, such as `model: {{name: ...}}`.")
    return _with_present_class_paths(config)


def _with_present_class_paths(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_present_class_paths, value))
    if not isinstance(value, dict):
        return value
    module, _, name = str(value.get("class_path")).rpartition(".")
    updated = {key: _with_present_class_paths(item) for key, item in value.items()}
    if module in _RELEASED_MODULES:
        updated["class_path"] = f"{_RELEASED_MODULES[module]}.{name}"
    return updated


def flattened(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting under its command-line name. A mapping's own value is its class, or else True."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield f"{prefix}{key}", value.get("class_path", True)
            children = value.get("init_args") if "class_path" in value else value
            yield from flattened(children or {}, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def find_config(name: str) -> Path:
    """Return the file of that name, or else the shipped configuration."""
    if Path(name).is_file():
        return Path(name)
    shipped = shipped_configs()
    stem = name.removeprefix("configs/").removesuffix(".yaml")
    require(stem in shipped, f"There is no file or recipe '{name}'. {suggestion(Path(name).stem, shipped)}")
    return shipped[stem]


def shipped_configs() -> dict[str, Path]:
    folder = Path(next(iter(import_module("rlreason.configs").__path__)))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
