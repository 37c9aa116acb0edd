"""The decoding engine's host side: which completion is in which slot, and which prompt at which place in the cache."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean

import torch
from torch import Tensor

from rlreason.policy.cache import Sizes
from rlreason.policy.model import Policy
from rlreason.policy.passes import Branches, prefill
from rlreason.rollout import Prompt, Sample
from rlreason.sampling.base import SamplingSettings
from rlreason.sampling.draw import draw
from rlreason.sampling.step import IDLE, DecodingStep, Slot

_MOST_STEPS_UNSEEN = 8


@dataclass(frozen=True)
class Request:
    """One completion to draw. Requests that follow each other with the same `Prompt` object share its cache."""

    prompt: Prompt
    seed: int
    budget: int  # the most tokens to draw


@dataclass
class _Place:
    """A prompt in the cache."""

    index: int
    prompt: Prompt
    free_seats: list[int]
    output: Tensor = field(init=False)  # these two come from its prefill: they predict and place the first token
    position: int = field(init=False)


@dataclass
class _Job:
    """A request that has a slot."""

    request: Request
    sample: Sample
    place: _Place
    seat: int

    @property
    def is_finished(self) -> bool:
        return not self.sample.truncated or len(self.sample.token_ids) == self.request.budget

    @property
    def slot(self) -> Slot:
        tokens, place, request = self.sample.token_ids, self.place, self.request
        prompt_length = len(place.prompt.token_ids)
        return Slot(tokens[-1], len(tokens), request.budget, request.seed, self.seat, prompt_length, place.position)


class Engine:
    """Draws the completions of `requests`, at most `slots` at a time. A finished one's slot goes to the next.

    All the requests must take the same route.
    """

    def __init__(
        self, policy: Policy, step: DecodingStep, requests: Sequence[Request], settings: SamplingSettings, slots: int
    ) -> None:
        self.policy, self.step, self.settings = policy, step, settings
        self.route = policy.route(requests[0].prompt.images)
        self.samples = [Sample([], [], truncated=True) for _ in requests]
        self.waiting = deque(zip(requests, self.samples, strict=True))
        self.running: list[_Job] = []  # by slot
        self.newest: _Place | None = None

        shares = [len(list(share)) for _, share in groupby(id(request.prompt) for request in requests)]
        slots, seats = min(slots, len(requests)), min(slots, max(shares))
        longest_prompt = self._bucket(max(len(request.prompt.token_ids) for request in requests), 16)
        most_tokens = max(max(request.budget for request in requests) - 1, 1)  # a last token is never an input
        self.limits = Sizes(slots, most_tokens, min(len(shares), slots), longest_prompt)
        places = min(self.limits.places, slots // seats + 1)  # it grows if stragglers keep more prompts in use
        self.cache = step.cache(Sizes(slots, min(16, most_tokens), places, longest_prompt), seats)

    def run(self) -> list[Sample]:
        while True:
            while self.waiting and (slots := self._free_slots()):
                self._admit(slots[: len(self.waiting)])
            self._close_gaps()
            if not self.running:
                return self.samples
            self._decode()

    def _free_slots(self) -> list[int]:
        finished = [slot for slot, job in enumerate(self.running) if job.is_finished]
        return finished + list(range(len(self.running), self.limits.slots))

    def _admit(self, slots: list[int]) -> None:
        """Start waiting requests in these slots: run their prompts if they are new, and draw their first tokens."""
        taken = {job.place.index for job in self.running if not job.is_finished}
        jobs, fresh = [], []
        for slot in slots:
            request, sample = self.waiting.popleft()
            if self.newest is None or self.newest.prompt is not request.prompt:
                index = min(set(range(len(taken) + 1)) - taken)
                seats = range(index * self.cache.seats, (index + 1) * self.cache.seats)
                self.newest = _Place(index, request.prompt, list(seats))
                fresh.append(self.newest)
            taken.add(self.newest.index)
            jobs.append(_Job(request, sample, self.newest, self.newest.free_seats.pop()))
            self.running[slot : slot + 1] = jobs[-1:]
        if fresh:
            self._prefill(fresh)
        if self.cache.recurrent_layers:
            self.cache.start(*torch.tensor([slots, [job.place.index for job in jobs]], device=self.policy.device))
        logits = self.route.logits(torch.stack([job.place.output for job in jobs]))
        seeds = torch.tensor([job.request.seed for job in jobs], device=self.policy.device)
        self._record(jobs, *(part[:, None] for part in draw(logits, seeds, 0, self.settings)))

    def _prefill(self, places: list[_Place]) -> None:
        indices, sizes = [place.index for place in places], self.cache.sizes
        if max(indices) >= sizes.places:
            self.cache.resize(sizes._replace(places=min(self._bucket(max(indices) + 1, 2), self.limits.places)))
        prompts = [Branches(p.prompt.token_ids, [], self.policy.encoder.image_inputs(p.prompt)) for p in places]
        for place, output, position in zip(places, *prefill(self.route, self.cache, prompts, indices), strict=True):
            place.output, place.position = output, position

    def _close_gaps(self) -> None:
        """With nothing left to start, move the last completions into finished ones' slots, so the batch can shrink."""
        live = [slot for slot, job in enumerate(self.running) if not job.is_finished]
        gaps = [slot for slot, job in enumerate(self.running[: len(live)]) if job.is_finished]
        if gaps:
            moved = live[-len(gaps) :]
            self.cache.move(*torch.tensor([moved, gaps], device=self.policy.device))
            for gap, slot in zip(gaps, moved, strict=True):
                self.running[gap] = self.running[slot]
        del self.running[len(live) :]

    def _decode(self) -> None:
        """Some steps in a row, and then one look at what they drew. A slot that finishes meanwhile runs on, unread."""
        slots = [job.slot for job in self.running]
        # Young completions are looked at more often, so that the steps wasted stay a small share of any length.
        steps = min(int(fmean(slot.drawn for slot in slots)) // 8 + 1, _MOST_STEPS_UNSEEN)
        steps = min(steps, max(slot.budget - slot.drawn for slot in slots))
        rows = min(self._bucket(len(slots), 2), self.limits.slots)
        tokens = min(self._bucket(max(slot.drawn for slot in slots) + steps - 1, 16), self.limits.tokens)
        sizes = self.cache.sizes
        if tokens < sizes.tokens <= 2 * tokens:  # it would soon grow again
            tokens = sizes.tokens
        self.cache.resize(sizes._replace(slots=rows, tokens=tokens))
        table = slots + [IDLE] * (rows - len(slots))
        self._record(self.running, *self.step.run(self.route, self.cache, table, self.settings, steps))

    def _record(self, jobs: list[_Job], tokens: Tensor, logprobs: Tensor) -> None:
        """Both `[at least the jobs, steps]`."""
        for job, new_tokens, new_logprobs in zip(jobs, tokens.tolist(), logprobs.tolist(), strict=False):
            for token, logprob in zip(new_tokens, new_logprobs, strict=True):
                job.sample.token_ids.append(token)
                job.sample.logprobs.append(logprob)
                job.sample.truncated = not self.policy.encoder.ends(job.sample.token_ids)
                if job.is_finished:
                    job.place.free_seats.append(job.seat)
                    break

    def _bucket(self, size: int, smallest: int) -> int:
        """A GPU records a graph for each shape, so it gets powers of two. A CPU pays for padding, so also 3, 6, 12."""
        power = 1 << (max(size, smallest) - 1).bit_length()
        between = power * 3 // 4
        return between if self.policy.device.type == "cpu" and between >= max(size, smallest) else power
