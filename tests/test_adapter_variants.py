"""DoRA, rsLoRA, adapters of tied layers, and adapters that other programs saved."""

import json

import pytest
import torch
from adapter_models import TOKENS, load, logits, shake
from peft import LoraConfig, PeftModel, PrefixTuningConfig, get_peft_model
from support import assert_same, fit, plain_model

from rlreason import LoRA, PolicyLoss, RLReasonError
from rlreason.callbacks import Checkpoints, FinalModel
from rlreason.policy.export import export_weights
from rlreason.policy.source import ModelSource
from rlreason.sampling.vllm.common import sync_obstacle

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")


def assert_exported(policy, base, folder):
    """Both folders give the policy's logits: the model in plain transformers, and the adapter in plain peft."""
    export_weights(policy.origin, dict(policy.trained_weights()), torch.float32, folder / "model", folder / "adapter")
    for model in (plain_model(folder / "model"), PeftModel.from_pretrained(plain_model(base), folder / "adapter")):
        torch.testing.assert_close(logits(model), logits(policy.model), atol=1e-4, rtol=0)


def saved_by_peft(model, folder, save_embedding_layers="auto", **settings):
    config = LoraConfig(
        **{
            "r": 4,
            "target_modules": ["q_proj"],
        }
        | settings
    )
    adapted, generator = get_peft_model(model, config), torch.Generator().manual_seed(0)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=0.05, generator=generator)
    adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return str(folder)


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens", "q_proj"], ["embed_tokens", "lm_head"]], ids=str)
def test_an_adapter_of_a_tied_head_or_embedding_exports_the_policy(tiny, tmp_path, targets):
    assert_exported(shake(load(tiny(), LoRA(4, target_modules=targets))), tiny(), tmp_path)
    assert not json.loads((tmp_path / "model/config.json").read_text())["tie_word_embeddings"]


def test_other_adapters_leave_the_embeddings_tied(tiny, tmp_path):
    assert_exported(shake(load(tiny(), LoRA(4))), tiny(), tmp_path)
    assert json.loads((tmp_path / "model/config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head", "embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
def test_a_stored_adapter_of_tied_layers_trains_and_is_saved(tiny, tmp_path, settings):
    start = saved_by_peft(plain_model(tiny()), tmp_path / "start", **settings)
    run = fit(start, tmp_path, learning_rate=1e-2, loss=PolicyLoss(kl_weight=0.1), callbacks=[FinalModel()])
    trained = logits(run.module.policy.model)
    assert (trained - logits(load(start).model)).abs().max() > 0.1
    for model in (
        plain_model(tmp_path / "model"),
        PeftModel.from_pretrained(plain_model(tiny()), tmp_path / "adapter"),
    ):
        torch.testing.assert_close(logits(model), trained, atol=1e-4, rtol=0)


def test_tied_adapters_that_a_cast_has_separated_are_saved_apart(tiny, tmp_path):
    settings = {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}
    policy = load(saved_by_peft(plain_model(tiny()), tmp_path / "start", **settings))
    for weight in policy.trainable().values():
        weight.data = weight.data.clone()
    assert_exported(shake(policy), tiny(), tmp_path)


def test_embeddings_that_a_stored_adapter_brings_stay_with_it(tiny, tmp_path):
    model = plain_model(tiny("qwen2"))
    model.get_input_embeddings().weight.data[5:9] += 1
    policy = load(saved_by_peft(model, tmp_path / "start", save_embedding_layers=True))
    assert_exported(shake(policy), tiny("qwen2"), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"save_embedding_layers": True},
        {"modules_to_save": ["lm_head", "embed_tokens"]},
        {"target_modules": ["embed_tokens"], "save_embedding_layers": False},
        {"trainable_token_indices": [105, 106]},
    ],
    ids=str,
)
def test_an_adapter_with_more_tokens_than_its_base_gets_one_line(tiny, tmp_path, settings):
    model = plain_model(tiny("qwen2"))
    model.resize_token_embeddings(107, mean_resizing=False)
    with pytest.raises(RLReasonError, match=r"with (at least )?107 tokens, and its base .* has 103\. Merge it"):
        fit(saved_by_peft(model, tmp_path / "start", **settings), tmp_path)


def test_an_adapter_of_another_model_or_another_method_gets_one_line(tiny, tmp_path):
    wider = plain_model(tiny(hidden_size=32))
    wider.name_or_path = tiny()
    with pytest.raises(RLReasonError, match=r"does not fit .*q_proj.* is \[4, 32\], not \[4, 64\]"):
        load(saved_by_peft(wider, tmp_path / "lora"))
    prefix = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(plain_model(tiny()), prefix).save_pretrained(tmp_path / "prefix")
    with pytest.raises(RLReasonError, match="PREFIX_TUNING adapter"):
        load(tmp_path / "prefix")


@pytest.mark.parametrize(
    ("lora", "scale"), [(LoRA(4, 6, rslora=True), 3), (LoRA(4, 6, dora=True), 1.5), (LoRA(4, 6, None, True, True), 3)]
)
def test_a_variant_exports_the_weight_that_its_paper_defines(tiny, tmp_path, lora, scale):
    policy = shake(load(tiny(), lora))
    assert_exported(policy, tiny(), tmp_path)
    layer = policy.model.model.layers[0].mlp.up_proj
    expected = layer.base_layer.weight + scale * layer.lora_B.default.weight @ layer.lora_A.default.weight
    if lora.dora:
        expected = layer.lora_magnitude_vector.default.weight[:, None] * expected / expected.norm(dim=1, keepdim=True)
    torch.testing.assert_close(plain_model(tmp_path / "model").model.layers[0].mlp.up_proj.weight, expected)


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_doras_gradients_equal_those_of_peft_alone(tiny, tmp_path, kind):
    base = plain_model(tiny(kind))
    for name, weight in base.named_parameters():
        weight.data += 0.1 * name.endswith("bias")
    base.save_pretrained(folder := tiny(kind, seed=7))
    policy = shake(load(folder, LoRA(4, dora=True)))
    assert_exported(policy, folder, tmp_path)
    by_peft = PeftModel.from_pretrained(plain_model(folder), tmp_path / "adapter", is_trainable=True).eval()
    gradients = []
    for model in (policy.model, by_peft.get_base_model()):
        model(TOKENS).logits.square().sum().backward()
        gradients.append({name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad})
    assert_same(*gradients)


@pytest.mark.parametrize("quantization", [None, "nf4"])
def test_dora_starts_from_the_base_in_bfloat16_too(tiny, quantization):
    policy = load(tiny(), LoRA(4, dora=True), "bf16-mixed", quantization=quantization)
    with policy.inference():
        start = logits(policy.model)
        with policy.adapter.as_reference():
            assert torch.equal(logits(policy.model), start)


@pytest.mark.parametrize("quantization", [None, "nf4"])
def test_the_variants_train_resume_and_export(tiny, tmp_path, quantization):
    options = {"lora": LoRA(4, dora=True, rslora=True), "quantization": quantization, "learning_rate": 1e-2, "steps": 2}
    whole = fit(tiny(), tmp_path, callbacks=[Checkpoints(every_n_steps=1, keep=None), FinalModel()], **options)
    options["ckpt_path"] = tmp_path / "checkpoints/step=000001.ckpt"
    assert_same(fit(tiny(), tmp_path / "b", **options).weights, whole.weights, tolerance=0)
    assert max(rollout.metrics["sampler/logprob_gap"] for rollout in whole.rollouts) < 1e-5
    trained = logits(whole.module.policy.model)
    torch.testing.assert_close(logits(plain_model(tmp_path / "model")), trained, atol=1e-4, rtol=0)
    torch.testing.assert_close(logits(load(tmp_path / "adapter").model), trained)
    with pytest.raises(RLReasonError, match=r"has model\.lora .*'rslora': True"):
        fit(tiny(), tmp_path / "c", **options | {"lora": LoRA(4, dora=True)})


def test_a_stored_adapter_cannot_become_another_variant(tiny, tmp_path):
    with pytest.raises(RLReasonError, match="trained without dora"):
        load(saved_by_peft(plain_model(tiny()), tmp_path), LoRA(4, dora=True))


def test_vllm_is_offered_no_adapter_that_it_does_not_serve(tiny, tmp_path):
    def stored(name, **settings):
        return ModelSource(saved_by_peft(plain_model(tiny()), tmp_path / name, **settings))

    assert "DoRA" in sync_obstacle(ModelSource(tiny(), LoRA(dora=True)))
    assert "DoRA" in sync_obstacle(stored("dora", use_dora=True))
    assert "lm_head" in sync_obstacle(stored("whole", modules_to_save=["lm_head"]))
    assert sync_obstacle(stored("rslora", use_rslora=True)) is None
