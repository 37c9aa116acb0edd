"""The step's log-probabilities and gradients against a plain implementation, however the step is cut."""

import logging
from collections import Counter

import pytest
import torch
from exactness_support import SGD, assert_plain, assert_plain_dmpo_gradients, load
from support import Scripted, assert_same, coin, fit, plain_model, plain_scores, scattered
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from rlreason import PolicyLoss
from rlreason.callbacks import DMPO, GRPO, Reinforce
from rlreason.policy.fast import cpu_linear
from rlreason.policy.fast.cpu_linear import OneDNNProduct
from rlreason.policy.fast.kernels.plain_packed import PlainPacked
from rlreason.policy.fast.kernels.types import Reach
from rlreason.policy.fast.packing import group_texts
from rlreason.policy.fast.passes import Branches
from rlreason.sampling import BuiltinSampler

FAST = ["llama", "qwen2", "qwen3", "gpt2", "soft_capped", "granite", "cohere", "gemma"]
PLAIN = ["capped_attention", "mamba"]
UNEVEN = [[0], [9, 0], [*range(10, 39), 0], [*range(20, 80)]]  # 1, 2, 30 and 60 tokens; the last is cut off


@pytest.mark.parametrize("kind", FAST + PLAIN)
def test_logprobs_and_entropies_equal_the_plain_pass(tiny, kind):
    """With prompts of unequal length side by side, and completions short and long enough for each attention route."""
    generator = torch.Generator().manual_seed(0)
    lengths = [(3, [1, 2, 300, 40]), (20, [1]), (280, [270, 7, 1])] if kind != "mamba" else [(3, [1, 9]), (8, [2])]
    draw = lambda count: torch.randint(0, 100, (count,), generator=generator).tolist()  # noqa: E731
    batch = [Branches(draw(prompt), [draw(count) for count in counts]) for prompt, counts in lengths]
    policy, model = load(tiny(kind)), plain_model(tiny(kind))
    assert policy.fast == (kind in FAST)
    expected = [torch.stack(plain_scores(model, b.prompt, c, 0.7), dim=-1) for b in batch for c in b.completions]
    torch.testing.assert_close(policy(batch, 0.7, with_entropy=True), torch.cat(expected), atol=2e-5, rtol=0)


@pytest.mark.parametrize("budget", [1, 45, 4096])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt2", "capped_attention"])
def test_dmpo_gradients_of_two_updates_equal_the_plain_ones(tiny, tmp_path, kind, budget):
    assert_plain_dmpo_gradients(tiny, tmp_path, kind, budget)


@pytest.mark.parametrize("budget", [1, 70, 4096])
@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "sequence_sum", "constant"])
def test_the_gradient_does_not_depend_on_how_uneven_completions_are_cut(tiny, tmp_path, aggregation, budget):
    loss = PolicyLoss(aggregation=aggregation)
    options = {"sampler": Scripted(UNEVEN), "max_new_tokens": 60, "micro_batch_tokens": budget}
    run = fit(tiny(), tmp_path, Reinforce(), loss=loss, minibatches_per_rollout=2, **options, **SGD)
    assert_plain(run, tiny(), loss, minibatches=2, limit=60)


@pytest.mark.parametrize(
    "options",
    [{"fast_path": False}, {"activation_checkpointing": True}, {"fast_path": False, "activation_checkpointing": True}],
)
def test_gspo_over_minibatches_and_passes_equals_the_plain_one(tiny, tmp_path, options):
    loss = PolicyLoss(ratio="sequence", aggregation="sequence_mean", clip_low=0.3, clip_high=0.4)
    run = fit(tiny(), tmp_path, GRPO(), loss=loss, minibatches_per_rollout=2, passes_per_rollout=2, **options, **SGD)
    assert 0 < run.rollouts[0].metrics["clip_share"] < 1
    assert_plain(run, tiny(), loss, minibatches=2, passes=2)


@pytest.mark.parametrize("budget", [1, 4096])
def test_dmpo_over_minibatches_equals_the_plain_one_with_tied_groups_in_it(tiny, tmp_path, budget):
    def tied_if_short(prompts, completions):
        return [0.0 if len(p) < 6 else r for p, r in zip(prompts, scattered(completions), strict=True)]

    options = {"rewards": [tied_if_short], "data": {"prompts_per_step": 7}, "micro_batch_tokens": budget}
    run = fit(tiny(), tmp_path, DMPO(weight=20), minibatches_per_rollout=2, **options, **SGD)
    assert run.rollouts[0].rewards.tied.sum() == 4
    assert_plain(run, tiny(), PolicyLoss(), matching=20, minibatches=2)


def test_dmpo_reports_its_loss_and_gradient_ratio(tiny, tmp_path):
    rollout = fit(tiny(), tmp_path, DMPO(), micro_batch_tokens=45).rollouts[0]
    means = torch.tensor(
        [[sum(s.logprobs) / len(s.logprobs) for s in g.samples] for g in rollout.groups]
    ).requires_grad_()
    loss = 2 * ((15 * rollout.rewards.total).softmax(1) - means.softmax(1)).square().mean()
    policy_gradient = rollout.advantages * rollout.lengths / rollout.lengths.sum()
    ratio = torch.autograd.grad(loss, means)[0].norm() / policy_gradient.norm()
    assert rollout.metrics["dmpo/loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert rollout.metrics["dmpo/gradient_ratio"] == pytest.approx(ratio.item(), rel=1e-4)


def test_dmpo_without_the_policy_loss_trains_on_the_matching_term_alone(tiny, tmp_path):
    run = fit(tiny(), tmp_path, DMPO(policy_loss=False), **SGD)
    run.rollouts[0].advantages *= 0
    assert_plain(run, tiny(), PolicyLoss(), matching=2)


def test_masked_truncated_completions_leave_the_denominator(tiny, tmp_path):
    loss = PolicyLoss(mask_truncated=True)
    sampler = Scripted([[7, 0], [8] * 12, [9, 9, 0], [10] * 12])
    assert_plain(fit(tiny(), tmp_path, GRPO(), loss=loss, sampler=sampler, **SGD), tiny(), loss)


def test_a_step_with_everything_masked_has_a_zero_gradient_and_warns(tiny, tmp_path):
    sampler = Scripted([[token] * 12 for token in (7, 8, 9, 10)])
    with pytest.warns(UserWarning, match="cut off and masked"):
        run = fit(tiny(), tmp_path, DMPO(), loss=PolicyLoss(mask_truncated=True), sampler=sampler)
    assert run.rollouts[0].metrics["loss"] == run.rollouts[0].metrics["grad_norm"] == 0


def test_the_samplers_error_is_corrected_by_capped_importance_weights(tiny, tmp_path):
    def gradient(error, **loss):
        options = {"sampler": Scripted(UNEVEN, error), "max_new_tokens": 60, "max_logprob_gap": 5, **SGD}
        return fit(tiny(), tmp_path, loss=PolicyLoss(**loss), **options).gradients[0]

    exact = gradient(0)
    assert_same(gradient(0.5), {name: value * torch.e**-0.5 for name, value in exact.items()})
    assert_same(gradient(-3), {name: value * 2 for name, value in exact.items()})
    assert_same(gradient(-3, importance_cap=None), exact)


def test_a_step_runs_each_prompt_once_a_pass_and_no_group_without_gradient(tiny, tmp_path):
    """Counts the tokens that reach the first layer and the rows that reach the sampler's head."""

    class Counter(GRPO):
        def on_train_start(self, trainer, module):
            self.sampling, self.training, self.logits = [], [], []
            model = module.policy.model
            model.model.layers[0].register_forward_pre_hook(
                lambda _, args: (self.training if torch.is_grad_enabled() else self.sampling).append(
                    args[0].shape[:2].numel()
                )
            )
            model.lm_head.register_forward_pre_hook(lambda _, args: self.logits.append(len(args[0])))

    def split_if_long(prompts, completions):
        return [r if len(p) > 5 else 1.0 for p, r in zip(prompts, scattered(completions), strict=True)]

    counter = Counter()
    options = {"rewards": [split_if_long], "data": {"prompts_per_step": 7}, "group_size": 16, "max_new_tokens": 30}
    run = fit(tiny(), tmp_path, counter, **options, **SGD)
    rollout = run.rollouts[0]
    tokens = torch.tensor([len(group.prompt.token_ids) for group in rollout.groups]) + (rollout.lengths - 1).sum(dim=1)
    prefill, *decoding = counter.sampling
    assert prefill == sum(len(group.prompt.token_ids) for group in rollout.groups)
    assert 1 <= sum(decoding) / (rollout.lengths - 1).sum() < 1.5  # the rest is idle slots, which fill a bucket
    assert sum(counter.training) == tokens[~rollout.rewards.tied].sum() < tokens.sum()
    assert counter.logits == [7 * 16, *decoding]
    assert_plain(run, tiny(), PolicyLoss())


def test_a_large_vocabulary_is_scored_exactly_and_never_whole(tiny):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    folder = tiny("soft_capped", vocab_size=20_000)
    policy, model = load(folder), plain_model(folder)
    completion = torch.randint(20_000, (900,), generator=torch.Generator().manual_seed(0)).tolist()
    with Largest() as largest:
        scores = policy([Branches([5, 6], [completion])], 0.7, with_entropy=True)
        scores.sum().backward()
    assert largest.size == 20_000 * 64  # the weight's own gradient; the logits would be 20,000 * 900
    expected = torch.stack(plain_scores(model, [5, 6], completion, 0.7), dim=-1)
    expected.sum().backward()
    torch.testing.assert_close(scores, expected, atol=2e-5, rtol=0)
    assert_same(*({name: w.grad for name, w in each.named_parameters()} for each in (policy.model, model)), 2e-5)


@pytest.mark.parametrize("kind", ["granite", "cohere", "biased"])
def test_a_sliced_head_with_a_scale_or_a_bias_has_the_plain_gradients(tiny, kind):
    folder = tiny("llama" if kind == "biased" else kind, vocab_size=3000)
    policy, model = load(folder), plain_model(folder)
    for each in (policy.model, model) * (kind == "biased"):
        each.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, 3000))
    completion = torch.randint(3000, (900,), generator=torch.Generator().manual_seed(0)).tolist()
    weights = torch.linspace(-1, 2, 1800).view(900, 2)
    (policy([Branches([5, 6], [completion])], 1.3, with_entropy=True) * weights).sum().backward()
    (torch.stack(plain_scores(model, [5, 6], completion, 1.3), dim=-1) * weights).sum().backward()
    assert_same(*({name: w.grad for name, w in each.named_parameters()} for each in (policy.model, model)), 2e-5)


def test_a_gated_layers_cheap_activations_are_not_kept_for_the_backward_pass(tiny):
    policy, storages = load(tiny()), {}
    mlp = policy.model.model.layers[0].mlp

    def watch(name, tensor):
        storages[name] = StorageWeakRef(tensor.untyped_storage())

    mlp.gate_proj.register_forward_hook(lambda _, args, output: watch("normalised", args[0]) or watch("gate", output))
    mlp.act_fn.register_forward_hook(lambda _, args, output: watch("activated", output))
    mlp.down_proj.register_forward_pre_hook(lambda _, args: watch("product", args[0]))
    scores = policy([Branches([5, 6], [[7, 8, 9]])])
    assert len(storages) == 4
    assert [name for name, storage in storages.items() if not storage.expired()] == ["gate"]
    scores.sum().backward()
    assert storages["gate"].expired()


@pytest.mark.parametrize("reach", [Reach(), Reach(101), Reach(100, chunked=True)], ids=["full", "window", "chunks"])
def test_attention_masks_stay_small_however_long_the_row(reach):
    layout = PlainPacked(group_texts([(100, [4000] * 4 + [50] * 64)]), reach, torch.device("cpu"))
    assert max(mask.numel() for mask in layout.masks.values()) <= 256 * 356
    assert len(layout.masks) <= 20


@pytest.mark.parametrize(("kind", "reason"), [("capped_attention", "softcap"), ("mamba", "layers")])
def test_a_model_that_takes_the_plain_path_says_why(tiny, caplog, monkeypatch, kind, reason):
    monkeypatch.setattr(logging.getLogger("rlreason"), "propagate", True)
    with caplog.at_level(logging.INFO, "rlreason"):
        load(tiny(kind))
    assert "plain path" in caplog.text
    assert reason in caplog.text


def test_a_head_that_our_own_would_get_wrong_is_caught_by_the_trial(tiny):
    """Llama ignores a soft cap in its configuration, and at this size only huge logits show it."""
    assert not load(tiny(final_logit_softcapping=1000.0)).fast


def test_dropout_never_touches_the_scores(tiny, tmp_path):
    run = fit(tiny("gpt2", resid_pdrop=0.1), tmp_path, loss=PolicyLoss(kl_weight=1), rewards=[coin])
    metrics = run.rollouts[0].metrics
    assert metrics["kl"] == metrics["clip_share"] == 0
    assert metrics["sampler/logprob_gap"] < 1e-5
    policy, batch = run.module.train().policy, [Branches([5, 6], [[7, 8, 9]])]
    assert torch.equal(policy(batch), policy(batch))


@pytest.mark.parametrize(("checkpointing", "calls"), [(False, 1), (True, 2)])
def test_activation_checkpointing_reruns_a_block_in_the_backward_pass(tiny, checkpointing, calls):
    policy, seen = load(tiny(), activation_checkpointing=checkpointing), []
    policy.model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: seen.append(1))
    policy([Branches([5, 6], [[7, 8, 9]])]).sum().backward()
    assert len(seen) == calls


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_products_equal_torchs_own():
    inputs, weight = torch.randn(2, 5, 300, requires_grad=True), torch.randn(260, 300, requires_grad=True)
    results = [
        (out, *torch.autograd.grad(out.sin().sum(), (inputs, weight)))
        for out in (OneDNNProduct.apply(inputs, weight), inputs @ weight.T)
    ]
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


@pytest.fixture
def onednn_products(monkeypatch):
    """Prefers oneDNN as on AMD's processors, and counts its products by the kind of their second factor."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    counts, product = Counter(), cpu_linear._product

    def counted(inputs, weight):
        counts["rearranged" if weight.is_mkldnn else "forward" if weight.is_contiguous() else "backward"] += 1
        return product(inputs, weight)

    monkeypatch.setattr(cpu_linear, "_PREFER_ONEDNN", True)
    monkeypatch.setattr(cpu_linear, "_product", counted)
    return counts


def test_layers_wide_enough_for_onednn_give_the_plain_gradients(tiny, tmp_path, onednn_products):
    wide = tiny("qwen2", hidden_size=256, intermediate_size=256, initializer_range=0.03)
    run = fit(wide, tmp_path, GRPO(), **SGD)
    assert run.module.policy.fast
    assert onednn_products["forward"] and onednn_products["backward"]
    assert_plain(run, wide, PolicyLoss())


def test_wide_layers_decode_with_each_steps_own_weights(tiny, tmp_path, onednn_products):
    wide = tiny("qwen2", hidden_size=256, intermediate_size=256, initializer_range=0.03)
    run = fit(wide, tmp_path, GRPO(), steps=3, **SGD)
    assert len(run.rollouts) == 3
    assert onednn_products["rearranged"]
    assert all(rollout.metrics["sampler/logprob_gap"] < 1e-5 for rollout in run.rollouts)


@pytest.mark.usefixtures("onednn_products")
def test_a_decoding_loop_in_bfloat16_casts_a_wide_weight_once(tiny):
    class Casts(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._to_copy.default and args[0].shape == layer.weight.shape
            return function(*args, **kwargs or {})

    sampler = BuiltinSampler()
    sampler.policy = load(tiny("qwen2", hidden_size=256, intermediate_size=256), precision="bf16-mixed")
    layer = sampler.policy.model.model.layers[0].mlp.up_proj
    with sampler.serving(weights_changed=True), Casts() as casts:
        for _ in range(3):
            layer(torch.ones(1, 256))
    assert casts.count == 1
