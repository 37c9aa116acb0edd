"""The GPU path on a CPU: our kernels run in Triton's interpreter, and twins stand in for torch's CUDA-only calls.

Where there is a GPU, nothing stands in. The interpreter's bfloat16 is wrong, so tests use float32 and float16 there.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from unittest.mock import Mock, patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from rlreason.policy.fast.kernels import check

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@contextmanager
def gpu_path():
    """Inside, a policy on `DEVICE` takes the GPU's kernels and records graphs."""
    if HAS_GPU:
        yield
        return
    waiting = ExitStack()
    cuda = {
        "CUDAGraph": Graph,
        "Stream": Mock(),
        "current_stream": Mock(),
        "stream": nullcontext,
        "graph_pool_handle": object,
        "mem_get_info": lambda device: (2**40, 2**40),
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: waiting.enter_context(NoHostReads()) if mode else waiting.close(),
    }
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_backward", _flash_attention_backward, "CPU")
    try:
        with patch.multiple(torch.cuda, **cuda), patch.object(check, "runs_triton", lambda device: True):
            yield
    finally:
        library._destroy()


def _flash_attention_backward(by_out, query, key, value, out, lse, query_starts, key_starts, *rest, **options):
    """FlashAttention's formulas for sequences of any lengths, with its demands on its arguments."""
    most_queries, most_keys, dropout, is_causal, *_ = rest
    assert is_causal and not dropout
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    assert most_queries >= query_starts.diff().max() and most_keys >= key_starts.diff().max()
    assert lse.shape == (query.size(1), len(query)) and lse.dtype == torch.float32 and lse.is_contiguous()
    assert by_out.dtype == query.dtype == key.dtype == value.dtype == out.dtype
    repeats, window, parts = query.size(1) // key.size(1), options.get("window_size_left"), []
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        q, o, by_o = (each[slice(*queries)].transpose(0, 1).float() for each in (query, out, by_out))
        k, v = (each[slice(*keys)].repeat_interleave(repeats, dim=1).transpose(0, 1).float() for each in (key, value))
        distance = torch.arange(k.size(1) - q.size(1), k.size(1))[:, None] - torch.arange(k.size(1))
        hidden = (distance < 0) | (distance > (k.size(1) if window is None else window))
        weights = (q @ k.mT * options["scale"] - lse[:, slice(*queries), None]).exp().masked_fill(hidden, 0)
        by_scores = weights * (by_o @ v.mT - (by_o * o).sum(-1, keepdim=True)) * options["scale"]
        by_k, by_v = (each.unflatten(0, (-1, repeats)).sum(1) for each in (by_scores.mT @ q, weights.mT @ by_o))
        parts.append((by_scores @ k, by_k, by_v))
    return tuple(
        torch.cat(each, dim=1).transpose(0, 1).contiguous().to(query.dtype) for each in zip(*parts, strict=True)
    )


class Calls(TorchDispatchMode):
    """Lists the operators and kernel launches inside. What the interpreter does to run a kernel does not count."""

    def __init__(self):
        super().__init__()
        self.names, self._is_in_kernel = [], False

    def __enter__(self):
        run = InterpretedFunction.run

        def launch(kernel, *args, **kwargs):
            self._is_in_kernel = True
            try:
                with torch._C.DisableTorchFunction():
                    return self._note(kernel.__name__, partial(run, kernel), args, kwargs)
            finally:
                self._is_in_kernel = False

        self._patch = patch.object(InterpretedFunction, "run", launch)
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *details):
        self._patch.stop()
        return super().__exit__(*details)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if self._is_in_kernel:
            return function(*args, **kwargs or {})
        return self._note(function.__name__, function, args, kwargs or {})

    def _note(self, name, function, args, kwargs):
        self.names.append(name)
        return function(*args, **kwargs)


class NoHostReads(Calls):
    """Refuses what would make a GPU wait: reading a value, a shape that depends on values, or sending one."""

    class _Conversions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (Tensor.tolist, Tensor.numpy, Tensor.cpu, torch.tensor):
                raise RuntimeError(f"called a synchronizing CUDA operation: {function.__name__}")
            return function(*args, **kwargs or {})

    def __enter__(self):
        self._conversions = self._Conversions().__enter__()
        return super().__enter__()

    def __exit__(self, *details):
        super().__exit__(*details)
        self._conversions.__exit__(*details)

    def _note(self, name, function, args, kwargs):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(getattr(function, "tags", ()))
        is_gather = name == "index.Tensor" and all(index is None or index.dtype != torch.bool for index in args[1])
        if waits and not is_gather:
            raise RuntimeError(f"called a synchronizing CUDA operation: {name}")
        return super()._note(name, function, args, kwargs)


class Graph(NoHostReads):
    """Like a CUDA graph: recording changes nothing, and a replay repeats its calls on the same memory."""

    def capture_begin(self, pool, capture_error_mode):
        self._calls, self._before = [], {}
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        for storage, copy in self._before.values():
            storage.copy_(copy)
        self._before.clear()

    def replay(self):
        with torch.autocast("cpu", enabled=False), torch._C.DisableTorchFunction():
            for function, args, kwargs, recorded in self._calls:
                for old, new in zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True):
                    if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def _note(self, name, function, args, kwargs):
        if not hasattr(function, "_schema") or function._schema.is_mutable:
            for storage in (leaf.untyped_storage() for leaf in tree_leaves(args) if isinstance(leaf, Tensor)):
                if storage.data_ptr() not in self._before:
                    self._before[storage.data_ptr()] = storage, storage.clone()
        result = super()._note(name, function, args, kwargs)
        self._calls.append((function, args, kwargs, result))
        return result
