"""vLLM's Transformers backend, which serves Llama and Qwen2 from 0.35 on. The CPU build must be asked for it."""

import pytest
from vllm_support import (
    LONG_PROMPT,
    ON_CPU,
    Colocated,
    SamplerContract,
    draw,
    shake,
    started,
    text_model,
)

from rlreason import LoRA

pytest.importorskip("vllm")
pytestmark = pytest.mark.vllm
BACKEND = ON_CPU | {"model_impl": "transformers"}


def served_by(sampler):
    return sampler._engine.apply_model(lambda model: type(model).__name__)


class TestTiedLlama(SamplerContract):
    @pytest.fixture(scope="class")
    @staticmethod
    def sampler(tiny):
        with started(Colocated(BACKEND), text_model(tiny)) as sampler:
            assert served_by(sampler) == ["TransformersForCausalLM"]
            yield sampler


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-4), ({"lora": LoRA(6)}, 1e-4), ({"lora": LoRA(8), "quantization": "nf4"}, 0.1)],
    ids=["whole", "lora", "qlora"],
)
def test_qwen2_follows_each_sync(tiny, options, tolerance):
    """Unlike Llama, it has biases in its attention and an output layer of its own."""
    with started(Colocated(BACKEND), tiny("qwen2", head_dim=32), **options) as sampler:
        assert served_by(sampler) == ["TransformersForCausalLM"]
        draw(sampler, [LONG_PROMPT])
        for _ in range(2):
            shake(sampler.policy, 0.05)
            draw(sampler, [LONG_PROMPT], changed=False)
            draw(sampler, [LONG_PROMPT])
        assert max(sampler.gaps[::2]) < tolerance
        assert min(sampler.gaps[1::2]) > 0.3
