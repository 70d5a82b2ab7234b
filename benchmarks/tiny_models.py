"""Seeded random models of a few hundred kilobytes, with the real architectures."""

import io
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = ["<unk>", "<s>", "</s>", "<image>", *(f"w{i}" for i in range(252))]
JSON_TOKENS = ['{"x":[', ",", "]}", *"123456"]
VOCABULARY[230:241] = [*JSON_TOKENS, "<think>", "</think>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }} {% else %}"
    "{% for c in m.content %}{{ c.text if c.type == 'text' else '<image>' }} {% endfor %}"
    "{% endif %}{% endfor %}w0"
)
LAYER_SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
# Maps transformers' weight names to those of the published checkpoints, which vLLM expects.
LLAVA_WEIGHT_PREFIXES = {
    "^model.language_model": "language_model.model",
    "^lm_head": "language_model.lm_head",
    "^model.vision_tower": "vision_tower.vision_model",
    "^model.multi": "multi",
}


def make_test_image(seed: int, size: tuple[int, int] = (48, 48)) -> Image.Image:
    """Return a 6x6 grid of random colors, none of which has a zero channel."""
    pixels = np.random.default_rng(seed).integers(1, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)


def make_damaged_pngs() -> dict[str, bytes]:
    """Return PNG contents by file name, one for each exception type that Pillow raises."""
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), dtype=np.uint8)
    Image.fromarray(noise).save(buffer := io.BytesIO(), "PNG")
    content = buffer.getvalue()
    return {
        "torn.png": content[:60],  # OSError
        "torn-at-a-chunk.png": content[: content.rindex(b"IDAT") + 2],  # SyntaxError
        "short-header.png": content[:11] + b"\x05" + content[12:],  # ValueError
    }


def _create_tokenizer(**special_tokens: Any) -> hf.PreTrainedTokenizerFast:
    token_ids = {token: index for index, token in enumerate(VOCABULARY)}
    backend = Tokenizer(models.WordLevel(token_ids, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", pad_token="<unk>", **special_tokens
    )


def create_seeded_model(model_class: Any, config: Any) -> Any:
    """Return a model with reproducible random weights."""
    torch.manual_seed(0)
    return randomize_weights(model_class(config))


@torch.no_grad()
def randomize_weights(model: Any) -> Any:
    """Draw weights large enough that the image affects the output, and only some steps pair."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=0.35 if "lm_head" in name else 0.12)
    return model


def write_llava(
    directory: str, num_layers: int = 2, patch_size: int = 8, image_size: int = 48
) -> None:
    hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": image_size}, crop_size=image_size),
        _create_tokenizer(
            bos_token="<s>", eos_token="</s>", extra_special_tokens={"image_token": "<image>"}
        ),
        patch_size=patch_size,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(directory)
    sizes = {**LAYER_SIZES, "num_hidden_layers": num_layers}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(image_size=image_size, patch_size=patch_size, **sizes),
        text_config=hf.LlamaConfig(
            vocab_size=len(VOCABULARY), max_position_embeddings=256, **sizes
        ),
        image_token_index=3,
        image_seq_length=(image_size // patch_size) ** 2,
    )
    save_llava(create_seeded_model(hf.LlavaForConditionalGeneration, config), directory)


def save_llava(model: Any, directory: str) -> None:
    """Save a LLaVA model with the weight names that vLLM expects."""
    model.lm_head.weight.data[:4] = 0  # So that no special token is generated.
    model.config.architectures, model.config.dtype = [type(model).__name__], model.dtype
    model.config.save_pretrained(directory)
    model.generation_config.save_pretrained(directory)
    weights = model.state_dict()
    for pattern, prefix in LLAVA_WEIGHT_PREFIXES.items():
        weights = {re.sub(pattern, prefix, name): weight for name, weight in weights.items()}
    save_file(weights, f"{directory}/model.safetensors", {"format": "pt"})


def write_lora(directory: str) -> None:
    """Write a LoRA adapter with scale 1 for the tiny LLaVA, in PEFT's format."""
    generator = torch.Generator().manual_seed(0)
    prefix = "base_model.model.language_model.model.layers"
    weights = {
        f"{prefix}.{layer}.self_attn.v_proj.lora_{part}.weight": 0.15
        * torch.randn(shape, generator=generator)
        for layer in range(2)
        for part, shape in {"A": (8, 128), "B": (128, 8)}.items()
    }
    save_file(weights, f"{directory}/adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"], "peft_type": "LORA"}
    Path(directory, "adapter_config.json").write_text(json.dumps(config))


def merge_lora(model: Any, directory: str) -> None:
    """Add the adapter from `write_lora` to the weights of `model`, in place."""
    weights = load_file(f"{directory}/adapter_model.safetensors")
    for index, layer in enumerate(model.get_decoder().layers):
        lora_a, lora_b = (weights[name] for name in sorted(weights) if f"layers.{index}." in name)
        layer.self_attn.v_proj.weight.data += lora_b @ lora_a


def write_qwen2_vl(directory: str) -> None:
    special_tokens = {"image_token": "<image>", "video_token": "w251"}
    processor_kwargs = {"size": {"shortest_edge": 16**2, "longest_edge": 96**2}, "patch_size": 8}
    hf.Qwen2VLProcessor(
        hf.Qwen2VLImageProcessor(**processor_kwargs),
        _create_tokenizer(eos_token="</s>", extra_special_tokens=special_tokens),
        hf.Qwen2VLVideoProcessor(**processor_kwargs),
    ).save_pretrained(directory)
    text = {
        **LAYER_SIZES,
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "vocab_size": len(VOCABULARY),
    }
    rope_parameters = {"rope_type": "default", "mrope_section": [8, 12, 12]}
    config = hf.Qwen2VLConfig(
        text_config={
            **text,
            "rope_parameters": rope_parameters,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
        vision_config={
            "depth": 1,
            "embed_dim": 128,
            "hidden_size": 128,
            "num_heads": 2,
            "patch_size": 8,
        },
        image_token_id=3,
        video_token_id=VOCABULARY.index("w251"),
        vision_start_token_id=VOCABULARY.index("w249"),
        vision_end_token_id=VOCABULARY.index("w250"),
    )
    create_seeded_model(hf.Qwen2VLForConditionalGeneration, config).save_pretrained(directory)


def _create_matcher_config(config_class: Any, num_text_layers: int, max_positions: int) -> Any:
    text = {
        "vocab_size": len(VOCABULARY) + 1,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    text |= {"num_hidden_layers": num_text_layers, "max_position_embeddings": max_positions}
    vision = {"image_size": 48, "patch_size": 8, "num_hidden_layers": 1}
    return config_class(text_config=text | LAYER_SIZES, vision_config=vision | LAYER_SIZES)


def write_siglip(directory: str, image_size: int = 48, patch_size: int = 8) -> None:
    config = _create_matcher_config(hf.SiglipConfig, num_text_layers=1, max_positions=16)
    config.vision_config.update({"image_size": image_size, "patch_size": patch_size})
    create_seeded_model(hf.SiglipModel, config).save_pretrained(directory)
    _create_tokenizer(eos_token="</s>").save_pretrained(directory)
    size = {"height": image_size, "width": image_size}
    hf.SiglipImageProcessor(size=size).save_pretrained(directory)


def write_blip_vqa(directory: str) -> None:
    write_blip(directory, hf.BlipForQuestionAnswering)
    tokenizer = hf.AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens(["yes"])  # "no" maps to <unk>, so the two have different ids.
    tokenizer.save_pretrained(directory)


def write_blip(directory: str, model_class: Any = hf.BlipForImageTextRetrieval) -> None:
    config = _create_matcher_config(hf.BlipConfig, num_text_layers=8, max_positions=32)
    create_seeded_model(model_class, config).save_pretrained(directory)
    _create_tokenizer(cls_token="<s>", sep_token="</s>").save_pretrained(directory)
    hf.BlipImageProcessor(size={"height": 48, "width": 48}).save_pretrained(directory)
