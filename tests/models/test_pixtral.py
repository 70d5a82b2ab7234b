"""Pixtral in Mistral's format, whose chat template expands image tokens before the processor."""

import base64
import json
import re

import pytest
import transformers as hf
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from safetensors.torch import save_file
from vllm.multimodal.utils import encode_image_url

from agla_vllm.frontend import view_renderer
from agla_vllm.matching.views.crops import Zoom
from benchmarks.tiny_models import create_seeded_model, make_test_image
from tests.support.engines import assert_no_leaks, create_llm
from tests.support.families import FIRST_CHAR_TOKEN_ID, TEXT_CONFIG, VISION_CONFIG
from tests.support.family_oracles import MistralChatOracle
from tests.support.model_harness import ModelHarness, make_image_sets

pytestmark = pytest.mark.ci

VOCAB_SIZE = FIRST_CHAR_TOKEN_ID + 256  # One token per byte.
IMAGE_TOKEN_ID = 10
HEAD_DIM = 64
MAX_IMAGE_SIZE = 64  # Larger test images are scaled down.
ENCODER_CONFIG = VISION_CONFIG | {"image_size": MAX_IMAGE_SIZE, "num_channels": 3}
PARAMS = {
    "dim": 128,
    "hidden_dim": 128,
    "n_layers": 2,
    "n_heads": 2,
    "n_kv_heads": 1,
    "head_dim": HEAD_DIM,
    "norm_eps": 1e-6,
    "rope_theta": 1e4,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 512,
    "vision_encoder": ENCODER_CONFIG | {"rope_theta": 1e4, "image_token_id": IMAGE_TOKEN_ID},
}
TEKKEN = {
    "config": {
        "version": "v3",
        "pattern": r"\S+|\s+",
        "default_vocab_size": VOCAB_SIZE,
        "default_num_special_tokens": FIRST_CHAR_TOKEN_ID,
    },
    "vocab": [
        {"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode(), "token_str": None}
        for i in range(256)
    ],
    "multimodal": {"image_patch_size": 8, "max_image_size": MAX_IMAGE_SIZE},
}
# Maps transformers' weight names to Mistral's.
WEIGHT_NAME_PATTERNS = {
    r"^model\.language_model\.": "",
    r"^model\.vision_tower": "vision_encoder",
    r"^model\.multi_modal_projector": "vision_language_adapter",
    "linear_1": "w_in",
    "linear_2": "w_out",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "mlp": "feed_forward",
    r"\b([qkvo])_proj": r"w\1",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}
MISTRAL_FORMATS = dict.fromkeys(("tokenizer_mode", "config_format", "load_format"), "mistral")
ALL_MEDIA = [make_image_sets(count)[index] for index, count in enumerate((1, 2, 2))]


class ChatHarness(ModelHarness):
    """Sends each prompt to `LLM.chat`, as one message with its images before its text."""

    def generate_outputs(self, requests):
        conversations = []
        for prompt, _ in requests:
            urls = map(encode_image_url, prompt["multi_modal_data"]["image"])
            parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            parts.append({"type": "text", "text": prompt["prompt"]})
            conversations.append([{"role": "user", "content": parts}])
        return self.llm.chat(conversations, [params for _, params in requests], use_tqdm=False)


def convert_weights(weights):
    """Return transformers' `weights` with Mistral's names and layout."""
    for pattern, replacement in WEIGHT_NAME_PATTERNS.items():
        weights = {re.sub(pattern, replacement, name): w for name, w in weights.items()}
    for name, weight in weights.items():
        # Mistral's RoPE rotates adjacent channels, and transformers' the two halves of a head.
        if re.search(r"\.w[qk]\.", name):
            halves = weight.unflatten(0, (-1, 2, HEAD_DIM // 2))
            weights[name] = halves.transpose(1, 2).reshape(weight.shape)
    return weights


def write_checkpoint(directory):
    """Save the model in Mistral's format, and return its oracle, which runs transformers."""
    config = hf.LlavaConfig(
        vision_config=hf.PixtralVisionConfig(**ENCODER_CONFIG, hidden_act="silu"),
        text_config=hf.MistralConfig(
            **TEXT_CONFIG | {"vocab_size": VOCAB_SIZE}, head_dim=HEAD_DIM, sliding_window=None
        ),
        image_token_index=IMAGE_TOKEN_ID,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    model = create_seeded_model(hf.LlavaForConditionalGeneration, config).eval()
    model.lm_head.weight.data[:FIRST_CHAR_TOKEN_ID] = 0
    save_file(convert_weights(model.state_dict()), directory / "consolidated.safetensors")
    (directory / "params.json").write_text(json.dumps(PARAMS))
    (directory / "tekken.json").write_text(json.dumps(TEKKEN))
    return MistralChatOracle(model, MistralTokenizer.from_file(str(directory / "tekken.json")))


@pytest.fixture(scope="module")
def harness(tmp_path_factory, tiny_siglip):
    oracle = write_checkpoint(directory := tmp_path_factory.mktemp("pixtral"))
    options = MISTRAL_FORMATS | {"max_model_len": 256, "limit_mm_per_prompt": {"image": 2}}
    with create_llm(str(directory), tiny_siglip, **options) as llm:
        yield ChatHarness({"image": ""}, llm, oracle, tiny_siglip)


@pytest.mark.parametrize(
    ("view", "view_size"), [("pixel", None), ("zoom", None), ("pixel", 24), ("zoom", 56)]
)
def test_tokens_equal_the_oracle(harness, view, view_size):
    harness.assert_outputs_equal(*harness.make_cases(ALL_MEDIA, view, view_size=view_size))


def test_tokens_equal_the_oracle_with_a_full_width_crop(harness, monkeypatch):
    """Unless it is magnified, such a crop's token grid is a suffix of its image's."""
    crop_ratios, compute_pixel_box = [], Zoom.compute_pixel_box

    def record_crop_ratio(self, image, relevance):
        left, top, right, bottom = box = compute_pixel_box(self, image, relevance)
        crop_ratios.append(((right - left) / image.width, (bottom - top) / image.height))
        return box

    cases = harness.make_cases(ALL_MEDIA, "zoom", query="w5 on the left")
    monkeypatch.setattr(Zoom, "compute_pixel_box", record_crop_ratio)
    harness.assert_outputs_equal(*cases)
    width_ratios, height_ratios = zip(*crop_ratios, strict=True)
    assert set(width_ratios) == {1}
    assert min(height_ratios) <= 0.75


def test_each_image_gets_the_token_grid_of_its_view(harness):
    media = {"image": [make_test_image(1, (64, 32)), make_test_image(2, (16, 16))]}
    with harness.record_embedding_counts() as embedding_counts:
        harness.generate_paired_token(media, agla_view_size=24)
    assert embedding_counts == [[8 * 4, 2 * 2], [3 * 3, 3 * 3]]


@pytest.mark.parametrize("image_count", [1, 2])
def test_placeholders_without_embeddings_fail_the_request(harness, image_count, monkeypatch):
    """vLLM finds the view's 4x4 token grid at the end of the image's 4x8, and raises no error."""
    monkeypatch.setattr(
        view_renderer,
        "resize_expanded_placeholders",
        lambda source, *_: source.prompt["prompt_token_ids"],
    )
    media = {"image": [make_test_image(seed, (32, 64)) for seed in range(image_count)]}
    output = harness.generate_paired_token(media, agla_view_size=32)
    assert (output.finish_reason, list(output.token_ids)) == ("error", [])
    assert f"{16 * image_count} more placeholder tokens than" in output.stop_reason
    assert_no_leaks(harness.llm)
