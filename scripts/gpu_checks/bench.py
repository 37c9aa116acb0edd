"""Random models, and short runs of them through the real Trainer."""

import json
import tempfile
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from rlreason import ProblemData, ReasoningModule, Rollout
from rlreason.callbacks import GRPO

Figures = dict[str, Any]


class Skipped(Exception):
    """The check needs something that is not here."""


def expect(condition: object, message: str) -> None:
    """Unlike `assert`, this also works under `python -O`."""
    if not condition:
        raise AssertionError(message)


@dataclass(frozen=True)
class Shape:
    """A model in Qwen2's architecture, with the size of its rollouts."""

    layers: int
    width: int
    intermediate: int
    heads: int
    vocabulary: int
    stop_tokens: int  # the more there are, the sooner a random completion ends
    prompts: int
    group_size: int
    max_new_tokens: int


SMALL = Shape(2, 128, 128, heads=4, vocabulary=257, stop_tokens=16, prompts=3, group_size=4, max_new_tokens=24)
QWEN_1_5B = Shape(28, 1536, 8960, 12, vocabulary=151936, stop_tokens=1, prompts=8, group_size=8, max_new_tokens=256)


class Run(Callback):
    """What a run did. Only with `keep_tensors` does it copy each step's gradient and weights, which takes time."""

    def __init__(self, keep_tensors: bool) -> None:
        self.keep_tensors = keep_tensors
        self.rollouts: list[Rollout] = []
        self.seconds: list[float] = []
        self.gradients: list[Tensor] = []
        self.weights: list[Tensor] = []  # after each step

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self.fast, self._started = module.policy.fast, clock(module.device)

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        if self.keep_tensors:
            self.gradients.append(joined([weight.grad for weight in _trained(module)]))

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        self.seconds.append(clock(module.device) - self._started)
        self.rollouts.append(outputs["rollout"])
        if self.keep_tensors:
            self.weights.append(joined(_trained(module)))

    @property
    def tokens(self) -> list[list[list[int]]]:
        """Each step's completions."""
        return [[sample.token_ids for group in r.groups for sample in group.samples] for r in self.rollouts]


@dataclass
class Bench:
    """The device under test, and a folder for the models and runs."""

    device: torch.device
    root: Path
    _models: dict[Shape, str] = field(default_factory=dict)

    @property
    def has_bfloat16(self) -> bool:
        return self.device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.root))

    def model(self, shape: Shape) -> str:
        """The folder of a random model. Its first `shape.stop_tokens` tokens end a completion."""
        if shape not in self._models:
            self._models[shape] = _save_model(shape, self.folder(), self.device)
        return self._models[shape]

    def train(
        self,
        shape: Shape,
        steps: int = 1,
        precision: Any = "32-true",
        *,
        accelerator: str | None = None,
        callbacks: Sequence[Callback] = (),
        folder: Path | None = None,
        ckpt_path: Path | None = None,
        keep_tensors: bool = True,
        **options: Any,
    ) -> Run:
        """GRPO on an arbitrary reward. `options` go to `ReasoningModule`."""
        name, folder, run = self.model(shape), folder or self.folder(), Run(keep_tensors)
        rows = folder / "train.jsonl"
        rows.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts(shape)))
        seed_everything(0, verbose=False)
        sizes = {"group_size": shape.group_size, "max_new_tokens": shape.max_new_tokens}
        trainer = Trainer(
            accelerator=accelerator or self.device.type,
            devices=1,
            precision=precision,
            max_steps=steps,
            logger=False,
            enable_checkpointing=bool(callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=folder,
            callbacks=[GRPO(), run, *callbacks],
        )
        module = ReasoningModule(name, [scattered], **sizes, **options)
        trainer.fit(module, datamodule=ProblemData(str(rows), prompts_per_step=shape.prompts), ckpt_path=ckpt_path)
        expect(run.fast == options.get("fast_path", True), "The model did not take the fast path.")
        return run


def prompts(shape: Shape) -> list[str]:
    """Of unequal lengths."""
    return [f"What is {number} + 7?" + " Take care." * number for number in range(shape.prompts)]


def scattered(completions: list[str], **_: Any) -> list[float]:
    """Any value from 0 to 1, fixed by the text, so that every group has something to learn from."""
    return [zlib.crc32(text.encode()) % 101 / 100 for text in completions]


def clock(device: torch.device) -> float:
    """The time once the device has done what it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def joined(tensors: Sequence[Any]) -> Tensor:
    return torch.cat([tensor.detach().flatten().float().cpu() for tensor in tensors])


def _trained(module: Any) -> list[Tensor]:
    return [weight for weight in module.policy.model.parameters() if weight.requires_grad]


def _save_model(shape: Shape, folder: Path, device: torch.device) -> str:
    config = Qwen2Config(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.7 * shape.width**-0.5,  # logits that are neither flat nor certain, at any width
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    with device:  # a CPU would take a minute to draw 1.5 billion numbers
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = list(range(shape.stop_tokens))
    model.save_pretrained(folder)
    _tokenizer(shape.vocabulary).save_pretrained(folder)
    return str(folder)


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """A token for each byte, and made-up words to fill the vocabulary."""
    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=True)]
    tokens += [f"word{index}" for index in range(len(tokens), size)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokens[0], pad_token=tokens[0])
