"""From problems to token ids, and from sampled ids to text."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer, GenerationConfig

from rlreason.errors import RLReasonError, import_extra, require
from rlreason.policy.source import ModelSource
from rlreason.problem import Message, Problem
from rlreason.rollout import Prompt, Sample


def load_processor(source: ModelSource) -> Any:
    """The model's tokenizer or, if it sees images, its processor."""
    name = source.name if Path(source.name, "tokenizer_config.json").exists() else source.base_name
    if source.sees_images:
        import_extra("PIL", "vision")
    loader = AutoProcessor if source.sees_images else AutoTokenizer
    try:
        return loader.from_pretrained(name, trust_remote_code=source.trust_remote_code, **source.processor_options)
    except (OSError, ValueError, ImportError) as error:
        raise RLReasonError(f"Cannot load the tokenizer of '{name}': {' '.join(str(error).split())}") from error


class PromptEncoder:
    """Tokenises each prompt once. Every sampler and the trainer are given these same ids."""

    def __init__(self, source: ModelSource, chat_template: bool = True, stop_tokens: Sequence[str] = ()) -> None:
        self.source = source
        self.processor = load_processor(source)
        self.tokenizer = self.processor.tokenizer if source.sees_images else self.processor
        require(self.tokenizer.encode("a"), f"'{source.name}' has no tokenizer files. Save the tokenizer beside it.")
        self.uses_template = chat_template and bool(self.processor.chat_template)
        self.context_length: int | None = getattr(source.config.get_text_config(), "max_position_embeddings", None)
        self.stop_ids = self._stop_ids(stop_tokens)

    def encode(self, problem: Problem) -> Prompt:
        text, prefill = self._render(problem)
        prompt = Prompt([], prefill, problem.images, text)
        prompt.token_ids = self._process(prompt)["input_ids"][0].tolist() if prompt.images else self.tokenize(text)
        require(prompt.token_ids, f"{problem.origin}: the prompt is empty. Remove the row or give it a prompt.")
        return prompt

    def room_for_prompt(self, max_new_tokens: int) -> int | None:
        context = self.context_length
        require(
            not context or context > max_new_tokens,
            f"The model's context is {context} tokens. Lower max_new_tokens, or raise model.context_length.",
        )
        return context - max_new_tokens if context else None

    def count_tokens(self, problems: Sequence[Problem]) -> list[int]:
        return [len(self.encode(problem).token_ids) for problem in problems]

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=self._lacks_bos(text), verbose=False)["input_ids"]

    def image_inputs(self, prompt: Prompt) -> dict[str, Tensor]:
        """What the model takes besides token ids. Made when needed, as pixels are too large to keep or send."""
        inputs = self._process(prompt) if prompt.images else {}
        return {key: value for key, value in inputs.items() if key not in ("input_ids", "attention_mask")}

    def decode(self, sample: Sample) -> str:
        token_ids = sample.token_ids if sample.truncated else sample.token_ids[:-1]
        return self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _process(self, prompt: Prompt) -> Any:
        images = [load().convert("RGB") for load in prompt.images]
        return self.processor(
            text=[prompt.text], images=[images], add_special_tokens=self._lacks_bos(prompt.text), return_tensors="pt"
        )

    def _lacks_bos(self, text: str) -> bool:
        """A chat template writes its own BOS, and so may data that was templated beforehand."""
        return not self.uses_template and not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))

    def _render(self, problem: Problem) -> tuple[str, str]:
        """The prompt's text, and the part of it that follows the user's last words."""
        require(
            not problem.images or (self.source.sees_images and self.uses_template),
            f"{problem.origin} has an image. That needs a vision-language model with a chat template.",
        )
        messages = problem.messages
        if not self.uses_template:
            return "\n\n".join(map(_text, messages)), ""
        continues = messages[-1]["role"] == "assistant"
        try:
            text = self.processor.apply_chat_template(
                _with_images(messages, len(problem.images)) if self.source.sees_images else messages,
                tokenize=False,
                add_generation_prompt=not continues,
                continue_final_message=continues,
            )
        except (TemplateError, TypeError) as error:
            raise RLReasonError(f"{problem.origin}: the model's chat template refuses this prompt: {error}") from error
        asked = next((_text(turn).strip() for turn in reversed(messages) if turn["role"] != "assistant"), "")
        return text, text.rpartition(asked)[2] if asked else text

    def _stop_ids(self, stop_tokens: Sequence[str]) -> list[int]:
        """Some models end a turn with a token that only their generation config names."""
        declared = [self.tokenizer, self.source.config.get_text_config()]
        with suppress(OSError):
            declared.append(GenerationConfig.from_pretrained(self.source.base_name))
        ids: set[int] = set()
        for eos in (getattr(settings, "eos_token_id", None) for settings in declared):
            ids.update([eos] if isinstance(eos, int) else eos or [])
        for token in stop_tokens:
            pieces = self.tokenizer.encode(token, add_special_tokens=False)
            require(len(pieces) == 1, f"model.stop_tokens: {token!r} is {len(pieces)} tokens. Name single tokens.")
            ids.update(pieces)
        return sorted(ids)


def _text(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def _with_images(messages: list[Message], count: int) -> list[Message]:
    """Content as lists of parts. Images go where the data marks them, or else before the first user text."""
    turns = [turn | {"content": _parts(turn["content"])} for turn in messages]
    marked = sum(part["type"] == "image" for turn in turns for part in turn["content"])
    if marked > count:
        raise TypeError(f"it marks {marked} images but the row has {count}")
    first_user = next((turn for turn in turns if turn["role"] == "user"), turns[0])
    first_user["content"][:0] = [{"type": "image"}] * (count - marked)
    return turns


def _parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not isinstance(content, str):
        return list(content)
    first, *rest = ({"type": "text", "text": text} for text in content.split("<image>"))
    parts = [first, *(part for text in rest for part in ({"type": "image"}, text))]
    return [part for part in parts if part.get("text") != ""]
