"""One step: sample, score, compute advantages, update."""

import time
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, Literal

from torch import Tensor

from rlreason.advantage_state import state_kept
from rlreason.chat.template import read_template
from rlreason.checks import check_counts, check_kinds, check_lag, check_sampling
from rlreason.data.batch import ProblemStream, TrainingBatch, batch_at
from rlreason.data.module import ValidationBatch, observe
from rlreason.envs import Rules
from rlreason.learn.loss import PolicyLoss
from rlreason.learn.optimization import Optimization
from rlreason.lifecycle import Lifecycle
from rlreason.objectives import Clipped, Objective
from rlreason.policy.encoder import PromptEncoder
from rlreason.policy.source import LoRA, ModelSource
from rlreason.rewards import Scorer
from rlreason.rollout import Rollout
from rlreason.sampling import BuiltinSampler, Sampler, SamplingSettings, ValidationSampling


class ReasoningModule(Lifecycle):
    """Holds the policy and the reference model. One `training_step` is one rollout, and all Trainer flags count those.

    Args:
        name: A hub id or a folder: a causal language model, a vision-language model, or a LoRA adapter for one.
        revision: A hub model's branch, tag or commit; by default its main branch.
        rewards: Each `correct`, `format`, `length`, `quality`, `feasible`, `file.py:function`, or a mapping with
            `function` and any of `name`, `weight`, `range` and `options`. By default, those that suit the data.
        answer_marker: Where the final answer is: `boxed`, after a text such as `Answer:`, in a tag such as `<answer>`,
            the `last_number`, or the `whole` completion.
        verifier_timeout: The seconds that `correct` may spend on one answer.
        reward_timeout: The seconds that one call of your own reward may take before the run stops; null for no limit.
        group_size: Completions sampled for each prompt.
        max_new_tokens: The longest completion; of an episode, all its turns and replies together.
        context_length: Allow prompts and completions this long together, in place of the limit the model declares.
        temperature: For sampling, and so for every log-probability in the loss.
        chat_template: Whether to use the model's chat template, if it has one; or a Jinja file to use in its place.
        chat_template_kwargs: Variables for the template, such as `enable_thinking`. A row's own replace them.
        stop_tokens: Tokens that end a completion, besides the model's own.
        stop_strings: Texts that end a completion, such as `</answer>`. They stay part of it.
        tools: Functions that the model may call, each `file.py:function`, or `python` to run code in the sandbox.
        environment: A class, as `file.py:Class`, of which each episode gets an instance. Its methods are tools.
        max_turns: The most turns that the model takes in an episode.
        tool_timeout: The seconds that one call may take before the model is told that it failed.
        max_result_tokens: A longer reply is cut, with a mark. By default, half of `max_new_tokens`.
        concurrent_tools: False runs one call at a time, on the main thread, for tools that are not thread-safe.
        tool_format: How the model writes a call; by default as its chat template does.
        sampler: `builtin`, `vllm`, `vllm_server`, or `auto` for vLLM where it can run; in Python, an object from
            `rlreason.sampling`.
        max_logprob_gap: Stop if the sampler's log-probabilities differ from the trainer's by more, on average. By
            default 0.01 in float32, and 0.25 in bfloat16 or with quantisation.
        resample_attempts: Replace groups without signal from up to this many further batches, as in DAPO.
        rollout_lag: With 1, the next rollout is sampled during this one's update. That saves time with `vllm_server`.
        validation: How validation samples.
        objective: `clipped`, `cispo`, `sapo`, `dppo`, `gpg`, `clip_cov`, `kl_cov`, `flowrl`, `distillation` or
            `file.py:Class`; in Python, an object from `rlreason.objectives`.
        loss: The clip, and what every objective shares: aggregation, the KL and entropy terms, and masking.
        minibatches_per_rollout: Cut a rollout's prompts into this many optimiser steps.
        passes_per_rollout: Go through these this many times.
        learning_rate: The peak rate.
        warmup_steps: Rollouts over which the rate rises to its peak.
        schedule: Then `constant`, `linear`, `cosine`, or `file.py:function` from progress (0 to 1) to a factor.
        optimizer: `adamw`, `adamw_8bit`, `sgd`, or the import path of a class.
        optimizer_options: Further arguments for it, such as `betas`.
        weight_decay: For all the weights that train.
        max_grad_norm: The gradient is clipped to this norm.
        micro_batch_tokens: The most tokens in one forward pass. It changes the result only by rounding. By default
            2048 on a CPU, and on a GPU as many as its memory holds.
        activation_checkpointing: Save memory by recomputing each block for the backward pass. By default, only on a
            GPU that needs it.
        fast_path: False forces the plain passes, which a model that the fast ones do not fit takes by itself.
        compile: Compile a decoder block for decoding and training, in about half a minute. By default, only on a GPU.
        float32_head: Under a bfloat16 precision, keep the logits in float32, in the sampler and in the trainer.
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
        revision: str | None = None,
        verifier_timeout: float = 5.0,
        reward_timeout: float | None = 1200.0,
        group_size: int = 8,
        max_new_tokens: int = 512,
        context_length: int | None = None,
        temperature: float = 1.0,
        chat_template: bool | str = True,
        chat_template_kwargs: dict[str, Any] | None = None,
        stop_tokens: list[str] | None = None,
        stop_strings: list[str] | None = None,
        tools: list[Any] | None = None,
        environment: Any = None,
        max_turns: int = 8,
        tool_timeout: float = 30.0,
        max_result_tokens: int | None = None,
        concurrent_tools: bool = True,
        tool_format: str = "auto",
        sampler: Sampler | None = None,
        max_logprob_gap: float | None = None,
        resample_attempts: int = 0,
        rollout_lag: int = 0,
        validation: ValidationSampling = ValidationSampling(),
        objective: Objective | None = None,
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
        micro_batch_tokens: int | None = None,
        activation_checkpointing: bool | None = None,
        fast_path: bool = True,
        compile: bool | None = None,
        float32_head: bool = False,
        lora: LoRA | None = None,
        quantization: Literal["nf4"] | None = None,
        freeze_vision: bool = False,
        processor_options: dict[str, Any] | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        check_sampling(group_size, temperature, resample_attempts)
        check_counts(max_new_tokens=max_new_tokens, micro_batch_tokens=micro_batch_tokens)
        check_counts(minibatches_per_rollout=minibatches_per_rollout, passes_per_rollout=passes_per_rollout)
        check_kinds(sampler=(sampler, Sampler), validation=(validation, ValidationSampling))
        check_kinds(lora=(lora, LoRA), loss=(loss, PolicyLoss), objective=(objective, Objective))
        check_lag(rollout_lag, PolicyLoss() if objective and "importance_cap" in objective.loss_settings else loss)
        self.source = ModelSource(
            str(name),
            lora,
            quantization,
            freeze_vision,
            processor_options or {},
            trust_remote_code,
            context_length,
            chat_template=read_template(chat_template),
            revision=revision,
        )
        self.rules = rules = Rules(
            tools or [], environment, max_turns, tool_timeout, max_result_tokens, concurrent_tools, reward_timeout
        )
        self._make_encoder = partial(
            PromptEncoder,
            chat_template=bool(chat_template),
            chat_template_kwargs=chat_template_kwargs,
            stop_tokens=stop_tokens or [],
            stop_strings=stop_strings or [],
            answer_marker=answer_marker,
            tools=rules.schemas,
            tool_format=tool_format,
            converses=rules.converses,
        )
        self.scorer = Scorer(
            rewards,
            answer_marker,
            max_new_tokens,
            verifier_timeout,
            reward_timeout,
            environment=rules.environment_class,
        )
        self.sampler = sampler or BuiltinSampler()
        self.sampling = SamplingSettings(group_size, max_new_tokens, temperature)
        self.validation = validation.settings(self.sampling)
        self.optimization = Optimization(
            optimizer, optimizer_options or {}, learning_rate, weight_decay, schedule, warmup_steps, max_grad_norm
        )
        self.objective = objective or Clipped()
        self.loss, self.max_logprob_gap, self.resample_attempts = loss, max_logprob_gap, resample_attempts
        self.minibatches_per_rollout, self.passes_per_rollout = minibatches_per_rollout, passes_per_rollout
        self.micro_batch_tokens, self.activation_checkpointing = micro_batch_tokens, activation_checkpointing
        self.float32_head, self.rollout_lag = float32_head, rollout_lag
        self.fast_path, self.compiles = fast_path, compile  # every torch module has a method named `compile`

    def training_step(self, batch: TrainingBatch) -> dict[str, Rollout]:
        started = time.perf_counter()
        with self._computing():
            rollout, scored = self._rollout(batch), time.perf_counter()
            metrics = rollout.metrics | self.advantage.metrics(rollout.rewards)
            metrics |= self._supply.during(partial(self._update, rollout), batch, rollout)
            self._step_optimizer(ends_rollout=True)
        metrics |= observe(self.trainer.datamodule, batch)  # type: ignore[attr-defined]
        ended, waited = time.perf_counter(), metrics.get("time/wait_for_sampler", 0)
        metrics |= {"time/update": ended - scored - waited, "time/step": ended - started}
        return {"rollout": replace(rollout, metrics=metrics)}

    def _rollout(self, batch: TrainingBatch | ProblemStream, trial: int = 0) -> Rollout:
        """Sample, score, and compute the advantages."""
        drawn = self._supply.take(batch_at(batch, self.seed, self.global_step), trial)
        kl = self.learner.completion_kl(drawn.groups) if self.advantage.needs_kl else None
        rewards, lag = replace(drawn.rewards, kl=kl), self.global_step - drawn.drawn_at
        advantages = self.advantage.checked_advantages(rewards)
        return Rollout(drawn.groups, rewards, drawn.metrics, advantages=advantages, lag=lag)

    def _update(self, rollout: Rollout) -> dict[str, float]:
        """A rollout's gradients, with an optimiser step after each but the last. Returns their figures, averaged."""
        rate = self.optimization.set_rate(self.trainer.optimizers[0], self.global_step, self.trainer.max_steps)
        minibatches = self.learner.minibatches(rollout, self.minibatches_per_rollout) * self.passes_per_rollout
        figures: list[dict[str, float]] = []
        for number, minibatch in enumerate(minibatches, start=1):
            if figures:
                self._step_optimizer(ends_rollout=False)
            losses = self.learner.accumulate(rollout, minibatch, self._backward, number)
            figures.append(losses | {"grad_norm": self.optimization.clip(self._trained())})
        names = dict.fromkeys(name for step in figures for name in step)
        return {"learning_rate": rate} | {name: fmean(f[name] for f in figures if name in f) for name in names}

    def validation_step(self, batch: ValidationBatch) -> dict[str, Any]:
        stream = ("validation", batch.set_name)  # the same noise at every step, so that steps compare well
        with self._computing():
            groups = self.collector.groups(batch.problems, self.global_step, self.validation, stream, batch.start)
        return {"groups": groups}

    def trial_gradient(self, problems_at: TrainingBatch | ProblemStream, trial: int) -> list[Tensor]:
        """The unclipped gradient of a further rollout of this step, numbered from 1. The run is not affected."""
        with self._computing(), state_kept(self.advantage):
            rollout = self._rollout(problems_at, trial)
            self.learner.accumulate(rollout, self.learner.minibatches(rollout, 1)[0], self._backward)
        gradient = [weight.grad for weight in self.policy.trainable().values() if weight.grad is not None]
        self.trainer.optimizers[0].zero_grad()
        return gradient
