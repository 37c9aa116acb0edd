import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reward_support import NAN, assert_equal, double, rewards_of

from rlreason import RLReasonError, functional
from rlreason.callbacks import BNPO, DMPO, GRPO, RLOO, Decomposed, Reinforce, ReinforcePlusPlus
from rlreason.learn.loss import PolicyLoss

# The outputs of the BNPO and DMPO authors' code, and of verl's for GRPO and RLOO, computed in float64.
REFERENCE = json.loads(Path(__file__).with_name("reference_values.json").read_text())
ESTIMATORS = [BNPO(), GRPO(), RLOO(), Reinforce(), Decomposed(), Decomposed(GRPO(), standardize=True), DMPO()]


@pytest.mark.parametrize("case", REFERENCE["bnpo"], ids=lambda case: case["name"])
def test_bnpo_equals_its_authors_code(case):
    assert_equal(functional.bnpo_advantages(double(case["rewards"]), case["low"], case["high"]), case["advantages"])
    assert_equal(BNPO().advantages(rewards_of(case["rewards"], low=case["low"], high=case["high"])), case["advantages"])


@pytest.mark.parametrize("case", REFERENCE["decomposed_bnpo"])
def test_decomposition_equals_its_authors_code(case):
    assert_equal(Decomposed().advantages(rewards_of(case["rewards"])), case["advantages"])


@pytest.mark.parametrize("case", REFERENCE["grpo"])
def test_grpo_equals_verl(case):
    assert_equal(GRPO(case["epsilon"]).advantages(rewards_of(case["rewards"])), case["advantages"])


@pytest.mark.parametrize("case", REFERENCE["rloo"])
def test_rloo_equals_verl(case):
    assert_equal(RLOO().advantages(rewards_of(case["rewards"])), case["advantages"])


@pytest.mark.parametrize("case", REFERENCE["dmpo"])
def test_dmpo_equals_its_authors_code(case):
    options = {name: case[name] for name in ("divergence", "skip_tied_groups", "target", "temperature")}
    means = double(case["mean_logprobs"]).requires_grad_()
    loss = DMPO(weight=1, **options).group_loss(means, rewards_of(case["rewards"]))
    assert_equal(loss, case["loss"])
    assert_equal(torch.autograd.grad(loss, means)[0], case["gradient"])


def test_matching_by_kl_is_the_forward_kl_from_the_target():
    loss = functional.distribution_matching_loss(double([[0, 0]]), double([[math.log(3), 0]]), 1.0, "kl")
    assert loss.item() == pytest.approx(0.75 * math.log(1.5) + 0.25 * math.log(0.5))


@pytest.mark.parametrize("divergence", ["mse", "js", "kl"])
def test_matching_leaves_out_a_completion_without_a_score(divergence):
    means = double([[-1, -2, -3], [-1, -1, -2]]).requires_grad_()
    loss = functional.distribution_matching_loss(means, double([[0.9, NAN, 1], [NAN] * 3]), divergence=divergence)
    alone = functional.distribution_matching_loss(double([[-1, -3]]), double([[0.9, 1]]), divergence=divergence)
    assert loss.item() == pytest.approx(alone.item())
    assert (torch.autograd.grad(loss, means)[0] != 0).tolist() == [[True, False, True], [False] * 3]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
class TestEveryEstimator:
    @pytest.mark.parametrize("values", [[[0] * 8] * 3, [[1] * 8] * 3, [[0.35] * 8, [0.1] * 8], [[0.35]], [[NAN] * 4]])
    def test_equal_rewards_give_exactly_zero(self, estimator, values):
        assert not estimator.advantages(rewards_of(values)).any()
        assert all(map(math.isfinite, estimator.metrics(rewards_of(values)).values()))

    @pytest.mark.parametrize("values", [[[0, 1, 1, 0]], [[0, 1], [1, 0]], [[0.35] * 7 + [0]]])
    def test_one_prompt_or_equal_means_give_modest_advantages(self, estimator, values):
        advantages = estimator.advantages(rewards_of(values))
        assert 0 < advantages.abs().max() < 3

    def test_a_missing_reward_is_not_a_zero(self, estimator):
        alone = [[-1, -1, NAN, -1]]
        beside_another = [[[-1, 1], [-1, 1], [NAN, 1], [-1, 1]]]
        assert not estimator.advantages(rewards_of(alone, low=-1)).any()
        assert not estimator.advantages(rewards_of(beside_another, low=-1)).any()

    def test_a_completion_without_rewards_changes_no_other(self, estimator):
        advantages = estimator.advantages(rewards_of([[1, 0, NAN, 0], [1, 1, 0, NAN], [NAN] * 4]))
        expected = estimator.advantages(rewards_of([[1, 0, 0], [1, 1, 0]])).tolist()
        assert_equal(advantages, [[*expected[0][:2], 0, expected[0][2]], [*expected[1], 0], [0] * 4])


@pytest.mark.parametrize("size", [3, 6, 7])
@pytest.mark.parametrize(
    "estimator",
    [*ESTIMATORS, GRPO(epsilon=0), ReinforcePlusPlus(baseline=True)],
    ids=lambda estimator: type(estimator).__name__,
)
def test_equal_rewards_whose_mean_is_rounded_give_exactly_zero(estimator, size):
    rewards = rewards_of([[hundredths / 100] * size for hundredths in range(1, 100)])
    assert (rewards.total.nanmean(dim=1) != rewards.total[:, 0]).any()  # the mean of 4 or 8 may well be exact
    assert rewards.tied.all()
    assert not estimator.advantages(rewards).any()


def test_rewards_that_differ_by_very_little_are_not_taken_for_equal():
    assert_equal(GRPO(epsilon=0).advantages(rewards_of([[0, 1e-9, 2e-9]])), [[-1, 0, 1]])


def test_a_reward_missing_for_a_whole_group_leaves_that_groups_range():
    rewards = rewards_of([[[1, NAN], [0, NAN]], [[1, 1], [0, 0]]])
    assert_equal(BNPO().advantages(rewards), [[0.5, -0.5], [0.5, -0.5]])
    assert_equal(Decomposed().advantages(rewards), [[0.25, -0.25], [0.5, -0.5]])


def test_weights_scale_the_sum_and_its_range_and_may_be_negative_or_zero():
    rewards = rewards_of([[[1, 0, 9], [0, 1, -9]]], weights=[2, -0.5, 0])
    assert_equal(rewards.total, [[2, -0.5]])
    assert [bound.item() for bound in rewards.total_range] == [-0.5, 2]
    assert_equal(Decomposed(Reinforce()).advantages(rewards), [[0.5, -0.5]])


def test_bnpo_caps_and_reports_its_largest_weight():
    rewards = rewards_of([[0.5, 0.52]] * 15 + [[0.0, 0.1]])
    assert BNPO().metrics(rewards)["bnpo/max_weight"] > 20
    assert BNPO(max_weight=10).metrics(rewards)["bnpo/max_weight"] == 10
    assert_equal(BNPO(max_weight=10).advantages(rewards)[-1], [-0.5, 0.5])


def test_bnpo_refuses_rewards_outside_the_range():
    with pytest.raises(ValueError, match="true range"):
        functional.bnpo_advantages(double([[0, 2]]))


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (torch.float64,) * 2,
        (torch.float32,) * 2,
        (torch.bfloat16, torch.float32),
        (torch.int64, torch.float32),
        (torch.bool, torch.float32),
    ],
)
def test_results_keep_the_dtype_but_at_least_float32(given, kept):
    rewards = torch.tensor([[0, 1, 1], [0, 0, 1]]).to(given)
    for function in (functional.grpo_advantages, functional.rloo_advantages, functional.bnpo_advantages):
        assert function(rewards).dtype == kept
    assert functional.distribution_matching_loss(rewards, rewards).dtype == kept


def test_functional_needs_only_torch():
    code = "import sys, rlreason.functional; print({'lightning', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_ratio_is_clipped_on_the_side_that_its_advantage_favours():
    ratios = double([[0.5, 1.25, 2.0, 20.0]] * 2)
    loss, clipped = functional.clipped_surrogate(
        ratios.log(), torch.zeros(2, 4), double([1, -1]), ratios > 0, clip_low=0.2, clip_high=0.28, dual_clip=10
    )
    assert_equal(loss, [[-0.5, -1.25, -1.28, -1.28], [0.8, 1.25, 2.0, 10.0]])
    assert clipped.tolist() == [[False, False, True, True], [True, False, False, True]]


def test_a_sequence_ratio_is_the_geometric_mean_of_its_real_tokens():
    mask = torch.tensor([[True, True, False]])
    loss, _ = functional.clipped_surrogate(
        double([[4, 0.3025, 99]]).log(), torch.zeros(1, 3), double([2]), mask, per_sequence=True
    )
    assert_equal(loss, [[-2.2, -2.2, 0]])


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("token_mean", [1 / 8, 1 / 8, 0]),
        ("sequence_mean", [1 / 4, 1 / 12, 0]),
        ("sequence_sum", [1 / 2, 1 / 2, 0]),
        ("constant", [1 / 20, 1 / 20, 0]),
    ],
)
def test_aggregation_counts_only_the_completions_in_the_loss(aggregation, expected):
    assert_equal(functional.aggregation_weights(torch.tensor([2, 6, 0]), aggregation, 10), expected)
    assert_equal(functional.aggregation_weights(torch.tensor([0, 0]), aggregation, 10), [0, 0])


def test_importance_weights_are_truncated_from_above():
    ratios = double([[0.1, 1.5, 9]])
    assert_equal(functional.importance_weights(ratios.log(), torch.zeros(1, 3), ratios > 0, 2), [[0.1, 1.5, 2]])


@pytest.mark.parametrize("estimator", ["k3_corrected", "k3", "k2"])
@pytest.mark.parametrize("is_real", [True, False])
def test_a_huge_log_ratio_leaves_the_kl_and_its_gradient_finite(estimator, is_real):
    logprobs = torch.tensor([[-1.0, -101.0]], requires_grad=True)
    mask = torch.tensor([[True, is_real]])
    kl = functional.kl_penalty(logprobs, logprobs.detach(), torch.tensor([[-2.0, -1.0]]), mask, estimator)
    assert kl.isfinite().all()
    assert (kl[0, 1] > 0) == is_real
    assert torch.autograd.grad(kl.sum(), logprobs)[0].isfinite().all()


@pytest.mark.parametrize(
    ("estimator", "reverse", "off_policy"), [("k3_corrected", True, True), ("k2", True, False), ("k3", False, False)]
)
def test_each_kl_estimator_has_the_expected_gradient_of_the_kl_that_it_documents(estimator, reverse, off_policy):
    logits = double([0.3, -1.0, 1.2]).requires_grad_()
    policy, reference = logits.log_softmax(0), double([0.5, 0.3, 0.2]).log()
    old = double([0.2, 0.2, 0.6]).log() if off_policy else policy.detach()
    estimate = functional.kl_penalty(policy[None], old[None], reference[None], torch.ones(1, 3).bool(), estimator)
    p, q = (policy, reference) if reverse else (reference, policy)
    (exact,) = torch.autograd.grad((p.exp() * (p - q)).sum(), logits, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad((old.exp() * estimate).sum(), logits)[0], exact)


def test_k1_is_refused_as_a_loss():
    with pytest.raises(RLReasonError, match="kl_estimator"):
        PolicyLoss(kl_weight=0.1, kl_estimator="k1")
