"""Small random models with a real tokenizer, made without a network."""

import string
import tempfile

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors

SPECIAL = ["<eos>", "<bos>", "<unk>", "<turn>", "<image>"]
EOS, BOS, TURN = 0, 1, 3
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
WINDOWED = SIZES | {"head_dim": 16, "sliding_window": 5, "layer_types": ("sliding_attention", "full_attention")}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA_NET = SIZES | {
    "head_dim": 16,
    "layer_types": ("linear_attention", "full_attention"),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
ARCHITECTURES = {
    "llama": ("llama", SIZES | {"tie_word_embeddings": True, "attention_dropout": 0.1}),
    "qwen2": ("qwen2", SIZES),
    "qwen3": ("qwen3", SIZES | {"head_dim": 24}),
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 2048}),
    "gemma": ("gemma3_text", SIZES | {"head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 2.0}),
    "soft_capped": (
        "gemma3_text",
        SIZES | {"head_dim": 16, "layer_types": ("full_attention",) * 2, "final_logit_softcapping": 2.0},
    ),
    "capped_attention": ("gemma2", SIZES | {"head_dim": 16, "layer_types": ("full_attention",) * 2}),
    "granite": ("granite", SIZES | {"logits_scaling": 4.0}),
    "cohere": ("cohere", SIZES | {"logit_scale": 0.5}),
    "mistral": ("mistral", SIZES | {"sliding_window": 5}),
    "olmo3": ("olmo3", WINDOWED),
    "gemma4": (
        "gemma4_text",
        WINDOWED
        | {"num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"head_dim": 4, "global_head_dim": 8}  # it does not scale its scores, so wider heads would magnify rounding
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 128},
    ),
    "gpt_oss": ("gpt_oss", WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "llama4": (
        "llama4_text",
        SIZES
        | {"head_dim": 16, "attention_chunk_size": 6, "no_rope_layers": (1, 0), "floor_scale": 4096}
        | {"num_local_experts": 4, "intermediate_size_mlp": 64},
    ),
    "qwen3_moe": ("qwen3_moe", SIZES | EXPERTS | {"head_dim": 16}),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 32}),
    "qwen3_next": ("qwen3_next", DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 32}),
    "lfm2": ("lfm2", SIZES | {"layer_types": ("conv", "full_attention"), "block_auto_adjust_ff_dim": False}),
    "granite_hybrid": (
        "granitemoehybrid",
        SIZES
        | {"layer_types": ("linear_attention", "full_attention"), "num_local_experts": 4}
        | {"shared_intermediate_size": 64, "mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16},
    ),
    "jamba": (
        "jamba",
        SIZES | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    ),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
}


def tokenizer(template=TEMPLATE):
    """One token for each character, and one for "12" so that a text has two spellings."""
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *string.printable[:97], "12"])}
    backend = Tokenizer(models.BPE(vocabulary, merges=[("1", "2")], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<eos>",
        unk_token="<unk>",
        additional_special_tokens=SPECIAL[3:],
        chat_template=template,
    )


def save(root, kind="llama", seed=0, template=TEMPLATE, generation=(), stop_tokens=8, **changes):
    """The last `stop_tokens` tokens end a completion too, so that random completions have many lengths."""
    if kind == "vision":
        return save_vision(root, seed)
    folder = tempfile.mkdtemp(prefix=f"{kind}-", dir=root)
    words = tokenizer(template)
    model_type, sizes = ARCHITECTURES[kind]
    settings = {"vocab_size": len(words), "initializer_range": 0.1} | sizes | changes
    settings = {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}
    config = transformers.AutoConfig.for_model(
        model_type, bos_token_id=BOS, eos_token_id=EOS, pad_token_id=None, **settings
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, weight in model.named_parameters():
            if (
                name.endswith("A_log") and kind != "mamba"
            ):  # or a recurrent state would be forgotten within a few tokens
                weight.data.uniform_(-4, -1)
    stops = [EOS, *range(len(words) - 4 - stop_tokens, len(words) - 4)]
    model.generation_config.update(**{"eos_token_id": stops} | dict(generation))
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def save_vision(root, seed=0):
    """An Idefics3 model, the architecture of SmolVLM, that turns a 16-pixel picture into four tokens."""
    folder = tempfile.mkdtemp(prefix="vision-", dir=root)
    content = "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    words = tokenizer(None)
    images = transformers.Idefics3ImageProcessorPil(
        do_image_splitting=False, size={"longest_edge": 16}, max_image_size={"longest_edge": 16}
    )
    processor = transformers.Idefics3Processor(
        images, words, image_seq_len=4, chat_template=TEMPLATE.replace("{{ message.content }}", content)
    )
    config = transformers.Idefics3Config(
        text_config=SIZES | {"model_type": "llama", "vocab_size": len(words), "initializer_range": 0.1},
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 16,
            "patch_size": 4,
        },
        scale_factor=2,
        image_token_id=SPECIAL.index("<image>"),
        pad_token_id=EOS,
        initializer_range=0.1,
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    model.generation_config.eos_token_id = [EOS, *range(90, 98)]
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
