"""MaxRL, pass@k, GPG, and BNPO's pooled fit."""

import itertools
from statistics import fmean, pstdev

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from reward_support import NAN, assert_equal, double, rewards_of
from support import assert_same, coin, digits, fit, scattered

from rlreason import RLReasonError, functional
from rlreason.callbacks import BNPO, GPG, Decomposed, MaxRL, PassAtK


def test_maxrl_divides_by_the_mean_above_the_lowest_reward():
    rewards = [[1, 0, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1], [1, 0, NAN, NAN], [NAN] * 4]
    expected = [[3, -1, -1, -1], [1 / 3, 1 / 3, 1 / 3, -1], [0] * 4, [0] * 4, [1, -1, 0, 0], [0] * 4]
    assert_equal(functional.maxrl_advantages(double(rewards)), expected)
    assert_equal(MaxRL().advantages(rewards_of((2 * double(rewards) - 1).tolist(), low=-1)), expected)
    with pytest.raises(ValueError, match="0 or more"):
        functional.maxrl_advantages(double([[1, -1]]))


def test_gpg_makes_up_for_tied_groups():
    rewards = rewards_of([[1, 0, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0], [1, NAN, 0, NAN]])
    assert_equal(GPG().advantages(rewards), [[1.5, -0.5, -0.5, -0.5], [0] * 4, [0] * 4, [1, 0, -1, 0]])
    assert_equal(functional.gpg_advantages(double([[1, 1]])), [[0, 0]])


def test_pass_at_k_has_the_closed_forms_values():
    rewards = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [0] * 4, [1, 0, 0, NAN], [1, NAN, NAN, NAN], [NAN] * 4]
    two, three = 5**-0.5, 2**-0.5
    expected = [[1, -1 / 3, -1 / 3, -1 / 3], [two, two, -two, -two], [0] * 4, [0] * 4]
    expected += [[three, -three / 2, -three / 2, 0], [0] * 4, [0] * 4]
    assert_equal(functional.pass_at_k_advantages(double(rewards), k=2), expected)
    assert_equal(PassAtK(2).advantages(rewards_of((2 * double(rewards) - 1).tolist(), low=-1)), expected)


@pytest.mark.parametrize("k", [1, 3, 6, 7])
def test_pass_at_k_equals_enumeration(k):
    for right in range(8):
        rewards = [1] * right + [0] * (7 - right)
        best = {chosen: max(rewards[i] for i in chosen) for chosen in itertools.combinations(range(7), k)}
        mean, std = fmean(best.values()), pstdev(best.values()) or 1
        expected = [fmean((value - mean) / std for chosen, value in best.items() if i in chosen) for i in range(7)]
        assert_equal(functional.pass_at_k_advantages(double([rewards]), k=k), [expected])


def test_pass_at_k_refuses_partial_credit_and_a_k_without_signal(tmp_path):
    with pytest.raises(RLReasonError, match="'a \\+ b' gave one partial credit"):
        PassAtK(1).advantages(rewards_of([[[1, 0], [0, 0]]]))
    with pytest.raises(ValueError, match="0 or 1"):
        functional.pass_at_k_advantages(double([[0.5, 0]]), k=1)
    with pytest.raises(ValueError, match="from 1 to the group size"):
        functional.pass_at_k_advantages(double([[1, 0]]), k=3)
    with pytest.raises(RLReasonError, match="Pass@4 has no signal in groups of 4"):
        fit("no/model", tmp_path, PassAtK(4))


def groups_of_four(*rights):
    return rewards_of([[1] * right + [0] * (4 - right) for right in rights])


def fitted(estimator, *steps):
    for rewards in steps:
        advantages = estimator.advantages(rewards)
    metrics = estimator.metrics(rewards)
    return (metrics["bnpo/alpha"], metrics["bnpo/beta"]), advantages


def test_the_corrected_fit_takes_the_noise_of_small_groups_out_of_the_variance():
    """The means have mean 1/2 and variance 1/8. Corrected, that is (4/8 - 1/4) / 3 = 1/12, as for Beta(1, 1)."""
    density, advantages = fitted(BNPO(pooled_steps=1), groups_of_four(*[0, 1, 2, 3, 4] * 4))
    assert density == pytest.approx((4 / 3, 4 / 3))
    weight = 0.5299916 / 0.25 ** (1 / 3)  # B(4/3, 4/3) over (p (1 - p))^(1/3)
    assert advantages[2].tolist() == pytest.approx([weight / 2, weight / 2, -weight / 2, -weight / 2], rel=1e-6)


def test_earlier_steps_count_for_less_in_the_pooled_fit():
    """With a discount of 1/2, twenty groups of the step before weigh as ten of this one."""
    pooled, _ = fitted(BNPO(pooled_steps=2), groups_of_four(*[0, 1] * 10), groups_of_four(*[3, 4, 4] * 4))
    together, _ = fitted(BNPO(pooled_steps=1), groups_of_four(*[0, 1] * 5, *[3, 4, 4] * 4))
    assert pooled == pytest.approx(together)
    assert min(pooled) > 1


def test_the_corrected_fit_stays_finite_where_noise_explains_all_the_spread():
    """The variance 1/16 is all noise. Its standard error over 8 groups is 1/32, which gives a = b = 3.5."""
    assert fitted(BNPO(pooled_steps=1), groups_of_four(*[1, 3] * 4))[0] == pytest.approx((1 + 3.5 / 3,) * 2)
    assert fitted(BNPO(pooled_steps=9), groups_of_four(2, 2), groups_of_four(2))[0] == (1, 1)
    assert fitted(BNPO(pooled_steps=9), rewards_of([[NAN, NAN], [1, NAN]]))[0] == (1, 1)


def test_the_pooled_fit_of_each_reward_resumes_exactly(tiny, tmp_path):
    def run(**options):
        return fit(tiny(), tmp_path, Decomposed(BNPO(pooled_steps=5)), steps=3, rewards=[scattered, coin], **options)

    whole = run(callbacks=[ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)])
    assert_same(run(ckpt_path=tmp_path / "step=2.ckpt").weights, whole.weights, 0)
    alone, _ = fitted(BNPO(pooled_steps=5), *(rollout.rewards.only(1) for rollout in whole.rollouts))
    assert whole.rollouts[-1].metrics["bnpo/alpha/coin"] == alone[0] > 1


def starts_with_a_digit(completions):
    return [float(share == 1) for share in digits(text[:1] for text in completions)]


@pytest.mark.parametrize("advantage", [MaxRL(), PassAtK(2), GPG(), BNPO(pooled_steps=5)], ids=lambda a: a.state_key)
def test_reward_rises(tiny, tmp_path, advantage):
    options = {"steps": 10, "group_size": 16, "max_new_tokens": 1, "learning_rate": 1e-2}
    run = fit(tiny(), tmp_path, advantage, rewards=[starts_with_a_digit], **options)
    means = torch.stack([rollout.rewards.total.mean() for rollout in run.rollouts])
    assert means[-2:].mean() > means[:2].mean() + 0.3
