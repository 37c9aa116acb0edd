"""Pushing an export to the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, ModelCard, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from rlreason.errors import RLReasonError, require
from rlreason.policy.source import ADAPTER_NOTE

# Left from an earlier push, any of these could be loaded in the place of the new weights.
_WEIGHT_FILES = [
    "model*.safetensors",
    "model.safetensors.index.json",
    "adapter_config.json",
    "adapter_model.*",
    ADAPTER_NOTE,
]


@dataclass
class HubRepository:
    name: str
    public: bool = False

    def __post_init__(self) -> None:
        try:
            validate_repo_id(self.name)
        except HFValidationError as error:
            raise RLReasonError(f"push_to_hub takes an id such as you/model, not '{self.name}'. {error}") from error
        require("/" in self.name, f"push_to_hub needs the owner too, as in you/{self.name}.")

    def prepare(self) -> None:
        """Make the repository, and learn before any long work whether a push will be allowed."""
        require(get_token(), f"Pushing to {self.name} needs a token. Run `hf auth login`, or set HF_TOKEN.")
        with _hub_errors(
            f"Cannot push to {self.name}", "Check the owner's name, your token's right to write, and the network."
        ):
            hub = HfApi()
            hub.create_repo(self.name, private=not self.public, exist_ok=True)
            hub.auth_check(self.name, write=True)
            is_public = not hub.model_info(self.name).private
        require(
            self.public or not is_public,
            f"{self.name} exists and is public. To push to it, say so with the setting `public`, or choose another.",
        )

    def push(self, folder: Path, step: int) -> str:
        """Upload the folder, and return the repository's address."""
        with _hub_errors(
            f"{folder} is whole, but pushing it failed", f"Try again with: hf upload {self.name} {folder}"
        ):
            _forget_local_base(folder / "README.md")
            hub = HfApi()
            message = f"Step {step} of training with rlreason"
            hub.upload_folder(
                repo_id=self.name, folder_path=folder, commit_message=message, delete_patterns=_WEIGHT_FILES
            )
        return f"{hub.endpoint}/{self.name}"


def _forget_local_base(file: Path) -> None:
    """Take a local base model out of peft's model card, because the hub refuses a card that names a folder."""
    if not file.is_file():
        return
    card = ModelCard.load(file)
    base = card.data.get("base_model") or "/"
    if Path(base).is_dir():
        card.data["base_model"] = None
        card.data["tags"] = [tag for tag in card.data.get("tags") or [] if tag != f"base_model:adapter:{base}"]
        card.save(file)


@contextmanager
def _hub_errors(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client, its HTTP library and its storage layer each have their own kinds
        raise RLReasonError(f"{what} ({type(error).__name__}: {error}). {advice}") from error
