from statistics import fmean

import pytest
import torch
import transformers
from support import fit
from vision_support import IMAGE_TOKEN, assert_plain_with_images, pictures, plain_vision_model

from rlreason import LoRA, PolicyLoss, RLReasonError
from rlreason.callbacks import GRPO, FinalModel
from rlreason.policy.fast.passes import Branches, Route, plain_outputs
from rlreason.policy.fast.probe import find_routes


@pytest.mark.parametrize("options", [{}, {"micro_batch_tokens": 1}, {"fast_path": False}])
def test_logprobs_and_gradients_with_images_equal_the_plain_pass(tiny, tmp_path, options):
    assert_plain_with_images(tiny, tmp_path, options)


def test_an_image_is_encoded_once_a_group_in_each_pass(tiny, tmp_path):
    class Counter(GRPO):
        def on_train_start(self, trainer, module):
            self.images = []
            encoder = module.policy.model.model.vision_model
            encoder.register_forward_hook(lambda _, __, output: self.images.append(len(output.last_hidden_state)))

    counter = Counter()
    fit(tiny("vision"), tmp_path, counter, data=pictures(tmp_path), group_size=8)
    assert counter.images == [1, 1, 1, 1]  # two groups, in sampling and in training


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_sampled_image_placeholder_is_an_ordinary_token(tiny, tmp_path, fast_path):
    run = fit(tiny("vision"), tmp_path, data=pictures(tmp_path), group_size=48, fast_path=fast_path)
    assert any(IMAGE_TOKEN in tokens[:-1] for group in run.tokens[0] for tokens in group)
    assert run.rollouts[0].metrics["sampler/logprob_gap"] < 1e-5


def test_reward_rises_on_a_task_that_only_the_picture_answers(tiny, tmp_path):
    def names_the_colour(completions, answer):
        return [float(text == letter) for text, letter in zip(completions, answer, strict=True)]

    options = {"rewards": [names_the_colour], "group_size": 256, "max_new_tokens": 1, "learning_rate": 2e-3}
    run = fit(tiny("vision"), tmp_path, GRPO(), steps=40, data=pictures(tmp_path), **options)
    rewards = [rollout.rewards.total.mean().item() for rollout in run.rollouts]
    assert rewards[0] < 0.1
    assert fmean(rewards[-3:]) > 0.8  # without looking, the best is 0.5


@pytest.mark.parametrize(
    "options", [{"freeze_vision": True}, {"lora": LoRA(4)}, {"lora": LoRA(4), "quantization": "nf4"}]
)
def test_adapters_and_freezing_leave_the_image_encoder_alone_and_export(tiny, tmp_path, options):
    run = fit(
        tiny("vision"),
        tmp_path,
        steps=2,
        data=pictures(tmp_path),
        loss=PolicyLoss(kl_weight=0.1),
        callbacks=[FinalModel()],
        **options,
    )
    assert all("text_model" in name or "lm_head" in name for name in run.weights)
    assert run.rollouts[1].metrics["kl"] > 0
    policy, prompt = run.module.policy, run.rollouts[0].groups[0].prompt
    batch = [Branches(prompt.token_ids, [[7, 8, 9]], policy.encoder.image_inputs(prompt))]
    exported = plain_outputs(Route(plain_vision_model(tmp_path / "model")), batch)
    torch.testing.assert_close(exported, plain_outputs(Route(policy.model), batch), atol=2e-5, rtol=0)


def test_rendered_tasks_train(tiny, tmp_path):
    data = {"train": {"task": "maximum-set", "level": "tiny", "vision": True, "size": 4}}
    rollout = fit(tiny("vision"), tmp_path, data=data, rewards=None).rollouts[0]
    assert rollout.rewards.names == ["quality", "feasible"]
    assert all(group.prompt.token_ids.count(IMAGE_TOKEN) == 4 for group in rollout.groups)


def test_images_need_a_model_that_sees_them(tiny, tmp_path):
    with pytest.raises(RLReasonError, match=r"line 1 has an image.*vision-language"):
        fit(tiny(), tmp_path, data=pictures(tmp_path))


def test_qwens_three_axis_positions_take_the_fast_path():
    """The trial that decides this compares the packed pass and decoding with the model's own pass."""
    text = {
        "vocab_size": 50,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    text |= {
        "initializer_range": 0.1,
        "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0},
    }
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 64,
        "patch_size": 2,
    }
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision, image_token_id=4, vision_start_token_id=3
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    prompt = [9, 3, *[4] * 6, 10, 11]
    images = {
        "pixel_values": torch.randn(24, 3 * 2 * 2 * 2),
        "image_grid_thw": torch.tensor([[1, 4, 6]]),
        "mm_token_type_ids": (torch.tensor([prompt]) == 4).long(),
    }
    ((route, obstacles),) = find_routes(model, [Branches(prompt, [[20, 4, 22], [23, 24, 25]], images)])
    assert route.is_all_fast, obstacles
