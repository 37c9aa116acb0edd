"""A completion ends with the token that completes a stop string, whichever sampler draws it."""

import random

import pytest
import torch
from stop_support import WORDS, plain_end
from support import Scripted, assert_same, fit
from tiny_models import BOS, EOS
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

from rlreason import PolicyLoss, RLReasonError
from rlreason.policy.encoder import PromptEncoder
from rlreason.policy.model import Policy
from rlreason.policy.source import ModelSource
from rlreason.problem import Problem
from rlreason.rollout import Sample
from rlreason.sampling import BuiltinSampler, SamplingSettings

PIECES = ["</answer>", ">\n", "<", "/", "answer", " the", " ", "\n", "\n\n", "é", "終", "😀", "x."]


def ids(text):
    return WORDS.encode(text, add_special_tokens=False)


def trained_tokenizer(kind):
    """With the two usual ways to spell spaces and rare characters."""
    if kind == "byte level":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(vocab_size=275, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
        backend.train_from_iterator(["".join(random.Random(0).choices(PIECES, k=200))], trainer)
    else:
        tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁aq<>/thex.", "▁t", "he", "▁the", "</", "x."]
        merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("<", "/"), ("x", ".")]
        backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges, byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>")


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
def test_the_end_is_where_decoding_every_prefix_finds_it(tmp_path, kind):
    words, draws = trained_tokenizer(kind), random.Random(0)
    words.save_pretrained(tmp_path)
    AutoConfig.for_model("llama").save_pretrained(tmp_path)
    for strings in (["</answer>"], ["\n"], ["\n\n", "x"], [" the"], ["終😀"], ["😀\n", "é "], ["r>\n<"]):
        encoder, ends = PromptEncoder(ModelSource(str(tmp_path)), stop_strings=strings), []
        for _ in range(40):
            tokens = words.encode("".join(draws.choices([*PIECES, "<pad>"], k=30)), add_special_tokens=False)
            ends.append(plain_end(words, tokens, strings))
            cut = encoder.cut(Sample(tokens, [0.0] * len(tokens), truncated=True))
            assert (cut.token_ids, cut.truncated) == (tokens[: ends[-1]], ends[-1] is None)
        assert any(ends)


def test_a_check_decodes_no_more_for_a_long_completion(tiny, monkeypatch):
    encoder, sizes = PromptEncoder(ModelSource(tiny()), stop_strings=["</a>"]), []
    decode = encoder.tokenizer.decode
    monkeypatch.setattr(
        encoder.tokenizer, "decode", lambda tokens, **o: sizes.append(len(tokens)) or decode(tokens, **o)
    )
    long = ids("a>" * 5000)
    assert (encoder.ends(long), encoder.ends(long + ids("</a>"))) == (False, True)
    assert max(sizes) <= 8


def test_a_sampler_that_knows_no_stop_strings_is_cut_and_the_last_token_is_trained(tiny, tmp_path):
    """The string `=1` ends inside the token `12`, and a hidden token stands in the middle of the last `</a>`."""
    kept = [ids("x</a>"), ids("=12"), ids("abcdefgh</a>"), [*ids("</"), BOS, *ids("a>")], [*ids("a>"), EOS], ids("ab")]
    drawn = [[*kept[0], *ids("more"), EOS], kept[1] + ids("</a>"), kept[2], kept[3] + ids("z"), *kept[4:]]
    options = {"group_size": 6, "loss": PolicyLoss(mask_truncated=True), "data": {"prompts_per_step": 1}}
    run = fit(tiny(), tmp_path, sampler=Scripted(drawn), stop_strings=["</a>", "=1"], **options)
    (group,) = run.rollouts[0].groups
    assert run.tokens == [[kept]]
    assert group.texts == ["x</a>", "=12", "abcdefgh</a>", "</a>", "a>", "ab"]
    assert [sample.truncated for sample in group.samples] == [False] * 5 + [True]

    class Ended(Scripted):
        def sample(self, *request):
            (samples,) = super().sample(*request)
            return [[Sample(s.token_ids, s.logprobs, s.token_ids == kept[-1]) for s in samples]]

    rewards = [lambda completions, **_: run.rollouts[0].rewards.total[0].tolist()]
    assert_same(run.gradients[0], fit(tiny(), tmp_path, sampler=Ended(kept), rewards=rewards, **options).gradients[0])


def test_a_special_token_can_be_a_stop_string_but_the_models_own_stop_stays_unseen(tiny):
    encoder = PromptEncoder(ModelSource(tiny()), stop_strings=["<turn>", "<eos>"])
    samples = [Sample(ids(text), [0.0] * 3, truncated=False) for text in ("a<turn>b<eos>", "ab<eos>")]
    assert [encoder.decode(encoder.cut(sample)) for sample in samples] == ["a<turn>", "ab"]


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_built_in_sampler_stops_early_with_the_same_tokens(tiny, fast_path):
    def draw(strings):
        policy = Policy(
            PromptEncoder(ModelSource(tiny(stop_tokens=0)), stop_strings=strings),
            torch.device("cpu"),
            fast_path=fast_path,
        )
        sampler, calls = BuiltinSampler(batch_size=5), []
        sampler.start(policy, None)
        policy.model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
        with sampler.serving(True):
            (samples,) = sampler.sample([policy.encoder.encode(Problem("Go"))], [range(8)], SamplingSettings(8, 60))
        return samples, len(calls)

    whole, all_calls = draw([])
    strings = [WORDS.decode(sample.token_ids[2:5], skip_special_tokens=True) or "?" for sample in whole]
    stopped, calls = draw(strings)
    for sample, original in zip(stopped, whole, strict=True):
        end = plain_end(WORDS, original.token_ids, strings)
        assert (sample.token_ids, sample.truncated) == (original.token_ids[:end], False)
        assert sample.logprobs == pytest.approx(original.logprobs[:end], abs=1e-5)
    assert calls < all_calls / 5


def test_vllm_gets_only_the_strings_that_it_cannot_find_in_a_hidden_token(tiny):
    encoder = PromptEncoder(ModelSource(tiny()), stop_strings=["</answer>", "os", "> ", "x<", "\n\n"])
    assert encoder.stop_strings.safe_in_raw_text == ["</answer>", "\n\n"]


@pytest.mark.parametrize("strings", ["</answer>", [""], [3]])
def test_stop_strings_that_cannot_work_are_refused(tiny, tmp_path, strings):
    with pytest.raises(RLReasonError, match=r"model\.stop_strings is .* Give a list of texts"):
        fit(tiny(), tmp_path, stop_strings=strings)
