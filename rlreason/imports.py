"""Finding a user's reward, task or estimator from its name in a setting."""

import importlib.util
import logging
import pkgutil
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from rlreason.errors import RLReasonError, import_extra, suggestion


def import_object(reference: str) -> Any:
    """The object named by `file.py:name`, `package.module:name` or `package.module.name`."""
    location, _, name = reference.rpartition(":" if ":" in reference else ".")
    try:
        module = _import_file(Path(location)) if location.endswith(".py") else _import_module(location)
    except RLReasonError:
        raise
    except Exception as error:
        raise RLReasonError(
            f"Cannot import '{reference}' ({type(error).__name__}: {error}). "
            "Write it as file.py:name or package.module:name, and check that the file runs."
        ) from error
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise RLReasonError(f"'{location}' defines no '{name}'. {suggestion(name, public)}")
    return getattr(module, name)


def import_bitsandbytes() -> None:
    """On some CPUs its import downloads and runs a kernel from the hub, which we do not use. Keep it from doing so."""
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        import_extra("bitsandbytes", "lora")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


def _import_module(name: str) -> Any:
    # A console script, unlike `python -m`, does not look in the working folder.
    _search_last(Path.cwd())
    return pkgutil.resolve_name(name)


def _import_file(path: Path) -> ModuleType:
    file = path.expanduser().resolve()
    if not file.is_file():
        raise RLReasonError(f"There is no file '{path}' (looked for {file}). Check the path.")
    name = f"{file.stem}_{zlib.crc32(bytes(file)):08x}"  # a file called math.py must not replace that module
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        _search_last(file.parent)  # so that the file can import its neighbours
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
