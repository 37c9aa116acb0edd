"""What both vLLM samplers send to an engine, and what they ask of its answers."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from rlreason.errors import SamplerError
from rlreason.policy.model import Policy
from rlreason.rollout import Prompt, Sample
from rlreason.runtime.distributed import gather
from rlreason.sampling.base import SamplingSettings

Weights = Iterator[tuple[str, Tensor]]


def sampling_params(policy: Policy, settings: SamplingSettings, seed: int) -> dict[str, Any]:
    """Arguments of vLLM's `SamplingParams` for one completion. With `n` above 1, it would derive the seeds itself."""
    strings = policy.encoder.stop_strings.safe_in_raw_text  # the others are found afterwards
    return {
        "seed": seed,
        "max_tokens": settings.max_new_tokens,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "top_k": settings.top_k or 0,
        "stop_token_ids": policy.encoder.stop_ids,
        "ignore_eos": True,  # the engine adds no stop tokens of its own
        "logprobs": 0,  # the sampled token's, and no others
        "stop": strings,
        "detokenize": bool(strings),
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }


def engine_prompt(policy: Policy, prompt: Prompt) -> tuple[list[int], list[Any]]:
    """Token ids and images. The engine expands each image's placeholder itself."""
    images = [load().convert("RGB") for load in prompt.images]
    return policy.encoder.tokenize(prompt.text) if images else prompt.token_ids, images


def checked_sample(
    policy: Policy, prompt: Prompt, limit: int, prompt_ids: list[int], token_ids: list[int], logprobs: list[float]
) -> Sample:
    if prompt_ids != prompt.token_ids:
        raise SamplerError(
            f"vLLM read a prompt as other tokens than the trainer ({len(prompt_ids)} against {len(prompt.token_ids)}). "
            "Give vLLM the same image settings, as mm_processor_kwargs, or use the builtin sampler."
        )
    sample = policy.encoder.cut(Sample(token_ids, logprobs, not token_ids or token_ids[-1] not in policy.stop_ids))
    if sample.truncated and len(token_ids) < limit:
        raise SamplerError(
            f"vLLM gave up a completion after {len(token_ids)} of {limit} tokens. See its log, and its max_model_len."
        )
    return sample


def adapter_rank(policy: Policy) -> int:
    assert policy.adapter
    return max([policy.adapter.config.r, *policy.adapter.config.rank_pattern.values()])


def send_weights(policy: Policy, send: Callable[[Weights], None]) -> None:
    """Give `send` the adapter's weights, or else all of the model's. All ranks call this, and learn if it fails."""
    weights = policy.trained_weights() if policy.adapter else checkpoint_weights(policy, _whole)

    def work() -> None:
        try:
            send(chain(weights))  # unlike a generator, a chain cannot be closed by its reader
        finally:
            deque(weights, maxlen=0)  # under FSDP, the other ranks wait for this one in every gather

    with torch.inference_mode(False), torch.no_grad():
        gather(work)


def checkpoint_weights(policy: Policy, values: Callable[[Tensor], Tensor]) -> Weights:
    """Named and laid out as in the model's files, which is what vLLM reads. Frozen ones too: a reload wants all."""
    for _, siblings in groupby(policy.model.named_parameters(), key=lambda named: named[0].rsplit(".", 2)[0]):
        weights = {name: values(weight.detach()) for name, weight in siblings}
        yield from revert_weight_conversion(policy.model, weights).items()


def _whole(weight: Tensor) -> Tensor:
    return weight.full_tensor() if isinstance(weight, DTensor) else weight
