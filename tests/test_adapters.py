"""LoRA, QLoRA, checkpoints and what is exported from them."""

import json
import resource
import signal
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from support import Scripted, assert_same, fit, plain_model, plain_scores

from rlreason import LoRA, PolicyLoss, RLReasonError
from rlreason.callbacks import GRPO, Checkpoints, FinalModel
from rlreason.cli import main
from rlreason.policy.encoder import PromptEncoder
from rlreason.policy.loading import dequantised_weight
from rlreason.policy.model import Policy
from rlreason.policy.source import ModelSource
from rlreason.runtime.checkpoint import newest_checkpoint, read_checkpoint

LORA = {"lora": LoRA(rank=4), "learning_rate": 1e-2}
QLORA = LORA | {"quantization": "nf4"}
KL = PolicyLoss(kl_weight=0.1)
TOKENS = torch.arange(5, 30)[None]


def saved_fit(model, folder, **options):
    return fit(
        model, folder, callbacks=[Checkpoints(every_n_steps=2, keep=None), FinalModel()], **{"steps": 2} | options
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma"])
def test_lora_gradients_equal_those_of_peft_alone(tiny, tmp_path, kind):
    saved_fit(tiny(kind), tmp_path, **LORA)
    run = fit(str(tmp_path / "adapter"), tmp_path / "on", GRPO(), max_grad_norm=None, activation_checkpointing=True)
    model, rollout = (
        PeftModel.from_pretrained(plain_model(tiny(kind)), tmp_path / "adapter", is_trainable=True).eval(),
        run.rollouts[0],
    )
    sums = [plain_scores(model, g.prompt.token_ids, s.token_ids)[0].sum() for g in rollout.groups for s in g.samples]
    (-(torch.stack(sums) * rollout.advantages.flatten()).sum() / rollout.lengths.sum()).backward()
    assert_same(
        run.gradients[0], {n: w.grad for n, w in model.get_base_model().named_parameters() if w.requires_grad}, 2e-5
    )


@pytest.mark.parametrize("options", [LORA, QLORA], ids=["lora", "qlora"])
def test_the_frozen_base_keeps_every_bit_and_is_the_only_copy(tiny, tmp_path, options):
    run = saved_fit(tiny(), tmp_path, loss=KL, weight_decay=0.1, **options)
    source = ModelSource(tiny(), options["lora"], options.get("quantization"))
    fresh, trained = (
        Policy(PromptEncoder(source), torch.device("cpu")).model.state_dict(),
        run.module.policy.model.state_dict(),
    )
    changed = {name for name in fresh if fresh[name].numpy().tobytes() != trained[name].numpy().tobytes()}
    assert (
        changed
        == read_checkpoint(tmp_path / "checkpoints/last.ckpt")["state_dict"].keys()
        == {n for n in fresh if "lora_" in n}
    )
    assert any("nested_absmax" in name for name in fresh) == ("quantization" in options)
    assert run.module.reference is None
    assert [rollout.metrics["kl"] > 0 for rollout in run.rollouts] == [False, True]


def test_a_seed_fixes_the_adapters_initial_values(tiny, tmp_path):
    first, again, other = (fit(tiny(), tmp_path, seed=seed, lora=LoRA(), learning_rate=0).weights for seed in (1, 1, 2))
    assert_same(first, again, tolerance=0)
    assert not any(torch.equal(first[name], other[name]) for name in first if "lora_A" in name)


def test_a_run_from_a_trained_adapter_keeps_it_as_the_reference_across_a_resume(tiny, tmp_path):
    saved_fit(tiny(), tmp_path, **LORA)
    adapter = tmp_path / "adapter"
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"lora_dropout": 0.1}))
    unbroken = saved_fit(str(adapter), tmp_path / "a", steps=3, loss=KL)
    resumed = saved_fit(
        str(adapter), tmp_path / "b", steps=3, loss=KL, ckpt_path=tmp_path / "a/checkpoints/step=000002.ckpt"
    )
    assert unbroken.rollouts[0].metrics["kl"] == 0
    assert resumed.rollouts[0].metrics["kl"] == unbroken.rollouts[2].metrics["kl"] > 0
    torch.testing.assert_close(
        plain_model(tmp_path / "b/model")(TOKENS).logits, resumed.module.policy.model(TOKENS).logits, atol=2e-5, rtol=0
    )


def test_exports_give_the_policys_logits_in_a_process_with_plain_transformers(tiny, tmp_path):
    expected = {}
    for name, kind, options in [
        ("full", "llama", {}),
        ("lora", "llama", LORA),
        ("qlora", "llama", QLORA),
        ("conv", "gpt2", QLORA),
    ]:
        logits = saved_fit(tiny(kind), tmp_path / name, **options).module.policy.model(TOKENS).logits.detach()
        source = ModelSource(tiny(kind), options.get("lora"), options.get("quantization"))
        untrained = Policy(PromptEncoder(source), torch.device("cpu")).model  # quantising alone moves the logits
        assert (logits - untrained(TOKENS).logits).abs().max() > 0.1
        main(["export", str(tmp_path / name / "checkpoints/last.ckpt"), str(tmp_path / name / "out")])
        expected |= {str(tmp_path / name / folder): logits for folder in ("model", "out")}
    code = (  # with peft at hand, transformers would also load a folder that holds only an adapter
        "import sys; sys.modules['rlreason'] = sys.modules['peft'] = None\n"
        "import torch, transformers as t\n"
        "for folder in sys.argv[1:]:\n"
        "    assert t.AutoTokenizer.from_pretrained(folder).chat_template\n"
        "    model = t.AutoModelForCausalLM.from_pretrained(folder)\n"
        "    torch.save(model(torch.arange(5, 30)[None]).logits, folder + '.pt')"
    )
    subprocess.run([sys.executable, "-c", code, *expected], check=True)
    for folder, logits in expected.items():
        torch.testing.assert_close(torch.load(f"{folder}.pt"), logits, atol=2e-5, rtol=0)


def test_export_writes_the_adapter_alone_from_a_run_folder_and_overwrites_nothing(tiny, tmp_path, capsys):
    run = saved_fit(tiny(), tmp_path, **LORA)
    command = ["export", str(tmp_path), str(tmp_path / "out"), "--adapter"]
    main(command)
    loaded = PeftModel.from_pretrained(plain_model(tiny()), tmp_path / "out")
    torch.testing.assert_close(loaded(TOKENS).logits, run.module.policy.model(TOKENS).logits, atol=2e-5, rtol=0)
    with pytest.raises(SystemExit):
        main(command)
    assert "exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"seed": 1}, {}, "trained from another model"),
        ({"kind": "gpt2"}, {}, "trained from another model"),
        ({}, LORA, "model.lora None"),
        ({}, {"optimizer": "sgd"}, "optimiser is adamw"),
    ],
)
def test_a_checkpoint_of_another_model_or_setup_is_refused(tiny, tmp_path, model, options, message):
    saved_fit(tiny(), tmp_path)
    with pytest.raises(RLReasonError, match=message):
        fit(tiny(**model), tmp_path, steps=3, ckpt_path=tmp_path / "checkpoints/last.ckpt", **options)


def test_newer_damaged_and_code_bearing_checkpoints_are_refused(tiny, tmp_path):
    saved_fit(tiny(), tmp_path)
    good, bad = tmp_path / "checkpoints/step=000002.ckpt", tmp_path / "bad.ckpt"
    checkpoint = torch.load(good, weights_only=True)
    assert checkpoint["rlreason"]["format"] == 1
    for write, message in [
        (lambda: torch.save(checkpoint | {"rlreason": {"format": 2}}, bad), "format 2.*Upgrade"),
        (lambda: bad.write_bytes(good.read_bytes()[:5000]), "damaged"),
        (lambda: torch.save(checkpoint | {"object": LoRA()}, bad), "not an rlreason checkpoint"),
    ]:
        write()
        with pytest.raises(RLReasonError, match=message):
            read_checkpoint(bad)


def test_a_full_disk_during_a_save_leaves_the_last_checkpoint_whole(tiny, tmp_path):
    before = saved_fit(tiny(), tmp_path).weights
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    size = (tmp_path / "checkpoints/last.ckpt").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, limits[1]))  # the kernel then fails the write halfway
    try:
        with pytest.raises(RLReasonError, match="Earlier checkpoints are whole"):
            saved_fit(tiny(), tmp_path, steps=4, ckpt_path="last")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["last.ckpt", "step=000002.ckpt"]
    assert_same(read_checkpoint(newest_checkpoint(tmp_path / "checkpoints"))["state_dict"], before, tolerance=0)


def test_a_fresh_run_in_python_does_not_overwrite_checkpoints(tiny, tmp_path):
    saved_fit(tiny(), tmp_path)
    with pytest.raises(RLReasonError, match="another run's checkpoints"):
        fit(tiny(), tmp_path, callbacks=[Checkpoints()])


@pytest.mark.parametrize("name", ["model", "adapter"])
def test_a_folder_that_is_not_the_runs_own_is_never_replaced(tiny, tmp_path, name):
    (tmp_path / name).mkdir()
    with pytest.raises(RLReasonError, match="would be overwritten"):
        saved_fit(tiny(), tmp_path, **LORA)


@pytest.mark.parametrize("options", [LORA, QLORA], ids=["lora", "qlora"])
def test_under_bf16_an_adapter_is_merged_into_the_rounded_weights_that_it_trained_against(tiny, tmp_path, options):
    run = saved_fit(tiny(), tmp_path, trainer={"precision": "bf16-mixed"}, **options)
    layer = run.module.policy.model.model.layers[0].mlp.up_proj
    base = dequantised_weight(layer.base_layer) if "quantization" in options else layer.base_layer.weight
    exported = plain_model(tmp_path / "model").model.layers[0].mlp.up_proj.weight
    torch.testing.assert_close(exported, base.float() + 2 * layer.lora_B.default.weight @ layer.lora_A.default.weight)


def test_an_adapter_brings_its_quantisation_and_rank(tiny, tmp_path):
    trained = saved_fit(tiny(), tmp_path, **QLORA).module.policy.model(TOKENS).logits
    again = fit(str(tmp_path / "adapter"), tmp_path / "on", learning_rate=0).module.policy.model(TOKENS).logits
    torch.testing.assert_close(again, trained)
    with pytest.raises(RLReasonError, match="has rank 4"):
        fit(str(tmp_path / "adapter"), tmp_path / "on", lora=LoRA(8))


def test_one_misspelt_lora_target_is_refused(tiny, tmp_path):
    with pytest.raises(RLReasonError, match=r"no 'vproj'\. Did you mean 'v_proj'"):
        fit(tiny(), tmp_path, lora=LoRA(target_modules=["q_proj", "vproj"]))


@pytest.mark.parametrize(("minibatches", "saved"), [(1, ["step=000001.ckpt"]), (3, [])])
def test_an_error_saves_a_checkpoint_unless_the_weights_are_between_a_rollouts_updates(
    tiny, tmp_path, minibatches, saved
):
    class GoesStale(Scripted):
        calls = 0

        def sample(self, prompts, seeds, settings):
            groups, self.calls = super().sample(prompts, seeds, settings), self.calls + 1
            for sample in groups[-1] if self.calls == 2 else []:
                sample.logprobs = [value - 1 for value in sample.logprobs]
            return groups

    with pytest.raises(RLReasonError, match="stale"):
        saved_fit(
            tiny(), tmp_path, sampler=GoesStale([[7, 0], [8, 0]]), group_size=2, minibatches_per_rollout=minibatches
        )
    assert [path.name for path in tmp_path.glob("checkpoints/step*")] == saved
