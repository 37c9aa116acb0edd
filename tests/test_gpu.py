"""The paths that differ on CUDA, on random models and without a network. Run them with `make test-gpu`."""

import subprocess
import sys

import pytest
import torch
from exactness_support import SGD, plain_update
from support import assert_same, fit, plain_model, read_lines, write_rows

from rlreason import LoRA, PolicyLoss
from rlreason.callbacks import DMPO, Checkpoints, FinalModel

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
CUDA = {"accelerator": "cuda"}
WEIGHTS = {
    "full": {},
    "lora": {"lora": LoRA(4)},
    "qlora": {"lora": LoRA(4), "quantization": "nf4", "optimizer": "adamw_8bit"},
}


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "gemma", "gpt_oss", "qwen3_5", "capped_attention"])
def test_a_gpu_draws_the_cpus_samples_and_gives_the_plain_gradients(tiny, tmp_path, kind):
    loss = PolicyLoss(kl_weight=0.1)
    options = {"loss": loss, "passes_per_rollout": 2, "max_new_tokens": 300, "activation_checkpointing": True, **SGD}
    folder = tiny(kind, stop_tokens=0)
    run = fit(folder, tmp_path, DMPO(), trainer=CUDA, **options)
    assert run.module.policy.fast == (kind != "capped_attention")
    assert run.tokens == fit(folder, tmp_path, DMPO(), **options).tokens
    for actual, expected in zip(
        run.gradients, plain_update(folder, run.rollouts[0], loss, matching=2, passes=2), strict=True
    ):
        assert_same(actual, expected, 1e-4)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_bf16_training_resumes_and_exports_on_a_gpu(tiny, tmp_path, kind):
    def train(folder, **options):
        callbacks = [Checkpoints(every_n_steps=2), FinalModel()]
        trainer = CUDA | {"precision": "bf16-mixed"}
        return fit(tiny(), folder, steps=3, trainer=trainer, callbacks=callbacks, **WEIGHTS[kind], **options)

    unbroken = train(tmp_path / "a")
    resumed = train(tmp_path / "b", ckpt_path=tmp_path / "a/checkpoints/step=000002.ckpt")
    assert unbroken.module.policy.fast
    assert resumed.tokens == unbroken.tokens[2:]
    assert_same(resumed.weights, unbroken.weights, 1e-3)
    tokens = torch.arange(5, 30)[None]
    logits = resumed.module.policy.model.cuda()(tokens.cuda()).logits.float().cpu()
    torch.testing.assert_close(plain_model(tmp_path / "b/model")(tokens).logits, logits, atol=0.1, rtol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("overlay", [[], ["--config=qlora"]], ids=["full", "qlora"])
def test_two_gpus_equal_one(tiny, tmp_path, strategy, overlay):
    command = [sys.executable, "-m", "rlreason", "fit", *overlay, f"--model.name={tiny()}", "--model.rewards=[length]"]
    command += [
        f"--data.train={write_rows(tmp_path / 'rows.jsonl')}",
        "--model.max_new_tokens=12",
        "--trainer.max_steps=3",
    ]
    command += ["--model.optimizer=sgd", "--model.learning_rate=0.1", "--trainer.accelerator=cuda"]
    for name, options in {"one": [], "two": [f"--trainer.strategy={strategy}", "--trainer.devices=2"]}.items():
        subprocess.run([*command, *options, f"--trainer.default_root_dir={tmp_path / name}"], check=True, timeout=300)
    assert read_lines(tmp_path / "two/samples.jsonl") == read_lines(tmp_path / "one/samples.jsonl")
    assert_same(
        plain_model(tmp_path / "two/model").state_dict(), plain_model(tmp_path / "one/model").state_dict(), 1e-4
    )
