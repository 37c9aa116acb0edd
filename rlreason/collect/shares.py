"""Dealing a step's problems out to the ranks, and bringing the ranks' groups together."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from rlreason.problem import Judgement, Problem, message_text
from rlreason.rollout import Group, Outline, Prompt, Sample
from rlreason.runtime.distributed import gather, gather_rows
from rlreason.sampling import SamplingSettings


class Share(NamedTuple):
    """What one rank is to sample."""

    problems: Sequence[Problem]  # of all the ranks
    places: list[list[int]]  # each rank's among those
    seeds: list[list[int]]  # of this rank's completions
    settings: SamplingSettings
    step: int  # which rewards are told


class Heading(NamedTuple):
    """All of a group but its problem, which every rank has, and its tokens."""

    prompt: Prompt  # without its images, which are the problem's
    outlines: list[Outline]
    judgements: list[Judgement]

    def group(self, problem: Problem, tokens: Tensor, decode: Callable[[Sample], str]) -> Group:
        prompt = replace(self.prompt, images=problem.images)
        return Group(problem, prompt, self.outlines, self.judgements, tokens, decode)


class Scored(NamedTuple):
    """One rank's groups, in the form in which they are sent to the others."""

    headings: list[Heading]
    tokens: Tensor
    times: dict[str, float]


def deal(problems: Sequence[Problem], ranks: int) -> list[list[int]]:
    """Return each rank's places among the problems. All get the same mix of data sets, tasks and prompt lengths.

    These are what is known beforehand of a problem's cost. Past lengths are not used: they would be state to save.
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for turn, index in enumerate(sorted(range(len(problems)), key=lambda index: _kind(problems[index]))):
        lap, seat = divmod(turn, ranks)
        shares[-1 - seat if lap % 2 else seat].append(index)  # to and fro, so that no rank always gets the longer
    return list(map(sorted, shares))


def _kind(problem: Problem) -> tuple[str, str, int, int]:
    task = problem.checker.task if problem.checker else ""
    return problem.source, task, len(problem.images), sum(len(message_text(turn)) for turn in problem.messages)


def exchange(share: Share, scored: Scored, decode: Callable[[Sample], str], device: torch.device) -> list[Group]:
    """Send this rank's groups to the others, and return all of them in the order of the problems."""
    all_headings = gather(lambda: scored.headings)
    all_sizes = [[sum(each.size for each in heading.outlines) for heading in own] for own in all_headings]
    all_tokens = gather_rows(scored.tokens, list(map(sum, all_sizes)), device)
    groups = {}
    for places, headings, tokens, sizes in zip(share.places, all_headings, all_tokens, all_sizes, strict=True):
        for place, heading, own_tokens in zip(places, headings, tokens.split(sizes), strict=True):
            groups[place] = heading.group(share.problems[place], own_tokens, decode)
    return [groups[place] for place in range(len(share.problems))]
