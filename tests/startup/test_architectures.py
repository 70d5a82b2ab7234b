"""Every multimodal architecture in vLLM's registry passes through the start-up checks."""

import copy
from contextlib import suppress
from types import SimpleNamespace

import transformers
from vllm import EngineArgs
from vllm.model_executor.models.registry import ModelRegistry, _ModelInfo
from vllm.multimodal import MULTIMODAL_REGISTRY

from agla_vllm.config import AglaConfig
from agla_vllm.errors import IncompatibleConfigError
from agla_vllm.patches.arg_utils import enable_agla

# Their `get_model_state_cls` is an instance method.
INSTANCE_STATE_ARCHITECTURES = (
    "Glm5NextForConditionalGeneration",
    "KimiK3ForConditionalGeneration",
    "DeepseekV41ForCausalLM",
    "MuseSparkForConditionalGeneration",
)


def load_multimodal_classes():
    classes = {}
    for architecture, model in ModelRegistry.models.items():
        # vLLM itself cannot load some classes on this platform.
        with suppress(ImportError, NotImplementedError):
            classes[architecture] = model.load_model_cls()
    return {name: cls for name, cls in classes.items() if getattr(cls, "supports_multimodal", 0)}


def replace_architecture(template, architecture, model_class):
    """Return the template's config with this class, and transformers' default config for it."""
    vllm_config = copy.deepcopy(template)
    model_config = vllm_config.model_config
    with suppress(Exception):  # Other architectures keep the template's hf_config.
        model_config.hf_config = getattr(transformers, architecture).config_class()
    model_config.hf_config.architectures = [architecture]
    model_config.model_arch_config.architectures = [architecture]
    model_config._architecture = architecture
    model_config._model_info = _ModelInfo.from_model_cls(model_class)
    if model_config._model_info.is_pooling_model:
        model_config.runner_type = "pooling"
    for cached_name in ("_supports_multimodal_inputs_cache", "is_encoder_decoder", "is_diffusion"):
        vars(model_config).pop(cached_name, None)
    return vllm_config


def test_each_architecture_is_accepted_or_rejected_by_name(tiny_llava, monkeypatch):
    template = EngineArgs(tiny_llava).create_engine_config()
    get_processing_info, without_checkpoint = MULTIMODAL_REGISTRY.get_processing_info, set()

    def get_info_or_default(model_config):
        try:
            info = get_processing_info(model_config)
            assert info.allowed_mm_limits is not None
            return info
        except Exception:  # vLLM needs the checkpoint's own files to list its modalities.
            without_checkpoint.add(model_config.architecture)
            limits = {"image": 1}
            return SimpleNamespace(supported_mm_limits=limits, allowed_mm_limits=limits)

    monkeypatch.setattr(MULTIMODAL_REGISTRY, "get_processing_info", get_info_or_default)
    outcomes = {}
    for architecture, model_class in load_multimodal_classes().items():
        vllm_config = replace_architecture(template, architecture, model_class)
        try:
            enable_agla(AglaConfig(method="vcd"), vllm_config)
            outcomes[architecture] = "accepted"
        except IncompatibleConfigError as error:
            assert architecture in str(error)
            outcomes[architecture] = str(error)

    assert len(outcomes) > 150
    assert len(without_checkpoint) < len(outcomes) / 4
    for architecture in (*INSTANCE_STATE_ARCHITECTURES, "Qwen3VLForConditionalGeneration"):
        assert outcomes[architecture] == "accepted"
    assert "takes no images" in outcomes["Qwen2AudioForConditionalGeneration"]
    assert "does not generate" in outcomes["ColPaliForRetrieval"]
    assert "diffusion" in outcomes["DiffusionGemmaForBlockDiffusion"]
