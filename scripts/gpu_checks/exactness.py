"""Which results are the same bit for bit, in bfloat16. Each check gives `findings`."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from gpu_checks import processes
from gpu_checks.bench import Bench, Failed, Figures, Skipped, verified
from gpu_checks.training import Run, train
from gpu_checks.workloads import Workload
from rlreason.callbacks import Checkpoints
from rlreason.sampling import BuiltinSampler

LEARNING_RATE = 1e-4  # large enough to change the weights in bfloat16 too
MANY_ROWS = 256
FEW_ROWS = 3


def repeat(bench: Bench, workload: Workload) -> Figures:
    """Compare two runs in two processes, of which one compiles its own kernels."""
    bench.need_bfloat16()
    other = processes.Process(partial(_trained_weights, workload=workload), bench, cache=bench.folder())
    run = train(bench, workload, steps=2, learning_rate=LEARNING_RATE)
    return _compare_weights("A repeated run gives the same bits", run, other.wait())


def resume(bench: Bench, workload: Workload) -> Figures:
    """Compare an unbroken run with one that another process takes up after step 1."""
    folder = bench.folder()
    saving = Checkpoints(every_n_steps=1)
    run = train(bench, workload, steps=2, learning_rate=LEARNING_RATE, callbacks=[saving], folder=folder)
    checkpoint = folder / "checkpoints" / "step=000001.ckpt"
    other = processes.Process(partial(_trained_weights, workload=workload, ckpt_path=checkpoint), bench)
    return _compare_weights("A resumed run gives the same bits", run, other.wait())


def invariance(bench: Bench, workload: Workload, split_k: bool) -> Figures:
    """Find whether results depend on the batch, or on who computes them. These are aims, so they fail nothing."""
    condition = ""
    if not split_k:
        if bench.device != "cuda":
            raise Skipped("split-K is a setting of cuBLASLt")
        torch.backends.cuda.preferred_blas_library("cublaslt")
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
        condition = ", without split-K"
    if bench.device == "cuda":  # as many rows as a run has by default, for which cuBLAS may choose other kernels
        workload = replace(workload, prompts=MANY_ROWS // workload.group_size, mean_length=40, max_new_tokens=100)
    whole = train(bench, workload, steps=1)
    cut = train(bench, workload, steps=1, sampler=BuiltinSampler(batch_size=FEW_ROWS))
    pairs = list(zip(whole.samples, cut.samples, strict=True))
    other_tokens = sum(one.token_ids != other.token_ids for one, other in pairs)
    other_logprobs = sum(one.logprobs != other.logprobs for one, other in pairs)
    findings = [
        {
            "claim": f"Samples do not depend on the batch{condition}",
            "holds": other_tokens == 0 and other_logprobs == 0,
            "figure": f"of {len(pairs)}, {other_tokens} differ in tokens and {other_logprobs} in log-probabilities",
        },
        {
            "claim": f"The sampler's log-probabilities are the trainer's{condition}",
            "holds": whole.gap == 0,
            "figure": f"the mean gap is {whole.gap:.2g}",
        },
    ]
    return verified({"findings": findings}, whole.faults() + cut.faults())


def _trained_weights(bench: Bench, workload: Workload, ckpt_path: Path | None = None) -> Figures:
    run = train(bench, workload, steps=2, learning_rate=LEARNING_RATE, ckpt_path=ckpt_path)
    return verified({"digests": _digests(run)}, run.faults())


def _compare_weights(claim: str, run: Run, other: Figures) -> Figures:
    if other["status"] != "passed":
        raise Failed(f"In the other process: {other['reason']}", {"other": other})
    digests = _digests(run)
    differing = [name for name, digest in digests.items() if digest != other["digests"][name]]
    figure = f"{len(differing)} of {len(digests)} tensors differ after 2 steps"
    faults = run.faults()
    if differing:
        faults.append(f"{figure}, such as {differing[0]}.")
    if not all(rollout.metrics["grad_norm"] > 0 for rollout in run.rollouts):
        faults.append("A step had no gradient, so equal weights show nothing.")
    return verified({"findings": [{"claim": claim, "holds": not differing, "figure": figure}]}, faults)


def _digests(run: Run) -> dict[str, str]:
    weights = run.module.state_dict()
    return {
        name: hashlib.sha256(weight.float().cpu().contiguous().numpy()).hexdigest() for name, weight in weights.items()
    }
