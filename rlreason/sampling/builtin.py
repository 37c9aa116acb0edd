"""Sampling with the policy itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from rlreason.errors import require
from rlreason.policy.cpu_linear import prepared_once
from rlreason.policy.head import head_logits
from rlreason.policy.passes import Branches, Decoder, model_inputs
from rlreason.rollout import Prompt, Sample
from rlreason.sampling.base import Sampler, SamplingSettings
from rlreason.sampling.draw import draw


class BuiltinSampler(Sampler):
    """Samples with the policy's own weights. The samples do not depend on batching, devices or resuming.

    Args:
        batch_size: The most completions that one device decodes at once. Lower it if sampling runs out of memory.
    """

    def __init__(self, batch_size: int = 128) -> None:
        require(batch_size > 0, f"model.sampler.batch_size must be at least 1, not {batch_size}.")
        self.batch_size = batch_size

    @contextmanager
    def serving(self, weights_changed: bool) -> Iterator[None]:
        with self.policy.inference(), prepared_once(self.policy.model):
            yield

    def sample(
        self, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]], settings: SamplingSettings
    ) -> list[list[Sample]]:
        policy = self.policy
        width = min(settings.count, self.batch_size)
        alone = not policy.fast and any(prompt.images for prompt in prompts)
        height = 1 if alone else self.batch_size // width
        groups: list[list[Sample]] = [[] for _ in prompts]
        for top in range(0, len(prompts), height):
            batch = [Branches(p.token_ids, [], policy.encoder.image_inputs(p)) for p in prompts[top : top + height]]
            for left in range(0, settings.count, width):
                block = torch.tensor([row[left : left + width] for row in seeds[top : top + height]])
                draws = _Draws(block.flatten().to(policy.device), settings, policy.encoder.stop_ids)
                (_decode if policy.fast else _generate)(policy.model, batch, block.size(1), draws)
                for index, sample in enumerate(draws.samples()):
                    groups[top + index // block.size(1)].append(sample)
        return groups


class _Draws:
    """The tokens drawn so far for one batch."""

    def __init__(self, seeds: Tensor, settings: SamplingSettings, stop_ids: list[int]) -> None:
        self.seeds, self.settings, self.stop_ids = seeds, settings, stop_ids
        self.tokens = seeds.new_zeros(len(seeds), settings.max_new_tokens)
        self.logprobs = torch.zeros_like(self.tokens, dtype=torch.float32)
        self.position = 0

    def next(self, logits: Tensor, rows: Tensor | slice) -> Tensor:
        tokens, logprobs = draw(logits, self.seeds[rows], self.position, self.settings)
        self.tokens[rows, self.position], self.logprobs[rows, self.position] = tokens, logprobs
        self.position += 1
        return tokens

    def samples(self) -> Iterator[Sample]:
        require(not self.logprobs.isnan().any(), "The model's logits are not finite. Check its weights and precision.")
        for tokens, logprobs in zip(self.tokens.tolist(), self.logprobs.tolist(), strict=True):
            end = next((index + 1 for index, token in enumerate(tokens) if token in self.stop_ids), None)
            yield Sample(tokens[:end], logprobs[:end], truncated=end is None)


def _decode(model: Any, batch: list[Branches], group_size: int, draws: _Draws) -> None:
    """The fast path: each prompt runs once, and finished completions leave the batch."""
    decoder = Decoder(model, batch, group_size)
    stop_ids = draws.seeds.new_tensor(draws.stop_ids)
    while True:
        tokens = draws.next(head_logits(model, decoder.states), decoder.cache.slots)
        unfinished = ~torch.isin(tokens, stop_ids)
        if draws.position == draws.settings.max_new_tokens or not unfinished.any():
            return
        decoder.advance(tokens, unfinished)


def _generate(model: Any, batch: list[Branches], group_size: int, draws: _Draws) -> None:
    """The plain path: transformers runs the model and its cache, and is left with only our token to choose."""

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        return torch.full_like(logits, -torch.inf).scatter(-1, draws.next(logits, slice(None))[:, None], 0)

    rows = [torch.tensor(branches.prompt) for branches in batch for _ in range(group_size)]
    token_ids = pad_sequence(rows, batch_first=True, padding_side="left")
    real = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    own_defaults = model.generation_config  # they would fill in every setting that ours leaves open
    model.generation_config = GenerationConfig(
        max_new_tokens=draws.settings.max_new_tokens, eos_token_id=draws.stop_ids or None, pad_token_id=0
    )
    try:
        with model_inputs(model, token_ids, torch.zeros_like(real).bool(), batch[0]) as inputs:
            model.generate(**inputs, attention_mask=real.to(model.device), logits_processor=[choose], synced_gpus=False)
    finally:
        model.generation_config = own_defaults
