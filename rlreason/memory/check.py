"""Reading a run's plan from its settings, and warning if it does not fit the device."""

import logging
import os
import warnings
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, Strategy

from rlreason.data.module import CHUNK
from rlreason.learn.network import new_network
from rlreason.learn.optimization import Optimization
from rlreason.memory.advice import shortage
from rlreason.memory.estimate import Plan, Rollouts
from rlreason.policy.shape import ModelShape, model_shape, shape_if_countable
from rlreason.policy.source import ModelSource
from rlreason.runtime.strategy import FSDP2Strategy
from rlreason.sampling import BuiltinSampler, VLLMSampler
from rlreason.sampling.auto import expected_sampler

logger = logging.getLogger(__name__)

_USUAL_PROMPT_TOKENS = 512  # where `data.max_prompt_tokens` is unset


def warn_of_memory(module: Any, needs_reference: bool) -> None:
    """`module` is a `ReasoningModule` in its `setup`."""
    trainer = module.trainer
    if not trainer.is_global_zero or not (capacity := device_bytes(trainer)):
        return
    try:
        shape = model_shape(module.source)
    except Exception as error:  # a model that cannot be counted may still train, and loading says why if it cannot
        logger.info(f"The memory of '{module.source.name}' cannot be estimated ({type(error).__name__}).")
        return
    plan = plan_of(module, trainer, trainer.datamodule, shape, capacity, needs_reference, trainer.state.fn == "fit")
    if message := shortage(plan):
        warnings.warn(message, stacklevel=1)


def device_bytes(trainer: Trainer) -> int | None:
    device = trainer.strategy.root_device
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // trainer.num_devices
    return None


def plan_of(
    module: Any, trainer: Trainer, data: Any, shape: ModelShape, capacity: int, needs_reference: bool, trains: bool
) -> Plan:
    strategy, source, sampling, validation = trainer.strategy, module.source, module.sampling, module.validation
    dtype = torch.float32 if trainer.precision == "32-true" else torch.bfloat16
    sampler = expected_sampler(module.sampler, source, strategy.root_device, dtype)
    on_gpus = strategy.root_device.type == "cuda"
    held_out = min(max(map(len, data.val_sets.values()), default=0), CHUNK)
    teacher = module.objective.teacher if trains else None
    teacher = teacher and ModelSource(str(teacher), trust_remote_code=source.trust_remote_code)
    own_weights = new_network(module.objective, shape.width, 0).parameters() if trains else ()
    return Plan(
        shape=shape,
        capacity=capacity,
        precision=trainer.precision,
        strategy=_strategy_name(strategy),
        ranks=trainer.world_size,
        lora=source.has_adapter,
        nf4=bool(source.quantization),
        reference=needs_reference,
        optimizer_state=_optimizer_state(module.optimization),
        micro_batch_tokens=module.micro_batch_tokens,
        activation_checkpointing=module.activation_checkpointing,
        prompt_tokens=data.max_prompt_tokens or _USUAL_PROMPT_TOKENS,
        training=Rollouts(data.prompts_per_step, sampling.count, sampling.max_new_tokens) if trains else None,
        validation=Rollouts(held_out, validation.count, validation.max_new_tokens) if held_out or not trains else None,
        batch_size=sampler.rows if isinstance(sampler, BuiltinSampler) else None,
        compile=module.compiles and isinstance(sampler, BuiltinSampler) and on_gpus,
        gpu_memory_utilization=sampler.gpu_memory_utilization if isinstance(sampler, VLLMSampler) else None,
        sleep=sampler.sleep if isinstance(sampler, VLLMSampler) else True,
        on_gpus=on_gpus,
        teacher=shape_if_countable(teacher) if teacher else None,
        objective_weights=sum(weight.numel() for weight in own_weights),
    )


def _strategy_name(strategy: Strategy) -> Literal["single", "ddp", "fsdp"]:
    return "fsdp" if isinstance(strategy, FSDP2Strategy) else "ddp" if isinstance(strategy, DDPStrategy) else "single"


def _optimizer_state(optimization: Optimization) -> Literal["none", "momentum", "adam", "8bit"]:
    """An optimiser that we do not know counts as AdamW."""
    if optimization.optimizer in ("sgd", "torch.optim.SGD"):
        return "momentum" if optimization.optimizer_options.get("momentum") else "none"
    return "8bit" if optimization.is_8bit else "adam"
