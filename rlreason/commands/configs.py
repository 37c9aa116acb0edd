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
    words = []
    for word in options:
        words += word.split("=", 1) if word.startswith("--config=") else [word]
    wants_last = "--ckpt_path=last" in words or ("--ckpt_path", "last") in pairwise(words)
    replaced = []
    for previous, word in pairwise(["", *words]):
        if previous in ("--config", "-c"):
            config = read_config(word)
            if wants_last:
                _follow_moved_run(config, Path(word))
            word = json.dumps(config, default=str)
        replaced.append(word)
    return replaced


def _follow_moved_run(config: dict[str, Any], file: Path) -> None:
    """Point the settings of a run that was copied or moved at the folder where it is now."""
    trainer = config.get("trainer")
    saved_folder = trainer.get("default_root_dir") if isinstance(trainer, dict) else None
    is_in_run_folder = file.name == "config.yaml" and file.with_name("metrics.csv").is_file()
    if is_in_run_folder and saved_folder and run_folder(str(saved_folder)).resolve() != file.parent.resolve():
        config["trainer"]["default_root_dir"] = str(file.parent)


def stored_precision(checkpoint: Path) -> str:
    """Return the precision that a checkpoint was trained in. An older header has only the dtype of the weights."""
    header = read_header(checkpoint)
    if "precision" in header:
        return header["precision"]
    if header["dtype"] == "bfloat16":
        return "bf16-mixed" if ModelSource.from_dict(header["source"]).has_adapter else "bf16-true"
    # Whole weights are float32 under bf16-mixed too, so only the run's settings tell the two apart.
    with suppress(RLReasonError):
        file = checkpoint.resolve().parent.parent / "config.yaml"
        settings = dict(flattened(read_config(str(file))))
        if settings.get("trainer.precision") in ("bf16", "bf16-mixed"):
            return "bf16-mixed"
    return "32-true"


class SaveConfig(Callback):
    """Writes the run's settings to `config.yaml`, and gives them to its loggers."""

    def __init__(self, text: str) -> None:
        self.text = text

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        """Log the settings before any metric, after which TensorBoardLogger no longer writes its `hparams.yaml`."""
        if not trainer.is_global_zero:
            return
        settings = get_loader("yaml")(self.text)
        del settings["trainer"]["logger"]  # one tracker has no business with the address of another
        for logger in trainer.loggers:
            log_settings(logger, settings)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        """Write the file only now, so that a resume that is refused leaves the run's own settings as they were."""
        if not trainer.is_global_zero:
            return
        file = Path(trainer.default_root_dir, "config.yaml")
        changed = self._changed_from(file) if trainer.global_step else []
        if changed:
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
        """Return the settings that differ from the file's and that matter to the run."""
        try:
            earlier = dict(flattened(read_config(str(file))))
        except RLReasonError:  # a run may branch off into an empty folder
            return []
        earlier["trainer.precision"] = earlier.get("trainer.precision") or "32-true"  # older runs left it null
        changed = []
        for key, value in flattened(get_loader("yaml")(self.text)):
            is_derived = value is None and key in _DERIVED
            if earlier.get(key, value) != value and not is_derived and key not in _FREE_TO_CHANGE:
                changed.append(key)
        return changed
