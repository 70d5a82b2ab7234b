"""InternVL's own checkpoints, which transformers cannot load. The oracle runs plain vLLM."""

import json

import pytest
import torch

from benchmarks.tiny_models import randomize_weights
from tests.support.engines import create_llm
from tests.support.families import (
    FIRST_CHAR_TOKEN_ID,
    INTERNVL_TOKENS,
    TEXT_CONFIG,
    VISION_CONFIG,
    make_char_tokenizer,
)
from tests.support.family_oracles import PlainVllmOracle
from tests.support.model_harness import ModelHarness, make_image_sets

# Such a checkpoint includes the source of its config class.
CONFIG_CLASS = """
from transformers import PreTrainedConfig, Qwen2Config

class Config(PreTrainedConfig):
    model_type = "internvl_chat"

    def __init__(self, vision_config=None, llm_config=None, **rest):
        self.vision_config = PreTrainedConfig(**vision_config or {})
        self.llm_config = Qwen2Config(**llm_config or {})
        super().__init__(**rest)
"""
CONFIG = {
    "architectures": ["InternVLChatModel"],
    "model_type": "internvl_chat",
    "auto_map": {"AutoConfig": "configuration.Config"},
    "llm_config": TEXT_CONFIG | {"architectures": ["Qwen2ForCausalLM"]},
    "vision_config": VISION_CONFIG
    | {"qkv_bias": True, "qk_normalization": False, "norm_type": "layer_norm"}
    | {"hidden_act": "gelu", "layer_norm_eps": 1e-6, "initializer_factor": 1.0},
    "force_image_size": 32,
    "downsample_ratio": 0.5,
    "ps_version": "v2",
    "select_layer": -1,
    "dynamic_image_size": True,
    "use_thumbnail": True,
    "min_dynamic_patch": 1,
    "max_dynamic_patch": 2,
    "tie_word_embeddings": False,
}
OPTIONS = {"load_format": "dummy", "trust_remote_code": True, "max_model_len": 256}
OPTIONS |= {"limit_mm_per_prompt": {"image": 2}, "max_logprobs": -1}


def initialize_weights(model):
    torch.manual_seed(0)
    for name, weight in randomize_weights(model).named_parameters():
        if weight.ndim == 1:
            weight.data.fill_(not name.endswith("bias"))
    model.language_model.lm_head.weight.data[:FIRST_CHAR_TOKEN_ID] = 0


@pytest.mark.slow
def test_tokens_equal_the_oracle_with_one_image_and_with_two(tmp_path, tiny_siglip):
    (tmp_path / "configuration.py").write_text(CONFIG_CLASS)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    make_char_tokenizer("<image>", **INTERNVL_TOKENS).save_pretrained(tmp_path)
    with create_llm(str(tmp_path), enable_prefix_caching=False, **OPTIONS) as plain_llm:
        plain_llm.apply_model(initialize_weights)
        harness = ModelHarness({"image": "<image>"}, None, PlainVllmOracle(plain_llm), tiny_siglip)
        cases = [harness.make_cases(make_image_sets(count)) for count in (1, 2)]
        cases.append(harness.make_cases(make_image_sets(1), "zoom"))
    with create_llm(str(tmp_path), tiny_siglip, **OPTIONS) as harness.llm:
        harness.llm.apply_model(initialize_weights)
        for case in cases:
            harness.assert_outputs_equal(*case)
        harness.assert_resized_views_are_accepted(make_image_sets(2)[0])
