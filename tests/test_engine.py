"""The decoding engine: its slots, its cache, and a step that reads nothing on the host."""

import gc
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from pretend_gpu import pretend_gpu, trainer_arguments
from support import fit, plain_model, plain_scores
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention

from rlreason.policy import cache
from rlreason.policy.compiling import CompileError
from rlreason.policy.encoder import PromptEncoder
from rlreason.policy.model import Policy
from rlreason.policy.source import ModelSource
from rlreason.problem import Problem
from rlreason.sampling import SamplingSettings
from rlreason.sampling.engine import Engine, Request
from rlreason.sampling.step import DecodingStep


class Watched(DecodingStep):
    """Notes the steps that ran, and the cache that they ran on."""

    def __init__(self):
        super().__init__()
        self.steps, self.sizes, self.dtypes = 0, set(), set()

    def run(self, route, cache, slots, settings, steps):
        self.steps += steps
        self.sizes.add(cache.sizes)
        self.dtypes |= {tensor.dtype for tensor in cache.tensors()}
        assert {tuple(t.shape[::2]) for t in cache.tensors()} == {cache.sizes[:2], cache.sizes[2:]}
        return super().run(route, cache, slots, settings, steps)


def load(folder, **options):
    return Policy(PromptEncoder(ModelSource(folder)), torch.device("cpu"), **options)


def requests_of(policy, budgets, group_size):
    prompts = [policy.encoder.encode(Problem(f"{7**number}?")) for number in range(len(budgets) // group_size)]
    return [Request(prompts[seed // group_size], seed, budget) for seed, budget in enumerate(budgets)]


def decode(policy, requests, slots, step=None):
    step = step or Watched()
    with policy.inference(), step.ready(policy):
        return Engine(policy, step, requests, SamplingSettings(1, 1), slots).run(), step


def test_512_unequal_completions_keep_128_slots_busy(tiny):
    policy, draws = load(tiny(stop_tokens=0, num_hidden_layers=1)), random.Random(0)
    budgets = [draws.choice([3, 20, 60, 400]) for _ in range(512)]
    samples, step = decode(policy, requests_of(policy, budgets, 16), slots=128)
    lengths = [len(sample.token_ids) for sample in samples]
    allowed = 1.1 * (max(lengths) + sum(lengths) / 128)
    in_four_passes = sum(max(lengths[start : start + 128]) for start in range(0, 512, 128))
    assert step.steps <= allowed < in_four_passes / 2
    assert max(sizes.slots for sizes in step.sizes) == 128


@pytest.mark.parametrize(("slots", "group_size"), [(1, 4), (3, 1), (3, 8), (5, 2), (7, 4), (24, 3)])
def test_a_request_gets_its_own_seeds_tokens_up_to_its_own_budget_in_any_slot(tiny, slots, group_size):
    policy, draws = load(tiny(stop_tokens=2)), random.Random(slots)
    budgets = [draws.choice([1, 2, 9, 40]) for _ in range(24)]
    samples, _ = decode(policy, requests_of(policy, budgets, group_size), slots)
    unlimited, _ = decode(policy, requests := requests_of(policy, [40] * 24, group_size), slots=24)
    model = plain_model(policy.source.name)
    for request, budget, sample, longer in zip(requests, budgets, samples, unlimited, strict=True):
        assert sample.token_ids == longer.token_ids[:budget]
        assert sample.truncated == (sample.token_ids[-1] not in policy.stop_ids)
        expected = plain_scores(model, request.prompt.token_ids, sample.token_ids)[0]
        torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("precision", "dtype"), [("32-true", torch.float32), ("bf16-mixed", torch.bfloat16)])
def test_the_cache_holds_each_prompt_once_and_no_more_tokens_than_the_budget_needs(tiny, precision, dtype):
    policy = load(tiny(stop_tokens=0), precision=precision)
    _, step = decode(policy, requests_of(policy, [70] * 16, 8), slots=128)
    assert step.dtypes == {dtype}
    assert {sizes.places for sizes in step.sizes} == {2}
    assert max(sizes.tokens for sizes in step.sizes) == 69  # a last token is never an input


def test_steps_read_nothing_on_the_host_and_repeat_the_same_calls_on_the_same_addresses(tiny):
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags) or (
                function is torch.ops.aten.index.Tensor and all(i is None or i.dtype == torch.long for i in args[1])
            )
            self.seen.append((function, [tuple(a.shape) for a in args if isinstance(a, torch.Tensor)]))
            return function(*args, **kwargs or {})

    class Recorded(DecodingStep):
        def _step(self, route, cache, table, settings):
            calls = Calls()
            calls.seen = [tensor.data_ptr() for tensor in cache.tensors()]
            with calls:
                results = super()._step(route, cache, table, settings)
            by_bucket.setdefault(cache.sizes, []).append(calls.seen)
            return results

    policy, by_bucket = load(tiny(stop_tokens=0)), {}
    decode(policy, requests_of(policy, [40] * 8, 4), slots=8, step=Recorded())
    assert len(by_bucket) <= 6 < max(map(len, by_bucket.values()))
    assert all(calls == steps[0] for steps in by_bucket.values() for calls in steps)


@pytest.mark.parametrize("message", ["Expected all tensors to be on the same device", "shapes cannot be multiplied"])
def test_a_fault_in_our_own_passes_is_raised_and_is_no_reason_for_the_plain_path(tiny, monkeypatch, message):
    def faulty(*_):
        raise RuntimeError(message)

    monkeypatch.setattr(cache.OneToken, "attend", faulty)
    with pytest.raises(RuntimeError, match=message):
        load(tiny())


def test_a_trial_that_raises_inside_a_block_leaves_every_weight_sharded(tiny, monkeypatch):
    """A run would not show it, because the Trainer then moves the model, and moving reshards too."""
    forward = Qwen2Attention.forward

    def refusing(self, *arguments, **options):
        if "layout" in options:
            raise NotImplementedError("an attention of its own")
        return forward(self, *arguments, **options)

    monkeypatch.setattr(Qwen2Attention, "forward", refusing)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        policy = load(tiny("qwen2"), mesh=init_device_mesh("cpu", (1,)))
    finally:
        dist.destroy_process_group()
    assert not policy.fast
    assert {type(weight) for weight in policy.parameters()} == {DTensor}


def test_a_failed_compilation_keeps_no_cast_weight_and_no_cache_while_the_model_trains(tiny, tmp_path, monkeypatch):
    """Only on CUDA would they outlive a rollout."""
    given, kept = [], []

    def refusing(route, cache, *_):
        casts = [weight for weight in route.model.parameters() if weight.dtype == torch.bfloat16]
        given.extend(map(weakref.ref, [cache, *casts]))
        raise CompileError("no compiler")

    def count_kept(*_):
        gc.collect()
        kept.append(sum(reference() is not None for reference in given))

    monkeypatch.setattr("rlreason.sampling.step.compiled", lambda *_: refusing)
    with pretend_gpu(), pytest.warns(UserWarning, match="model.compile has no effect"):
        trainer = trainer_arguments() | {"precision": "bf16-mixed"}
        callbacks = [LambdaCallback(on_before_optimizer_step=count_kept)]
        fit(tiny(), tmp_path, steps=2, compile=True, trainer=trainer, callbacks=callbacks)
    assert len(given) == 1 + 2 * 7 + 1  # one attempt: the cache, each block's linear layers, and the head
    assert kept == [0, 0]


def test_a_prompt_may_return_after_another(tiny):
    policy = load(tiny())
    first, other, third = requests_of(policy, [9] * 3, 1)
    requests = [first, other, Request(first.prompt, third.seed, 9)]
    alone = [decode(policy, [request], 1)[0][0].token_ids for request in requests]
    assert [sample.token_ids for sample in decode(policy, requests, 3)[0]] == alone


def test_compiling_a_model_that_decodes_on_the_plain_path_warns(tiny, tmp_path):
    with pytest.warns(UserWarning, match="model.compile has no effect.*plain path"):
        fit(tiny("capped_attention"), tmp_path, compile=True)
