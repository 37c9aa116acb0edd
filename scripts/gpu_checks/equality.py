"""Whether the device computes what it should, on a small model."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from gpu_checks.bench import SMALL, Bench, Figures, Run, Skipped, expect, joined
from gpu_checks.compiling import compiling
from rlreason import LoRA, PolicyLoss, Rollout
from rlreason.callbacks import Checkpoints
from rlreason.sampling import BuiltinSampler

LONG = replace(SMALL, stop_tokens=1, max_new_tokens=300)  # short and long completions attend by different routes
TOLERANCES = {"32-true": 1e-4, "bf16-mixed": 0.05}
SGD = {"optimizer": "sgd", "learning_rate": 0.05, "max_grad_norm": None}  # Adam would magnify rounding


def against_plain(bench: Bench, precision: str, **options: Any) -> Figures:
    """A step's log-probabilities and gradient equal those of transformers on the CPU, one sequence at a time."""
    if precision != "32-true" and not bench.has_bfloat16:
        raise Skipped("this GPU has no bfloat16")
    run = bench.train(LONG, 1, precision, loss=PolicyLoss(aggregation="token_mean"), **SGD, **options)
    rollout = run.rollouts[0]
    logprobs, gradient = _plain_step(bench.model(LONG), rollout)
    sampled = torch.tensor([value for group in rollout.groups for sample in group.samples for value in sample.logprobs])
    errors = {
        "sampler_logprob_error": (sampled - logprobs).abs().mean().item(),
        "trainer_logprob_gap": rollout.metrics["sampler/logprob_gap"],
        "gradient_error": _relative_error(run.gradients[0], gradient),
    }
    for name, error in errors.items():
        expect(error <= TOLERANCES[precision], f"{name} is {error:.3g}, over {TOLERANCES[precision]}.")
    return errors


def samples(bench: Bench) -> Figures:
    """In float32 the samples depend on neither the batch size, the path nor the device."""
    expected = bench.train(SMALL, **SGD)
    others: dict[str, dict[str, Any]] = {
        "3 slots": {"sampler": BuiltinSampler(batch_size=3)},
        "7 slots": {"sampler": BuiltinSampler(batch_size=7)},
        "the plain path": {"fast_path": False},
    }
    if bench.device.type != "cpu":
        others["the CPU"] = {"accelerator": "cpu"}
    for name, options in others.items():
        _expect_same_samples(bench.train(SMALL, **SGD, **options), expected, name)
    return {"compared_with": list(others), "tokens": int(expected.rollouts[0].lengths.sum())}


def compiled_samples(bench: Bench) -> Figures:
    """Over several steps with too few slots, since a captured graph might go on reading old weights or an old cache."""
    with compiling() as counts:
        run = bench.train(SMALL, 3, compile=True, sampler=BuiltinSampler(batch_size=5), **SGD)
    _expect_same_samples(run, bench.train(SMALL, 3, **SGD), "compiling")
    return {"trainer_logprob_gap": checked_gap(run, "32-true"), **counts}


def compiled_qlora(bench: Bench) -> Figures:
    """Only on a GPU does the compiler trace bitsandbytes' own layers."""
    if not find_spec("bitsandbytes"):
        raise Skipped("bitsandbytes is not installed")
    precision = "bf16-mixed" if bench.has_bfloat16 else "32-true"
    options = SGD | {"learning_rate": 2.0}  # at a usual rate, an old adapter would stay within the tolerance
    with compiling() as counts:
        run = bench.train(SMALL, 3, precision, compile=True, lora=LoRA(4), quantization="nf4", **options)
        gap = checked_gap(run, "bf16-mixed")
    return {"trainer_logprob_gap": gap, **counts}


def checked_gap(run: Run, precision: str) -> float:
    gap = max(rollout.metrics["sampler/logprob_gap"] for rollout in run.rollouts)
    expect(gap <= TOLERANCES[precision], f"The sampler's log-probabilities are off by {gap:.3g}.")
    return gap


def train_and_resume(bench: Bench, **options: Any) -> Figures:
    """Three steps with AdamW and a KL term, and the last once more from a checkpoint."""
    if "quantization" in options and not find_spec("bitsandbytes"):
        raise Skipped("bitsandbytes is not installed")
    precision, folder = "bf16-mixed" if bench.has_bfloat16 else "32-true", bench.folder()
    options |= {"learning_rate": 1e-3, "loss": PolicyLoss(kl_weight=0.1), "activation_checkpointing": True}
    unbroken = bench.train(SMALL, 3, precision, callbacks=[Checkpoints(every_n_steps=2)], folder=folder, **options)
    last = unbroken.rollouts[-1].metrics
    expect(last["kl"] > 0, f"The policy has not moved from its reference: the KL is {last['kl']}.")

    resumed = bench.train(SMALL, 3, precision, ckpt_path=folder / "checkpoints/step=000002.ckpt", **options)
    expect(resumed.tokens == unbroken.tokens[2:], "The resumed run drew other samples.")
    # Not exactly 0 on a GPU, whose backward kernels add in any order.
    before, after = unbroken.weights[-2:]
    error = _relative_error(resumed.weights[-1] - before, after - before)
    expect(error <= 0.05, f"The resumed run's update differs by {error:.1%}.")
    return {"precision": precision, "kl": last["kl"], "grad_norm": last["grad_norm"], "resumed_update_error": error}


def _plain_step(folder: str, rollout: Rollout) -> tuple[Tensor, Tensor]:
    """The completions' log-probabilities, and the gradient of the on-policy loss."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    all_logprobs = []
    for group, advantages in zip(rollout.groups, rollout.advantages.tolist(), strict=True):
        prompt = group.prompt.token_ids
        for sample, advantage in zip(group.samples, advantages, strict=True):
            logits = model(torch.tensor([prompt + sample.token_ids])).logits[0, len(prompt) - 1 : -1]
            logprobs = logits.log_softmax(dim=-1)[range(len(logits)), sample.token_ids]
            (-advantage * logprobs.sum() / rollout.lengths.sum()).backward()
            all_logprobs.append(logprobs)
    return joined(all_logprobs), joined([weight.grad for weight in model.parameters()])


def _expect_same_samples(run: Run, expected: Run, change: str) -> None:
    for step, (actual, wanted) in enumerate(zip(run.tokens, expected.tokens, strict=True), start=1):
        differing = sum(one != other for one, other in zip(actual, wanted, strict=True))
        expect(not differing, f"With {change}, {differing} of step {step}'s {len(wanted)} completions differ.")


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """NaN, which passes no comparison, if both are 0."""
    return ((actual - expected).norm() / expected.norm()).item()
