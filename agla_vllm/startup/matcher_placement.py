"""Selects the matcher's device, and computes the GPU memory to reserve for it."""

import math

from vllm.config import ParallelConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.utils.mem_constants import GiB_bytes

from agla_vllm.config import PLUGIN_NAME, AglaConfig, OptionError
from agla_vllm.matching.batching import FEATURE_CACHE_BYTES
from agla_vllm.matching.loading import MATCHER_MEMORY_REMEDY, get_weight_bytes
from agla_vllm.protocol import RESERVATION_KEY, GpuReservation

# Estimates. `make check-gpu` compares them with the measured peak.
ACTIVATION_BYTES = 3 * GiB_bytes // 2
CUDA_CONTEXT_BYTES = 3 * GiB_bytes // 4


def place_matcher(config: AglaConfig, vllm_config: VllmConfig) -> None:
    """Write the resolved `matcher_device` and the GpuReservation into `additional_config`."""
    if config.matcher_ray or not config.has_matcher:
        return
    num_weight_bytes = get_weight_bytes(config.matcher)  # Also fails early on a wrong name.
    device, num_matchers = _select_device(config.matcher_device, vllm_config.parallel_config)
    options = config.model_dump(exclude_unset=True) | {"matcher_device": device}
    vllm_config.additional_config = {**vllm_config.additional_config, PLUGIN_NAME: options}
    # With --kv-cache-memory-bytes, the user has sized the KV cache.
    if num_matchers and vllm_config.cache_config.kv_cache_memory_bytes is None:
        num_bytes = num_matchers * get_reservation_bytes(num_weight_bytes)
        description = (
            f"The AGLA matcher {config.matcher!r} reserves {num_bytes / GiB_bytes:.2f} GiB of GPU "
            f"memory, which the KV cache cannot use. {MATCHER_MEMORY_REMEDY}."
        )
        vllm_config.additional_config[RESERVATION_KEY] = GpuReservation(num_bytes, description)


def get_reservation_bytes(num_weight_bytes: int) -> int:
    """Return the GPU memory that one API server's matcher may use."""
    return num_weight_bytes + FEATURE_CACHE_BYTES + ACTIVATION_BYTES + CUDA_CONTEXT_BYTES


def _select_device(device: str | None, parallel_config: ParallelConfig) -> tuple[str, int]:
    """Return this API server's matcher device, and the most matchers on any GPU of the model."""
    if not current_platform.is_cuda_alike():
        if device not in (None, "cpu"):
            raise OptionError(f"--agla-matcher-device is {device}, but vLLM found no GPU")
        return "cpu", 0
    num_api_servers = max(parallel_config._api_process_count, 1)
    replicas = _get_devices_by_replica(parallel_config)
    if device is None:
        replica_devices = replicas[max(parallel_config._api_process_rank, 0) % len(replicas)]
        return replica_devices[0], math.ceil(num_api_servers / len(replicas))
    device = "cuda:0" if device == "cuda" else device
    # Ray chooses the model's GPUs later, so any GPU may be one of them.
    backends = parallel_config.distributed_executor_backend, parallel_config.data_parallel_backend
    may_share_gpu = ("ray" in backends and device != "cpu") or any(device in r for r in replicas)
    return device, num_api_servers if may_share_gpu else 0


def _get_devices_by_replica(parallel_config: ParallelConfig) -> list[list[str]]:
    """Return the devices of each data-parallel replica on this machine."""
    device_ids = list(range(current_platform.device_count()))
    if assigned_ids := parallel_config.assigned_physical_gpu_ids:
        physical_ids = list(map(current_platform.device_id_to_physical_device_id, device_ids))
        device_ids = list(map(physical_ids.index, assigned_ids))
    world_size = parallel_config.world_size
    ranks = range(max(parallel_config.data_parallel_size_local, 1))
    if (local_rank := parallel_config.data_parallel_rank_local) is not None:
        ranks = range(local_rank, local_rank + 1)  # Offline, each rank has its own process.
    replicas = (device_ids[rank * world_size : (rank + 1) * world_size] for rank in ranks)
    return [[f"cuda:{index}" for index in ids] for ids in replicas if ids] or [["cuda:0"]]
