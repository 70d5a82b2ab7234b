"""Shares one matcher between threads: micro-batches their jobs and caches image features."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import torch
from cachetools import LRUCache
from PIL import Image
from torch import Tensor

from agla_vllm.matching.images import compute_digest
from agla_vllm.matching.matchers.base import Matcher, Query
from agla_vllm.matching.relevance import Relevance
from agla_vllm.utils.thread_pool import TimeoutThreadPool, run_and_set_result

Result = TypeVar("Result")

MAX_BATCH_SIZE = 16
# A queued image is already resized to the matcher's input size, so this also bounds memory.
MAX_QUEUED_IMAGES = 2 * MAX_BATCH_SIZE
FEATURE_CACHE_BYTES = 256 << 20
OUT_OF_MEMORY_ERRORS = (torch.OutOfMemoryError, MemoryError)


class FeatureCacheKey(NamedTuple):
    cache_salt: str | None
    image_id: str | bytes
    use_high_resolution: bool


@dataclass(frozen=True, eq=False)
class _Job:
    """One image and one query."""

    key: FeatureCacheKey
    query: str
    features: Tensor | None  # Set on a cache hit.
    pixel_values: Tensor | None  # Set on a cache miss.
    future: Future[Relevance] = field(default_factory=Future)


class SharedMatcher(Protocol):
    """A thread-safe matcher, in this process or on Ray."""

    is_multilingual: bool

    def match_images(
        self,
        images: Sequence[Image.Image],
        query: str,
        cache_salt: str | None = None,
        use_high_resolution: bool = False,
        image_ids: Sequence[str] | None = None,
    ) -> list[Relevance]: ...
    def probe(self) -> Future[None]: ...
    def sleep(self) -> Future[None]: ...
    def wake_up(self) -> Future[None]: ...


class BatchedMatcher:
    """Batches the jobs that arrive while the previous batch runs, so a single caller never waits.

    Args:
        matcher: The matcher to run.
        cache_bytes: The capacity of the image feature cache.
        use_worker_thread: If False, batches run on the callers' threads, one at a time. On a CPU,
            that is faster for a single caller.
        batch_timeout_s: The run timeout of a batch on the worker thread.
        observe_batch: Called with each batch's size and number of cache hits.
    """

    def __init__(
        self,
        matcher: Matcher,
        cache_bytes: int = FEATURE_CACHE_BYTES,
        *,
        use_worker_thread: bool = True,
        batch_timeout_s: float = math.inf,
        observe_batch: Callable[[int, int], None] = lambda batch_size, num_cache_hits: None,
    ) -> None:
        self.matcher = matcher
        self.is_multilingual = matcher.is_multilingual
        self._batch_timeout_s = batch_timeout_s
        self._observe_batch = observe_batch
        self._feature_cache: LRUCache[FeatureCacheKey, Tensor] = LRUCache(
            cache_bytes, lambda features: features.nbytes
        )
        self._queued_jobs: list[_Job] = []
        self._lock = threading.Lock()  # Guards `_feature_cache` and `_queued_jobs`.
        self._queue_slots = threading.Semaphore(MAX_QUEUED_IMAGES)
        self._enqueue_lock = threading.Lock()
        self._thread_pool = (
            TimeoutThreadPool(self, "agla-matcher", 1) if use_worker_thread else None
        )
        self._inline_run_lock = threading.RLock()
        self._is_sleeping = False

    def match_images(
        self,
        images: Sequence[Image.Image],
        query: str,
        cache_salt: str | None = None,
        use_high_resolution: bool = False,
        image_ids: Sequence[str] | None = None,
    ) -> list[Relevance]:
        """Call `submit_images` and wait for the results."""
        futures = self.submit_images(images, query, cache_salt, use_high_resolution, image_ids)
        return [future.result() for future in futures]

    def submit_images(
        self,
        images: Sequence[Image.Image],
        query: str,
        cache_salt: str | None = None,
        use_high_resolution: bool = False,
        image_ids: Sequence[str] | None = None,
    ) -> list[Future[Relevance]]:
        """Queue at most one batch of RGB images atomically. Blocks while the queue is full.

        Calls with different values of `cache_salt` share no cache entry. Features are cached under
        `image_ids`, or without them under a hash of the pixels.
        """
        use_high_resolution = use_high_resolution and self.matcher.high_resolution_scale > 1
        keys = [
            FeatureCacheKey(cache_salt, image_id, use_high_resolution)
            for image_id in image_ids or map(compute_digest, images)
        ]
        # Acquire all len(images) slots under _enqueue_lock: callers with partial acquisitions
        # would deadlock.
        with self._enqueue_lock:
            for _ in images:
                self._queue_slots.acquire()
        try:
            jobs = [
                self._create_job(key, image, query) for key, image in zip(keys, images, strict=True)
            ]
        except BaseException:
            self._queue_slots.release(len(images))
            raise
        with self._lock:
            self._queued_jobs += jobs
        for job in jobs:
            job.future.add_done_callback(lambda _: self._queue_slots.release())
            self._submit_batch(functools.cache(self._pop_batch))
        return [job.future for job in jobs]

    def _create_job(self, key: FeatureCacheKey, image: Image.Image, query: str) -> _Job:
        features, pixel_values = self._get_cached_features(key), None
        if features is None:
            pixel_values = self.matcher.preprocess_image(image, key.use_high_resolution)
        return _Job(key, query, features, pixel_values)

    def probe(self) -> Future[None]:
        """Run the matcher on a blank image, unless it is sleeping."""
        return self._submit_task(lambda: None if self._is_sleeping else self.matcher.probe())

    def sleep(self) -> Future[None]:
        """Release the matcher's device memory, until `wake_up` or the next job."""
        return self._submit_task(self._offload_matcher)

    def wake_up(self) -> Future[None]:
        return self._submit_task(self._restore_matcher)

    def _offload_matcher(self) -> None:
        self._is_sleeping = True
        self._clear_cache()
        self.matcher.offload_weights()

    def _restore_matcher(self) -> None:
        self._is_sleeping = False
        self.matcher.restore_weights()

    def _submit_task(self, function: Callable[[], Result], priority: int = 0) -> Future[Result]:
        if self._thread_pool:
            return self._thread_pool.submit(function, self._batch_timeout_s, priority)
        future = Future[Result]()
        with self._inline_run_lock:
            run_and_set_result(future, function)
        return future

    def _pop_batch(self) -> list[_Job]:
        """Dequeue the oldest job, and the later jobs that have its resolution."""
        with self._lock:
            jobs = self._queued_jobs
            batch = [
                j for j in jobs if j.key.use_high_resolution == jobs[0].key.use_high_resolution
            ]
            del batch[MAX_BATCH_SIZE:]
            self._queued_jobs = [job for job in self._queued_jobs if job not in batch]
        return batch

    def _submit_batch(self, get_batch: Callable[[], list[_Job]], priority: int = 0) -> None:
        """Submit a task that runs a batch. Every call of `get_batch` must return the same jobs."""
        batch_future = self._submit_task(lambda: self._run_batch(get_batch()), priority)
        batch_future.add_done_callback(lambda _: self._finish_batch(get_batch(), batch_future))

    def _finish_batch(self, jobs: list[_Job], batch_future: Future[list[Relevance]]) -> None:
        error = batch_future.exception()
        if isinstance(error, OUT_OF_MEMORY_ERRORS):
            self._clear_cache()
        for index, job in enumerate(jobs):
            if error is None:
                job.future.set_result(batch_future.result()[index])
            elif len(jobs) == 1:
                job.future.set_exception(error)
            else:  # Retry each job separately, so that only the one that caused the error fails.
                self._submit_batch(functools.partial(list, [job]), priority=-1)

    def _run_batch(self, jobs: list[_Job]) -> list[Relevance]:
        if not jobs:
            return []
        self._restore_matcher()
        queries = [Query(job.query, job.key.cache_salt) for job in jobs]
        return self.matcher.compute_relevance(self._get_or_encode_features(jobs), queries)

    def _get_or_encode_features(self, jobs: list[_Job]) -> list[Tensor]:
        features_by_key, uncached = {}, {}
        for job in jobs:
            # An earlier batch may have encoded the image while this job was queued.
            features = self._get_cached_features(job.key) if job.features is None else job.features
            if features is not None:
                features_by_key[job.key] = features
            elif job.pixel_values is not None:
                uncached[job.key] = job.pixel_values
        self._observe_batch(len(jobs), len(jobs) - len(uncached))
        if uncached:
            encoded = self.matcher.encode_images(list(uncached.values()))
            new_entries = dict(zip(uncached, encoded, strict=True))
            with self._lock:
                self._feature_cache.update(new_entries)
            features_by_key |= new_entries
        return [features_by_key[job.key] for job in jobs]

    def _get_cached_features(self, key: FeatureCacheKey) -> Tensor | None:
        with self._lock:
            return self._feature_cache.get(key)

    def _clear_cache(self) -> None:
        with self._lock:
            self._feature_cache.clear()
