"""The configurations that a command is given, and the one that a run saves."""

import json
import shutil
import warnings
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from jsonargparse import get_loader
from lightning.pytorch import Callback, Trainer

from rlreason.callbacks.trackers import log_settings
from rlreason.errors import RLReasonError, writing
from rlreason.policy.source import ModelSource
from rlreason.runtime.checkpoint import read_header
from rlreason.runtime.folder import replacing, run_folder
from rlreason.settings import flattened, read_config

_FREE_TO_CHANGE = {f"trainer.{name}" for name in ("max_steps", "max_epochs", "max_time", "default_root_dir")}
_DERIVED = {  # where these are null, the run chooses them
    "model.micro_batch_tokens",
    "model.activation_checkpointing",
    "model.compile",
    "model.sampler.batch_size",
    "trainer.precision",
}


def with_configs_read(options: list[str]) -> list[str]:
    """Replace each configuration's file or recipe name by its content, which jsonargparse takes as well."""
    split = [part for word in options for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    wants_last = "--ckpt_path=last" in split or ("--ckpt_path", "last") in pairwise(split)
    return [
        json.dumps(_read(word, wants_last), default=str) if before in ("--config", "-c") else word
        for before, word in pairwise(["", *split])
    ]


def _read(name: str, wants_last: bool) -> dict[str, Any]:
    """A run that was copied or moved goes on where it is now, and not in the folder that its settings name."""
    config = read_config(name)
    file = Path(name)
    trainer = config.get("trainer")
    is_a_runs = file.name == "config.yaml" and file.with_name("metrics.csv").is_file()
    saved = trainer.get("default_root_dir") if isinstance(trainer, dict) else None
    if wants_last and is_a_runs and saved and run_folder(str(saved)).resolve() != file.parent.resolve():
        config["trainer"]["default_root_dir"] = str(file.parent)
    return config


def stored_precision(checkpoint: Path) -> str:
    """The precision that a checkpoint was trained in. An older header has only the dtype of the weights."""
    header = read_header(checkpoint)
    if "precision" in header:
        return header["precision"]
    if header["dtype"] == "bfloat16":
        return "bf16-mixed" if ModelSource.from_dict(header["source"]).has_adapter else "bf16-true"
    # Whole weights are float32 under bf16-mixed too, so only the run's settings tell the two apart.
    with suppress(RLReasonError):
        settings = dict(flattened(read_config(str(checkpoint.resolve().parent.parent / "config.yaml"))))
        if settings.get("trainer.precision") in ("bf16", "bf16-mixed"):
            return "bf16-mixed"
    return "32-true"


class SaveConfig(Callback):
    def __init__(self, text: str) -> None:
        self.text = text

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        """Before any metric, after which Lightning's TensorBoardLogger no longer writes its `hparams.yaml`."""
        settings = get_loader("yaml")(self.text)
        del settings["trainer"]["logger"]  # one tracker has no business with the address of another
        for each in trainer.loggers if trainer.is_global_zero else []:
            log_settings(each, settings)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        """Only now, so that a resume that is refused leaves the run's own settings as they were."""
        if not trainer.is_global_zero:
            return
        file = Path(trainer.default_root_dir, "config.yaml")
        if trainer.global_step and (changed := self._changed_from(file)):
            kept = file.with_name(f"until-step-{trainer.global_step}.yaml")
            if not kept.exists():  # after a try that trained nothing, it still holds what led to this step
                with writing(kept):
                    shutil.copyfile(file, kept)
            warnings.warn(
                f"The run goes on with other settings: {', '.join(changed)}. Those so far are in {kept}.", stacklevel=1
            )
        with replacing(file) as stream:
            stream.write(self.text.encode())

    def _changed_from(self, file: Path) -> list[str]:
        with suppress(RLReasonError):  # a run may branch off into an empty folder
            then = dict(flattened(read_config(str(file))))
            now = flattened(get_loader("yaml")(self.text))
            then["trainer.precision"] = then.get("trainer.precision") or "32-true"  # older runs left it null
            given = [(key, value) for key, value in now if value is not None or key not in _DERIVED]
            return [key for key, value in given if then.get(key, value) != value and key not in _FREE_TO_CHANGE]
        return []
