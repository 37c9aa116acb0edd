"""One step: sample, score, compute advantages, update."""

import os
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from statistics import fmean
from typing import Any, Literal, NoReturn

import torch
from lightning.fabric.plugins.precision.utils import _DtypeContextManager
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from rlreason import checkpoint as checkpoints
from rlreason import loop
from rlreason.advantage import AdvantageCallback, the_advantage
from rlreason.collect import Collector, ProblemStream
from rlreason.data.module import ProblemData, ValidationBatch
from rlreason.errors import RLReasonError, out_of_memory_advice, require
from rlreason.loss import PolicyLoss
from rlreason.optimization import Optimization
from rlreason.policy.encoder import PromptEncoder
from rlreason.policy.model import Policy
from rlreason.policy.source import LoRA, ModelSource
from rlreason.rewards import Scorer
from rlreason.rollout import Rollout
from rlreason.sampling import BuiltinSampler, Sampler, SamplingSettings, ValidationSampling
from rlreason.strategy import FSDP2Strategy
from rlreason.update import Learner


class ReasoningModule(LightningModule):
    """Holds the policy and the reference model. One `training_step` is one rollout, and all Trainer flags count those.

    Args:
        name: A hub id or a folder: a causal language model, a vision-language model, or a LoRA adapter for one.
        rewards: Each `correct`, `format`, `length`, `quality`, `feasible`, `file.py:function`, or a mapping with
            `function` and any of `name`, `weight`, `range` and `options`. By default, those that suit the data.
        answer_marker: Where the final answer is: `boxed`, after a text such as `Answer:`, in a tag such as `<answer>`,
            the `last_number`, or the `whole` completion.
        verifier_timeout: The seconds that `correct` may spend on one answer.
        group_size: Completions sampled for each prompt.
        max_new_tokens: The longest completion.
        context_length: Allow prompts and completions this long together, in place of the limit the model declares.
        temperature: For sampling, and so for every log-probability in the loss.
        chat_template: Whether to use the model's chat template, if it has one.
        stop_tokens: Tokens that end a completion, besides the model's own.
        sampler: `builtin`, `vllm` or `vllm_server`; in Python, an object from `rlreason.sampling`.
        max_logprob_gap: Stop if the sampler's log-probabilities differ from the trainer's by more, on average. By
            default 0.01 in float32, and 0.25 in bfloat16 or with quantisation.
        resample_attempts: Replace groups without signal from up to this many further batches, as in DAPO.
        validation: How validation samples.
        loss: The policy loss.
        minibatches_per_rollout: Cut a rollout's prompts into this many optimiser steps.
        passes_per_rollout: Go through these this many times.
        learning_rate: The peak rate.
        warmup_steps: Rollouts over which the rate rises to its peak.
        schedule: Then `constant`, `linear`, `cosine`, or `file.py:function` from progress (0 to 1) to a factor.
        optimizer: `adamw`, `adamw_8bit`, `sgd`, or the import path of a class.
        optimizer_options: Further arguments for it, such as `betas`.
        weight_decay: For all the weights that train.
        max_grad_norm: The gradient is clipped to this norm.
        micro_batch_tokens: The most tokens in one forward pass. It changes memory and speed, never the result.
        activation_checkpointing: Save memory by recomputing each block for the backward pass.
        fast_path: False forces the plain passes, which a model that the fast ones do not fit takes by itself.
        lora: Train low-rank adapters instead of the model's weights.
        quantization: `nf4` holds the frozen weights in 4 bits: with `lora`, that is QLoRA.
        freeze_vision: Leave a vision-language model's image encoder as it is.
        processor_options: Arguments for the tokenizer or processor, such as an image size.
        trust_remote_code: Run code that comes with the model.
    """

    def __init__(
        self,
        name: str = "",
        rewards: list[Any] | None = None,
        answer_marker: str = "boxed",
        *,
        verifier_timeout: float = 5.0,
        group_size: int = 8,
        max_new_tokens: int = 512,
        context_length: int | None = None,
        temperature: float = 1.0,
        chat_template: bool = True,
        stop_tokens: list[str] | None = None,
        sampler: Sampler | None = None,
        max_logprob_gap: float | None = None,
        resample_attempts: int = 0,
        validation: ValidationSampling = ValidationSampling(),
        loss: PolicyLoss = PolicyLoss(),
        minibatches_per_rollout: int = 1,
        passes_per_rollout: int = 1,
        learning_rate: float = 1e-6,
        warmup_steps: int = 0,
        schedule: str = "constant",
        optimizer: str = "adamw",
        optimizer_options: dict[str, Any] | None = None,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
        micro_batch_tokens: int = 2048,
        activation_checkpointing: bool = False,
        fast_path: bool = True,
        lora: LoRA | None = None,
        quantization: Literal["nf4"] | None = None,
        freeze_vision: bool = False,
        processor_options: dict[str, Any] | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        require(group_size > 1, f"model.group_size is {group_size}, but a baseline needs 2 or more. Try 8.")
        require(temperature > 0, f"model.temperature is {temperature}, but training must explore. Try 1.0.")
        require(resample_attempts >= 0, "model.resample_attempts must be 0 or more.")
        for setting, count in [
            ("max_new_tokens", max_new_tokens),
            ("minibatches_per_rollout", minibatches_per_rollout),
            ("passes_per_rollout", passes_per_rollout),
            ("micro_batch_tokens", micro_batch_tokens),
        ]:
            require(count > 0, f"model.{setting} must be at least 1, not {count}.")
        for setting, value, kind in [
            ("sampler", sampler, Sampler),
            ("lora", lora, LoRA),
            ("loss", loss, PolicyLoss),
            ("validation", validation, ValidationSampling),
        ]:
            require(value is None or isinstance(value, kind), f"In Python, {setting} takes rlreason's {kind.__name__}.")
        self.automatic_optimization = False
        self.source = ModelSource(
            str(name), lora, quantization, freeze_vision, processor_options or {}, trust_remote_code, context_length
        )
        self.scorer = Scorer(rewards, answer_marker, max_new_tokens, verifier_timeout)
        self.sampler = sampler or BuiltinSampler()
        self.sampling = SamplingSettings(group_size, max_new_tokens, temperature)
        self.validation = validation.settings(self.sampling)
        self.optimization = Optimization(
            optimizer, optimizer_options or {}, learning_rate, weight_decay, schedule, warmup_steps, max_grad_norm
        )
        self.loss, self.max_logprob_gap, self.resample_attempts = loss, max_logprob_gap, resample_attempts
        self.minibatches_per_rollout, self.passes_per_rollout = minibatches_per_rollout, passes_per_rollout
        self.micro_batch_tokens, self.activation_checkpointing = micro_batch_tokens, activation_checkpointing
        self.chat_template, self.stop_tokens, self.fast_path = chat_template, stop_tokens or [], fast_path
        self.reference: Policy | None = None
        self.is_mid_update = False  # some of a rollout's optimiser steps are done, but not all

    # The step

    def training_step(self, problems_at: ProblemStream) -> dict[str, Rollout]:
        started = time.perf_counter()
        with self._computing():
            rollout = self._rollout(problems_at)
            scored = time.perf_counter()
            rollout.metrics |= self.advantage.metrics(rollout.rewards) | self._update(rollout)
        rollout.metrics |= {"time/update": time.perf_counter() - scored, "time/step": time.perf_counter() - started}
        return {"rollout": rollout}

    def _rollout(self, problems_at: ProblemStream, trial: int = 0) -> Rollout:
        """Sample, score, and compute the advantages."""
        rollout = self.collector.rollout(
            problems_at, self.global_step, self.sampling, self.resample_attempts, self.advantage.needs_greedy, trial
        )
        if self.advantage.needs_kl:
            rollout.rewards.kl = self.learner.completion_kl(rollout)
        rollout.advantages = self.advantage.checked_advantages(rollout.rewards)
        return rollout

    def _update(self, rollout: Rollout) -> dict[str, float]:
        """All of a rollout's optimiser steps. Returns their figures, averaged."""
        optimizer = self.trainer.optimizers[0]
        rate = self.optimization.set_rate(optimizer, self.global_step, self.trainer.max_steps)
        minibatches = self.learner.minibatches(rollout, self.minibatches_per_rollout) * self.passes_per_rollout
        figures = []
        for number, minibatch in enumerate(minibatches, start=1):
            figures.append(self.learner.accumulate(rollout, minibatch, self._backward))
            figures[-1]["grad_norm"] = self.optimization.clip(list(self.policy.trainable().values()))
            self.is_mid_update = number < len(minibatches)
            if self.is_mid_update:
                self.trainer.strategy.optimizer_step(optimizer, closure=lambda: None)
            else:  # Lightning counts only the calls through its wrapper, so `global_step` counts rollouts
                self.optimizers().step()  # type: ignore[union-attr]
            optimizer.zero_grad()
        names = dict.fromkeys(name for step in figures for name in step)
        return {"learning_rate": rate} | {name: fmean(f[name] for f in figures if name in f) for name in names}

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        strategy = self.trainer.strategy
        defer_sync = isinstance(strategy, ParallelStrategy) and not is_last
        with strategy.block_backward_sync() if defer_sync else nullcontext():  # type: ignore[attr-defined]
            self.manual_backward(loss)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        advice = out_of_memory_advice("training", "model.micro_batch_tokens or set model.activation_checkpointing")
        try:
            # Lightning's precision spans the whole step. The policy opens its own autocast, around single passes.
            with torch.autocast(self.device.type, enabled=False), _DtypeContextManager(torch.float32), advice:
                yield
        except BaseException:
            self.teardown("failed")  # Lightning would not, and a notebook would keep the workers and the engine
            raise

    def trial_gradient(self, problems_at: ProblemStream, trial: int) -> list[Tensor]:
        """For measurements: the unclipped gradient of a further rollout, numbered from 1. The run is not affected."""
        with self._computing():
            rollout = self._rollout(problems_at, trial)
            self.learner.accumulate(rollout, self.learner.minibatches(rollout, 1)[0], self._backward)
        gradient = [weight.grad for weight in self.policy.trainable().values() if weight.grad is not None]
        self.zero_grad()
        return gradient

    def validation_step(self, batch: ValidationBatch) -> dict[str, Any]:
        stream = ("validation", batch.set_name)  # the same noise at every step, so that steps compare well
        with self._computing():
            groups = self.collector.groups(batch.problems, self.global_step, self.validation, stream, batch.start)
        return {"groups": groups}

    def on_train_batch_end(self, *_: Any) -> None:
        loop.validate_if_last(self.trainer)

    # Setting up

    def setup(self, stage: str) -> None:
        """Everything that can be refused is refused here, before the model loads."""
        trainer, data = self.trainer, self.trainer.datamodule  # type: ignore[attr-defined]
        require(isinstance(data, ProblemData), "Give the Trainer its data as datamodule=rlreason.ProblemData(...).")
        loop.adapt_trainer(trainer)
        self.source.check()
        self.sampler.check(self.source)
        if stage == "fit":
            self.advantage: AdvantageCallback = the_advantage(trainer.callbacks)  # type: ignore[attr-defined]
            loop.limit_steps(trainer, len(data.train_set) / data.prompts_per_step)
            loop.start_at(trainer, self.global_step)
            self._check_training(data.prompts_per_step)
        self.encoder = PromptEncoder(self.source, self.chat_template, self.stop_tokens)
        self._max_new_tokens = max(self.validation.max_new_tokens, self.sampling.max_new_tokens * (stage == "fit"))
        room = self.encoder.room_for_prompt(self._max_new_tokens)
        self._max_prompt_tokens = min(filter(None, [room, data.max_prompt_tokens]), default=None)
        data.limit_prompts(self.encoder.count_tokens, room)
        self.scorer.prepare(data.sources)

    def _check_training(self, prompts_per_step: int) -> None:
        trainer, source = self.trainer, self.source
        require(
            self.minibatches_per_rollout <= prompts_per_step,
            f"model.minibatches_per_rollout cannot exceed data.prompts_per_step ({prompts_per_step}).",
        )
        require(any(r.weight for r in self.scorer.rewards) or not self.scorer.rewards, "Give a reward a weight.")
        require(source.has_adapter or not source.quantization, "NF4 weights cannot train. Add --model.lora.rank 16.")
        require(
            not (self.optimization.is_8bit and isinstance(trainer.strategy, FSDP2Strategy)),
            "8-bit optimisers cannot hold FSDP's shards. Use model.optimizer adamw, or trainer.strategy ddp.",
        )
        self.optimization.check_limits(trainer.max_steps)
        if trainer.precision == "bf16-true":
            require(not source.has_adapter, "With LoRA use bf16-mixed, which keeps the frozen weights in bfloat16 too.")
            warnings.warn("In bf16-true, most updates at RL's learning rates round away. Use bf16-mixed.", stacklevel=1)

    def configure_model(self) -> None:
        strategy, training = self.trainer.strategy, self.trainer.state.fn == "fit"
        mesh = strategy.device_mesh["data_parallel"] if isinstance(strategy, FSDP2Strategy) else None
        load = partial(Policy, self.encoder, strategy.root_device, self.trainer.precision, mesh, self.fast_path)
        needs_reference = training and bool(self.loss.kl_weight or self.advantage.needs_kl)
        advice = out_of_memory_advice("loading", "the model's size, or set model.quantization or trainer.strategy fsdp")
        with torch.device("cpu"), advice:  # so that adapters start from the same random numbers under every strategy
            if not hasattr(self, "policy"):  # a second fit or validate goes on with the same weights
                self.policy = load(self.activation_checkpointing, keep_initial_adapter=needs_reference)
            if needs_reference and not self.reference and not self.policy.adapter:
                self.reference = load(frozen=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimization.build(list(self.policy.trainable().values()))

    @property
    def seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", 0))

    @cached_property
    def collector(self) -> Collector:
        """Made on first use, when a checkpoint's weights are in place."""
        limit = self._max_prompt_tokens
        self.sampler.start(self.policy, limit and limit + self._max_new_tokens)
        check_range = self.trainer.state.fn == "fit" and self.advantage.needs_range
        return Collector(self.encoder, self.sampler, self.scorer, self.seed, self.trainer.max_steps, check_range, limit)

    @property
    def learner(self) -> Learner:
        exact = self.policy.compute_dtype == torch.float32 and not self.source.quantization
        gap = self.max_logprob_gap or (0.01 if exact else 0.25)
        return Learner(
            self.policy, self.reference, self.advantage, self.loss, self.sampling, self.micro_batch_tokens, gap
        )

    def teardown(self, stage: str) -> None:
        self.scorer.close()
        if self.__dict__.pop("collector", None):
            self.sampler.stop()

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

    def on_load_checkpoint(self, checkpoint: checkpoints.Checkpoint) -> None:
        resuming = self.trainer.state.fn == "fit"
        checkpoints.check_compatible(checkpoint[checkpoints.HEADER], self._header(), resuming)
        checkpoint.pop("loops", None)
        if resuming:
            loop.start_at(self.trainer, checkpoint["global_step"])

    def _header(self) -> dict[str, Any]:
        run = {"optimizer": self.optimization.optimizer, "seed": self.seed}
        return {"format": checkpoints.FORMAT, "files": 1, **self.policy.origin, **run}
