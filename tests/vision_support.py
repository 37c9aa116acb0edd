"""Problems with pictures, and the plain pass over them."""

import torch
import transformers
from PIL import Image
from support import assert_same, fit, write_rows

from rlreason.callbacks import GRPO

IMAGE_TOKEN = 4
COLOURS = {"red": "r", "blue": "b"}


def pictures(folder, with_text_row=False):
    """The same question of each picture."""
    folder.mkdir(exist_ok=True)
    for colour in COLOURS:
        Image.new("RGB", (24, 24), colour).save(folder / f"{colour}.png")
    rows = [{"prompt": "Colour?", "image": f"{colour}.png", "answer": letter} for colour, letter in COLOURS.items()]
    rows += [{"prompt": "No picture", "answer": "x"}] * with_text_row
    return {"train": write_rows(folder / "pictures.jsonl", rows), "prompts_per_step": len(rows)}


def plain_vision_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")


def assert_plain_with_images(tiny, tmp_path, options):
    run = fit(
        tiny("vision"),
        tmp_path,
        GRPO(),
        data=pictures(tmp_path, True),
        max_grad_norm=None,
        max_new_tokens=6,
        seed=1,
        **options,
    )
    assert run.module.policy.fast == options.get("fast_path", True)
    model, processor = plain_vision_model(tiny("vision")), transformers.AutoProcessor.from_pretrained(tiny("vision"))
    rollout, loss = run.rollouts[0], 0
    for group, advantages in zip(rollout.groups, rollout.advantages, strict=True):
        images = [load() for load in group.problem.images]
        inputs = processor(
            text=f"<bos>u:{'<image>' * len(images)}{group.problem.prompt}<eos>a:",
            images=images or None,
            add_special_tokens=False,
            return_tensors="pt",
        )
        prompt = inputs.pop("input_ids")[0].tolist()
        del inputs["attention_mask"]
        assert prompt == group.prompt.token_ids
        for sample, advantage in zip(group.samples, advantages, strict=True):
            # In two calls, as the model would take a sampled placeholder for a place to put the image.
            first = model(torch.tensor([prompt]), **inputs, use_cache=True)
            rest = model(torch.tensor([sample.token_ids]), past_key_values=first.past_key_values)
            logits = torch.cat([first.logits[0, -1:], rest.logits[0, :-1]])
            logprobs = logits.log_softmax(-1)[range(len(logits)), sample.token_ids]
            torch.testing.assert_close(torch.tensor(sample.logprobs), logprobs, atol=2e-5, rtol=0)
            loss -= advantage * logprobs.sum() / rollout.lengths.sum()
    loss.backward()
    assert_same(run.gradients[0], {name: weight.grad for name, weight in model.named_parameters()}, 2e-5)
