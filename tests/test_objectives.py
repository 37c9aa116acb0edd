"""The objectives, and the seam that they and a user's own go through."""

import math
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from objective_scenarios import cases, outcome, own_weights
from pretend_runs import assert_same_training, on_cpu, pretended
from safetensors.torch import load_file
from support import Scripted, assert_same, coin, digits, fit, plain_model, plain_scores, read_metrics, write_rows
from transformers import AutoTokenizer

from rlreason import LoRA, PolicyLoss, RLReasonError
from rlreason.callbacks import DMPO, GRPO, Checkpoints, FinalModel, GradientNoise
from rlreason.cli import main
from rlreason.learn.criterion import Criterion
from rlreason.memory.check import plan_of
from rlreason.memory.estimate import while_training
from rlreason.objectives import CISPO, DPPO, GPG, SAPO, ClipCov, Distillation, FlowRL, KLCov, Objective, TokenScores
from rlreason.policy.encoder import PromptEncoder
from rlreason.policy.fast.passes import Branches, prompt_states
from rlreason.policy.model import Policy
from rlreason.policy.shape import model_shape
from rlreason.policy.source import ModelSource
from rlreason.runtime.checkpoint import read_checkpoint

# Two completions, of two tokens and of one, with the ratios 1.5, 0.5 and 0.5.
MASK = torch.tensor([[True, True], [True, False]])
CURRENT, OLD = [[0.75, 0.1], [0.3, 1]], [[0.5, 0.2], [0.6, 1]]
ADVANTAGES = torch.tensor([2.0, -1.0])


def logs(probabilities):
    return torch.tensor(probabilities).log()


def losses_and_slopes(objective, loss=None, **more):
    """For the three tokens: the loss, and the gradient of their sum by each log-probability."""
    current = logs(CURRENT).requires_grad_()
    scores = replace(TokenScores(MASK, current, None, logs(OLD), logs(OLD), None), **more)
    losses, _ = Criterion(objective, loss or PolicyLoss()).per_token(scores, ADVANTAGES)
    assert not losses[~MASK].any()
    return losses[MASK].tolist() + torch.autograd.grad(losses.sum(), current)[0][MASK].tolist()


def chosen(*flags):
    return torch.tensor([*flags, 0]).bool().view(2, 2)


LITERAL = {
    "gpg": (GPG(), {}, [0.575364, 4.605170, -1.203973, -2, -2, 1]),
    "cispo": (CISPO(cap=1.25), {}, [0.719205, 2.302585, -0.601986, -2.5, -1, 0.5]),
    "sapo": (SAPO(1, 2), {}, [-4.979675, -3.020325, 0.537883, -2.820045, -0.940015, 0.393224]),
    "dppo": (DPPO(max_shift=0.2), {}, [0, 2.302585, 0, 0, -1, 0]),
    "dppo, wider": (DPPO(max_shift=0.27, cap=1.25), {}, [0.719205, 2.302585, 0, -2.5, -1, 0]),
    "clip_cov": (ClipCov(), {"prepared": {"dropped": chosen(0, 0, 1)}}, [-2.4, -1, 0, 0, -1, 0]),
    "kl_cov": (KLCov(weight=0.1), {"prepared": {"held": chosen(1, 0, 1)}}, [-2.959453, -1, 0.569315, -2.9, -1, 0.4]),
    # The tokens' advantages are 1 + log(1/4), 1 + log(4) and -0.5.
    "distillation": (
        Distillation("teacher", weight=2, reward_weight=0.5),
        {"teacher": logs([[0.25, 0.4], [0.6, 1]])},
        [0.579442, -1.193147, 0.4, 0.579442, -1.193147, 0],
    ),
}


@pytest.mark.parametrize("name", LITERAL)
def test_losses_and_gradients_have_their_literal_values(name):
    objective, more, expected = LITERAL[name]
    assert losses_and_slopes(objective, **more) == pytest.approx(expected, abs=1e-5)
    corrected = [value * weight for value, weight in zip(expected, [2, 0.5, 1] * 2, strict=True)]
    stale = logs([[0.1, 0.4], [0.6, 1]])
    assert losses_and_slopes(objective, sampler=stale, **more) == pytest.approx(corrected, abs=1e-5)


def test_flowrl_has_its_literal_values():
    """The residuals are 1 + log(3) / 2 - 1 and 2 + 0 + 0.5, and the weights 1, capped from 7.5, and 0.5."""
    objective = FlowRL(beta=0.5, cap=1)
    objective.network = lambda state: state
    more = {"reference": logs([[0.25, 0.1], [0.3, 1]]), "prompt_state": torch.tensor([[1.0], [2.0]])}
    found = losses_and_slopes(objective, old=logs([[0.05, 0.2], [0.6, 1]]), **more)
    assert found == pytest.approx([0.301737, 0.301737, 3.125, 1.098612, 1.098612, 2.5], abs=1e-5)


def test_the_kl_and_entropy_terms_join_another_objective():
    loss = PolicyLoss(kl_weight=2, kl_estimator="k2", entropy_weight=0.5)
    found = losses_and_slopes(GPG(), loss, reference=logs(CURRENT) - 1, entropy=MASK * 4.0)
    assert found == pytest.approx([0.575364 - 1, 4.605170 - 1, -1.203973 - 1, 0, 0, 3], abs=1e-5)


def step_scores(seed=0, **more):
    """With the advantages 2 and -2 and no padding, the covariances are 4, 2, -2, 0 and -2, -2, 6, 2."""
    logprobs = torch.tensor([[-1.0, -2, -4, -3], [-2, -2, -6, -4]])
    scores = {"mask": torch.ones(2, 4).bool(), "sampler": logprobs, "is_on_policy": True}
    scores |= {"current": logprobs, "sampler": None, "is_on_policy": False} if more else {}
    return SimpleNamespace(
        settings=PolicyLoss(), **scores, **more, generator=torch.Generator().manual_seed(seed)
    ), torch.tensor([2.0, -2])


def test_the_covariance_methods_choose_the_literal_tokens():
    assert KLCov(share=0.25).prepare(*step_scores())["held"].nonzero().tolist() == [[0, 0], [1, 2]]
    assert KLCov().prepare(*step_scores())["held"].nonzero().tolist() == [[1, 2]]
    assert ClipCov(share=1).prepare(*step_scores())["dropped"].nonzero().tolist() == [[0, 0], [0, 1], [1, 3]]
    assert not ClipCov(low=7, high=8).prepare(*step_scores())["dropped"].any()
    draws = {str(ClipCov().prepare(*step_scores(seed))["dropped"].nonzero().tolist()) for seed in range(30)}
    assert draws == {"[[0, 0]]", "[[0, 1]]", "[[1, 3]]"}
    first_is_clipped = step_scores(old=torch.tensor([[-2.0, -2, -4, -3], [-2, -2, -6, -4]]))
    assert ClipCov(share=1).prepare(*first_is_clipped)["dropped"].nonzero().tolist() == [[0, 1], [1, 3]]


@pytest.fixture(scope="module")
def teacher(tiny):
    return tiny("qwen3", seed=1)


@pytest.mark.parametrize("name", cases("teacher"))
def test_the_gradient_does_not_depend_on_the_micro_batches(tiny, teacher, tmp_path, name):
    whole, cut = (outcome(fit(tiny(), tmp_path, micro_batch_tokens=n, **cases(teacher)[name])) for n in (2048, 45))
    for actual, expected in zip(cut["gradients"], whole["gradients"], strict=True):
        assert_same(actual, expected)
    assert_same(cut["weights"], whole["weights"])
    (metrics,) = whole["metrics"]
    assert cut["metrics"] == [pytest.approx(metrics, rel=1e-4, abs=1e-5)]
    assert all(value for key, value in metrics.items() if key == "clip_share" or key.startswith("objective/"))


@pytest.mark.parametrize("objective", [GPG, CISPO, SAPO, DPPO, ClipCov, KLCov, FlowRL])
def test_an_objective_raises_the_reward(tiny, tmp_path, objective):
    options = {"rewards": [digits], "group_size": 8, "max_new_tokens": 4, "learning_rate": 5e-3, "steps": 8}
    run = fit(tiny(), tmp_path, GRPO(), objective=objective(), passes_per_rollout=2, **options)
    rewards = [rollout.rewards.total.mean().item() for rollout in run.rollouts]
    assert fmean(rewards[-2:]) > rewards[0] + 0.25


def test_distillation_raises_a_reward_that_it_never_sees_and_saves_no_teacher(tiny, tmp_path):
    options = {"rewards": [digits], "group_size": 8, "max_new_tokens": 4, "learning_rate": 5e-3}
    fit(tiny("qwen3"), tmp_path / "teacher", GRPO(), steps=12, callbacks=[FinalModel()], **options)
    options["rewards"] = [{"function": digits, "weight": 0}, lambda completions: [0.0] * len(completions)]
    objective = Distillation(str(tmp_path / "teacher/model"))
    run = fit(tiny(), tmp_path, GRPO(), objective=objective, steps=14, callbacks=[Checkpoints()], **options)
    rewards = [rollout.rewards.values[..., 0].mean().item() for rollout in run.rollouts]
    assert not any(rollout.advantages.any() for rollout in run.rollouts)
    assert fmean(rewards[-2:]) > rewards[0] + 0.25
    assert not any(weight.requires_grad for weight in run.module.teacher.parameters())
    assert read_checkpoint(tmp_path / "checkpoints/last.ckpt")["state_dict"].keys() == run.weights.keys()


def completions(rollout):
    for group, advantages in zip(rollout.groups, rollout.advantages.tolist(), strict=True):
        for sample, advantage in zip(group.samples, advantages, strict=True):
            yield group.prompt.token_ids, sample.token_ids, advantage


def gradient_of(loss, model):
    return dict(zip(dict(model.named_parameters()), torch.autograd.grad(loss, list(model.parameters())), strict=True))


def test_flowrls_gradient_is_a_plain_implementations(tiny, tmp_path):
    objective = FlowRL()
    run = fit(tiny(), tmp_path, GRPO(), objective=objective, rewards=[coin], learning_rate=0, max_grad_norm=None)
    model, losses, log_zs = plain_model(tiny()), [], []
    for prompt, tokens, advantage in completions(run.rollouts[0]):
        states = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states[-1][0]
        log_zs.append(objective.network(states.mean(dim=0))[0])
        mean = plain_scores(model, prompt, tokens)[0].mean()
        losses.append((log_zs[-1] + mean - 15 * advantage - mean.detach()) ** 2)
    assert run.rollouts[0].metrics["objective/log_z"] == pytest.approx(torch.stack(log_zs).mean().item(), abs=1e-5)
    assert_same(run.gradients[0], gradient_of(torch.stack(losses).mean(), model))


def test_distillations_gradient_is_a_plain_implementations(tiny, teacher, tmp_path):
    run = fit(tiny(), tmp_path, objective=Distillation(teacher), temperature=0.8, max_grad_norm=None)
    model, other, losses = plain_model(tiny()), plain_model(teacher), []
    for prompt, tokens, advantage in completions(run.rollouts[0]):
        own, theirs = (plain_scores(each, prompt, tokens, 0.8)[0] for each in (model, other))
        losses.append(-(advantage + theirs - own).detach() * own)
    assert_same(run.gradients[0], gradient_of(torch.cat(losses).mean(), model))


@pytest.mark.parametrize(("kind", "fast"), [("llama", False), ("gpt2", True), ("llama4", True), ("qwen3_5", True)])
def test_a_prompts_state_is_the_mean_of_its_last_hidden_states(tiny, kind, fast):
    policy = Policy(PromptEncoder(ModelSource(tiny(kind))), torch.device("cpu"), fast_path=fast)
    batch, model = [Branches([5, 6, 7], [[8, 9], [10, 11, 12]]), Branches([13, 14], [[15]])], plain_model(tiny(kind))
    with prompt_states(policy.route(), batch) as found:
        policy(batch)
    prompts = [torch.tensor([branches.prompt]) for branches in batch for _ in branches.completions]
    expected = [model(prompt, output_hidden_states=True).hidden_states[-1].mean(dim=1) for prompt in prompts]
    torch.testing.assert_close(found, [torch.cat(expected)], atol=1e-5, rtol=0)


@pytest.mark.parametrize("lora", [None, LoRA(4)])
def test_flowrls_weights_train_resume_and_stay_out_of_the_model(tiny, tmp_path, lora):
    saving = [Checkpoints(every_n_steps=1, keep=None), FinalModel()]
    whole = fit(tiny(), tmp_path, objective=FlowRL(), lora=lora, steps=2, callbacks=saving)
    halfway = tmp_path / "checkpoints/step=000001.ckpt"
    noise = [GradientNoise(every_n_steps=1, rollouts=2)]  # whose trials must leave no gradient behind
    resumed = fit(tiny(), tmp_path, objective=FlowRL(), lora=lora, steps=2, ckpt_path=halfway, callbacks=noise)
    assert_same(outcome(resumed)["weights"], outcome(whole)["weights"], 0)
    earlier = read_checkpoint(halfway)["objective"]["weights"]
    assert len(earlier) == 10
    assert not any(weight.equal(earlier[name]) for name, weight in own_weights(whole).items())

    main(["export", str(tmp_path), str(tmp_path / "exported")])
    written = [
        load_file(f"{folder}/model.safetensors").keys() for folder in (tmp_path / "exported", tmp_path / "model")
    ]
    assert written == [load_file(f"{tiny()}/model.safetensors").keys()] * 2
    assert all(name.startswith("model.") for name, _ in whole.module.policy.trained_weights())  # what vLLM is sent


def test_a_checkpoint_with_another_objectives_weights_is_refused(tiny, tmp_path):
    for folder, objective in {"flowrl": FlowRL(), "gpg": GPG()}.items():
        fit(tiny(), tmp_path / folder, objective=objective, callbacks=[Checkpoints()])
    for folder, objective, message in [
        ("flowrl", None, "weights of the objective FlowRL, which this run's Clipped cannot take"),
        ("flowrl", FlowRL(layers=2), "its options as they were"),
        ("gpg", FlowRL(), "no weights for the objective FlowRL"),
    ]:
        with pytest.raises(RLReasonError, match=message):
            fit(tiny(), tmp_path, objective=objective, steps=2, ckpt_path=tmp_path / folder / "checkpoints/last.ckpt")


class Watching(Objective):
    """Notes what `prepare` sees, and checks that `per_token` gets its own rows of it."""

    needs_reference = needs_entropy = True

    def __init__(self, teacher=None):
        self.teacher, self.steps = teacher, []

    def prepare(self, step, advantages):
        self.steps.append((step.is_on_policy, torch.rand((), generator=step.generator).item()))
        names = ["mask", "current", "entropy", "old", "sampler", "reference", *["teacher"] * bool(self.teacher)]
        return {name: getattr(step, name) for name in names} | {"A": advantages, "n": step.mask.sum()}

    def per_token(self, scores, advantages):
        assert scores.prepared.pop("A").equal(advantages)
        tokens = scores.prepared.pop("n").expand_as(advantages)
        torch.testing.assert_close(scores.prepared, {name: getattr(scores, name) for name in scores.prepared})
        return -advantages[:, None] * scores.current, {"tokens": tokens, "loss": torch.ones_like(scores.old)}


def test_step_wide_scores_are_those_of_the_micro_batches(tiny, teacher, tmp_path):
    options = {"minibatches_per_rollout": 2, "passes_per_rollout": 2, "micro_batch_tokens": 45}
    run = fit(tiny(), tmp_path, objective=Watching(teacher), loss=PolicyLoss(mask_truncated=True), **options)
    (rollout,) = run.rollouts
    assert 0 < rollout.truncated.sum() < 12
    assert [is_on_policy for is_on_policy, _ in run.module.objective.steps] == [True, False, False, False]
    assert rollout.metrics["objective/tokens"] == rollout.lengths[~rollout.truncated].sum() / 2
    assert rollout.metrics["objective/loss"] == 1 != rollout.metrics["loss"]


def test_random_choices_differ_by_seed_step_and_update_and_survive_a_resume(tiny, tmp_path):
    def draws(**options):
        run = fit(tiny(), tmp_path, objective=Watching(), passes_per_rollout=2, **options)
        return [draw for _, draw in run.module.objective.steps]

    whole = draws(steps=2, callbacks=[Checkpoints(every_n_steps=1, keep=None)])
    assert len({*whole, *draws(seed=1)}) == 6
    assert draws(steps=2, ckpt_path=tmp_path / "checkpoints/step=000001.ckpt") == whole[2:]


def test_clip_cov_needs_a_further_pass_only_after_the_weights_have_moved(tiny, tmp_path):
    with_gradient = []

    class Counting(GRPO):
        def on_train_start(self, trainer, module):
            module.policy.register_forward_hook(lambda *_: with_gradient.append(torch.is_grad_enabled()))

    fit(tiny(), tmp_path, Counting(), objective=ClipCov(), passes_per_rollout=2)
    assert with_gradient == [True, False, True]


class Interrupted(Scripted):
    """As in an episode, the tokens below 20 were put there and not drawn."""

    def sample(self, *request):
        def episode(sample):
            drawn = [token >= 20 for token in sample.token_ids]
            return replace(sample, drawn=drawn, logprobs=[p * d for p, d in zip(sample.logprobs, drawn, strict=True)])

        return [list(map(episode, samples)) for samples in super().sample(*request)]


@pytest.mark.parametrize("name", ["gpg", "clip_cov", "flowrl", "distillation", "watching"])
def test_only_the_drawn_tokens_of_an_episode_count(tiny, teacher, tmp_path, name):
    objective = {"gpg": GPG(), "clip_cov": ClipCov(share=1, low=0), "flowrl": FlowRL()}.get(name)
    objective = objective or (Distillation if name == "distillation" else Watching)(teacher)
    sampler = Interrupted([[30, 10, 11, 12, 31], [32, 33, 13, 34], [35, 36], [37, 14, 38, 15, 39, 40, 41]])
    options = {"learning_rate": 0, "max_grad_norm": None, "micro_batch_tokens": 45}
    run = fit(tiny(), tmp_path, GRPO(), objective=objective, sampler=sampler, **options)

    model, other, rows, residuals = plain_model(tiny()), plain_model(teacher), [], []
    for prompt, tokens, advantage in completions(run.rollouts[0]):
        own, theirs = (plain_scores(each, prompt, tokens)[0][torch.tensor(tokens) >= 20] for each in (model, other))
        rows.append(torch.stack([own, theirs, torch.full_like(own, advantage)]))
        if name == "flowrl":
            state = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states[-1][0].mean(dim=0)
            residuals.append(objective.network(state) + (own - own.detach()).mean() - 15 * advantage)
    own, theirs, weights = torch.cat(rows, dim=1)
    if name == "distillation":
        weights = weights + theirs - own
    elif name == "clip_cov":
        weights = weights * ((weights - weights.mean()) * (own - own.mean()) <= 0)
    loss = torch.cat(residuals).square().mean() if residuals else -(weights.detach() * own).mean()
    assert len(own) == 3 * 12
    assert_same(run.gradients[0], gradient_of(loss, model))


@pytest.mark.parametrize("name", ["clip_cov", "flowrl", "distillation"])
def test_statistics_weights_and_teachers_are_on_the_right_device(tiny, teacher, tmp_path, name):
    runs = [run(tiny(), tmp_path, **cases(teacher)[name] | {"data": {}}) for run in (pretended, on_cpu)]
    assert_same_training(*runs)


class Likelier(PolicyLoss):
    def per_token(self, scores, advantages):
        return -scores.current, {}


class LikelierObjective(CISPO):
    def per_token(self, scores, advantages):
        return -scores.current, {"ones": torch.ones_like(scores.old), "twos": 2 + advantages}


class WithLooseWeights(GPG):
    def __init__(self):
        self.baseline = torch.nn.Linear(2, 1)


def test_a_subclass_sees_completions_without_advantage_and_its_figures_are_logged(tiny, tmp_path):
    tied = {"rewards": [lambda completions: [1.0] * len(completions)]}
    run = fit(tiny(), tmp_path, **tied, objective=LikelierObjective(), max_grad_norm=None)
    model = plain_model(tiny())
    pairs = [(group.prompt, sample) for group in run.rollouts[0].groups for sample in group.samples]
    logprobs = [plain_scores(model, prompt.token_ids, sample.token_ids)[0] for prompt, sample in pairs]
    torch.cat(logprobs).mean().neg().backward()
    assert_same(run.gradients[0], {name: weight.grad for name, weight in model.named_parameters()})
    assert (run.rollouts[0].metrics["objective/ones"], run.rollouts[0].metrics["objective/twos"]) == (1, 2)


def test_a_loss_defined_on_the_settings_is_refused():
    with pytest.raises(RLReasonError, match=r"Likelier.per_token would never be called.* subclass of Objective"):
        Likelier()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": GPG(), "loss": PolicyLoss(clip_high=0.28)}, "clip_high sets PPO's clip.* back to 0.2"),
        ({"objective": SAPO(), "loss": PolicyLoss(dual_clip=3)}, "dual_clip sets PPO's clip.* back to null"),
        ({"objective": FlowRL(), "loss": PolicyLoss(aggregation="constant")}, "Set it to sequence_mean"),
        ({"objective": FlowRL(), "loss": PolicyLoss(importance_cap=3)}, "fixes model.loss.importance_cap"),
        ({"objective": GPG(), "advantage": DMPO(policy_loss=False)}, "GPG would do nothing"),
        ({"objective": Distillation("any"), "loss": PolicyLoss(ratio="sequence")}, "fixes model.loss.ratio"),
        ({"objective": WithLooseWeights()}, "WithLooseWeights holds weights that would neither train nor be saved"),
        ({"objective": "flowrl"}, "In Python, objective takes rlreason's Objective"),
        ({"objective": Distillation("/no/such/folder")}, "teacher cannot be used. Cannot load"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_loading(tiny, tmp_path, monkeypatch, options, message):
    monkeypatch.delattr("rlreason.policy.model.load_base")
    with pytest.raises(RLReasonError, match=message):
        fit(tiny(), tmp_path, **options)


def test_a_teacher_must_read_all_that_the_model_writes(tiny, tmp_path, monkeypatch):
    monkeypatch.delattr("rlreason.policy.model.load_base")
    student = tiny(seed=7)
    with pytest.raises(RLReasonError, match="can draw 128 tokens, and its teacher reads only 103"):
        fit(tiny(vocab_size=128), tmp_path, objective=Distillation(tiny()))
    with pytest.raises(RLReasonError, match="context is 10 tokens"):
        fit(student, tmp_path, objective=Distillation(tiny(max_position_embeddings=10)))
    plain_model(student).save_pretrained(tmp_path / "other")
    words = AutoTokenizer.from_pretrained(student)
    words.add_tokens(["<think>"])
    words.save_pretrained(tmp_path / "other")
    with pytest.raises(RLReasonError, match=r"lacks or renumbers 1 of the model's tokens, such as \['<think>'\]"):
        fit(str(tmp_path / "other"), tmp_path, objective=Distillation(tiny()))


def test_a_ratio_objective_warns_that_one_update_makes_it_the_default_and_it_does(tiny, tmp_path):
    expected = fit(tiny(), tmp_path).gradients[0]
    for objective in (CISPO(), SAPO(), DPPO(), KLCov()):
        with pytest.warns(UserWarning, match="With one update a rollout"):
            assert_same(fit(tiny(), tmp_path, objective=objective).gradients[0], expected)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda current: current, "a tensor of losses and a dictionary"),
        (lambda current: (current.mean(), {}), r"\[N, T\] or \[N, 1\] losses, not \[\]"),
        (lambda current: (current.sum(dim=1), {}), r"losses, not \[2\]"),
        (lambda current: (current.detach(), {}), "have no gradient"),
        (lambda current: (current, {"mean": current.mean()}), "The figure 'mean'"),
    ],
)
def test_a_wrong_result_is_explained(returned, message):
    class Wrong(Objective):
        def per_token(self, scores, advantages):
            return returned(scores.current)

    with pytest.raises(RLReasonError, match=message):
        losses_and_slopes(Wrong())


@pytest.mark.parametrize(
    ("objective", "option"),
    [
        (CISPO, "cap"),
        (SAPO, "tau_negative"),
        (DPPO, "max_shift"),
        (ClipCov, "share"),
        (KLCov, "weight"),
        (FlowRL, "beta"),
    ],
)
def test_options_out_of_range_are_refused(objective, option):
    for value in (-1, math.nan):
        with pytest.raises(RLReasonError, match="must be"):
            objective(**{option: value})


def test_the_estimate_counts_the_teacher_and_the_objectives_weights(tiny, teacher, tmp_path):
    objective = FlowRL()
    objective.teacher = teacher
    run = fit(tiny(), tmp_path, objective=objective, trainer={"precision": "bf16-mixed"})
    module, trainer = run.module, run.trainer
    parts = while_training(plan_of(module, trainer, trainer.datamodule, model_shape(module.source), 0, True, True))
    assert parts["the teacher"] == sum(weight.nbytes for weight in module.teacher.parameters())
    assert parts["the objective's weights"] == 4 * sum(weight.nbytes for weight in own_weights(run).values())


def test_the_command_line_takes_a_users_class_and_resumes_from_its_saved_settings(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "from rlreason.objectives import Objective\n"
        "class Scaled(Objective):\n"
        "    def __init__(self, scale=1.0):\n"
        "        self.scale = scale\n"
        "    def per_token(self, scores, advantages):\n"
        "        return -scores.current, {'scale': self.scale * scores.mask}\n"
    )
    small = [f"--model.name={tiny()}", "--model.max_new_tokens=4", f"--data.train={write_rows('rows.jsonl')}"]
    small += ["--model.rewards=[length]", "--data.prompts_per_step=2", "--trainer.accelerator=cpu"]
    main(["fit", *small, "--model.objective=mine.py:Scaled", "--model.objective.scale=3", "--trainer.max_steps=1"])
    main(["fit", "--config=runs/default/config.yaml", "--ckpt_path=last", "--trainer.max_steps=2"])
    assert [row["objective/scale"] for row in read_metrics("runs/default")] == [3, 3]
