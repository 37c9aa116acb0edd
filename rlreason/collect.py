"""Sampling and scoring. Each rank does a share of the problems, and all ranks end up with all the groups."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from rlreason.distributed import gather, rank, world_size
from rlreason.errors import out_of_memory_advice, require
from rlreason.policy.encoder import PromptEncoder
from rlreason.problem import Completion, Judgement, Problem
from rlreason.rewards import Scorer
from rlreason.rollout import Group, Prompt, Rewards, Rollout, Sample
from rlreason.sampling import Sampler, SamplingSettings
from rlreason.sampling.draw import completion_seeds

ProblemStream = Callable[[int, int, int], list[Problem]]  # from a seed, a step and an attempt to the global batch


@dataclass
class Collector:
    encoder: PromptEncoder
    sampler: Sampler
    scorer: Scorer
    seed: int
    max_steps: int
    check_range: bool
    max_prompt_tokens: int | None
    _served_step: int | None = field(default=None, init=False)
    _spent: dict[str, float] = field(default_factory=dict, init=False)

    def rollout(
        self,
        problems_at: ProblemStream,
        step: int,
        settings: SamplingSettings,
        resample_attempts: int = 0,
        with_greedy: bool = False,
        trial: int = 0,
    ) -> Rollout:
        """A step's groups. Those without signal give way to fresh ones, for up to `resample_attempts` more batches.

        Each `trial` above 0 is an independent rollout of the same step, for measurements.
        """

        def batch(attempt: int) -> list[Group]:
            attempt += trial * (resample_attempts + 1)
            return self.groups(problems_at(self.seed, step, attempt), step, settings, (step, attempt))

        self._spent = {}
        groups = batch(0)
        first = self._rewards(groups)
        wanting, attempt = first.tied.nonzero()[:, 0].tolist(), 0
        while wanting and attempt < resample_attempts:
            attempt += 1
            fresh = batch(attempt)
            for index in (~self._rewards(fresh).tied).nonzero()[: len(wanting), 0].tolist():
                groups[wanting.pop(0)] = fresh[index]

        rollout = Rollout(groups, self._rewards(groups))
        rollout.rewards.lengths = rollout.lengths
        if with_greedy:
            greedy = replace(settings, count=1, temperature=0)
            rollout.rewards.greedy = _values(self.groups([g.problem for g in groups], step, greedy, ()))[:, 0]
        if resample_attempts:
            rollout.metrics["resampling/attempts"] = attempt
            rollout.metrics["resampling/reward_before"] = first.total.nanmean().item()
        rollout.metrics |= self._spent
        return rollout

    def groups(
        self,
        problems: Sequence[Problem],
        step: int,
        settings: SamplingSettings,
        stream: tuple[int | str, ...],
        offset: int = 0,
    ) -> list[Group]:
        """The noise of a group depends only on the seed, `stream` and `offset` plus its place among the problems."""
        mine = range(len(problems))[rank() :: world_size()]
        seeds = [completion_seeds(self.seed, *stream, offset + index, count=settings.count) for index in mine]

        def sample() -> list[tuple[Prompt, list[Sample]]]:
            prompts = [self._encode(problems[index]) for index in mine]
            with out_of_memory_advice("sampling", "model.sampler.batch_size or model.max_new_tokens"):
                samples = self.sampler.sample(prompts, seeds, settings)
            # Images stay behind: every rank has them, through the problem.
            return [(replace(prompt, images=()), group) for prompt, group in zip(prompts, samples, strict=True)]

        started = time.perf_counter()
        with self.sampler.serving(weights_changed=step != self._served_step):
            self._served_step = step
            shares = gather(sample)
        groups = []
        for index, problem in enumerate(problems):
            prompt, samples = shares[index % len(shares)][index // len(shares)]
            texts = [self.encoder.decode(sample) for sample in samples]
            groups.append(Group(problem, replace(prompt, images=problem.images), samples, texts, judgements=[]))

        sampled = time.perf_counter()
        judged = gather(lambda: self._judge([groups[index] for index in mine], step))
        for index, group in enumerate(groups):
            start = index // len(judged) * settings.count
            group.judgements = judged[index % len(judged)][start : start + settings.count]
        tokens = sum(len(sample.token_ids) for group in groups for sample in group.samples)
        spent = {"time/sample": sampled - started, "time/score": time.perf_counter() - sampled, "tokens/step": tokens}
        self._spent = {name: self._spent.get(name, 0) + amount for name, amount in spent.items()}
        return groups

    def _encode(self, problem: Problem) -> Prompt:
        """Files were checked when they loaded, but of a generated task only a sample."""
        prompt, limit = self.encoder.encode(problem), self.max_prompt_tokens
        require(
            not limit or len(prompt.token_ids) <= limit,
            f"{problem.origin} has {len(prompt.token_ids)} tokens, over the limit of {limit}. "
            "Raise data.max_prompt_tokens, lower model.max_new_tokens, or choose an easier level.",
        )
        return prompt

    def _judge(self, groups: list[Group], step: int) -> list[Judgement]:
        completions = [
            Completion(group.problem, text, sample.token_ids, sample.truncated, group.prompt.prefill)
            for group in groups
            for text, sample in zip(group.texts, group.samples, strict=True)
        ]
        return self.scorer.score(completions, check_range=self.check_range, step=step, max_steps=self.max_steps)

    def _rewards(self, groups: list[Group]) -> Rewards:
        rewards = self.scorer.rewards
        weights, low, high = torch.tensor([(r.weight, r.low, r.high) for r in rewards], dtype=torch.float64).T
        return Rewards(_values(groups), [reward.name for reward in rewards], weights, low, high)


def _values(groups: list[Group]) -> Tensor:
    rows = [[[torch.nan if r is None else r for r in j.rewards] for j in group.judgements] for group in groups]
    return torch.tensor(rows, dtype=torch.float64)
