"""How fast the device samples and trains."""

from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpu_checks.bench import Bench, Figures, Shape, clock, prompts
from gpu_checks.compiling import compiling
from gpu_checks.equality import checked_gap
from rlreason import LoRA

FULL_WEIGHTS_BYTES = 38e9  # a smaller GPU would not hold 1.5B weights with their gradients and AdamW's state


def step(bench: Bench, shape: Shape, compile: bool) -> Figures:
    """The third of three steps: the first compiles and warms up, and the second may still capture graphs."""
    on_gpu = bench.device.type == "cuda"
    lora = on_gpu and torch.cuda.get_device_properties(bench.device).total_memory < FULL_WEIGHTS_BYTES
    precision = "bf16-mixed" if _dtype(bench) == torch.bfloat16 else "32-true"
    options = {"lora": LoRA(), "activation_checkpointing": True} if lora else {}
    with compiling() if compile else nullcontext({}) as counts:
        run = bench.train(shape, 3, precision, keep_tensors=False, compile=compile, **options)
    sampling = [rollout.metrics["time/sample"] for rollout in run.rollouts]
    last = run.rollouts[-1].metrics
    figures = {
        "weights": "lora" if lora else "full",
        "precision": precision,
        "step_seconds": run.seconds[-1],
        **_sampling(last["tokens/step"], sampling[-1]),
        "trainer_logprob_gap": checked_gap(run, precision),
        "each_step_seconds": run.seconds,
        **counts,
    }
    # What the earlier rollouts took beyond the last. It is less if torch's cache on disk already has the kernels.
    return figures | ({"compile_seconds": sum(sampling) - len(sampling) * sampling[-1]} if compile else {})


def generate(bench: Bench, shape: Shape) -> Figures:
    """transformers' own sampling of as many completions, from the same prompts and in the same precision."""
    folder = bench.model(shape)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=_dtype(bench)).to(bench.device)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    inputs = tokenizer(prompts(shape), padding=True, return_tensors="pt").to(bench.device)
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": shape.group_size, "pad_token_id": 0}
    model.generate(**inputs, **options, max_new_tokens=4)  # warms up
    started = clock(bench.device)
    rows = model.generate(**inputs, **options, max_new_tokens=shape.max_new_tokens)
    seconds = clock(bench.device) - started
    stops = rows[:, inputs["input_ids"].size(1) :] < shape.stop_tokens
    tokens = (stops.cumsum(dim=1) - stops.long() == 0).sum()  # up to each row's first stop token, and with it
    return _sampling(tokens.item(), seconds)


def _sampling(tokens: float, seconds: float) -> Figures:
    return {"sample_seconds": seconds, "tokens": int(tokens), "sampled_tokens_per_second": tokens / seconds}


def _dtype(bench: Bench) -> torch.dtype:
    return torch.bfloat16 if bench.device.type == "cuda" and bench.has_bfloat16 else torch.float32
