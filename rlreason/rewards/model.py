"""A sequence classifier as a reward. It imports torch and transformers only when it loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rlreason.errors import RLReasonError, require
from rlreason.problem import Message, Problem, message_text


def names_a_model(reference: str) -> bool:
    """A hub id or a path, where a function would be `file.py:name` or `package.module.name`."""
    is_path = "/" in reference and ":" not in reference and not reference.endswith(".py")
    return is_path or Path(reference, "config.json").is_file()


@dataclass
class RewardModel:
    """The fields after `name` are the reward's options."""

    name: str
    sigmoid: bool = False
    device: str = ""  # by default this process's GPU, if there is one
    revision: str = ""
    trust_remote_code: bool = False

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        """The model and its tokenizer."""
        import torch
        from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

        name = str(Path(self.name).expanduser())
        files: dict[str, Any] = {"revision": self.revision or None, "trust_remote_code": self.trust_remote_code}
        try:
            device = torch.device(self.device or ("cuda" if torch.cuda.is_available() else "cpu"))
            self._check(AutoConfig.from_pretrained(name, **files))
            tokenizer = AutoTokenizer.from_pretrained(name, **files)
            model, report = AutoModelForSequenceClassification.from_pretrained(
                name, dtype=torch.float32 if device.type == "cpu" else "auto", output_loading_info=True, **files
            )
            model.to(device).eval()
        except (OSError, ValueError, RuntimeError) as error:
            raise RLReasonError(
                f"Cannot load the reward model '{self.name}' ({' '.join(str(error).split()):.200}). Check its hub id "
                "or folder, and its options. A function of your own is written file.py:function."
            ) from error
        missing = sorted(report["missing_keys"])
        require(not missing, f"The reward model '{self.name}' lacks weights, such as {missing[:1]}. Save it again.")
        # The score is read at the last token that is no padding, so this must be the token that TRL takes for it.
        padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        model.config.get_text_config().pad_token_id = padding
        return model, tokenizer

    def check_problems(self, problems: Sequence[Problem]) -> None:
        _ = self.loaded  # now, so that a download does not count against reward_timeout

    def _check(self, config: Any) -> None:
        kinds = config.architectures or []
        require(
            not kinds or any(kind.endswith("ForSequenceClassification") for kind in kinds) or self.trust_remote_code,
            f"The reward model '{self.name}' is a {', '.join(kinds)}. Name a sequence classifier.",
        )
        require(
            config.num_labels == 1,
            f"The reward model '{self.name}' has {config.num_labels} outputs. Name one with a single score, or call "
            "it from a function of your own.",
        )

    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        """One text at a time: nothing is padded, and not even rounding depends on the others."""
        import torch

        model, _ = self.loaded
        with torch.inference_mode(), torch.autocast(model.device.type, enabled=False):
            scores = [
                model(input_ids=torch.tensor([self._token_ids(*pair)], device=model.device)).logits[0, 0].double()
                for pair in zip(prompts, completions, strict=True)
            ]
        return [(score.sigmoid() if self.sigmoid else score).item() for score in scores]

    def _token_ids(self, prompt: str | list[Message], reply: str | list[Message]) -> list[int]:
        model, tokenizer = self.loaded
        if isinstance(prompt, str):
            token_ids = tokenizer.encode(f"{prompt}{reply}")
        elif tokenizer.chat_template:
            text = tokenizer.apply_chat_template(_conversation(prompt, reply), tokenize=False)
            token_ids = tokenizer.encode(text, add_special_tokens=False)
        else:
            token_ids = tokenizer.encode("\n\n".join(turn["content"] for turn in _conversation(prompt, reply)))
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if limit and len(token_ids) > limit:
            raise ValueError(f"{len(token_ids)} tokens are more than the {limit} it reads; lower model.max_new_tokens")
        return token_ids


def _conversation(prompt: list[Message], reply: str | list[Message]) -> list[Message]:
    """As text alone. A reply that the prompt begins is one turn with its completion."""
    replies = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
    asked, said = ([turn | {"content": message_text(turn)} for turn in turns] for turns in (prompt, replies))
    if asked[-1]["role"] == "assistant":
        said[0]["content"] = asked.pop()["content"] + said[0]["content"]
    return asked + said
