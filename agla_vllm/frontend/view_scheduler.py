"""Runs each request's matcher batches and rendering on threads, shared fairly between requests."""

import functools
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from agla_vllm.config import AglaConfig
from agla_vllm.frontend.request_state import AglaRequestState
from agla_vllm.frontend.view_renderer import ViewRenderer
from agla_vllm.matching.batching import MAX_BATCH_SIZE, SharedMatcher
from agla_vllm.matching.relevance import UNIFORM_RELEVANCE, Relevance
from agla_vllm.matching.views import compute_relevances
from agla_vllm.multimodal.prompt import RenderedPrompt
from agla_vllm.utils.futures import ChainedFuture, Steps
from agla_vllm.utils.thread_pool import TimeoutThreadPool

Result = TypeVar("Result")

QUEUE_TIMEOUT_MULTIPLIER = 5
MAX_RENDER_THREADS = 8


class ViewScheduler:
    """A request returns to the end of the queue after each matcher batch, so none holds a thread.

    Args:
        owner: The threads exit when it is garbage-collected.
        uses_priority: Whether vLLM schedules by priority.
    """

    def __init__(
        self,
        owner: object,
        config: AglaConfig,
        matcher: SharedMatcher | None,
        view_renderer: ViewRenderer,
        uses_priority: bool,
    ) -> None:
        self._matcher, self._view_renderer = matcher, view_renderer
        self._uses_priority = uses_priority
        self._timeout_per_image_s = config.timeout
        self._queue_timeout_s = QUEUE_TIMEOUT_MULTIPLIER * config.timeout
        # Each thread waits for one request's images, so this many can fill every replica's batch.
        self._batch_capacity = MAX_BATCH_SIZE * config.matcher_replicas
        self._match_pool = TimeoutThreadPool(owner, "agla-view", self._batch_capacity)
        num_render_threads = min(max(len(os.sched_getaffinity(0)), 2), MAX_RENDER_THREADS)
        self._render_pool = TimeoutThreadPool(owner, "agla-render", num_render_threads)
        # A prompt's images are processed in one call, so over MAX_BATCH_SIZE get another thread.
        self._large_render_pool = TimeoutThreadPool(owner, "agla-render-large", 1)
        self._pools = self._match_pool, self._render_pool, self._large_render_pool
        self._num_matching_requests = 0
        self._lock = threading.Lock()

    @property
    def is_exhausted(self) -> bool:
        """Whether so many threads are hung that views fail immediately."""
        return any(pool.is_exhausted for pool in self._pools)

    def join(self) -> None:
        """Block until every submitted view is done."""
        for pool in self._pools:
            pool.join()

    def submit_view(self, state: AglaRequestState) -> Future[RenderedPrompt]:
        """Start rendering the sibling's prompt, unless another choice already has."""
        if state.sibling_prompt is None:
            state.sibling_prompt = ChainedFuture(self._run_view_steps(state))
        return state.sibling_prompt

    def submit_render(
        self,
        render: Callable[[], Result],
        num_images: int,
        priority: int = 0,
        queue_timeout_s: float = math.inf,
    ) -> Future[Result]:
        """Run `render`, which calls the multimodal processor on `num_images` images."""
        run_timeout_s = self._timeout_per_image_s * num_images
        if num_images > MAX_BATCH_SIZE:  # Its wait depends on other requests' sizes.
            return self._large_render_pool.submit(render, run_timeout_s, priority)
        return self._render_pool.submit(render, run_timeout_s, priority, queue_timeout_s)

    def _run_view_steps(self, state: AglaRequestState) -> Steps[RenderedPrompt]:
        num_images = len(state.source.visual_inputs.images)
        priority = state.priority if self._uses_priority else 0
        # An offline batch enters the queue all at once, and no connection waits for it.
        queue_timeout_s = self._queue_timeout_s if state.is_http else math.inf
        relevances = [] if state.view.needs_matcher else [UNIFORM_RELEVANCE] * num_images
        self._add_matching_requests(1)
        try:
            while len(relevances) < num_images:
                match = functools.partial(self._match_next_images, state, len(relevances))
                # The matcher times its own batches, so this timeout is only a last resort.
                relevances += yield self._match_pool.submit(
                    match, self._queue_timeout_s * MAX_BATCH_SIZE, priority, queue_timeout_s
                )
        finally:
            self._add_matching_requests(-1)
        render = functools.partial(self._view_renderer.render_sibling_prompt, state, relevances)
        return (yield self.submit_render(render, num_images, priority, queue_timeout_s))

    def _match_next_images(self, state: AglaRequestState, start: int) -> list[Relevance]:
        """Match this request's fraction of one batch, beginning with the image at `start`."""
        state.raise_if_cancelled()
        count = self._batch_capacity // max(self._num_matching_requests, 1)
        batch, source = slice(start, start + min(max(count, 1), MAX_BATCH_SIZE)), state.source
        images, image_ids = source.visual_inputs.images[batch], source.get_image_ids()[batch]
        return compute_relevances(images, state.view, self._matcher, source.cache_salt, image_ids)

    def _add_matching_requests(self, count: int) -> None:
        with self._lock:
            self._num_matching_requests += count
