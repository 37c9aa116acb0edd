import itertools
import json
import math
import warnings
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from lightning.pytorch import Callback, Trainer

from rlreason.callbacks.sample_log import append_lines, completion_records
from rlreason.callbacks.training_metrics import log_metrics
from rlreason.errors import printable
from rlreason.metrics import Estimate, MeanOverProblems, best_of_k, episode_means, logged_means, majority_vote
from rlreason.problem import Completion, Problem
from rlreason.rewards import Reward
from rlreason.rollout import Group, Sample
from rlreason.runtime.folder import new_folder

_EPISODE_COUNTS = ("episode/turns", "episode/calls", "episode/errors", "episode/cut_results")
_NOT_SHARES = ("reward/", "logged/", "length", "distinct_", *_EPISODE_COUNTS)
_NAME_IT = "If one of your rewards tells right from wrong, give it `name: correct` and its `range`."


class Evaluation(Callback):
    """Scores each validation set. Under `validate` it also prints a table and writes the results and completions.

    Args:
        good_quality: The quality ratio from which a task's solution counts towards `distinct_good`.
    """

    def __init__(self, good_quality: float = 0.9) -> None:
        self.good_quality = good_quality
        self.results: dict[str, dict[str, Estimate]] = {}  # of the latest validation, by set and metric
        self._first: dict[str, float] = {}
        self._latest: dict[str, float] = {}
        self._warned: set[str] = set()

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._metrics: dict[str, dict[str, MeanOverProblems]] = {}
        self._strata: dict[str, int] = {}
        self._answered: dict[str, bool] = {}  # of the sets that only their gold answers judge
        self._folder: Path | None = None

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        if not self._folder and trainer.state.fn == "validate" and trainer.is_global_zero:
            self._folder = new_folder(Path(trainer.default_root_dir, "validation"))
        rewards = pl_module.scorer.rewards
        metrics = self._metrics.setdefault(batch.set_name, {})
        for index, group in enumerate(outputs["groups"], start=batch.start):
            answers, correct = self._marks(group, pl_module, batch.set_name)
            self._add(metrics, group.problem, self._problem_scores(group, rewards, answers, correct))
            if self._folder:
                records = completion_records(group, [reward.name for reward in rewards])
                lines = [{"set": batch.set_name, "problem": index, **record} for record in records]
                append_lines(self._folder / "completions.jsonl", lines)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.results = {
            name: {key: metrics[key].compute() for key in sorted(metrics, key=_source_last)}
            for name, metrics in self._metrics.items()
        }
        for name in [name for name, answered in self._answered.items() if not answered]:
            self._warn(
                f"Accuracy on '{name}' is 0, as no completion has an answer where model.answer_marker points. "
                f"{_NAME_IT}"
            )
        sets = self.results.values()
        names = dict.fromkeys(name for scores in sets for name in scores)
        logged = {f"val/{name}": fmean(scores[name].mean for scores in sets if name in scores) for name in names}
        if list(self.results) != ["val"]:
            logged |= {f"val/{s}/{name}": e.mean for s, scores in self.results.items() for name, e in scores.items()}
        if trainer.state.fn == "validate":
            pl_module.log_dict(logged, sync_dist=True, reduce_fx="max")  # what `validate` returns; equal on all ranks
            self._report(trainer, pl_module)
            return
        log_metrics(trainer, logged)
        self._latest = {name: logged[name] for name in ("val/accuracy", "val/quality") if name in logged}
        if trainer.global_step == 0:
            self._first = self._latest
        shown = [f"{name} {value:.1%}" for name, value in self._latest.items()]
        rewards = [f"{name} {value:.3g}" for name, value in logged.items() if name.startswith("val/reward/")]
        pl_module.print(f"step {trainer.global_step}:", *shown or rewards)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        for name, before in self._first.items():
            if name in self._latest:
                pl_module.print(f"{name}: {before:.1%} before training, {self._latest[name]:.1%} after")

    def state_dict(self) -> dict[str, Any]:
        return dict(self._first)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first = state_dict

    def _add(self, metrics: dict[str, MeanOverProblems], problem: Problem, scores: Iterator[tuple[str, float]]) -> None:
        """Add one problem's scores to its set's means, and to those of its source."""
        labels = (problem.checker.category, problem.checker.task) if problem.checker else ("", "")
        stratum = [self._strata.setdefault(label, len(self._strata)) for label in labels]
        for name, value in scores:
            is_of_tasks = name.startswith(("quality", "best_quality", "success_rate"))
            keys = [name]
            if problem.source and not (is_of_tasks and "/" in name):
                keys.append(f"source/{problem.source}/{name}")
            for key in keys:
                if key not in metrics:  # every rank sees every problem once, so there is nothing to synchronise
                    metrics[key] = MeanOverProblems(not name.startswith(_NOT_SHARES), sync_on_compute=False)
                metrics[key].update(value, *(stratum if is_of_tasks else ()))

    def _marks(self, group: Group, pl_module: Any, set_name: str) -> tuple[list[Any], list[bool] | None]:
        """Return each completion's answer, and whether it is right: by the task, `correct`, or the gold answer."""
        problem = group.problem
        judgements = group.judgements
        scorer = pl_module.scorer
        answers = [judgement.answer for judgement in judgements]
        if problem.checker:
            return answers, [j.verdict is not None and j.verdict.quality >= 1 for j in judgements]
        index = _index_of_correct(scorer.rewards)
        if index is not None:
            reward = scorer.rewards[index]
            values = [judgement.rewards[index] for judgement in judgements]
            if any(value is not None and value > reward.high for value in values):
                self._warn(
                    f"The reward '{reward.name}' pays more than {reward.high:g}, which accuracy takes for full marks. "
                    f"Declare its range: {{function: {reward.source}, name: correct, range: [low, high]}}."
                )
            if set(values) != {None}:
                return answers, [value is not None and value >= reward.high for value in values]
            if problem.rewards is None and (problem.answer is None or not reward.built_in):
                return answers, None  # otherwise the reward belongs to other data sets of a mix
        if problem.answer is None:
            self._warn(f"'{set_name}' has problems without a gold answer, which get no accuracy. {_NAME_IT}")
            return answers, None
        completions = []
        for text, sample in zip(group.texts, group.samples, strict=True):
            last_turn = text if sample.drawn is None else pl_module.encoder.decode(_last_turn(sample))
            prefill = pl_module.encoder.last_prefill(problem, group.prompt, sample)
            completions.append(Completion(problem, last_turn, prefill=prefill, episode=sample.episode))
        checked = scorer.check_answers(completions)
        self._answered[set_name] = self._answered.get(set_name, False) or any(j.answer is not None for j in checked)
        return [j.answer for j in checked], [j.rewards == [1] for j in checked]

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _problem_scores(
        self, group: Group, rewards: list[Reward], answers: list[Any], correct: list[bool] | None
    ) -> Iterator[tuple[str, float]]:
        judgements = group.judgements
        count = len(group.judgements)
        if correct is not None:
            yield "accuracy", fmean(correct)
            if count > 1:
                yield f"avg@{count}", fmean(correct)
                powers_of_two = {2**n for n in range(count.bit_length())}
                for k in sorted(powers_of_two | {count}):
                    yield f"pass@{k}", best_of_k(correct, k)
                yield f"majority@{count}", majority_vote(answers, correct)
        checker = group.problem.checker
        if checker:
            verdicts = [judgement.verdict for judgement in judgements if judgement.verdict]
            qualities = [verdict.quality for verdict in verdicts]
            for scope in ("", f"/category/{checker.category}", f"/task/{checker.task}"):
                yield f"success_rate{scope}", fmean(verdict.feasible for verdict in verdicts)
                yield f"quality{scope}", fmean(qualities)
                if count > 1:
                    yield f"best_quality@{count}{scope}", max(qualities)
            yield "distinct_good", len({v.solution for v in verdicts if v.feasible and v.quality >= self.good_quality})
        yield "distinct_answers", len(set(answers) - {None})
        for index, reward in enumerate(rewards):
            given = [judgement.rewards[index] for judgement in judgements]
            values = [value for value in given if value is not None]
            if values:
                yield f"reward/{reward.name}", fmean(values)
        yield "length", fmean(outline.length for outline in group.outlines)
        yield "truncated", fmean(outline.truncated for outline in group.outlines)
        yield from episode_means(outline.episode for outline in group.outlines).items()
        yield from logged_means(judgements).items()

    def _report(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._folder:
            return
        sizes = {name: metrics["length"].update_count for name, metrics in self._metrics.items()}
        sets = {
            name: {"problems": sizes[name], "metrics": {key: _as_json(estimate) for key, estimate in scores.items()}}
            for name, scores in self.results.items()
        }
        origin = {"model": pl_module.source.name, "checkpoint": trainer.ckpt_path and str(trainer.ckpt_path)}
        results = origin | {"seed": pl_module.seed, "sampling": asdict(pl_module.validation), "sets": sets}
        (self._folder / "results.json").write_text(json.dumps(results, indent=2))
        width = max(len(key) for scores in self.results.values() for key in scores)
        for name, scores in self.results.items():
            title = f"{name} ({sizes[name]} problems)"
            print(f"\n{title:{width + 2}}    mean   95% interval")
            for key, (mean, low, high) in scores.items():
                print(f"  {printable(key):{width}} {mean:7.3f}   {low:.3f} to {high:.3f}")
        print(f"\nThe results and every completion are in {self._folder}")


def _source_last(metric: str) -> bool:
    return metric.startswith("source/")


def _last_turn(sample: Sample) -> Sample:
    """Return an episode's last stretch of drawn tokens."""
    runs = itertools.groupby(zip(sample.drawn or [], sample.token_ids, strict=True), key=lambda pair: pair[0])
    turns = [[token for _, token in run] for is_drawn, run in runs if is_drawn]
    return replace(sample, token_ids=turns[-1], drawn=None, episode=None)


def _index_of_correct(rewards: list[Reward]) -> int | None:
    """Find the reward named `correct`, or else the built-in one under another name, or else the built-in `tests`."""
    named = [index for index, reward in enumerate(rewards) if reward.name == "correct"]
    named += [index for index, reward in enumerate(rewards) if reward.source == "correct"]
    named += [index for index, reward in enumerate(rewards) if reward.source == "tests" and reward.built_in]
    return next(iter(named), None)


def _as_json(estimate: Estimate) -> dict[str, float | None]:
    return {key: None if math.isnan(value) else value for key, value in estimate._asdict().items()}
