"""vLLM's Transformers backend rewrites transformers' own model classes, which the trainer's models share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torch import nn


@contextmanager
def classes_kept_usable(model: nn.Module) -> Iterator[None]:
    """Keep `model` able to run, and others of its kind able to load, after an engine has started inside this."""
    constructors: dict[Any, Callable[..., None]] = {type(module): type(module).__init__ for module in model.modules()}
    try:
        yield
    finally:
        for kind, original in constructors.items():
            if kind.__init__ is not original:
                kind.__init__ = _by_caller(original, kind.__init__)
                kind.do_not_compile = True  # vLLM's call reads this, and its own instances set it for themselves


def _by_caller(original: Callable[..., None], rewritten: Callable[..., None]) -> Callable[..., None]:
    from vllm.config import get_current_vllm_config_or_none

    @wraps(original)
    def construct(*arguments: Any, **options: Any) -> None:
        (original if get_current_vllm_config_or_none() is None else rewritten)(*arguments, **options)

    return construct
