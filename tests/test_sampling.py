import shutil

import pytest
import torch
from scipy import stats
from support import PROMPTS, Scripted, fit, plain_model, plain_scores, write_rows
from tiny_models import BOS, EOS, TEMPLATE, TURN
from transformers import AutoConfig

from rlreason import PolicyLoss, RLReasonError
from rlreason.errors import SamplerError
from rlreason.policy.encoder import PromptEncoder
from rlreason.policy.model import Policy
from rlreason.policy.source import ModelSource
from rlreason.problem import Problem
from rlreason.sampling import BuiltinSampler, SamplingSettings
from rlreason.sampling.draw import completion_seeds, draw

MEDDLING = (("do_sample", True), ("top_k", 1), ("repetition_penalty", 5.0), ("temperature", 0.1), ("min_new_tokens", 5))


def sample(folder, prompts, settings, batch_size=128, **options):
    policy = Policy(PromptEncoder(ModelSource(folder)), torch.device("cpu"), **options)
    sampler = BuiltinSampler(batch_size)
    sampler.start(policy, None)
    encoded = [policy.encoder.encode(Problem(prompt)) for prompt in prompts]
    seeds = [completion_seeds(index, count=settings.count) for index in range(len(prompts))]
    with sampler.serving(True):
        return [prompt.token_ids for prompt in encoded], sampler.sample(encoded, seeds, settings)


def fits(tokens, probabilities):
    """Pearson's test, with the rare tokens pooled."""
    counts = torch.bincount(torch.as_tensor(tokens), minlength=len(probabilities)).double()
    expected = probabilities.double() / probabilities.double().sum() * len(tokens)
    rare = expected < 10
    pooled = [torch.cat([values[~rare], values[rare].sum()[None] + 1e-9]) for values in (counts, expected)]
    return stats.chisquare(*pooled).pvalue > 1e-3


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_frequencies_match_the_softmax_whatever_the_models_generation_config(tiny, fast_path, temperature):
    folder = tiny(generation=MEDDLING)
    (prompt,), (samples,) = sample(folder, ["1+1?"], SamplingSettings(4000, 1, temperature), 1000, fast_path=fast_path)
    logits = plain_model(folder)(torch.tensor([prompt])).logits[0, -1].detach()
    tokens = [s.token_ids[0] for s in samples]
    assert fits(tokens, (logits / temperature).softmax(0))
    assert not fits(tokens, (logits / temperature / 1.25).softmax(0))


def test_a_completions_tokens_have_independent_noise():
    logits, seeds = torch.linspace(0, 2, 7).expand(20000, 7), torch.tensor(completion_seeds(0, count=20000))
    first, second = (draw(logits, seeds, position, SamplingSettings(1, 2))[0] for position in (0, 1))
    assert fits(first * 7 + second, torch.outer(logits[0].softmax(0), logits[0].softmax(0)).flatten())


@pytest.mark.parametrize(("limits", "kept"), [({"top_k": 2}, [0, 5, 0, 3]), ({"top_p": 0.9}, [0, 5, 1.5, 3])])
def test_validation_can_cut_off_the_tail(limits, kept):
    logits, seeds = (
        torch.tensor([0.05, 0.5, 0.15, 0.3]).log().expand(5000, 4),
        torch.tensor(completion_seeds(0, count=5000)),
    )
    assert fits(draw(logits, seeds, 0, SamplingSettings(1, 1, **limits))[0], torch.tensor(kept))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt2", "soft_capped", "gemma", "mamba"])
def test_samples_do_not_depend_on_batch_or_path_and_carry_the_plain_logprobs(tiny, kind):
    folder, settings = tiny(kind, stop_tokens=2), SamplingSettings(3, 12 if kind == "mamba" else 70, 0.9)
    prompts, groups = sample(folder, PROMPTS[:3], settings)
    tokens = [[s.token_ids for s in group] for group in groups]
    for options in ({"batch_size": 2}, {"fast_path": False}):
        assert [[s.token_ids for s in g] for g in sample(folder, PROMPTS[:3], settings, **options)[1]] == tokens
    model = plain_model(folder)
    for prompt, group in zip(prompts, groups, strict=True):
        for s in group:
            torch.testing.assert_close(
                torch.tensor(s.logprobs), plain_scores(model, prompt, s.token_ids, 0.9)[0], atol=2e-5, rtol=0
            )


def test_a_long_completion_outgrows_the_cache_unharmed(tiny):
    folder = tiny(stop_tokens=0)
    (prompt,), (group,) = sample(folder, ["Go"], SamplingSettings(12, 150))
    assert min(len(s.token_ids) for s in group) < 64 < 128 < max(len(s.token_ids) for s in group)
    for s in group:
        torch.testing.assert_close(
            torch.tensor(s.logprobs), plain_scores(plain_model(folder), prompt, s.token_ids)[0], atol=2e-5, rtol=0
        )


def test_greedy_output_with_checkpointing_equals_plain_generation(tiny):
    (prompt,), ((greedy,),) = sample(tiny(), ["1+1?"], SamplingSettings(1, 20, 0), activation_checkpointing=True)
    assert (
        prompt + greedy.token_ids == plain_model(tiny()).generate(torch.tensor([prompt]), max_new_tokens=20)[0].tolist()
    )


@pytest.mark.parametrize("fast_path", [True, False])
def test_every_stop_token_of_the_tokenizer_and_the_generation_config_ends_a_completion(tiny, tmp_path, fast_path):
    """No two places name the same token, so leaving out any of them shows."""
    folder = str(shutil.copytree(tiny(generation=(("eos_token_id", (TURN, 40)),)), tmp_path / "model"))
    AutoConfig.from_pretrained(folder, eos_token_id=41).save_pretrained(folder)
    stops = [EOS, TURN, 40, 41]
    samples = sample(folder, ["Go"], SamplingSettings(400, 10), fast_path=fast_path)[1][0]
    assert {s.token_ids[-1] for s in samples if not s.truncated} == set(stops)
    assert {len(s.token_ids) for s in samples if s.truncated} == {10}
    assert {s.truncated for s in samples if s.token_ids[9:] and s.token_ids[9] in stops} == {False}  # just in time
    assert not any(set(stops) & set(s.token_ids[:-1]) for s in samples)
    assert PromptEncoder(ModelSource(folder), stop_tokens=["0"]).stop_ids == sorted([*stops, 5])


@pytest.mark.parametrize("prompt", ["Hi", "<bos>Hi", [{"role": "user", "content": "Hi"}]])
@pytest.mark.parametrize("template", [TEMPLATE, None])
def test_a_prompt_starts_with_exactly_one_bos(tiny, prompt, template):
    first, second, *_ = PromptEncoder(ModelSource(tiny(template=template))).encode(Problem(prompt)).token_ids
    assert first == BOS != second


def test_a_stop_token_that_is_also_padding_is_trained_and_stays_visible_in_the_prompt(tiny, tmp_path):
    sampler = Scripted([[EOS], [7, EOS]])
    run = fit(
        tiny(), tmp_path, sampler=sampler, group_size=2, data={"system_prompt": "Be brief", "prompts_per_step": 1}
    )
    assert run.rollouts[0].groups[0].prompt.token_ids.count(EOS) == 2
    model, group = plain_model(tiny()), run.rollouts[0].groups[0]
    sums = torch.stack([plain_scores(model, group.prompt.token_ids, s.token_ids)[0].sum() for s in group.samples])
    (-(run.rollouts[0].advantages[0] * sums).sum() / 3).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.testing.assert_close(run.gradients[0]["model.norm.weight"], model.model.norm.weight.grad)


def test_sampled_ids_reach_the_loss_although_their_text_has_another_spelling(tiny, tmp_path):
    one, two, twelve = 6, 7, 102
    run = fit(tiny(), tmp_path, sampler=Scripted([[one, two, EOS], [twelve, EOS], [8, EOS]]), group_size=3)
    rollout = run.rollouts[0]
    assert rollout.groups[0].texts == ["12", "12", "3"]
    assert rollout.lengths[0].tolist() == [3, 2, 2]
    assert rollout.metrics["sampler/logprob_gap"] < 1e-5


def test_the_sampler_the_policy_and_the_reference_share_one_temperature(tiny, tmp_path):
    metrics = fit(tiny(), tmp_path, temperature=0.6, loss=PolicyLoss(kl_weight=1)).rollouts[0].metrics
    assert metrics["sampler/logprob_gap"] < 1e-5
    assert metrics["kl"] == 0


def test_a_sampler_with_other_weights_stops_the_run(tiny, tmp_path):
    with pytest.raises(SamplerError, match=r"differ from the trainer's by 0\.3 a token .* stale or wrong weights"):
        fit(tiny(), tmp_path, sampler=Scripted([[7, 0], [8, 0]], error=0.3), group_size=2)


def test_places_steps_and_seeds_all_draw_differently_and_a_seed_repeats(tiny, tmp_path):
    data = {"train": write_rows(tmp_path / "one.jsonl", [{"prompt": "Go"}]), "prompts_per_step": 2}
    first, again, other = (
        fit(tiny(), tmp_path, steps=2, seed=seed, data=data, learning_rate=0).tokens for seed in (1, 1, 2)
    )
    assert first == again
    assert len({str(group) for step in first + other for group in step}) == 8


@pytest.mark.parametrize("think", [True, False])
def test_the_format_reward_knows_that_the_template_opened_the_thinking_tag(tiny, tmp_path, think):
    """The tags in the system prompt and in the question open and close nothing."""
    folder = tiny(template=TEMPLATE.replace("a:{% endif", "a:<think>\n{% endif"), stop_tokens=0)
    encode = PromptEncoder(ModelSource(folder)).tokenizer.encode
    texts = [r"hm</think>\boxed{2}", r"\boxed{2}", r"<think>hm</think>\boxed{2}"]
    completions = [[*encode(text, add_special_tokens=False), EOS] for text in texts]
    rewards = [{"function": "format", "options": {"think": think}}, "correct"]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "1+1? Do <think> first.", "answer": "2"}])
    data = {"train": rows, "system_prompt": "Reason in <think> and </think>.", "prompts_per_step": 1}
    options = {"sampler": Scripted(completions), "group_size": 3, "max_new_tokens": 30}
    run = fit(folder, tmp_path, rewards=rewards, data=data, **options)
    assert run.rollouts[0].rewards.values[0].T.tolist() == [[1, 0, 0], [1, 0, 1]]


def test_an_overlong_prompt_near_the_end_is_found_before_the_model_loads(tiny, tmp_path):
    rows = write_rows(tmp_path / "long.jsonl", [{"prompt": "Go"}] * 40 + [{"prompt": "x" * 2040}])
    with pytest.raises(RLReasonError, match=r"long.jsonl, line 41 has 2046 tokens, more than the 2036"):
        fit(tiny(), tmp_path, data={"train": rows})
    with pytest.warns(UserWarning, match="Dropped 1 of 41"):
        fit(tiny(), tmp_path, data={"train": rows, "overlong": "drop"})
