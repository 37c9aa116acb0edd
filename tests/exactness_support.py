"""An update in plain transformers, one completion at a time, to compare runs with."""

import copy

import torch
from support import assert_same, fit, plain_model, plain_scores

from rlreason import PolicyLoss
from rlreason.callbacks import DMPO
from rlreason.policy.encoder import PromptEncoder
from rlreason.policy.model import Policy
from rlreason.policy.source import ModelSource

SGD = {"optimizer": "sgd", "learning_rate": 0.05, "max_grad_norm": None}


def load(folder, **options):
    return Policy(PromptEncoder(ModelSource(folder)), torch.device("cpu"), **options)


def plain_update(folder, rollout, loss, temperature=1.0, matching=0.0, minibatches=1, passes=1, limit=12):
    """Each optimiser step's gradient under SGD: one sequence at a time, with the textbook formulas."""
    model = plain_model(folder)
    initial = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), SGD["learning_rate"])
    gradients = []
    for indices in torch.arange(len(rollout.groups)).tensor_split(minibatches) * passes:
        sequences, matched = [], []
        for p in indices.tolist():
            group, means = rollout.groups[p], []
            for sample, advantage in zip(group.samples, rollout.advantages[p].tolist(), strict=True):
                new, entropy = plain_scores(model, group.prompt.token_ids, sample.token_ids, temperature)
                old = plain_scores(initial, group.prompt.token_ids, sample.token_ids, temperature)[0].detach()
                if sample.drawn:
                    new, entropy, old = new[sample.drawn], entropy[sample.drawn], old[sample.drawn]
                ratio = (new - old).exp() if loss.ratio == "token" else (new - old).mean().exp().expand(len(new))
                tokens = -torch.min(ratio * advantage, ratio.clamp(1 - loss.clip_low, 1 + loss.clip_high) * advantage)
                kl = (new - old).exp() * ((old - new).exp() - (old - new) - 1)
                if not (loss.mask_truncated and sample.truncated):
                    sequences.append(tokens + loss.kl_weight * kl - loss.entropy_weight * entropy)
                means.append(new.mean())
            target = (15 * rollout.rewards.values[p].sum(-1)).softmax(0)
            matched.append((target - torch.stack(means).softmax(0)).square().mean())
        total = {
            "token_mean": torch.cat(sequences).mean(),
            "sequence_mean": sum(tokens.mean() for tokens in sequences) / len(sequences),
            "sequence_sum": torch.cat(sequences).sum() / len(sequences),
            "constant": torch.cat(sequences).sum() / len(sequences) / limit,
        }[loss.aggregation]
        optimizer.zero_grad()
        (total + matching * torch.stack(matched).mean()).backward()
        gradients.append({name: weight.grad.clone() for name, weight in model.named_parameters()})
        optimizer.step()
    return gradients


def assert_plain(run, folder, loss, **options):
    expected = plain_update(folder, run.rollouts[0], loss, **options)
    for actual, wanted in zip(run.gradients, expected, strict=True):
        assert_same(actual, wanted, 2e-5)


def assert_plain_dmpo_gradients(tiny, tmp_path, kind, budget):
    loss = PolicyLoss(clip_high=0.28, kl_weight=0.1, entropy_weight=0.01)
    options = {"loss": loss, "temperature": 0.8, "passes_per_rollout": 2, "micro_batch_tokens": budget}
    run = fit(tiny(kind), tmp_path, DMPO(weight=20), **options, **SGD)
    assert len(run.rollouts[0].lengths.unique()) > 3
    assert run.rollouts[0].metrics["kl"] > 0
    assert_plain(run, tiny(kind), loss, temperature=0.8, matching=20, passes=2)
