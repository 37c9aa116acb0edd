import warnings

import pytest
import torch
from vllm_support import ON_CPU, Colocated, Remote, Server, draw, started, text_model

pytest.importorskip("vllm")
pytestmark = pytest.mark.vllm
OPTIONS = {"precision": "bf16-mixed", "float32_head": True}


def test_the_engine_keeps_its_logits_in_float32(tiny):
    with started(Colocated(), text_model(tiny), **OPTIONS) as sampler:
        assert sampler._engine.model_config.dtype == torch.bfloat16
        assert sampler._engine.apply_model(lambda model: model.logits_processor.head_dtype) == [torch.float32]
        draw(sampler, ["Go"])
        assert sampler.gaps[-1] < 0.1


@pytest.mark.parametrize("overrides", ["{}", '{"head_dtype": "float32"}'], ids=["without", "with"])
def test_a_server_without_the_flag_gets_a_warning(tiny, tmp_path, request, overrides):
    server = Server(text_model(tiny), tmp_path / "log", ON_CPU | {"dtype": "bfloat16", "hf_overrides": overrides})
    request.addfinalizer(server.kill)
    sampler = started(Remote(server.url, str(tmp_path / "shared")), text_model(tiny), **OPTIONS)
    with warnings.catch_warnings(record=True, action="always") as caught, sampler:
        assert any("--hf-overrides" in str(warning.message) for warning in caught) == (overrides == "{}")
