"""The model's output layer, run by us so that `[tokens, vocabulary]` never exists in training."""

from typing import Any

from torch import Tensor

from rlreason.policy.fast.kernels.types import HeadOptions


def head_options(model: Any) -> HeadOptions:
    """Read what the model's own `forward` applies after its output layer."""
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return HeadOptions(scale, getattr(config, "final_logit_softcapping", None))


def head_logits(model: Any, states: Tensor) -> Tensor:
    return head_options(model).transformed(model.get_output_embeddings()(states))
