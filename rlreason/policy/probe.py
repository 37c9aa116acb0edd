"""Deciding whether a model may take the fast path: first by its architecture, then by trying it."""

from typing import Any

import torch

from rlreason.policy.attention import IMPLEMENTATION
from rlreason.policy.head import head_logits
from rlreason.policy.passes import Branches, Decoder, packed_states, plain_logits


def enable_fast_path(model: Any, example: Branches) -> str | None:
    """Switch the model to our attention. If that would be wrong, leave it as it was and return the reason."""
    if reason := _architectural_obstacle(model):
        return reason
    config = model.config.get_text_config()
    config._attn_implementation_internal = IMPLEMENTATION  # of the language model only, not of an image encoder
    try:
        reason = _numerical_obstacle(model, example)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an unknown architecture can fail in any way
        reason = f"a trial pass failed ({type(error).__name__}: {str(error).splitlines()[:1]})"
    if reason:
        config._attn_implementation_internal = "sdpa"
    return reason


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
    decoder, decoded = Decoder(model, [example], len(example.completions)), []
    for tokens in torch.tensor(example.completions, device=model.device).T:
        decoded.append(decoder.states)
        decoder.advance(tokens, torch.ones_like(tokens).bool())

    # Huge states show a soft cap or scale that ordinary ones would hide.
    loud = decoder.states[:1, None] * 100
    with model.get_output_embeddings().register_forward_pre_hook(lambda *_: (loud,)):
        expected_loud = model(input_ids=tokens[:1, None], use_cache=False).logits.float()

    tolerance = 0.05 if model.dtype != torch.float32 else 1e-4 if expected.is_cpu else 5e-3  # a GPU may use TF32
    for name, states, logits in [
        ("packed pass", packed_states(model, [example]), expected),
        ("decoding", torch.stack(decoded, dim=1).flatten(0, 1), expected),
        ("output layer", loud, expected_loud),
    ]:
        error = (head_logits(model, states) - logits).norm() / logits.norm()
        if not error <= tolerance:
            return f"in a trial its {name} differed from the plain pass by {error:.1%}"
    return None
