"""What the kernels are given."""

from typing import NamedTuple, TypeVar

from torch import Tensor

Index = TypeVar("Index", int, Tensor)

PAGE = 64  # tokens
MOST_LOGITS = 2**29  # that the head holds at once on a GPU


class Reach(NamedTuple):
    """How far back a layer's tokens see: all the way, a window of `size` tokens, or to the start of their chunk."""

    size: int | None = None
    chunked: bool = False

    def first(self, index: Index) -> Index:
        """The earliest token that the one at `index` sees. It is negative where a window starts before the text."""
        if not self.size:
            return index * 0
        return index - (index % self.size if self.chunked else self.size - 1)

    def kept(self, tokens: int) -> int:
        """How many of so many tokens can still be seen."""
        return min(tokens, self.size or tokens)


class Kind(NamedTuple):
    """How one layer attends."""

    scale: float
    reach: Reach
    sinks: Tensor | None  # [heads]: a score that takes its share of each softmax, and has no value


class LayerShape(NamedTuple):
    """The sizes of one attention layer."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    reach: Reach
    has_sinks: bool


class Text(NamedTuple):
    """Consecutive tokens of a packed row. Each sees the earlier ones, and a prefix that lies elsewhere in the keys."""

    start: int
    length: int
    prefix_start: int = 0
    prefix_length: int = 0


class Pages(NamedTuple):
    """One layer's cache. A *cell* is `page * PAGE + place`. Page 0 takes what is written but never needed."""

    keys: Tensor  # [pages, key heads, key size, PAGE]
    values: Tensor  # [pages, key heads, PAGE, value size]


class HeadOptions(NamedTuple):
    """How the output layer's products become log-probabilities."""

    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0
    with_entropy: bool = False
    in_float32: bool = False  # the products of bfloat16 factors are not rounded

    def transformed(self, logits: Tensor) -> Tensor:
        """Apply the scale and the soft cap, as the model's own `forward` does after its output layer."""
        if self.scale != 1:
            logits = logits.float() * self.scale
        if self.cap:
            logits = (logits.float() / self.cap).tanh() * self.cap
        return logits
