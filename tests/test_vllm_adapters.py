"""Mixtures of experts, rsLoRA and hub models with a real engine."""

import pytest
from adapter_models import family
from hub_cache import offline_cache, publish
from support import fit
from vllm_support import ON_CPU, Colocated, draw, shake, started, text_model

from rlreason import LoRA, RLReasonError
from rlreason.policy import model as policy_model

pytest.importorskip("vllm")
pytestmark = pytest.mark.vllm
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def gap_after_two_syncs(sampler):
    for _ in range(2):
        shake(sampler.policy)
        draw(sampler, ["What is 2 + 3, then?"])
    return max(sampler.gaps)


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4", "glm4_moe"])
def test_all_weights_of_a_mixture_reach_the_engine(tiny, name):
    """Their files hold the experts apart, fused, and beside a router's bias that is no parameter."""
    with started(Colocated(), family(tiny, name)) as sampler:
        for buffer_name, buffer in sampler.policy.model.named_buffers():
            if buffer_name.endswith("correction_bias"):
                buffer[0] = 1
        assert gap_after_two_syncs(sampler) < 1e-4


def test_an_adapter_of_a_mixtures_attention_reaches_the_engine(tiny):
    engine = Colocated(ON_CPU | {"lora_target_modules": ATTENTION})  # the CPU build cannot wrap experts
    with started(engine, family(tiny, "qwen3_moe"), lora=LoRA(8, target_modules=ATTENTION)) as sampler:
        assert gap_after_two_syncs(sampler) < 1e-4


def test_rslora_is_scaled_alike_in_the_engine(tiny):
    with started(Colocated(), text_model(tiny), lora=LoRA(8, rslora=True)) as sampler:
        assert gap_after_two_syncs(sampler) < 1e-4


def test_qlora_starts_offline_from_a_cached_revision(tiny, tmp_path, monkeypatch):
    cache = offline_cache(monkeypatch, tmp_path)
    publish(cache, "acme/tiny", "main", tiny(seed=1, head_dim=32))
    publish(cache, "acme/tiny", "v2", text_model(tiny))
    with started(Colocated(), "acme/tiny", revision="v2", lora=LoRA(8), quantization="nf4") as sampler:
        assert gap_after_two_syncs(sampler) < 0.1


@pytest.mark.parametrize(
    ("name", "lora", "reason"),
    [("qwen3_moe", LoRA(), "adapter of experts"), ("mistral", LoRA(dora=True), "DoRA"), ("gpt_oss", None, "gpt-oss")],
)
def test_what_cannot_be_synced_is_refused_before_loading(tiny, tmp_path, monkeypatch, name, lora, reason):
    monkeypatch.setattr(policy_model, "load_base", lambda *_: pytest.fail("the weights were loaded"))
    with pytest.raises(RLReasonError, match=f"needs model.sampler builtin, because .*{reason}"):
        fit(family(tiny, name), tmp_path, lora=lora, sampler=Colocated())
