import logging
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer

from rlreason.errors import require, writing
from rlreason.policy.export import export_weights
from rlreason.runtime.distributed import on_rank_zero
from rlreason.runtime.folder import FolderWriter

logger = logging.getLogger(__name__)


class FinalModel(FolderWriter):
    """When `fit` ends, writes `model/`, which plain transformers loads, and after LoRA also `adapter/`.

    Args:
        dtype: Of `model/`. In bfloat16 it is half the size, but small updates round away.
        merge: False writes only `adapter/` after LoRA, which saves building a whole model in host memory.
    """

    def __init__(self, dtype: Literal["float32", "bfloat16"] = "float32", merge: bool = True) -> None:
        self.dtype, self.merge = dtype, merge
        self._has_written = False

    def on_sanity_check_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.on_train_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        """These folders will be replaced, so they must be this run's own."""
        root = Path(trainer.default_root_dir).resolve()
        resumed_here = trainer.ckpt_path and Path(trainer.ckpt_path).resolve().is_relative_to(root)
        for folder in () if resumed_here or self._has_written else (root / "model", root / "adapter"):
            require(not folder.exists(), f"{folder} would be overwritten. Move it, or choose another default_root_dir.")

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        policy, root = pl_module.policy, Path(trainer.default_root_dir)
        weights = {name: weight.cpu() for name, weight in policy.trained_weights() if trainer.is_global_zero}
        model = root / "model" if self.merge or not policy.adapter else None
        adapter = root / "adapter" if policy.adapter else None
        dtype = getattr(torch, self.dtype)
        write = writing(model or root / "adapter")(export_weights)
        on_rank_zero(lambda: write(policy.origin, weights, dtype, model, adapter))
        self._has_written = True
        logger.info(f"The trained model is in {model or adapter}")
