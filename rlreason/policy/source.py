"""Which model to train and how to hold it. Checkpoints store these settings, so that they can be exported alone."""

import json
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, PreTrainedConfig
from transformers.utils import find_adapter_config_file

from rlreason.errors import RLReasonError, import_extra, require
from rlreason.imports import import_bitsandbytes

ADAPTER_NOTE = "rlreason.json"  # beside an adapter: whether it was trained on a quantised base


@dataclass
class LoRA:
    """Low-rank adapters, trained in place of the model's own weights.

    Args:
        rank: The adapters' rank.
        alpha: Their output is scaled by `alpha / rank`; twice the rank by default.
        target_modules: The layers to adapt; by default every linear layer of the language model except its head.
    """

    rank: int = 16
    alpha: int | None = None
    target_modules: list[str] | None = None

    def __post_init__(self) -> None:
        require(self.rank > 0, f"model.lora.rank must be at least 1, not {self.rank}.")


@dataclass
class ModelSource:
    """The fields are `ReasoningModule`'s arguments of the same names."""

    name: str
    lora: LoRA | None = None
    quantization: Literal["nf4"] | None = None
    freeze_vision: bool = False
    processor_options: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    context_length: int | None = None
    chat_template: str | None = None  # the text of one that replaces the model's own

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), lora=stored["lora"] and LoRA(**stored["lora"]))

    def to_dict(self) -> dict[str, Any]:
        """With a local folder as an absolute path, so that a checkpoint can be used from any working folder."""
        return asdict(self) | {"name": _absolute(self.name)}

    @cached_property
    def base_name(self) -> str:
        """The model whose weights are loaded: `name`, or the one that it is an adapter for."""
        try:
            adapter_config = find_adapter_config_file(self.name)
        except OSError as error:
            raise _not_found(self.name, error) from error
        if adapter_config is None or Path(self.name, "config.json").exists():
            return _absolute(self.name)
        return json.loads(Path(adapter_config).read_text())["base_model_name_or_path"]

    @property
    def is_adapter(self) -> bool:
        return self.base_name != _absolute(self.name)

    @property
    def has_adapter(self) -> bool:
        return self.lora is not None or self.is_adapter

    @cached_property
    def config(self) -> PreTrainedConfig:
        try:
            config = AutoConfig.from_pretrained(self.base_name, trust_remote_code=self.trust_remote_code)
        except (OSError, ValueError) as error:
            require(
                "trust_remote_code" not in str(error),
                f"'{self.base_name}' brings its own code. If you trust it, add --model.trust_remote_code true.",
            )
            raise _not_found(self.base_name, error) from error
        if self.context_length:
            rotary = getattr(config.get_text_config(), "rope_parameters", None)
            require(
                rotary, f"'{self.name}' has no rotary positions, so its context is fixed. Unset model.context_length."
            )
            config.get_text_config().max_position_embeddings = self.context_length
        return config

    @property
    def sees_images(self) -> bool:
        return type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and hasattr(self.config, "vision_config")

    def check(self) -> None:
        """Refuse what cannot work, without loading any weights."""
        require(self.name, "Name the model to use, such as --model.name HuggingFaceTB/SmolLM2-135M-Instruct.")
        require(not self.config.is_encoder_decoder, f"'{self.name}' is an encoder-decoder. Choose a causal model.")
        require(
            not getattr(self.config, "quantization_config", None),
            f"'{self.base_name}' is stored quantised. Name the original model and add --model.quantization nf4.",
        )
        require(self.quantization in (None, "nf4"), f"model.quantization is nf4 or null, not {self.quantization}.")
        if self.has_adapter or self.quantization:
            if find_spec("bitsandbytes"):
                import_bitsandbytes()  # before peft does
            import_extra("peft", "lora")
        if self.is_adapter:
            rank = import_extra("peft", "lora").PeftConfig.from_pretrained(self.name).r
            require(
                not self.lora or self.lora.rank == rank, f"'{self.name}' has rank {rank}. Set it as model.lora.rank."
            )
            if (note := Path(self.name, ADAPTER_NOTE)).exists():
                self.quantization = self.quantization or json.loads(note.read_text())["quantization"]
        if self.quantization:
            import_bitsandbytes()


def _absolute(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _not_found(name: str, error: Exception) -> RLReasonError:
    reason = str(error).strip().splitlines()[0]
    return RLReasonError(f"Cannot load the model '{name}'. Give a hub id or a folder with a config.json. ({reason})")
