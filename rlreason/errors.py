"""The errors that a user can mend. The command line prints them as one line, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class RLReasonError(Exception):
    """A mistake in settings, data or rewards. The message names the cause and the fix."""


class SamplerError(RLReasonError):
    """The sampler is unreachable or holds the wrong weights. The policy is intact, so the run saves a checkpoint."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or lists them all if none is near."""
    by_folded = {option.casefold(): option for option in known}
    if nearest := difflib.get_close_matches(name.casefold(), by_folded, n=1):
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    return f"Choose from: {', '.join(by_folded.values())}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an optional extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise RLReasonError(
            f"This needs '{error.name}', which is not installed. In the rlreason checkout, run: pip install '.[{extra}]'"
        ) from error
