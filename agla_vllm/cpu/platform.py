"""The CPU platform, which selects vLLM's worker, attention backend and kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import psutil
import torch
from vllm.logger import init_logger
from vllm.platforms.interface import Platform, PlatformEnum

from agla_vllm.utils.logging import logger as plugin_logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

logger = init_logger(plugin_logger.name)  # The same logger, with `warning_once` added.


class InterpretedCpuPlatform(Platform):
    # Not PlatformEnum.CPU: that selects C++ ops which only the CPU wheel has.
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    ray_device_key = "GPU"  # A logical resource in Ray, set by `ray start --num-gpus`.
    # Some helpers are wrapped in torch.compile even in eager mode, and
    # Inductor would need a C++ compiler.
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # The candidates for `--dtype auto`. Most CPUs only emulate half precision.
        return [torch.float32]

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        logger.warning_once("No GPU was found: agla-vllm runs vLLM on the CPU, which is slow.")
        parallel_config = vllm_config.parallel_config
        if parallel_config.worker_cls == "auto":
            parallel_config.worker_cls = "agla_vllm.cpu.worker.InterpretedCpuWorker"
        parallel_config.disable_custom_all_reduce = True

        if (model_config := vllm_config.model_config) is not None:
            model_config.enforce_eager = True
            # As on CUDA: an image with bidirectional attention must be prefilled in one step.
            if model_config.is_mm_prefix_lm and vllm_config.scheduler_config.is_multimodal_model:
                vllm_config.scheduler_config.disable_chunked_mm_input = True
        compilation_config = vllm_config.compilation_config
        compilation_config.mode = CompilationMode.NONE
        compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        compilation_config.custom_ops = ["none"]  # Use each op's native torch implementation.

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        return "agla_vllm.cpu.attention.SdpaBackend"

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from agla_vllm.cpu import kernels

        kernels.register_kernel_overrides()

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def current_device(cls) -> torch.device:
        return torch.device("cpu")

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm.distributed.device_communicators.cpu_communicator.CpuCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing: the wheel's compiled ops need the CUDA driver."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: torch.types.Device = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch.get_num_threads()

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """Do nothing: there is only one device."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Do nothing: the caller has already seeded torch's CPU generator."""
