"""`EngineCore`: accounts for parked requests in rejections, shutdown and load balancing."""

import functools
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import DPEngineCoreProc, EngineCore, EngineCoreProc

from agla_vllm.core.scheduler import SIBLING_REJECTED_ERROR, PairScheduler
from agla_vllm.protocol import Role, get_metadata, make_failure_request
from agla_vllm.utils.logging import logger

from .patching import Function, check_signature, patch_function

# The private methods that PairScheduler overrides. If vLLM renamed one, it would never be called.
SCHEDULER_OVERRIDES = {
    "_clip_prefill_chunk_end": ("request", "num_computed_tokens", "num_new_tokens"),
    "_free_request": ("request", "delay_free_blocks"),
    "_get_local_prefix_cache_hit": ("request", "max_cache_hit_length"),
    "_handle_blocked_waiting_request": ("request",),
    "_preempt_request": ("request", "timestamp", "drop_stale_output"),
    "_update_request_with_output": ("request", "new_token_ids", "is_stale"),
}


def create_scheduler(**kwargs: Any) -> PairScheduler:
    """The plugin's `scheduler_cls`."""
    install()
    return PairScheduler(**kwargs)


@functools.cache
def install() -> None:
    for name, parameters in SCHEDULER_OVERRIDES.items():
        check_signature(Scheduler, name, "self", *parameters)
    # KVBlockRetentionManager relies on the scheduler freeing a preempted request's blocks here.
    check_signature(Scheduler, "_free_request_blocks", "self", "request")
    check_signature(KVCacheManager, "free", "self", "request")

    @patch_function(EngineCore, "preprocess_add_request", "self", "request")
    def preprocess_add_request(original: Function, self: EngineCore, request: Any) -> Any:
        try:
            return original(self, request)
        except Exception:
            metadata = get_metadata(request.sampling_params)
            if not metadata or metadata.role != Role.SIBLING:
                raise
            # vLLM would report the request as finished, and leave its primary parked.
            request_id, client_index = request.request_id, request.client_index
            logger.exception("Cannot add the AGLA sibling of request %r", request_id)
            failure = make_failure_request(request_id, SIBLING_REJECTED_ERROR, client_index)
            return original(self, failure)

    @patch_function(EngineCoreProc, "_handle_shutdown", "self")
    def handle_shutdown(original: Function, self: EngineCoreProc) -> bool:
        if isinstance(self.scheduler, PairScheduler):
            self.scheduler.is_draining = not self.is_running()
        return original(self)

    @patch_function(EngineCoreProc, "_reject_add_in_shutdown", "self", "request")
    def reject_add_in_shutdown(original: Function, self: EngineCoreProc, request: Any) -> bool:
        scheduler = self.scheduler
        if isinstance(scheduler, PairScheduler) and scheduler.is_parked(request.request_id):
            return False
        return original(self, request)

    def publish_request_counts(original: Function, self: EngineCoreProc) -> None:
        self.scheduler.counts_parked_requests = True
        try:
            original(self)
        finally:
            self.scheduler.counts_parked_requests = False

    for owner in (EngineCoreProc, DPEngineCoreProc):
        patch_function(owner, "_maybe_publish_request_counts", "self")(publish_request_counts)
