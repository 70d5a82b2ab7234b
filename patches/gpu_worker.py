"""`Worker`: subtracts the matcher's memory from the KV cache, and checks the sampler."""

import functools
from typing import Any

from vllm.config import VllmConfig

from agla_vllm.protocol import get_reservation

from .patching import Function, patch_function

# vLLM passes only the multimodal config to `reserve_mm_ipc_gpu_memory`, so its id is the key.
_vllm_configs: dict[int, VllmConfig] = {}


def register_config(vllm_config: VllmConfig) -> None:
    """Apply these patches to the worker that has this config."""
    install()
    _vllm_configs.clear()  # A process initializes one worker at a time.
    _vllm_configs[id(vllm_config.model_config.multimodal_config)] = vllm_config


@functools.cache
def install() -> None:
    from vllm.v1.worker import extensible_kv_cache, gpu_worker

    from agla_vllm.worker.validation import subtract_reservation, validate_sampler

    def reserve_memory(original: Function, available_bytes: int, mm_config: Any, *args: Any) -> int:
        available_bytes = original(available_bytes, mm_config, *args)
        vllm_config = _vllm_configs.get(id(mm_config))
        if vllm_config and (reservation := get_reservation(vllm_config.additional_config)):
            return subtract_reservation(available_bytes, reservation)
        return available_bytes

    # Each module sizes the cache from its own measurement: before and after warm-up.
    for module in (gpu_worker, extensible_kv_cache):
        parameters = "available_kv_cache_memory_bytes", "mm_config"
        patch_function(module, "reserve_mm_ipc_gpu_memory", *parameters)(reserve_memory)

    # The first call that a worker gets after it has loaded the model and built the sampler.
    @patch_function(gpu_worker.Worker, "get_kv_cache_layer_configs", "self")
    def get_kv_cache_layer_configs(original: Function, self: Any) -> Any:
        if id(self.model_config.multimodal_config) in _vllm_configs:
            validate_sampler(self.model_runner.sampler, self.model_config)
        return original(self)
