"""`float32_head`: under bfloat16, the logits keep the float32 sums of their rounded factors."""

import pytest
import torch
from exactness_support import SGD, load
from support import assert_same, fit

from rlreason import LoRA
from rlreason.policy.fast.passes import Branches, packed_outputs

BF16 = {"precision": "bf16-mixed"}


def shifted(policy):
    """Like a trained model's, its logits are then large and close together, which is where rounding them hurts."""
    policy.model.lm_head.weight.data += 2
    return policy


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("fast_path", [True, False])
def test_scores_are_those_of_an_exact_product_of_the_rounded_factors(tiny, precision, fast_path):
    def error(float32_head):
        policy = shifted(load(tiny("qwen3"), precision=precision, fast_path=fast_path, float32_head=float32_head))
        states = []
        policy.model.model.norm.register_forward_hook(lambda _, __, output: states.append(output[0, 1:].detach()))
        scores = policy([Branches([5, 6], [tokens])])[:, 0]
        logits = states[0].bfloat16().double() @ policy.model.lm_head.weight.bfloat16().double().T
        return (scores - logits.log_softmax(-1)[range(len(tokens)), tokens]).abs().max()

    tokens = list(range(10, 50))
    assert error(True) < 1e-4
    assert error(False) > 1e-2


def test_the_samplers_logits_are_not_rounded_either(tiny):
    policy = load(tiny("qwen3"), precision="bf16-mixed", float32_head=True)
    with policy.inference():
        logits = policy.route().logits(packed_outputs(policy.route(), [Branches([5, 6], [[7, 8]])]))
        own = policy.model(torch.tensor([[5, 6, 7]])).logits
    for each in (logits, own):
        assert (each != each.bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize("options", [{}, {"fast_path": False}, {"lora": LoRA(4, target_modules=["v_proj", "lm_head"])}])
def test_a_step_keeps_its_gradient_to_within_bfloat16s_rounding(tiny, tmp_path, options):
    options = {"max_new_tokens": 1, **options, **SGD}
    run = fit(tiny("qwen3"), tmp_path, trainer=BF16, float32_head=True, **options)
    exact = fit(tiny("qwen3"), tmp_path, float32_head=True, **options)
    assert run.module.policy.float32_head
    assert run.tokens == exact.tokens
    assert_same(run.gradients[0], exact.gradients[0], 0.03)


def test_the_heads_rounded_inputs_do_not_send_a_deep_model_to_the_plain_path(tiny):
    folder = tiny("qwen3_5", seed=2, num_hidden_layers=8, layer_types=("linear_attention",) * 7 + ("full_attention",))
    assert load(folder, precision="bf16-mixed", float32_head=True).obstacles == [{}]
