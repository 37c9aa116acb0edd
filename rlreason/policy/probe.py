"""Deciding whether a model may take the fast path: first by its architecture, then by trying it."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from rlreason.policy.attention import IMPLEMENTATION
from rlreason.policy.cache import OneToken, Sizes, SlotCache
from rlreason.policy.head import head_logits
from rlreason.policy.passes import Branches, next_states, packed_states, plain_logits, prefill

_DEVICE_MISTAKE = re.compile("device|cuda", re.IGNORECASE)


def enable_fast_path(model: Any, example: Branches) -> str | None:
    """Switch the model to our attention. If that would be wrong, leave it as it was and return the reason."""
    if reason := _architectural_obstacle(model):
        return reason
    config = model.config.get_text_config()
    config._attn_implementation_internal = IMPLEMENTATION  # of the language model only, not of an image encoder
    try:
        reason = _numerical_obstacle(model, example)
    except Exception as error:  # an unknown architecture can fail in any way
        if isinstance(error, torch.OutOfMemoryError) or _DEVICE_MISTAKE.search(str(error)):
            raise
        reason = f"a trial pass failed ({type(error).__name__}: {str(error).splitlines()[:1]})"
        _try_a_known_model(model.device, model.dtype)
    if reason:
        config._attn_implementation_internal = "sdpa"
    return reason


def _try_a_known_model(device: torch.device, dtype: torch.dtype) -> None:
    """Raises if the trial fails on a small Llama too. The fault is then ours, and no reason to be slow in silence."""
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 8}
    config = AutoConfig.for_model("llama", num_attention_heads=2, num_key_value_heads=1, **sizes)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = AutoModelForCausalLM.from_config(config, attn_implementation=IMPLEMENTATION, dtype=dtype)
    _numerical_obstacle(model.to(device).eval(), Branches([1, 2], [[3, 4], [5, 6]]))


def _architectural_obstacle(model: Any) -> str | None:
    """What a short trial would not reveal."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or [])
    if other_layers := layer_types - {"full_attention"}:
        return f"it has {', '.join(sorted(other_layers))} layers"
    if not layer_types and getattr(config, "sliding_window", None):
        return "it has sliding_attention layers"
    if getattr(model, "_is_stateful", False):
        return "it has recurrent layers"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the sequence's length"
    if type(model.get_output_embeddings()) is not torch.nn.Linear:
        return "its output layer is not a plain linear one"
    if config._attn_implementation != "sdpa" or not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    return None


@torch.no_grad()
def _numerical_obstacle(model: Any, example: Branches) -> str | None:
    expected = plain_logits(model, [example]).float()
    decoded = _decoded_states(model, example)

    # Huge states show a soft cap or scale that ordinary ones would hide.
    loud = decoded[-1:, None] * 100
    with model.get_output_embeddings().register_forward_pre_hook(lambda *_: (loud,)):
        token = torch.tensor([example.completions[0][:1]], device=model.device)
        expected_loud = model(input_ids=token, use_cache=False).logits.float()

    tolerance = 0.05 if model.dtype != torch.float32 else 1e-4 if expected.is_cpu else 5e-3  # a GPU may use TF32
    for name, states, logits in [
        ("packed pass", packed_states(model, [example]), expected),
        ("decoding", decoded, expected),
        ("output layer", loud, expected_loud),
    ]:
        error = (head_logits(model, states) - logits).norm() / logits.norm()
        if not error <= tolerance:
            return f"in a trial its {name} differed from the plain pass by {error:.1%}"
    return None


def _decoded_states(model: Any, example: Branches) -> Tensor:
    """As `packed_states` gives them, but a token at a time."""
    tokens = torch.tensor(example.completions, device=model.device)
    count, length = tokens.shape
    cache = SlotCache(Sizes(count, length, 1, len(example.prompt)), seats=count)
    first, (position,) = prefill(model, cache, [example], [0])
    states, seats = [first.expand(count, -1)], torch.arange(count, device=model.device)
    for column in range(length - 1):
        columns = torch.full_like(seats, column)
        layout = OneToken(cache, columns, seats, torch.full_like(seats, len(example.prompt)))
        states.append(next_states(model, layout, tokens[:, column], position + columns))
    return torch.stack(states, dim=1).flatten(0, 1)
