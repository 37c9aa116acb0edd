"""The policy: a transformers model that gives the log-probabilities of completions."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from rlreason.errors import import_extra, require
from rlreason.policy.adapters import Adapter
from rlreason.policy.cpu_linear import speed_up_linear_layers
from rlreason.policy.encoder import PromptEncoder
from rlreason.policy.head import head_scores, logit_scores
from rlreason.policy.loading import decoder_blocks, fingerprint, load_base, vision_weights
from rlreason.policy.passes import Branches, packed_states, plain_logits
from rlreason.policy.probe import enable_fast_path
from rlreason.policy.recompute import recomputing_cheap_activations
from rlreason.policy.source import ModelSource
from rlreason.problem import Problem
from rlreason.runtime.distributed import shard, whole_weights

logger = logging.getLogger(__name__)


class Policy(nn.Module):
    """Loads the model of `encoder.source`, ready to train on `device`.

    Samplers are handed one, and may use `model`, `tokenizer`, `stop_ids`, `source`, `device`, `compute_dtype`,
    `inference` and `trained_weights`. The rest is not public.

    Args:
        encoder: The model's tokenizer, which also knows its source.
        device: Where this rank computes.
        precision: The Trainer's.
        mesh: The ranks to shard the weights over, under FSDP.
        fast_path: False forces the plain passes.
        activation_checkpointing: Recompute each block's activations for the backward pass.
        frozen: Train nothing: this is the reference model.
        keep_initial_adapter: Hold a frozen copy of an adapter that was trained before, as the reference.
        compiles: Whether the built-in sampler should compile its decoding step.
    """

    model: Any
    source: ModelSource
    device: torch.device
    compute_dtype: torch.dtype

    def __init__(
        self,
        encoder: PromptEncoder,
        device: torch.device,
        precision: str = "32-true",
        mesh: Any = None,
        fast_path: bool = True,
        activation_checkpointing: bool = False,
        frozen: bool = False,
        keep_initial_adapter: bool = False,
        compiles: bool = False,
    ) -> None:
        super().__init__()
        self.encoder, self.source, self.device, self.compiles = encoder, encoder.source, device, compiles
        self.compute_dtype = torch.float32 if precision == "32-true" else torch.bfloat16
        # Weights that train stay in float32: in bfloat16 most updates at RL's learning rates would round away.
        dtype = torch.float32 if precision == "bf16-mixed" and not self.source.has_adapter else self.compute_dtype
        # Left in their stored dtype, the weights are one file mapping that all ranks share until each takes its shards.
        mapped = mesh is not None and not self.source.quantization
        self.model = load_base(self.source, None if mapped else dtype, torch.device("cpu") if mapped else device)
        # All that export needs to rebuild the weights that do not train.
        self.origin = {
            "source": self.source.to_dict(),
            "dtype": str(dtype).removeprefix("torch."),
            "fingerprint": fingerprint(self.model),
        }
        if fast_path and device.type == "cpu":
            speed_up_linear_layers(self.model)

        self.model.requires_grad_(not frozen)
        if self.source.sees_images and self.source.freeze_vision:
            for weight in vision_weights(self.model):
                weight.requires_grad_(False)
        self.adapter = Adapter(self.model, self.source, keep_initial_adapter) if self.source.has_adapter else None
        if activation_checkpointing:
            for block in decoder_blocks(self.model):
                block.forward = partial(_checkpointed, block.forward)
        if mesh is not None:
            shard(self, decoder_blocks(self.model), mesh, dtype, self.compute_dtype)
        self.eval()
        self.fast = fast_path and self._try_fast_path(announce=not frozen)  # only now are sharded weights on the device
        self._saving = recomputing_cheap_activations if self.fast and not activation_checkpointing else nullcontext

    def train(self, mode: bool = True) -> Self:
        """Always in eval mode: with dropout, one set of weights would give different log-probabilities each time."""
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move as asked, but never round the buffers: `bf16-true` would ruin the rotary frequencies."""
        buffers = [(m, name, buffer) for m in self.modules() for name, buffer in m.named_buffers(recurse=False)]
        super()._apply(fn, recurse)
        for module, name, buffer in buffers:
            setattr(module, name, buffer.to(getattr(module, name).device))
        return self

    def forward(self, batch: Sequence[Branches], temperature: float = 1.0, with_entropy: bool = False) -> Tensor:
        """`[completion tokens, 2]`: each token's log-probability and, if asked for, the entropy there."""
        if not batch:
            return torch.zeros(0, 2, device=self.device)
        tokens = [token for branches in batch for completion in branches.completions for token in completion]
        wanted = torch.tensor(tokens, device=self.device), temperature, with_entropy
        with self.autocast(), self._saving():
            if self.fast:
                scores = head_scores(self.model, packed_states(self.model, batch), *wanted)
            else:
                scores = logit_scores(plain_logits(self.model, batch), *wanted)
        if self.source.sees_images and not batch[0].images and torch.is_grad_enabled():
            # DDP and FSDP need every rank to produce the same set of gradients, with or without an image.
            scores = scores + sum(0 * weight.sum() for weight in vision_weights(self.model) if weight.requires_grad)
        return scores

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Cast each weight once for a pass or a whole decoding loop, and never keep a cast across an update."""
        enabled = self.compute_dtype != torch.float32
        try:
            with torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=not torch.is_grad_enabled()):
                yield
        finally:
            torch.clear_autocast_cache()

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Inside, `model` is whole, records no gradient and computes in the run's precision. All ranks must enter."""
        # FSDP cannot gather into inference tensors.
        with torch.inference_mode(False), torch.no_grad(), whole_weights(self), self.autocast():
            yield

    @property
    def tokenizer(self) -> Any:
        return self.encoder.tokenizer

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a completion."""
        return self.encoder.stop_ids

    def trainable(self) -> dict[str, nn.Parameter]:
        """The weights that train, named as in `model`. Under FSDP these are shards."""
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The same weights whole, one at a time. Under FSDP every rank must run through all of them."""
        for name, weight in self.trainable().items():
            yield name, (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach()

    @torch.no_grad()
    def load_trained(self, saved: Mapping[str, Tensor]) -> None:
        """Set the weights that train. Under FSDP, `saved` holds this rank's rows of each."""
        live = {name: w.to_local() if isinstance(w, DTensor) else w for name, w in self.trainable().items()}
        differing = [n for n in {**live, **saved} if n not in live or n not in saved or live[n].shape != saved[n].shape]
        require(not differing, f"The checkpoint and this run differ in {differing[:1]}. Use the same model settings.")
        for name, weight in live.items():
            weight.copy_(saved[name])

    def _try_fast_path(self, announce: bool) -> bool:
        images = []
        if self.source.sees_images and self.encoder.uses_template:
            images.append(lambda: import_extra("PIL.Image", "vision").radial_gradient("L"))
        prompt = self.encoder.encode(Problem("What is 2 + 3?", images=images))
        words = self.encoder.tokenizer.encode("So 2 + 3 is 5, I think.", add_special_tokens=False)
        example = Branches(prompt.token_ids, [words[:3], words[-3:]], self.encoder.image_inputs(prompt))
        with torch.inference_mode(False), torch.no_grad(), whole_weights(self, blocks_too=False):
            reason = enable_fast_path(self.model, example)
        if reason and announce:
            logger.info(f"'{self.source.name}' takes the plain path, which is slower, because {reason}.")
        return reason is None


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Unlike transformers' own checkpointing, this works in eval mode and leaves decoding alone."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
