"""Start-up checks that need the loaded model, and the KV cache's limit on a pair's length."""

import bisect
import copy
import dataclasses

from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from agla_vllm.errors import IncompatibleConfigError


def validate_scheduler(scheduler: Scheduler) -> None:
    """Reject scheduler settings that vLLM derives from the loaded model."""
    if (alignment := scheduler.prefill_chunk_alignment) > 1:
        architecture = scheduler.vllm_config.model_config.architecture
        raise IncompatibleConfigError(
            f"{architecture}, whose prefill_chunk_alignment is {alignment}: a pair needs 1"
        )


def compute_max_pair_len(scheduler: Scheduler) -> int:
    """Return the largest sequence length, up to max_model_len, of which the KV cache holds two.

    Blocks that both members share are counted twice, so the limit does not depend on cache hits.
    """
    kv_cache_config = scheduler.kv_cache_config
    if not kv_cache_config.kv_cache_groups:
        return scheduler.max_model_len
    # One block is vLLM's null block, and a waiting sibling cannot allocate below the watermark.
    num_blocks = kv_cache_config.num_blocks - 1 - scheduler.kv_cache_manager.watermark_blocks
    # vLLM's bound allows two recurrent states per sequence, but frees a state only once its step
    # has been processed, so each further step in flight can hold another.
    num_recurrent_groups = sum(
        isinstance(manager, MambaManager)
        for manager in scheduler.kv_cache_manager.coordinator.single_type_managers
    )
    num_blocks -= 2 * num_recurrent_groups * (scheduler.vllm_config.max_concurrent_batches - 1)
    kv_cache_config = dataclasses.replace(kv_cache_config, num_blocks=num_blocks)
    vllm_config = copy.copy(scheduler.vllm_config)
    vllm_config.model_config = copy.copy(vllm_config.model_config)

    def exceeds_cache(sequence_len: int) -> bool:
        vllm_config.model_config.max_model_len = sequence_len
        return get_max_concurrency_for_kv_cache_config(vllm_config, kv_cache_config) < 2

    return bisect.bisect_left(range(1, scheduler.max_model_len + 1), True, key=exceeds_cache)
