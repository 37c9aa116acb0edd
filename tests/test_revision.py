"""A hub model's revision, offline, in a cache that is laid out here."""

import json
from pathlib import Path

import pytest
import torch
from adapter_models import load, logits, shake
from hub_cache import COMMITS, offline_cache, publish
from support import fit, plain_model

from rlreason import LoRA, RLReasonError
from rlreason.callbacks import Checkpoints, FinalModel
from rlreason.cli import main
from rlreason.policy.export import export_weights
from rlreason.policy.source import ModelSource


@pytest.fixture
def second(tiny):
    """Its weights, depth, chat template and stop tokens all differ from the main branch's."""
    return tiny(seed=1, num_hidden_layers=1, template="{{ messages[0].content }}=", stop_tokens=2)


@pytest.fixture
def cache(tiny, second, tmp_path, monkeypatch):
    cache = offline_cache(monkeypatch, tmp_path / "hub")
    publish(cache, "acme/tiny", "main", tiny())
    publish(cache, "acme/tiny", "v2", second)
    return cache


@pytest.mark.parametrize("revision", ["v2", COMMITS["v2"]])
def test_every_file_comes_from_the_revision(cache, second, revision):
    policy = load("acme/tiny", revision=revision)
    torch.testing.assert_close(logits(policy.model), logits(plain_model(second)))
    assert policy.tokenizer.chat_template == "{{ messages[0].content }}="
    assert policy.stop_ids == [0, 97, 98]
    assert policy.source.base_folder() == str(cache / "models--acme--tiny/snapshots" / COMMITS["v2"])


def test_a_checkpoint_and_an_adapter_remember_the_revision(cache, second, tmp_path):
    options = {"lora": LoRA(4), "learning_rate": 1e-2}
    run = fit("acme/tiny", tmp_path, revision="v2", callbacks=[Checkpoints(), FinalModel()], **options)
    main(["export", str(tmp_path), str(tmp_path / "out")])
    main(["export", str(tmp_path), str(tmp_path / "moved"), "--base", second])
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == "v2"
    assert (tmp_path / "out/chat_template.jinja").read_text() == "{{ messages[0].content }}="
    models = [plain_model(tmp_path / name) for name in ("model", "out", "moved")]
    for model in [*models, load(tmp_path / "adapter").model]:
        torch.testing.assert_close(logits(model), logits(run.module.policy.model), atol=2e-5, rtol=0)
    with pytest.raises(RLReasonError, match=r"and v2 as model\.revision"):
        fit("acme/tiny", tmp_path / "b", steps=2, ckpt_path=tmp_path / "checkpoints/last.ckpt", **options)


def test_an_adapters_revision_is_its_own_and_not_its_bases(cache, tmp_path):
    for branch, size in [("main", 0.01), ("v2", 0.05)]:
        policy = shake(load("acme/tiny", LoRA(4)), size)
        export_weights(policy.origin, dict(policy.trained_weights()), adapter_folder=tmp_path / branch)
        publish(cache, "acme/adapter", branch, tmp_path / branch)
    torch.testing.assert_close(logits(load("acme/adapter", revision="v2").model), logits(policy.model))


def test_a_revision_that_cannot_be_found_is_named(cache, tiny):
    with pytest.raises(RLReasonError, match="'acme/tiny' at revision 'v3'"):
        ModelSource("acme/tiny", revision="v3").check()
    with pytest.raises(RLReasonError, match=r"is a folder.* Unset model\.revision"):
        ModelSource(tiny(), revision="v2").check()


def test_a_folder_is_its_own_base_folder(tiny):
    assert ModelSource(tiny()).base_folder() == str(Path(tiny()).resolve())
