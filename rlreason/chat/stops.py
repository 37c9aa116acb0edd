"""What ends a completion: the model's stop tokens, the token that ends a turn in its template, and stop strings."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from rlreason.chat.template import common_start
from rlreason.errors import require

_PARTIAL = "\ufffd"  # how some of a character's bytes decode


def named_stop_ids(tokenizer: Any, stop_tokens: Sequence[str]) -> set[int]:
    ids: set[int] = set()
    for token in stop_tokens:
        pieces = tokenizer.encode(token, add_special_tokens=False)
        require(
            len(pieces) == 1,
            f"model.stop_tokens: {token!r} is {len(pieces)} tokens. Name single tokens, or use model.stop_strings.",
        )
        ids.update(pieces)
    return ids


def turn_end_ids(tokenizer: Any, after_last: str, after_earlier: str) -> list[int]:
    """Return the added tokens that directly follow a reply, given the template's text after a last and an earlier one.

    The two can differ. Some templates add EOS after the last reply, some end it with another token than the earlier
    ones, and in some only the next turn's first token ends a reply.
    """
    added = tokenizer.added_tokens_decoder

    def leading(text: str) -> list[int]:
        ids = (token for token in tokenizer.encode(text, add_special_tokens=False) if tokenizer.decode([token]).strip())
        return list(takewhile(added.__contains__, ids))

    last = leading(after_last)
    earlier = leading(after_earlier)
    return common_start(last, earlier) or last or earlier


def call_end_ids(tokenizer: Any, alone: str, answered: str, declared: set[int]) -> set[int]:
    """Return the token that ends a turn with a call, unless it is `declared`.

    The texts follow a call's last value, at the end of a conversation and before a result. The token ends the first,
    as gpt-oss's <|call|> does, or else starts the result, as GLM's <|observation|> does.
    """
    added = tokenizer.added_tokens_decoder
    closing = tokenizer.encode(alone.rstrip(), add_special_tokens=False)
    leading = tokenizer.encode(answered, add_special_tokens=False)
    if not declared.isdisjoint(added.keys() & leading):
        return set()
    candidates = [*closing[-1:], *leading[len(closing) :]]
    ends = [token for token in candidates if token in added and token in leading and added[token].special]
    require(
        ends,
        f"The chat template follows a call with {answered!r}, where no special token ends the model's turn. Set "
        "model.tool_format to 'plain'.",
    )
    return {ends[0]}


class StopStrings:
    """Finds the token that completes one of `strings`, in the text without the `hidden` tokens that rewards see."""

    def __init__(self, tokenizer: Any, strings: Sequence[str], hidden: Collection[int]) -> None:
        self.strings = list(strings)
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._reach = max((len(string.encode()) for string in strings), default=0)  # a token has at least one byte
        self._last_characters = {_PARTIAL, *(string[-1] for string in strings)}
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self._may_complete: dict[int, bool] = {}

    def completed(self, token_ids: Sequence[int], length: int | None = None) -> bool:
        """Return whether the last of the first `length` tokens completes a string, if no earlier one did.

        Most tokens cost one look-up. The others cost decoding as many tokens as the longest string has bytes.
        """
        if not self.strings:
            return False
        start = len(token_ids) if length is None else length
        last = token_ids[start - 1]
        if last not in self._may_complete:
            shown = "" if last in self._hidden else self._text([last])
            self._may_complete[last] = not self._last_characters.isdisjoint(shown)
        if not self._may_complete[last]:
            return False
        window: list[int] = []
        while start and len(window) < self._reach + 3:
            start -= 1
            if token_ids[start] not in self._hidden:
                window.insert(0, token_ids[start])
        # A start in the middle of a character can spoil all the bytes after it. One of four starts is not.
        for skipped in range(min(4, len(window))):
            text = self._text(window[skipped:])
            if any(string in text for string in self.strings):
                return True
            if not text.startswith(_PARTIAL):
                break
        return False

    def first_end(self, token_ids: Sequence[int]) -> int | None:
        """Return how many tokens it takes to complete a string, if they do."""
        lengths = range(1, len(token_ids) + 1) if self.strings else ()
        return next((length for length in lengths if self.completed(token_ids, length)), None)

    def criteria(self, rows: int) -> list[Callable[..., Tensor]]:
        """Return the `stopping_criteria` for one call of transformers' `generate`."""
        drawn: list[list[int]] = [[] for _ in range(rows)]

        def completed(token_ids: Tensor, *_: Any, **__: Any) -> Tensor:
            for row, token in zip(drawn, token_ids[:, -1].tolist(), strict=True):
                row.append(token)
            return torch.tensor([self.completed(row) for row in drawn], device=token_ids.device)

        return [completed] if self.strings else []

    @cached_property
    def safe_in_raw_text(self) -> list[str]:
        """The strings that an engine which spells out the hidden tokens too cannot find sooner than we do."""
        spellings = self._tokenizer.convert_ids_to_tokens(list(self._hidden)) if self.strings else []
        return [string for string in self.strings if not any(_overlap(string, token) for token in spellings)]

    def _text(self, token_ids: list[int]) -> str:
        """Decode the tokens as if they followed another, since some tokenizers drop a space at the start."""
        text = self._tokenizer.decode(self._anchor + token_ids, clean_up_tokenization_spaces=False)
        return text[self._anchor_length :]


def _overlap(one: str, other: str) -> bool:
    ends = (one.endswith(other[:size]) or other.endswith(one[:size]) for size in range(1, min(len(one), len(other))))
    return one in other or other in one or any(ends)
