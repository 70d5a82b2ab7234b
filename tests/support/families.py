"""A tiny seeded model of each family, with its real architecture and processor class."""

import string
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models

from benchmarks.tiny_models import create_seeded_model

from .family_oracles import WholeSequenceOracle

VOCAB_SIZE = 192
FIRST_CHAR_TOKEN_ID = 64  # Lower ids are special tokens, which are never sampled.
LAYER_CONFIG = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
VISION_CONFIG = LAYER_CONFIG | {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
TEXT_CONFIG = LAYER_CONFIG | {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": VOCAB_SIZE,
}
TEXT_CONFIG |= {
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TILE_SIZE = {"height": 32, "width": 32}
GRID_PINPOINTS = [[32, 64], [64, 32]]
UNTIED_EMBEDDINGS = {"tie_word_embeddings": False}
FAMILIES = {}


@dataclass(frozen=True)
class Family:
    build: Callable  # Returns the model's class, its config and its processor.
    placeholders: dict  # The prompt's placeholder text, by modality.
    weight_prefix: str  # Of each weight's name in the checkpoint.

    def write_checkpoint(self, directory):
        """Save the model and its processor to `directory`, and return its oracle."""
        model_class, config, processor = self.build()
        model = create_seeded_model(model_class, config).eval()
        model.get_output_embeddings().weight.data[:FIRST_CHAR_TOKEN_ID] = 0
        model.save_pretrained(directory)
        processor.save_pretrained(directory)
        # Named as in the published checkpoints, which vLLM expects.
        weights = load_file(path := f"{directory}/model.safetensors")
        if any(name.startswith("vision_tower.encoder.layers") for name in weights):
            tower_prefix = "vision_tower."
            weights = {
                k.replace(tower_prefix, f"{tower_prefix}vision_model."): v
                for k, v in weights.items()
            }
        if "query_tokens" in weights:  # Published InstructBLIP checkpoints have this buffer.
            weights["qformer.embeddings.position_ids"] = torch.arange(64)[None]
        save_file({self.weight_prefix + k: v for k, v in weights.items()}, path, {"format": "pt"})
        return WholeSequenceOracle(model, type(processor).from_pretrained(directory))


def register_family(weight_prefix="", **placeholders):
    """Return a decorator that adds a build function to FAMILIES, without its `build_` prefix."""

    def register(build):
        FAMILIES[build.__name__.removeprefix("build_")] = Family(build, placeholders, weight_prefix)

    return register


def make_char_tokenizer(*extra_tokens, words=(), **named_tokens):
    """Return a tokenizer with one token per character, so that it can encode timestamps."""
    special_tokens = [
        "<pad>",
        "<s>",
        "</s>",
        *dict.fromkeys([*named_tokens.values(), *extra_tokens]),
    ]
    special_tokens += [f"<{i}>" for i in range(len(special_tokens), FIRST_CHAR_TOKEN_ID)]
    tokens = [*special_tokens, *string.printable, *words]
    tokens += [chr(0x400 + i) for i in range(len(tokens), VOCAB_SIZE)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.add_tokens(list(words))
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=named_tokens,
    )


def _build_llava_components(processor_class, image_processor):
    return processor_class(
        image_processor,
        make_char_tokenizer(image_token="<image>"),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ), {
        "vision_config": hf.CLIPVisionConfig(**VISION_CONFIG),
        "text_config": hf.LlamaConfig(**TEXT_CONFIG),
        "image_token_index": 3,
    }


@register_family(image="<image>")
def build_llava_1_5():
    image_processor = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=TILE_SIZE)
    processor, config_fields = _build_llava_components(hf.LlavaProcessor, image_processor)
    return hf.LlavaForConditionalGeneration, hf.LlavaConfig(**config_fields), processor


@register_family(image="<image>")
def build_llava_next():
    grid_options = {"image_grid_pinpoints": GRID_PINPOINTS}
    image_processor = hf.LlavaNextImageProcessor(
        size={"shortest_edge": 32}, crop_size=TILE_SIZE, **grid_options
    )
    processor, config_fields = _build_llava_components(hf.LlavaNextProcessor, image_processor)
    config = hf.LlavaNextConfig(**config_fields, **grid_options)
    return hf.LlavaNextForConditionalGeneration, config, processor


@register_family(image="<image>", video="<video>")
def build_llava_onevision():
    processor = hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size=TILE_SIZE, image_grid_pinpoints=GRID_PINPOINTS),
        make_char_tokenizer(image_token="<image>", video_token="<video>"),
        hf.LlavaOnevisionVideoProcessor(size=TILE_SIZE),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
    )
    config = hf.LlavaOnevisionConfig(
        vision_config=hf.SiglipVisionConfig(**VISION_CONFIG, vision_use_head=False),
        text_config=hf.Qwen2Config(**TEXT_CONFIG),
        image_token_index=3,
        video_token_index=4,
        image_grid_pinpoints=GRID_PINPOINTS,
    )
    return hf.LlavaOnevisionForConditionalGeneration, config, processor


@register_family(image="")
def build_instructblip():
    processor = hf.InstructBlipProcessor(
        hf.BlipImageProcessor(size=TILE_SIZE),
        make_char_tokenizer("<image>"),
        make_char_tokenizer("<x>"),
        num_query_tokens=8,
    )
    qformer = LAYER_CONFIG | {"num_attention_heads": 2, "vocab_size": VOCAB_SIZE}
    config = hf.InstructBlipConfig(
        vision_config=VISION_CONFIG,
        qformer_config=qformer | {"max_position_embeddings": 64},
        text_config=hf.LlamaConfig(**TEXT_CONFIG, architectures=["LlamaForCausalLM"]),
        num_query_tokens=8,
        image_token_index=3,
    )
    return hf.InstructBlipForConditionalGeneration, config, processor


QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
QWEN_TOKEN_IDS = {f"{name}_id": i for i, name in enumerate(QWEN_TOKENS, start=3)}
QWEN_PLACEHOLDERS = {
    modality: f"<|vision_start|><|{modality}_pad|><|vision_end|>" for modality in ("image", "video")
}
QWEN_PROCESSOR_CONFIG = {"size": {"shortest_edge": 16**2, "longest_edge": 160**2}, "patch_size": 8}
QWEN_PROCESSOR_CONFIG |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN_VISION_CONFIG = {"depth": 2, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}
QWEN_VISION_CONFIG |= {"patch_size": 8, "out_hidden_size": 128}
WINDOW_ATTENTION = {"window_size": 32, "fullatt_block_indexes": [1]}
M_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
INTERLEAVED_M_ROPE = {"rope_parameters": M_ROPE | {"mrope_interleaved": True}, "head_dim": 64}
LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
LINEAR_ATTENTION |= {"linear_key_head_dim": 32, "linear_value_head_dim": 16}
LINEAR_ATTENTION |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
LINEAR_ATTENTION["rope_parameters"] = INTERLEAVED_M_ROPE["rope_parameters"] | {
    "mrope_section": [3, 3, 2]
}


def _build_qwen_processor(processor_class, video_class):
    image_processor, video_processor = (
        hf.Qwen2VLImageProcessor(**QWEN_PROCESSOR_CONFIG),
        video_class(**QWEN_PROCESSOR_CONFIG),
    )
    return processor_class(image_processor, make_char_tokenizer(**QWEN_TOKENS), video_processor)


@register_family(**QWEN_PLACEHOLDERS)
def build_qwen2_vl():
    vision = {"depth": 2, "embed_dim": 128, "hidden_size": 128, "mlp_ratio": 1, "num_heads": 2}
    config = hf.Qwen2VLConfig(
        text_config=TEXT_CONFIG | {"rope_parameters": M_ROPE},
        vision_config=vision | {"patch_size": 8},
        **QWEN_TOKEN_IDS,
    )
    processor = _build_qwen_processor(hf.Qwen2VLProcessor, hf.Qwen2VLVideoProcessor)
    return hf.Qwen2VLForConditionalGeneration, config, processor


@register_family(**QWEN_PLACEHOLDERS)
def build_qwen2_5_vl():
    config = hf.Qwen2_5_VLConfig(
        text_config=TEXT_CONFIG | {"rope_parameters": M_ROPE},
        vision_config=QWEN_VISION_CONFIG | WINDOW_ATTENTION,
        **QWEN_TOKEN_IDS,
    )
    processor = _build_qwen_processor(hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor)
    return hf.Qwen2_5_VLForConditionalGeneration, config, processor


@register_family(**QWEN_PLACEHOLDERS)
def build_qwen3_vl():
    vision = QWEN_VISION_CONFIG | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    config = hf.Qwen3VLConfig(
        text_config=TEXT_CONFIG | INTERLEAVED_M_ROPE, vision_config=vision, **QWEN_TOKEN_IDS
    )
    processor = _build_qwen_processor(hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor)
    return hf.Qwen3VLForConditionalGeneration, config, processor


@register_family(**QWEN_PLACEHOLDERS)
def build_qwen3_5():
    config = hf.Qwen3_5Config(
        text_config=TEXT_CONFIG | LINEAR_ATTENTION,
        vision_config=QWEN_VISION_CONFIG
        | {"num_position_embeddings": 16, "deepstack_visual_indexes": []},
        **QWEN_TOKEN_IDS,
    )
    processor = _build_qwen_processor(hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor)
    return hf.Qwen3_5ForConditionalGeneration, config, processor


@register_family(
    "thinker.",
    image="<|vision_bos|><|IMAGE|><|vision_eos|>",
    audio="<|audio_bos|><|AUDIO|><|audio_eos|>",
)
def build_qwen2_5_omni():
    tokens = {f"{name}_token": f"<|{name.upper()}|>" for name in ("image", "video", "audio")}
    delimiters = ("vision_bos", "vision_eos", "audio_bos", "audio_eos")
    processor = hf.Qwen2_5OmniProcessor(
        hf.Qwen2VLImageProcessor(**QWEN_PROCESSOR_CONFIG),
        hf.Qwen2VLVideoProcessor(**QWEN_PROCESSOR_CONFIG),
        hf.WhisperFeatureExtractor(feature_size=16, chunk_length=2),
        make_char_tokenizer(**tokens, **{f"{end}_token": f"<|{end}|>" for end in delimiters}),
    )
    audio = {"num_mel_bins": 16, "encoder_layers": 1, "encoder_attention_heads": 2}
    config = hf.Qwen2_5OmniThinkerConfig(
        audio_config=audio | {"encoder_ffn_dim": 128, "d_model": 128, "output_dim": 128},
        vision_config=QWEN_VISION_CONFIG | WINDOW_ATTENTION | {"tokens_per_second": 25},
        text_config=TEXT_CONFIG | {"rope_parameters": M_ROPE} | UNTIED_EMBEDDINGS,
        image_token_index=3,
        video_token_index=4,
        audio_token_index=5,
        vision_start_token_id=6,
        vision_end_token_id=7,
        audio_start_token_id=8,
        audio_end_token_id=9,
    )
    return hf.Qwen2_5OmniThinkerForConditionalGeneration, config, processor


@register_family(image="<start_of_image>")
def build_gemma3():
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    newline_tokens = ["\n" * count for count in (2, 3, 4)]
    tokenizer = make_char_tokenizer(
        words=newline_tokens, image_token="<image_soft_token>", **tokens
    )
    text = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
    config = hf.Gemma3Config(
        text_config=TEXT_CONFIG
        | text
        | {"head_dim": 64, "query_pre_attn_scalar": 64}
        | UNTIED_EMBEDDINGS,
        vision_config=VISION_CONFIG | {"vision_use_head": False},
        mm_tokens_per_image=16,
        image_token_index=3,
        boi_token_index=4,
        eoi_token_index=5,
        **UNTIED_EMBEDDINGS,
    )
    image_processor = hf.Gemma3ImageProcessor(size=TILE_SIZE)
    processor = hf.Gemma3Processor(image_processor, tokenizer, image_seq_length=16)
    return hf.Gemma3ForConditionalGeneration, config, processor


INTERNVL_TOKENS = {
    "context_image_token": "<IMG_CONTEXT>",
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "video_token": "<video>",
}


@register_family(image="<IMG_CONTEXT>")
def build_internvl_hf():
    processor = hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(size=TILE_SIZE, max_patches=2),
        make_char_tokenizer(**INTERNVL_TOKENS),
        hf.InternVLVideoProcessor(size=TILE_SIZE),
        image_seq_length=4,
    )
    config = hf.InternVLConfig(
        vision_config=VISION_CONFIG | {"attention_bias": True},
        text_config=hf.Qwen2Config(**TEXT_CONFIG, architectures=["Qwen2ForCausalLM"]),
        image_token_id=3,
        image_seq_length=4,
        **UNTIED_EMBEDDINGS,
    )
    return hf.InternVLForConditionalGeneration, config, processor


@register_family(image="<image>")
def build_smolvlm():
    tile_tokens = (f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))
    tokens = {"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = hf.SmolVLMProcessor(
        hf.SmolVLMImageProcessor(**sizes),
        make_char_tokenizer(*tile_tokens, image_token="<image>", **tokens),
        hf.SmolVLMVideoProcessor(**sizes),
        image_seq_len=4,
    )
    config = hf.SmolVLMConfig(
        vision_config=VISION_CONFIG,
        text_config=hf.LlamaConfig(**TEXT_CONFIG),
        image_token_id=3,
        pad_token_id=0,
    )
    return hf.SmolVLMForConditionalGeneration, config, processor


@register_family(image="<|image_pad|>")
def build_minicpm_v_4_6():
    delimiters = {
        f"{name}_{end}_token": f"<{slash}{name}>"
        for name in ("image", "slice", "image_id")
        for end, slash in (("start", ""), ("end", "/"))
    }
    sizes = {"scale_resolution": 64, "patch_size": 8, "max_slice_nums": 2}
    processor = hf.MiniCPMV4_6Processor(
        hf.MiniCPMV4_6ImageProcessor(**sizes),
        hf.MiniCPMV4_6VideoProcessor(**sizes),
        make_char_tokenizer(image_token="<|image_pad|>", video_token="<|video_pad|>", **delimiters),
    )
    config = hf.MiniCPMV4_6Config(
        text_config=hf.Qwen3_5TextConfig(**TEXT_CONFIG | LINEAR_ATTENTION),
        vision_config=VISION_CONFIG | {"image_size": 64},
        insert_layer_id=0,
        image_size=64,
        image_token_id=3,
        video_token_id=4,
    )
    return hf.MiniCPMV4_6ForConditionalGeneration, config, processor
