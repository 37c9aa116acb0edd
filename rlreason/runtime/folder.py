"""The run folder: its one writer, and changing its files so that nothing is lost."""

import fcntl
import itertools
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from lightning.pytorch import Callback, Trainer

from rlreason.errors import RLReasonError, writing


class FolderWriter(Callback):
    """A callback that writes into the run folder. A run with one of these locks the folder."""

    def on_stop(self, trainer: Trainer) -> bool:
        """Called on all ranks if the run ends early with the weights of a whole step. Returns whether it is saved."""
        return False


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases this kind of lock when the process ends, however it ends, and no child inherits it."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a")
    with file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise RLReasonError(
                f"Another run is writing to {folder}. Stop it first, or choose another trainer.default_root_dir."
            ) from None
        except OSError as error:  # some clusters mount their file systems without locks
            warnings.warn(f"{folder} cannot be locked ({error.strerror}). Start no other run in it.", stacklevel=1)
        yield


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(file: Path) -> Iterator[IO[Any]]:
    """A stream of bytes that becomes `file` once it is whole."""
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with partial_path(file).open("wb") as stream:
            yield stream
        partial_path(file).replace(file)


def unused_path(path: Path) -> Path:
    """`path`, or if that is taken `path-2`, and so on."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not each.exists())


def keep_damaged(log: Path) -> None:
    """Before a log is written again without its unreadable lines."""
    copy = unused_path(log.with_name(f"{log.name}.damaged"))
    with writing(copy):
        shutil.copyfile(log, copy)
    warnings.warn(f"{log} is damaged, and goes on with its readable lines. {copy.name} is as it was.", stacklevel=1)
