"""What the step asks of a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain

from rlreason.errors import require
from rlreason.policy.model import Policy
from rlreason.policy.source import ModelSource
from rlreason.rollout import Prompt, Sample


@dataclass(frozen=True)
class SamplingSettings:
    """Only these shape the samples. Of the model's own generation config, nothing but its stop tokens is used."""

    count: int  # completions of each prompt
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)
class ValidationSampling:
    """How validation samples.

    Args:
        samples: Completions of each problem: the largest k of pass@k.
        temperature: By default 0, which is greedy, for one sample, and the training temperature for several.
        top_p: Sample only among the likeliest tokens that together hold this much probability.
        top_k: Sample only among this many tokens.
        max_new_tokens: By default the same as in training.
    """

    samples: int = 1
    temperature: float | None = None
    top_p: float = 1.0
    top_k: int | None = None
    max_new_tokens: int | None = None

    def settings(self, training: SamplingSettings) -> SamplingSettings:
        default = training.temperature if self.samples > 1 else 0
        temperature = default if self.temperature is None else self.temperature
        for name in ("samples", "top_k", "max_new_tokens"):
            count = getattr(self, name)
            require(count is None or count > 0, f"model.validation.{name} must be at least 1, not {count}.")
        require(0 < self.top_p <= 1, f"model.validation.top_p must be above 0 and at most 1, not {self.top_p}.")
        require(
            temperature > 0 or (temperature == 0 and self.samples == 1),
            f"model.validation.temperature is {temperature}. It must be above 0, or 0 with a single sample.",
        )
        limit = self.max_new_tokens or training.max_new_tokens
        return SamplingSettings(self.samples, limit, temperature, self.top_p, self.top_k)


class Sampler(ABC):
    """Turns prompts into completions. Every rank has one, for its own share of the step's prompts.

    A subclass must define `sample`, and may override the other methods.
    """

    policy: Policy  # from `start` on

    def check(self, source: ModelSource) -> None:  # noqa: B027
        """Refuse what cannot work. Called before the model loads."""

    def start(self, policy: Policy, max_tokens: int | None) -> None:
        """Called on all ranks, once the policy has its weights. `max_tokens` bounds a prompt with its completion."""
        self.policy = policy

    def serving(self, weights_changed: bool) -> AbstractContextManager[None]:
        """Make the policy's current weights ready for `sample`. All ranks enter and leave this together.

        By default `sample` may then call `self.policy.model`, under any strategy and precision. A sampler with its own
        copy of the model overrides this, and fetches `self.policy.trained_weights()` if they have changed.
        """
        return self.policy.inference()

    @abstractmethod
    def sample(
        self, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]], settings: SamplingSettings
    ) -> list[list[Sample]]:
        """`settings.count` samples of each prompt, each with its own seed. Other ranks take no part in this."""

    def stop(self) -> None:  # noqa: B027
        """Free what `start` took."""


def checked_samples(
    sampler: Sampler, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]], settings: SamplingSettings
) -> list[list[Sample]]:
    groups, name = sampler.sample(prompts, seeds, settings), f"{type(sampler).__name__}.sample"
    groups = list(groups) if isinstance(groups, Iterable) else []
    require(
        [isinstance(group, Sized) and len(group) for group in groups] == [settings.count] * len(prompts),
        f"{name} must return a list for each of the {len(prompts)} prompts, with {settings.count} samples in each.",
    )
    for sample in chain.from_iterable(groups):
        require(isinstance(sample, Sample), f"{name} must return rlreason.sampling.Sample objects.")
        require(
            isinstance(sample.token_ids, Sequence) and 0 < len(sample.token_ids) == len(sample.logprobs),
            f"{name} must give each sample a list (not a tensor) of at least one token id, and one log-probability "
            "for each.",
        )
    return groups
