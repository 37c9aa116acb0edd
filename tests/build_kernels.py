"""Builds every kernel for one GPU architecture, without a GPU, and prints the shared memory that each needs.

The kernels get the arguments of real launches, and Triton specialises them as it would on the card.
"""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from rlreason.policy.fast.kernels.gpu_attention import TritonPacked, TritonPaged
from rlreason.policy.fast.kernels.gpu_head import fused_draw, fused_scores
from rlreason.policy.fast.kernels.types import PAGE, HeadOptions, Kind, Pages, Reach, Text

# Heads, key heads, their size, the reach, sinks, and the dtype.
LAYERS = {
    "Qwen2.5": (12, 2, 128, Reach(), False, torch.bfloat16),
    "gpt-oss": (64, 8, 64, Reach(128), True, torch.bfloat16),
    "heads of 256, in chunks": (8, 4, 256, Reach(8192, chunked=True), False, torch.bfloat16),
    "heads of 512": (8, 2, 512, Reach(), False, torch.bfloat16),
    "float32": (12, 2, 128, Reach(), False, torch.float32),
}


def launch_all():
    indices, table = torch.zeros(2, dtype=torch.long), torch.zeros(2, 5, dtype=torch.int32)
    for heads, key_heads, size, reach, has_sinks, dtype in LAYERS.values():
        query, key = torch.zeros(2, heads, size, dtype=dtype), torch.zeros(2, key_heads, size, dtype=dtype)
        kind = Kind(0.1, reach, torch.zeros(heads) if has_sinks else None)
        pages = Pages(key.new_zeros(1, key_heads, size, PAGE), key.new_zeros(1, key_heads, PAGE, size))
        TritonPaged(table, indices, reach).attend(query, key, key, pages, kind)
        if dtype != torch.float32:  # for which FlashAttention has no backward pass
            TritonPacked([Text(0, 2)], reach, query.device).forward(query, key, key, kind)
    weight = torch.zeros(151_936, 8, dtype=torch.bfloat16, requires_grad=True)
    for in_float32 in (False, True):
        fused_draw(
            torch.zeros(2, len(weight), dtype=torch.float32 if in_float32 else weight.dtype), indices, indices, 1.0
        )
        fused_scores(weight[:2], weight, None, indices, HeadOptions(in_float32=in_float32)).sum().backward()


def main(architecture):
    target, shared, run = GPUTarget("cuda", architecture, 32), {}, JITFunction.run

    def build(kernel, *args, warmup, **options):
        built = run(kernel, *args, warmup=True, **options)
        assert built.asm["cubin"]
        shared.setdefault(kernel.__name__, []).append(built.metadata.shared)

    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    with patch.object(JITFunction, "run", build):
        launch_all()
    print(json.dumps(shared))


if __name__ == "__main__":
    main(int(sys.argv[1]))
