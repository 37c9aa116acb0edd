"""Making sure that a run with `compile=True` did compile."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._dynamo.utils import counters

from gpu_checks.bench import Figures, expect


@contextmanager
def compiling() -> Iterator[Figures]:
    """Fails where training would only warn and go on uncompiled. What it yields has torch's counts at the end."""
    torch.compiler.reset()
    counters.clear()
    counts: Figures = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="model.compile has no effect")
        yield counts
    counts["compiled_graphs"] = counters["stats"]["unique_graphs"]
    counts["cuda_graph_skips"] = counters["inductor"]["cudagraph_skips"]
    expect(counts["compiled_graphs"], "Nothing was compiled. Is TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE set?")
    expect(not counts["cuda_graph_skips"], "torch compiled the step but did not capture it. Its log says why.")
