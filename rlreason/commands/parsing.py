"""Reading settings, and turning jsonargparse's complaints into one line with a fix."""

import re
from typing import Any, NoReturn

import yaml
from jsonargparse import get_loader

from rlreason.commands.recipes import find_config
from rlreason.errors import RLReasonError, require, suggestion

_UNBIASED = "Training samples the whole distribution, as its gradient assumes; for validation set model.validation.{}."
_ADVICE = {
    "top_p": _UNBIASED.format("top_p"),
    "top_k": _UNBIASED.format("top_k"),
    "num_generations": "Here that is model.group_size.",
    "max_completion_length": "Here that is model.max_new_tokens.",
    "num_iterations": "Here that is model.passes_per_rollout.",
    "gradient_checkpointing": "Here that is model.activation_checkpointing.",
    "reward_funcs": "Here that is model.rewards.",
    "lr": "Here that is model.learning_rate.",
}


def read_config(name: str) -> dict[str, Any]:
    path = find_config(name)
    try:
        config = get_loader("yaml")(path.read_text(encoding="utf-8-sig"))  # unlike PyYAML's, it reads 1e-6 as a number
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise RLReasonError(f"{path} is not valid YAML in UTF-8: {error}") from error
    require(isinstance(config, dict), f"{path} must hold settings, such as `model: {{name: ...}}`.")
    return config


class OneLineErrors:
    """A mixin for jsonargparse's parser."""

    _option_string_actions: dict[str, Any]

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        cause: BaseException | None = ex
        while cause and not isinstance(cause, RLReasonError):
            cause = cause.__cause__ or cause.__context__
        raise cause or RLReasonError(self._explained(message)) from None

    def _explained(self, message: str) -> str:
        print("RAW", message)
        return message
