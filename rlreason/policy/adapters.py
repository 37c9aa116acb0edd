"""LoRA through peft. Adapters are never merged into the model that trains, which would round its frozen weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlreason.errors import RLReasonError, import_extra, require, suggestion
from rlreason.policy.source import ModelSource

_REFERENCE = "reference"


class Adapter:
    """Puts a trainable adapter into `model` and freezes the rest. `model` stays a plain transformers model."""

    def __init__(self, model: Any, source: ModelSource, keep_initial: bool = False) -> None:
        peft = import_extra("peft", "lora")
        self._keeps_initial = keep_initial and source.is_adapter
        if source.is_adapter:
            self.peft_model = peft.PeftModel.from_pretrained(model, source.name, is_trainable=True)
            if self._keeps_initial:
                self.peft_model.load_adapter(source.name, _REFERENCE)
                self.peft_model.set_adapter("default")
        else:
            assert source.lora
            layers = [f".{name}" for name, _ in model.named_modules()]
            for target in source.lora.target_modules or []:
                hint = suggestion(target, {name.rpartition(".")[2]: None for name in layers})
                require(any(name.endswith(f".{target}") for name in layers), f"The model has no '{target}'. {hint}")
            config = peft.LoraConfig(
                r=source.lora.rank,
                lora_alpha=source.lora.alpha or 2 * source.lora.rank,
                target_modules=source.lora.target_modules or _language_layers(model),
                fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
                task_type="CAUSAL_LM",
            )
            try:
                self.peft_model = peft.get_peft_model(model, config)
            except ValueError as error:
                raise RLReasonError(f"model.lora.target_modules: {str(error).splitlines()[0]}") from error
        self.config = self.peft_model.peft_config["default"]
        kinds = (peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.AuxiliaryTrainingWrapper)
        self._layers: list[Any] = [module for module in model.modules() if isinstance(module, kinds)]

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Run the policy as it was before training: with the adapter that it started from, or with none."""
        # peft's own switches also flip `requires_grad`, which FSDP's sharded and gathered weights then disagree on.
        name, value = ("_active_adapter", [_REFERENCE]) if self._keeps_initial else ("_disable_adapters", True)
        previous = [getattr(layer, name) for layer in self._layers]
        for layer in self._layers:
            setattr(layer, name, value)
        try:
            yield
        finally:
            for layer, original in zip(self._layers, previous, strict=True):
                setattr(layer, name, original)

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write whole trained weights, named as in the model, as a folder that peft and vLLM load."""
        state = {f"base_model.model.{name}": weight for name, weight in weights.items()}
        self.peft_model.save_pretrained(
            str(folder), state_dict=state, selected_adapters=["default"], save_embedding_layers=False
        )


def _language_layers(model: Any) -> list[str] | str:
    """peft's `target_modules` for the linear layers of the language model, without its head or an image encoder."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    linear = {layer for layer in decoder.modules() if isinstance(layer, nn.Linear | Conv1D) and layer is not head}
    names = sorted({name.rpartition(".")[2] for name, layer in model.named_modules() if layer in linear})
    if decoder in (model, model.base_model):
        return names
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    return rf"{re.escape(prefix)}\..*\.({'|'.join(names)})"
