"""Rejects the configurations under which AGLA cannot run or be exact, before any weights load."""

from collections.abc import Iterator
from importlib.util import find_spec

import vllm
from vllm import envs
from vllm.config import VllmConfig
from vllm.multimodal import MULTIMODAL_REGISTRY

from agla_vllm.config import AglaConfig, OptionError
from agla_vllm.errors import IncompatibleConfigError
from agla_vllm.matching.views import create_view
from agla_vllm.multimodal.registry import TRANSFORM_CLASSES
from agla_vllm.protocol import VISUAL_MODALITIES

SUPPORTED_VLLM_VERSION = (0, 36)


def validate_vllm_version() -> None:
    if vllm.__version_tuple__[:2] != SUPPORTED_VLLM_VERSION:
        supported = ".".join(map(str, SUPPORTED_VLLM_VERSION))
        raise IncompatibleConfigError(f"vLLM {vllm.__version__}: install vllm=={supported}.*")


def validate_vllm_config(vllm_config: VllmConfig) -> None:
    if reasons := list(_iter_incompatibilities(vllm_config)):
        raise IncompatibleConfigError(*reasons)


def validate_view_config(config: AglaConfig, vllm_config: VllmConfig) -> None:
    """Reject a default view that this model or this matcher cannot provide."""
    view = create_view(config)
    TRANSFORM_CLASSES[view.target](vllm_config.model_config).validate_model()
    if not config.has_matcher and view.reads_relevance:
        raise OptionError(f"--agla-view {config.view} needs a matcher; set --agla-matcher")


def validate_matcher_config(config: AglaConfig) -> None:
    """Reject inconsistent Ray options, and a Ray cluster that is unreachable."""
    if config.matcher_ray is None:
        if config.matcher_replicas > 1:
            raise OptionError("--agla-matcher-replicas needs --agla-matcher-ray")
        return
    if not config.has_matcher:
        raise OptionError("--agla-matcher-ray needs a matcher; set --agla-matcher")
    if ":" in (config.matcher_device or ""):
        raise OptionError(
            "With --agla-matcher-ray, Ray chooses the GPU; set --agla-matcher-device to cpu or "
            f"cuda, not {config.matcher_device}"
        )
    if not find_spec("ray"):
        raise OptionError("--agla-matcher-ray needs Ray; install agla-vllm[ray]")
    from agla_vllm.matching.ray_pool import check_reachable

    check_reachable(config.matcher_ray)


def _iter_incompatibilities(vllm_config: VllmConfig) -> Iterator[str]:
    model_config = vllm_config.model_config
    scheduler_config = vllm_config.scheduler_config
    parallel_config = vllm_config.parallel_config
    architecture = model_config.architecture
    if model_config.runner_type != "generate" or vllm_config.is_mm_encoder_only:
        yield f"{architecture} where it does not generate text (--runner, --mm-encoder-only)"
    elif not _accepts_visual_inputs(vllm_config):
        yield f"{architecture} where it takes no images or video as the modalities image or video"
    elif model_config.is_encoder_decoder:
        yield f"{architecture}, an encoder-decoder model"
    elif model_config.is_diffusion:
        yield f"{architecture}, a diffusion model"
    elif not scheduler_config.enable_chunked_prefill:
        yield "--no-enable-chunked-prefill: a pair holds back its last token"

    for name in ("max_num_seqs", "max_num_active_seqs", "max_num_scheduled_tokens"):
        if getattr(scheduler_config, name) == 1:
            yield f"--{name.replace('_', '-')} 1: a pair needs 2"

    scheduler_cls = scheduler_config.scheduler_cls
    settings = {
        "speculative decoding (--speculative-config)": vllm_config.speculative_config,
        "watermarking (--watermark-config)": vllm_config.watermark_config,
        "--enable-batch-sharded-sampling": parallel_config.enable_batch_sharded_sampling,
        "--return-sampling-mask": model_config.return_sampling_mask,
        f"another scheduler (--scheduler-cls {scheduler_cls})": scheduler_cls,
        "disaggregated prefill or a KV connector (--kv-transfer-config, --kv-offloading-size)": (
            vllm_config.kv_transfer_config
        ),
        "an encoder-cache connector (--ec-transfer-config)": vllm_config.ec_transfer_config,
        "auxiliary outputs (--enable-return-routed-experts)": vllm_config.aux_output_config.enabled,
        "the Rust front end (set VLLM_USE_RUST_FRONTEND=0)": envs.VLLM_USE_RUST_FRONTEND,
        "--distributed-executor-backend external_launcher": (
            parallel_config.distributed_executor_backend == "external_launcher"
        ),
    }
    yield from (description for description, is_set in settings.items() if is_set)


def _accepts_visual_inputs(vllm_config: VllmConfig) -> bool:
    model_config = vllm_config.model_config
    if not model_config.supports_multimodal_inputs:
        return False
    limits = MULTIMODAL_REGISTRY.get_processing_info(model_config).allowed_mm_limits
    return any(map(limits.get, VISUAL_MODALITIES))
