import logging
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, Trainer

from rlreason.distributed import on_rank_zero
from rlreason.policy.export import export_weights

logger = logging.getLogger(__name__)


class FinalModel(Callback):
    """When `fit` ends, writes `model/`, which plain transformers loads, and after LoRA also `adapter/`.

    Args:
        dtype: Of `model/`. In bfloat16 it is half the size, but small updates round away.
        merge: False writes only `adapter/` after LoRA, which saves building a whole model in host memory.
    """

    def __init__(self, dtype: Literal["float32", "bfloat16"] = "float32", merge: bool = True) -> None:
        self.dtype, self.merge = dtype, merge

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        policy, root = pl_module.policy, Path(trainer.default_root_dir)
        weights = {name: weight.cpu() for name, weight in policy.trained_weights() if trainer.is_global_zero}
        model = root / "model" if self.merge or not policy.adapter else None
        adapter = root / "adapter" if policy.adapter else None
        dtype = getattr(torch, self.dtype)
        on_rank_zero(lambda: export_weights(policy.source, policy.fingerprint, weights, dtype, model, adapter))
        logger.info(f"The trained model is in {model or adapter}")
