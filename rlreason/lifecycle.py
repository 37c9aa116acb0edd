"""Everything around the step that Lightning asks of a module: setting up, driving the optimiser, and checkpoints."""

import gc
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from rlreason.advantage import AdvantageCallback, the_advantage
from rlreason.advantage_state import inner_states, load_inner_states, warn_if_not_resumable
from rlreason.checks import check_counts, check_objective, check_step, check_training
from rlreason.collect import Collector, Supply
from rlreason.collect.pending import Stored
from rlreason.data.batch import TrainingBatch
from rlreason.data.module import ProblemData, steps_ahead
from rlreason.envs import Rules
from rlreason.errors import RLReasonError, Stopped, out_of_memory_advice, require
from rlreason.learn.criterion import Criterion
from rlreason.learn.loss import PolicyLoss
from rlreason.learn.network import OwnWeights
from rlreason.learn.objective import Objective
from rlreason.learn.optimization import Optimization, check_weights
from rlreason.learn.teacher import teacher_encoder
from rlreason.learn.update import Learner
from rlreason.memory.check import choose_cut
from rlreason.policy.encoder import PromptEncoder
from rlreason.policy.model import Policy
from rlreason.policy.shape import check_adapter
from rlreason.policy.source import ModelSource
from rlreason.rewards import Scorer
from rlreason.runtime import checkpoint as checkpoints
from rlreason.runtime import loop
from rlreason.runtime.folder import FolderLog
from rlreason.runtime.guard import Guard
from rlreason.runtime.precision import full_precision
from rlreason.runtime.signals import Interrupted
from rlreason.runtime.strategy import FSDP2Strategy
from rlreason.sampling import Sampler, SamplingSettings

logger = logging.getLogger(__name__)


class Lifecycle(LightningModule):
    """The base of `ReasoningModule`, which sets these attributes from its arguments."""

    source: ModelSource
    rules: Rules
    scorer: Scorer
    sampler: Sampler
    sampling: SamplingSettings
    validation: SamplingSettings
    optimization: Optimization
    loss: PolicyLoss
    objective: Objective
    max_logprob_gap: float | None
    resample_attempts: int
    rollout_lag: int
    minibatches_per_rollout: int
    passes_per_rollout: int
    micro_batch_tokens: int | None
    activation_checkpointing: bool | None
    _make_encoder: partial[PromptEncoder]
    fast_path: bool
    compiles: bool | None
    float32_head: bool

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.reference: Policy | None = None
        self.teacher: Policy | None = None
        self.is_mid_update = False  # the weights are those of no whole step, and must not be saved
        self._pending: Stored | None = None  # from a checkpoint or an earlier fit, until the first step takes it

    # Setting up

    def setup(self, stage: str) -> None:
        """Everything that can be refused is refused here, before the model loads."""
        trainer, data = self.trainer, self.trainer.datamodule  # type: ignore[attr-defined]
        require(isinstance(data, ProblemData), "Give the Trainer its data as datamodule=rlreason.ProblemData(...).")
        loop.adapt_trainer(trainer)
        Guard.join(trainer)
        self._keep_logs_until(math.inf)  # this may be a validation, or a run that is then refused
        self.is_mid_update = False
        self.source.check()
        check_adapter(self.source)
        self.sampler.check(self.source)
        if stage == "fit":
            data._settle = self._batch_for
            self.advantage: AdvantageCallback = the_advantage(trainer.callbacks)  # type: ignore[attr-defined]
            self._limits = trainer.max_steps, trainer.max_epochs, len(data.train_set) / data.prompts_per_step
            loop.limit_steps(trainer, *self._limits)
            loop.start_at(trainer, self.global_step)
            require(
                self.minibatches_per_rollout <= data.prompts_per_step,
                f"model.minibatches_per_rollout cannot exceed data.prompts_per_step ({data.prompts_per_step}).",
            )
            check_training(trainer, self.source, self.scorer, self.optimization)
            check_step(data.prompts_per_step, self.sampling.count, self.loss)
            updates = self.minibatches_per_rollout * self.passes_per_rollout
            check_objective(self.objective, self.loss, self.advantage, updates, self.rollout_lag)
        check_counts(**{"validation.samples": self.validation.count})
        self.encoder = self._make_encoder(self.source)
        self._max_new_tokens = max(self.validation.max_new_tokens, self.sampling.max_new_tokens * (stage == "fit"))
        room = self.encoder.room_for_prompt(self._max_new_tokens)
        teacher = self.objective.teacher if stage == "fit" else None
        self._teacher_encoder = teacher_encoder(teacher, self.encoder) if teacher else None
        if self._teacher_encoder:
            rooms = room, self._teacher_encoder.room_for_prompt(self.sampling.max_new_tokens)
            room = min(filter(None, rooms), default=None)
        self._max_prompt_tokens = min(filter(None, [room, data.max_prompt_tokens]), default=None)
        data.limit_prompts(self.encoder.count_tokens, room)
        self.scorer.prepare(data.sources)
        self._cut = choose_cut(self, self._needs_reference)

    @property
    def _needs_reference(self) -> bool:
        return self.trainer.state.fn == "fit" and (self._criterion.needs_reference or self.advantage.needs_kl)

    @property
    def _criterion(self) -> Criterion:
        return Criterion(self.objective, self.loss)

    def configure_model(self) -> None:
        strategy, needs_reference = self.trainer.strategy, self._needs_reference
        mesh = strategy.device_mesh["data_parallel"] if isinstance(strategy, FSDP2Strategy) else None
        load = partial(Policy, self.encoder, strategy.root_device, self.trainer.precision, mesh, self.fast_path)
        load = partial(load, float32_head=self.float32_head)
        advice = out_of_memory_advice("loading", "the model's size, or set model.quantization or trainer.strategy fsdp")
        with torch.device("cpu"), advice:  # so that adapters start from the same random numbers under every strategy
            if not hasattr(self, "policy"):  # a second fit or validate goes on with the same weights
                compiles = strategy.root_device.type == "cuda" if self.compiles is None else self.compiles
                self.policy = load(keep_initial_adapter=needs_reference, compiles=compiles)
            self.policy.activation_checkpointing = self._cut.activation_checkpointing
            if needs_reference and not self.reference and not self.policy.adapter:
                self.reference = load(frozen=True)
            if self._teacher_encoder and not self.teacher:
                precision = self.trainer.precision.replace("mixed", "true")  # only weights that train need float32
                settings = strategy.root_device, precision, mesh, self.fast_path
                self.teacher = Policy(self._teacher_encoder, *settings, frozen=True, float32_head=self.float32_head)
            if self.trainer.state.fn == "fit" and not hasattr(self, "_own_weights"):
                width = self.policy.model.get_input_embeddings().weight.size(-1)
                self._own_weights = OwnWeights(self.objective, width, self.seed, strategy.root_device, mesh)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimization.build(self._trained())

    def _trained(self) -> list[nn.Parameter]:
        """The policy's weights that train, and then the objective's."""
        return [*self.policy.trainable().values(), *self._own_weights.trained.values()]

    @property
    def seed(self) -> int:
        return loop.global_seed()

    @cached_property
    def collector(self) -> Collector:
        """Made on first use, when a checkpoint's weights are in place."""
        if self.policy.device.type == "cuda" and self.trainer.is_global_zero:
            logger.info(f"Running in {self.trainer.precision}, with {self._cut}.")
        limit = self._max_prompt_tokens
        self.sampler.start(self.policy, limit and limit + self._max_new_tokens)
        check_range = self.trainer.state.fn == "fit" and self.advantage.needs_range
        parts, run = (self.encoder, self.sampler, self.scorer), (self.seed, self.trainer.max_steps)
        return Collector(*parts, *run, check_range, limit, self.rules, self.policy.device, lambda: self.global_step)

    @cached_property
    def _supply(self) -> Supply:
        return Supply(
            self.collector,
            self.trainer.datamodule,  # type: ignore[attr-defined]
            self.sampling,
            self.resample_attempts,
            self.advantage.needs_greedy,
            self.rollout_lag,
            self._make_encoder.keywords | self.rules.definition,
            check_sampler=lambda groups: self.learner.check_sampler(groups),
            has_moved=lambda: self.is_mid_update,
        )

    @property
    def learner(self) -> Learner:
        exact = self.policy.compute_dtype == torch.float32 and not self.source.quantization
        gap = self.max_logprob_gap or (0.01 if exact else 0.25)
        return Learner(
            self.policy,
            self.reference,
            self.teacher,
            self.advantage,
            self._criterion,
            self._own_weights,
            self.sampling,
            self._cut,
            gap,
            seed=(self.seed, self.global_step),
        )

    def on_train_start(self) -> None:
        self._keep_logs_until(self.global_step)
        self.trainer.optimizers[0].zero_grad()  # an earlier fit may have failed in mid-step

    def _batch_for(self, batch: TrainingBatch) -> TrainingBatch:
        """So that callbacks see the problems that the step will train on, which a lag has chosen already."""
        if self._pending and self._pending["step"] == batch.step:
            with self._computing():
                self._supply.restore(self._pending, batch)
        self._pending = None
        return self._supply.batch_for(batch) if "_supply" in vars(self) else batch

    def _stored_pending(self) -> Stored | None:
        return self._pending or (self._supply.stored(self.global_step) if "_supply" in vars(self) else None)

    def _keep_logs_until(self, step: float) -> None:
        for log in self.trainer.loggers:
            if isinstance(log, FolderLog):
                log.go_on_from(step)

    def teardown(self, stage: str) -> None:
        self._pending = self._stored_pending()
        self.__dict__.pop("_supply", None)
        self.scorer.close()
        if self.__dict__.pop("collector", None):
            self.sampler.stop()

    # What the step asks of Lightning

    @contextmanager
    def _computing(self) -> Iterator[None]:
        advice = out_of_memory_advice("training", "model.micro_batch_tokens or set model.activation_checkpointing")
        try:
            with full_precision(self.device), advice:
                yield
        except Interrupted:
            raise Stopped from None

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        strategy = self.trainer.strategy
        defer_sync = isinstance(strategy, ParallelStrategy) and not is_last
        with strategy.block_backward_sync() if defer_sync else nullcontext():  # type: ignore[attr-defined]
            self.manual_backward(loss)

    def _step_optimizer(self, ends_rollout: bool) -> None:
        """Lightning counts only the calls through its wrapper, so `global_step` counts rollouts."""
        optimizer = self.trainer.optimizers[0]
        if ends_rollout:
            self.optimizers().step()  # type: ignore[union-attr]
        else:
            self.trainer.strategy.optimizer_step(optimizer, closure=lambda: None)
        optimizer.zero_grad()
        if ends_rollout:
            check_weights(self._trained())
            self.is_mid_update = False

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.is_mid_update = True

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step == 1:
            warn_if_not_resumable(self.advantage)
            self.trainer.datamodule.state_dict()  # type: ignore[attr-defined]  # which warns of a curriculum's faults
        loop.validate_if_last(self.trainer)

    def on_train_end(self) -> None:
        for stopper in self.trainer.early_stopping_callbacks if self.trainer.should_stop else []:
            if stopper.stopping_reason_message:
                self.print(f"Stopped early, after step {self.global_step}. {stopper.stopping_reason_message}")

    # Checkpoints

    @classmethod
    def load_from_checkpoint(cls, *_: Any, **__: Any) -> NoReturn:
        raise RLReasonError("Pass the checkpoint to trainer.fit or validate as ckpt_path, or use `rlreason export`.")

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """Only the weights that train, named as in the transformers model."""
        return {name: weight.detach() for name, weight in self.policy.trainable().items()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *_: Any, **__: Any) -> None:
        self.policy.load_trained(state_dict)

    def on_save_checkpoint(self, checkpoint: checkpoints.Checkpoint) -> None:
        checkpoint[checkpoints.HEADER] = self._header()
        if hasattr(self, "advantage"):
            warn_if_not_resumable(self.advantage)
            checkpoint[checkpoints.INNER_ESTIMATORS] = inner_states(self.advantage)
        if hasattr(self, "_own_weights") and (own := self._own_weights).trained:
            weights = {name: weight.detach() for name, weight in own.trained.items()}
            checkpoint[checkpoints.OBJECTIVE] = {"name": own.owner, "weights": weights}
        if self.global_rank == 0 and "optimizer_states" in checkpoint and (pending := self._stored_pending()):
            checkpoint[checkpoints.PENDING] = pending

    def on_load_checkpoint(self, checkpoint: checkpoints.Checkpoint) -> None:
        resuming = self.trainer.state.fn == "fit"
        checkpoints.check_compatible(checkpoint[checkpoints.HEADER], self._header(), resuming)
        stored = ModelSource.from_dict(checkpoint[checkpoints.HEADER]["source"])
        if self.policy.adapter and self.policy.adapter.may_differ_from(stored):
            self._load_again_with_targets_by_name()
        checkpoint.pop("loops", None)
        self._pending = checkpoint.get(checkpoints.PENDING) if resuming else None
        if resuming:
            require(
                "optimizer_states" in checkpoint,
                "The checkpoint holds weights alone, so a run cannot go on from it. Choose another, or give it to "
                "`rlreason export` and train the result.",
            )
            stored_cut = checkpoint[checkpoints.HEADER].get("cut", {})
            self._cut.resume(stored_cut, self.micro_batch_tokens, self.activation_checkpointing)
            self.policy.activation_checkpointing = self._cut.activation_checkpointing
            saved = checkpoint.get(checkpoints.OBJECTIVE, {})
            self._own_weights.load(saved.get("name"), saved.get("weights", {}))
            ahead = steps_ahead(self.trainer.datamodule, checkpoint)  # type: ignore[attr-defined]
            loop.limit_steps(self.trainer, *self._limits, ahead)
            loop.start_at(self.trainer, step := checkpoint["global_step"])
            if step > (limit := self.trainer.max_steps) >= 0:
                rank_zero_warn(f"The checkpoint is at step {step}, past this run's limit of {limit}. Raise that.")
            load_inner_states(self.advantage, checkpoint.get(checkpoints.INNER_ESTIMATORS, {}))

    def _load_again_with_targets_by_name(self) -> None:
        """Lightning shows a checkpoint only once the model is built and, under FSDP, its optimiser too."""
        strategy, self.source.targets_by_name = self.trainer.strategy, True
        had_optimizer, strategy.optimizers = bool(strategy.optimizers), []
        del self.policy
        gc.collect()
        self.configure_model()
        if had_optimizer and self.trainer.state.fn == "fit":
            strategy.setup_optimizers(self.trainer)

    def _header(self) -> dict[str, Any]:
        return {
            "format": checkpoints.FORMAT,
            "files": 1,
            **self.policy.origin,
            "optimizer": self.optimization.optimizer,
            "seed": self.seed,
            "precision": self.trainer.precision,
            "cut": self._cut.state_dict(),
        }
