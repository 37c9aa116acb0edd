"""`compile=True`, with the real compiler. A step that is not one graph warns, which fails these tests."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import support
import test_exactness
import test_layer_kinds
import test_training
import test_vision
import torch
from support import fit, plain_model, plain_scores
from test_distributed import assert_same_runs, fit_options, free_port, started
from test_engine import decode, load, requests_of
from torch._dynamo.utils import counters

from rlreason import LoRA
from rlreason.cli import main
from rlreason.sampling.step import DecodingStep

pytestmark = [pytest.mark.compiled, pytest.mark.filterwarnings("error:model.compile has no effect")]


@pytest.fixture
def every_run_compiles(monkeypatch):
    monkeypatch.setitem(support.SMALL, "compile", True)
    torch.compiler.reset()
    before = counters["stats"]["unique_graphs"]
    yield
    assert counters["stats"]["unique_graphs"] > before


def test_one_graph_serves_every_bucket_and_rollout_and_draws_the_uncompiled_tokens(tiny):
    folder, step = tiny(stop_tokens=2), DecodingStep()
    policy, uncompiled, model = load(folder, compiles=True), load(folder), plain_model(folder)
    torch.compiler.reset()
    before = counters["stats"]["unique_graphs"]
    for budgets, stance in [([70] * 16, "default"), ([9, 150] * 24, "fail_on_recompile")]:
        requests = requests_of(policy, budgets, 4)
        with torch.compiler.set_stance(stance):
            samples, _ = decode(policy, requests, 16, step)
        assert [s.token_ids for s in samples] == [s.token_ids for s in decode(uncompiled, requests, 5)[0]]
        for request, sample in zip(requests, samples, strict=True):
            expected = plain_scores(model, request.prompt.token_ids, sample.token_ids)[0]
            torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=2e-5, rtol=0)
    assert counters["stats"]["unique_graphs"] == before + 1


@pytest.mark.parametrize("kind", ["gemma4", "gpt_oss", "qwen3_5"])
def test_windows_sinks_and_recurrent_layers_compile_as_one_graph(tiny, kind):
    policy = load(tiny(kind, stop_tokens=2), compiles=True)
    torch.compiler.reset()
    before = counters["stats"]["unique_graphs"]
    test_layer_kinds.assert_plain_samples(policy)
    assert counters["stats"]["unique_graphs"] == before + 1


@pytest.mark.usefixtures("every_run_compiles")
class TestWhatHoldsUncompiled:
    @pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
    def test_gradients(self, tiny, tmp_path, kind):
        test_exactness.test_dmpo_gradients_of_two_updates_equal_the_plain_ones(tiny, tmp_path, kind, 45)

    def test_images(self, tiny, tmp_path):
        test_vision.test_logprobs_and_gradients_with_images_equal_the_plain_pass(tiny, tmp_path, {})

    @pytest.mark.parametrize("kind", test_training.KINDS)
    def test_resuming(self, tiny, tmp_path, kind):
        test_training.test_a_crashed_and_resumed_run_equals_an_unbroken_one(tiny, tmp_path, kind, 2)


@pytest.mark.parametrize(
    ("options", "gap"),
    [({"trainer": {"precision": "bf16-mixed"}}, 0.02), ({"lora": LoRA(rank=4), "quantization": "nf4"}, 1e-5)],
    ids=["bf16", "qlora"],
)
def test_later_steps_compile_nothing_and_decode_with_their_own_weights(tiny, tmp_path, options, gap):
    torch.compiler.reset()
    before = counters["stats"]["unique_graphs"]
    run = fit(tiny(), tmp_path, steps=4, compile=True, learning_rate=0.02, **options)
    assert counters["stats"]["unique_graphs"] == before + 1
    assert max(rollout.metrics["sampler/logprob_gap"] for rollout in run.rollouts) < gap


def test_without_a_compiler_it_warns_and_draws_the_same_tokens(tiny, tmp_path):
    program = "import sys, support; print(support.fit(*sys.argv[1:], steps=2, compile=True).tokens)"
    environment = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty")}
    done = subprocess.run(
        [sys.executable, "-c", program, tiny(), tmp_path],
        env=os.environ | environment | {"PYTHONPATH": str(Path(__file__).parent)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stderr.count("decoding runs uncompiled: InvalidCxxCompiler") == 1
    assert done.stdout.splitlines()[-1] == str(fit(tiny(), tmp_path, steps=2).tokens)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_compile_one_graph_once_and_equal_one_uncompiled_process(tiny, tmp_path, capfd, strategy):
    model = tiny(intermediate_size=2048)  # more than DDP's first bucket, at which torch would cut the graph

    def options(folder):
        return [*fit_options(tiny, tmp_path, folder, 3), f"--model.name={model}", "--data.prompts_per_step=4"]

    ranks = ["--model.compile=true", f"--trainer.strategy={strategy}", "--trainer.devices=2"]
    environment = {"PYTHONWARNINGS": "error:model.compile has no effect", "TORCH_LOGS": "recompiles,ddp_graphs"}
    with started(["-m", "rlreason", *options("ranks"), *ranks], MASTER_PORT=free_port(), **environment) as process:
        assert process.wait(600) == 0
    assert not re.search("__recompiles|__ddp_graphs", capfd.readouterr().err)
    main(options("alone"))
    assert_same_runs(tmp_path / "ranks", tmp_path / "alone")
