"""Tracks whether the matcher works. Only a probe decides, so a request cannot fail `/health`."""

import threading
from concurrent.futures import Future

from agla_vllm.matching.batching import SharedMatcher
from agla_vllm.utils.logging import logger


class MatcherHealth:
    def __init__(self, matcher: SharedMatcher | None) -> None:
        self._matcher = matcher
        self._is_healthy = True
        self._probe_lock = threading.Lock()  # Held while a probe runs.

    def check_health(self) -> bool:
        """Return the last probe's result without waiting. After a failure, start another."""
        if not (is_healthy := self._is_healthy):
            self.start_probe()
        return is_healthy

    def start_probe(self) -> None:
        if self._matcher and self._probe_lock.acquire(blocking=False):
            self._matcher.probe().add_done_callback(self._record_probe)

    def _record_probe(self, probe: Future[None]) -> None:
        error = probe.exception()
        if error and self._is_healthy:
            logger.error("The AGLA matcher fails on a blank image.", exc_info=error)
        self._is_healthy = error is None
        self._probe_lock.release()
