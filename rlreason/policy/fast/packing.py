"""The layout for training: one row with no padding, in which a group's completions share one copy of their prompt."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from rlreason.policy.fast.kernels.forms import Kernels, Packed
from rlreason.policy.fast.kernels.types import Kind, Reach, Text
from rlreason.policy.fast.layout import Layout
from rlreason.policy.fast.recurrent import Mixer


def group_texts(groups: Sequence[tuple[int, Sequence[int]]]) -> list[Text]:
    """Lay out `[prompt, completion 1, ..., completion G][prompt, ...]`, from each group's lengths."""
    texts, end = [], 0
    for prompt_length, completion_lengths in groups:
        prompt_start = end
        texts.append(Text(prompt_start, prompt_length))
        end += prompt_length
        for length in filter(None, completion_lengths):
            texts.append(Text(end, length, prompt_start, prompt_length))
            end += length
    return texts


class PackedTexts(Layout):
    """Texts side by side in one row. A completion sees its prompt and itself."""

    def __init__(self, texts: Sequence[Text], kernels: Kernels, device: torch.device) -> None:
        self.texts = texts
        indices = np.concatenate([np.arange(text.length) + text.prefix_length for text in texts])
        self.indices = torch.tensor(indices, device=device)
        self._kernels = kernels
        self._device = device
        self._attention: dict[Reach, Packed] = {}
        self._batches: dict[bool, _Batches] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, kind: Kind) -> tuple[Tensor, Tensor | None]:
        if kind.reach not in self._attention:
            self._attention[kind.reach] = self._kernels.packed(self.texts, kind.reach, self._device)
        return self._attention[kind.reach].forward(query, key, value, kind)

    def backward(
        self, by_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, kind: Kind
    ) -> list[Tensor]:
        return self._attention[kind.reach].backward(by_output, query, key, value, output, lse, kind)

    def recur(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Each prompt runs once, and its completions go on from its final state, in batches of similar length."""
        if mixer.can_fork not in self._batches:
            self._batches[mixer.can_fork] = _Batches(self.texts, mixer.can_fork, self._device)
        plan = self._batches[mixer.can_fork]
        inputs = hidden[0, plan.gather].split([rows * length for rows, length in plan.shapes])
        inputs = [part.unflatten(0, shape) for part, shape in zip(inputs, plan.shapes, strict=True)]
        if not mixer.can_fork:
            outputs = [mixer.whole(part) for part in inputs]
        else:
            prompts = len(inputs) - len(plan.owners)
            outputs, states = map(list, zip(*(mixer.run(part, {}) for part in inputs[:prompts]), strict=True))
            finals = {name: torch.cat([state[name] for state in states]) for name in states[0]}
            for part, owners in zip(inputs[prompts:], plan.owners, strict=True):
                outputs.append(mixer.run(part, {name: final[owners] for name, final in finals.items()})[0])
        return torch.cat([output.flatten(0, 1) for output in outputs])[plan.scatter][None]


class _Batches:
    """The row as right-padded batches for a recurrent layer: first each prompt alone, then the completions.

    Without `forks`, each completion's row repeats its prompt.
    """

    def __init__(self, texts: Sequence[Text], forks: bool, device: torch.device) -> None:
        prompts: list[Tensor] = []
        rows: list[tuple[int, int, Tensor]] = []  # a completion's prompt, how many tokens it repeats, and all of them
        for text in texts:
            tokens = text.start + torch.arange(text.length)
            if not text.prefix_length:
                prompts.append(tokens)
            else:
                repeated = prompts[-1][: 0 if forks else None]
                rows.append((len(prompts) - 1, len(repeated), torch.cat([repeated, tokens])))

        batches = [[(number, 0, tokens)] for number, tokens in enumerate(prompts)]
        for row in sorted(rows, key=lambda row: -len(row[2])):
            if len(batches) == len(prompts) or len(row[2]) + 16 < 0.75 * len(batches[-1][0][2]):
                batches.append([])
            batches[-1].append(row)
        self.owners = [torch.tensor([row[0] for row in batch], device=device) for batch in batches[len(prompts) :]]

        self.shapes: list[tuple[int, int]] = []
        gathered, scatter, offset = [], torch.empty(sum(text.length for text in texts), dtype=torch.long), 0
        for number, batch in enumerate(batches):
            # One token after a state would take the decoding kernel, which has no backward pass.
            width = max(len(batch[0][2]), 1 if number < len(prompts) else 2)
            padded = pad_sequence([row[2] for row in batch], batch_first=True)
            gathered.append(pad(padded, (0, width - padded.size(1))).flatten())
            self.shapes.append((len(batch), width))
            for _, skipped, tokens in batch:
                scatter[tokens[skipped:]] = offset + torch.arange(skipped, len(tokens))
                offset += width
        self.gather, self.scatter = torch.cat(gathered).to(device), scatter.to(device)
