"""Lets a parked primary keep its KV blocks until another request needs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request


class KVBlockRetentionManager(KVCacheManager):
    """A KV cache manager in which a preempted request can retain its blocks.

    The prefix cache holds whole blocks only, and recomputing the remainder can need an image's
    encoder output, which is evicted early. A primary that retains its blocks recomputes two tokens.
    """

    def __init__(self, manager: KVCacheManager, replays_prefix: bool) -> None:
        """Take over the state of `manager`, which vLLM's scheduler constructs."""
        self.__dict__ = manager.__dict__
        self.retained_requests: dict[Request, None] = {}  # Oldest first.
        self._request_to_retain: Request | None = None
        # A sliding window or a recurrent state cannot return to an earlier position.
        self._can_retain_blocks = not replays_prefix and all(
            type(group_manager) is FullAttentionManager
            for group_manager in self.coordinator.single_type_managers
        )

    @contextmanager
    def retain_blocks(self, request: Request) -> Iterator[None]:
        """Keep the blocks of `request`, if possible, while the caller preempts it."""
        # One token is needed to admit it again, and one is held back until its sibling is ready.
        num_computed_tokens = request.num_tokens - 2
        if not self._can_retain_blocks or num_computed_tokens <= 0:
            yield
            return
        self._request_to_retain = request
        yield
        self._request_to_retain = None
        request.num_computed_tokens = num_computed_tokens
        self.retained_requests[request] = None

    def free(self, request: Request) -> None:
        if request is not self._request_to_retain:
            self.retained_requests.pop(request, None)
            super().free(request)

    def allocate_slots(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        """Allocate as vLLM does, releasing retained blocks, newest first, before failing."""
        while (blocks := super().allocate_slots(request, *args, **kwargs)) is None:
            others = (other for other in reversed(self.retained_requests) if other is not request)
            if (newest := next(others, None)) is None:
                return None
            self.release_blocks(newest)
        if self.retained_requests:
            self.retained_requests.pop(request, None)  # It runs again.
        return blocks

    def reset_prefix_cache(self) -> bool:
        for request in list(self.retained_requests):
            self.release_blocks(request)
        return super().reset_prefix_cache()

    def release_blocks(self, request: Request) -> None:
        """Free a retained request's blocks. It then resumes through the prefix cache."""
        self.free(request)
        request.num_computed_tokens = 0

    def evict_unwritten_blocks(self, request: Request) -> None:
        """Remove the blocks past `request.num_computed_tokens` from the prefix cache.

        Under priority scheduling, vLLM may preempt a request that it has just scheduled. It leaves
        the blocks that the step would have written in the prefix cache, where the request would
        hit them when it resumes.
        """
        block_groups = self.get_blocks(request.request_id).blocks
        for blocks, manager in zip(
            block_groups, self.coordinator.single_type_managers, strict=True
        ):
            unwritten = blocks[request.num_computed_tokens // manager.block_size :]
            self.evict_blocks({block.block_id for block in unwritten})
