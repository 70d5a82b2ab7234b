"""Runs the matcher on a pool of Ray actors, shared by all front ends with the same options.

An actor is owned by the front end that created it, and exits with that front end. Any front end
that finds an actor dead creates a replacement under the same name.
"""

import hashlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import ray
from PIL import Image
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError

from agla_vllm.errors import MatcherError
from agla_vllm.matching.batching import MAX_BATCH_SIZE
from agla_vllm.matching.images import compute_digest
from agla_vllm.matching.loading import start_matcher
from agla_vllm.matching.relevance import Relevance
from agla_vllm.matching.resizing import resize_to_square
from agla_vllm.utils.thread_pool import TaskTimeoutError, TimeoutThreadPool

NAMESPACE = "agla"
CONNECT_TIMEOUT_S = 5
STARTUP_TIMEOUT_S = 600  # A replica may have to download its weights.
# Tolerated in addition to one failure per replica. Beyond that, the request may be the cause.
MAX_EXTRA_ACTOR_FAILURES = 2
REPLACEMENT_DELAY_S = 0.2  # Ray releases a dead actor's name shortly after its calls fail.

BatchStats = tuple[int, int]  # The batch size, and the number of cache hits.


class MatcherInfo(NamedTuple):
    input_sizes: tuple[int, int]  # At normal resolution and at high resolution.
    is_multilingual: bool


class MatcherActor:
    """One replica: a `BatchedMatcher` in a Ray actor."""

    def __init__(self, name: str, device: str, batch_timeout_s: float) -> None:
        self._batch_stats: SimpleQueue[BatchStats] = SimpleQueue()
        self._batched_matcher = start_matcher(
            name, device, batch_timeout_s, lambda *stats: self._batch_stats.put(stats)
        )

    def get_info(self) -> MatcherInfo:
        matcher = self._batched_matcher.matcher
        input_sizes = matcher.get_input_size(False), matcher.get_input_size(True)
        return MatcherInfo(input_sizes, matcher.is_multilingual)

    def probe(self) -> None:
        self._batched_matcher.probe().result()

    def match_images(self, *args: Any) -> tuple[list[Relevance], list[BatchStats]]:
        """Return each image's relevance, and the batch stats not yet sent to any front end."""
        relevances = [
            Relevance(relevance.grid.cpu(), relevance.mask_ratio)
            for relevance in self._batched_matcher.match_images(*args)
        ]
        batch_stats = []
        with suppress(Empty):
            while True:
                batch_stats.append(self._batch_stats.get_nowait())
        return relevances, batch_stats


class _ActorRef(NamedTuple):
    handle: Any
    info_ref: Any  # A Ray ObjectRef, which becomes ready once the matcher has loaded.


class RayMatcherPool:
    """Routes each image to replica digest(image) % num_replicas, so repeated images hit that
    replica's feature cache.

    A batch times out after `batch_timeout_s`. A call of `match_images`, including its retries,
    times out after twice that.
    """

    def __init__(
        self,
        address: str,
        num_replicas: int,
        name: str,
        device: str | None,
        batch_timeout_s: float,
        observe_batch: Callable[[int, int], None],
    ) -> None:
        _connect_to_cluster(address)
        # An actor's working directory and home directory differ from this process's.
        path = os.path.abspath(os.path.expanduser(name))
        name = path if os.path.exists(path) else name
        self.device = device or ("cuda" if ray.cluster_resources().get("GPU") else "cpu")
        self._actor_args = name, self.device, batch_timeout_s
        self._call_timeout_s = 2 * batch_timeout_s
        self._observe_batch = observe_batch
        self._lock = threading.Lock()
        self._actors = list(map(self._get_or_create_actor, range(num_replicas)))
        self._thread_pool = TimeoutThreadPool(self, "agla-pool", 1)
        try:
            info, *_ = map(self._wait_until_loaded, range(num_replicas))
            self._input_sizes, self.is_multilingual = info
        except GetTimeoutError:
            raise MatcherError(
                f"The Ray cluster at {address} did not start matcher_replicas={num_replicas} AGLA "
                f"matchers within {STARTUP_TIMEOUT_S} s. Each replica needs a free "
                f"{'CPU' if self.device == 'cpu' else 'GPU'}."
            ) from None
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise MatcherError(f"An AGLA matcher did not start on Ray: {cause}") from error

    def match_images(
        self,
        images: Sequence[Image.Image],
        query: str,
        cache_salt: str | None = None,
        use_high_resolution: bool = False,
        image_ids: Sequence[str] | None = None,
    ) -> list[Relevance]:
        """`image_ids` is unused: API servers share the replicas, which hash the resized images."""
        # Resize here as the matcher would, so that no large image is sent over the network.
        input_size = self._input_sizes[use_high_resolution]
        resized_images = [resize_to_square(image, input_size) for image in images]
        replica_indices = [
            int.from_bytes(compute_digest(image)) % len(self._actors) for image in resized_images
        ]

        def match_on_replica(replica_index: int) -> Iterator[Relevance]:
            replica_images = [
                image
                for image, index in zip(resized_images, replica_indices, strict=True)
                if index == replica_index
            ]
            relevances, batch_stats = self._match_with_failover(
                replica_index, replica_images, query, cache_salt, use_high_resolution
            )
            for stats in batch_stats:
                self._observe_batch(*stats)
            return iter(relevances)

        first_index, *other_indices = set(replica_indices)
        with ThreadPoolExecutor(len(self._actors)) as executor:  # It starts threads on demand.
            other_results = executor.map(match_on_replica, other_indices)
            results_by_replica = {first_index: match_on_replica(first_index)}
            results_by_replica.update(zip(other_indices, other_results, strict=True))
        return [next(results_by_replica[index]) for index in replica_indices]

    def probe(self) -> Future[None]:
        return self._thread_pool.submit(self._probe_replicas)

    def sleep(self) -> Future[None]:
        """Do nothing: other front ends may be using the pool, and it is not on the model's GPUs."""
        return self._thread_pool.submit(lambda: None)

    wake_up = sleep

    def _wait_until_loaded(self, index: int) -> MatcherInfo:
        """Wait for a replica to load its matcher, and return its input sizes."""
        # Retry, because the actor's owner may be exiting, as in a rolling restart.
        for _ in range(MAX_EXTRA_ACTOR_FAILURES):
            actor = self._actors[index]
            try:
                return ray.get(actor.info_ref, timeout=STARTUP_TIMEOUT_S)
            except RayActorError as error:
                if error.actor_init_failed:
                    raise
                self._replace_actor(index, actor)
        return ray.get(self._actors[index].info_ref, timeout=STARTUP_TIMEOUT_S)

    def _match_with_failover(
        self, index: int, *args: Any
    ) -> tuple[list[Relevance], list[BatchStats]]:
        """Call `match_images` on replica `index`, and on the next replica whenever one dies."""
        deadline, failed_actors = time.monotonic() + self._call_timeout_s, set()
        while (remaining_s := deadline - time.monotonic()) > 0:
            index, actor = self._find_loaded_actor(index)
            try:
                return ray.get(actor.handle.match_images.remote(*args), timeout=remaining_s)
            except RayTaskError as error:
                raise error.cause from None
            except GetTimeoutError:
                break
            except RayError:  # Ray does not report every lost actor as a RayActorError.
                failed_actors.add(actor.handle)
                self._replace_actor(index, actor)
            if len(failed_actors) > len(self._actors) + MAX_EXTRA_ACTOR_FAILURES:
                raise MatcherError(
                    f"Matcher request failed after {len(failed_actors)} Ray actor failures "
                    f"(matcher_replicas={len(self._actors)})."
                )
            index = (index + 1) % len(self._actors)
        raise TaskTimeoutError(
            f"Ray matcher request exceeded call_timeout_s={self._call_timeout_s:g}"
        )

    def _probe_replicas(self) -> None:
        """Replace each replica that fails on a blank image. Raises if no replica succeeds."""
        probes = [(actor, actor.handle.probe.remote()) for actor in self._actors]
        errors: list[Exception] = []
        for index, (actor, probe_ref) in enumerate(probes):
            try:
                ray.get(probe_ref, timeout=self._call_timeout_s)
            except GetTimeoutError as error:  # Not replaced: it may only be loading or busy.
                errors.append(error)
            except RayError as error:
                errors.append(error)
                if isinstance(error, RayTaskError):
                    ray.kill(actor.handle)
                self._replace_actor(index, actor)
        if len(errors) == len(probes):
            raise errors[0]

    def _replace_actor(self, index: int, failed_actor: _ActorRef) -> None:
        """Replace `failed_actor`, unless another thread already has."""
        time.sleep(REPLACEMENT_DELAY_S)
        # If Ray has not released the name yet, the next call fails and retries the replacement.
        with self._lock, suppress(ValueError):
            if self._actors[index] is failed_actor:
                self._actors[index] = self._get_or_create_actor(index)

    def _find_loaded_actor(self, start_index: int) -> tuple[int, _ActorRef]:
        """Return the first loaded replica from `start_index` on, or else that replica itself."""
        actors = list(enumerate(self._actors))
        for index, actor in actors[start_index:] + actors[:start_index]:
            if ray.wait([actor.info_ref], timeout=0)[0]:
                return index, actor
        return actors[start_index]

    def _get_or_create_actor(self, index: int) -> _ActorRef:
        config = repr((version("agla-vllm"), self._actor_args))
        config_hash = hashlib.sha256(config.encode()).hexdigest()
        handle = (
            ray.remote(MatcherActor)
            .options(
                name=f"matcher-{config_hash[:12]}-{index}",
                namespace=NAMESPACE,
                get_if_exists=True,
                num_cpus=1,
                num_gpus=int(self.device != "cpu"),
                max_concurrency=4 * MAX_BATCH_SIZE,  # Each call blocks a thread on its batch.
            )
            .remote(*self._actor_args)
        )
        return _ActorRef(handle, handle.get_info.remote())


def check_reachable(address: str) -> None:
    """Raise `MatcherError` if `address` accepts no connection. Ray would retry for minutes."""
    host, port = address.rsplit(":", 1)
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_S).close()
    except (OSError, OverflowError) as error:
        raise _make_unreachable_error(address, error) from None


def _connect_to_cluster(address: str) -> None:
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, ignore_reinit_error=True, log_to_driver=False)
    except (OSError, RuntimeError) as error:
        raise _make_unreachable_error(address, error) from error
    # Ray's SIGTERM handler would exit the process before its requests had drained.
    if sigterm_handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)


def _make_unreachable_error(address: str, error: Exception) -> MatcherError:
    return MatcherError(
        f"Cannot reach a Ray cluster at {address} (--agla-matcher-ray): {error}. Start one with "
        "`ray start`, and make this machine one of its nodes."
    )
