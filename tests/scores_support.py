"""Comparing a policy's scores of random batches with the plain ones."""

import torch
from support import assert_same, plain_model, plain_scores

from rlreason.policy.fast.passes import Branches


def random_batch(lengths):
    generator = torch.Generator().manual_seed(0)
    draw = lambda count: torch.randint(5, 100, (count,), generator=generator).tolist()  # noqa: E731
    return [Branches(draw(prompt), [draw(count) for count in counts]) for prompt, counts in lengths]


def assert_plain_scores_and_gradients(policy, lengths=((3, [1, 9, 30]), (12, [2, 20]))):
    batch, model = random_batch(lengths), plain_model(policy.source.name)
    scores = policy(batch)[:, 0]
    expected = torch.cat([plain_scores(model, b.prompt, completion)[0] for b in batch for completion in b.completions])
    torch.testing.assert_close(scores, expected, atol=2e-5, rtol=0)
    for each in (scores, expected):
        (each * torch.linspace(-1, 2, len(each))).sum().backward()
    assert_same(*({name: w.grad for name, w in each.named_parameters()} for each in (policy.model, model)), 2e-5)
