"""Bounds the decoded images that the front end keeps."""

import threading
from collections import Counter
from http import HTTPStatus

import psutil
from vllm.config import VllmConfig
from vllm.exceptions import GracefulHTTPError
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit
from vllm.utils.mem_constants import GiB_bytes, MiB_bytes

from agla_vllm.config import AglaConfig, OptionError
from agla_vllm.frontend.metrics import get_metrics
from agla_vllm.frontend.request_state import AglaRequestState

PER_REQUEST_LIMIT_DIVISOR = 4  # So that one request cannot exclude all others.
DEFAULT_HOST_MEMORY_DIVISOR = 4
OPTION_NAME = f"{AglaConfig.get_external_name('image_memory_gb')} (offline, image_memory_gb)"


class ImageMemoryBudget:
    """Counts a request's bytes while any of its choices, or a view thread, may need them."""

    def __init__(self, config: AglaConfig, vllm_config: VllmConfig) -> None:
        self.limit_bytes = _get_limit_bytes(config, vllm_config)
        self.used_bytes = 0
        self.max_request_bytes = self.limit_bytes // PER_REQUEST_LIMIT_DIVISOR
        self._ref_counts = Counter[AglaRequestState]()
        self._lock = threading.Lock()

    def has_capacity(self) -> bool:
        """Return whether a request of the maximum size would fit."""
        return self.used_bytes + self.max_request_bytes <= self.limit_bytes

    def check_capacity(self, nbytes: int) -> None:
        """Raise OptionError if `nbytes` can never fit, or a 503 if it does not fit now."""
        if nbytes > self.max_request_bytes:
            raise OptionError(
                f"This request's decoded images take {nbytes / MiB_bytes:.1f} MiB, and AGLA keeps "
                f"at most {self.max_request_bytes / MiB_bytes:.1f} MiB a request, a quarter of "
                f"{OPTION_NAME}"
            )
        if self.used_bytes + nbytes > self.limit_bytes:
            raise GracefulHTTPError(
                f"AGLA holds its limit of {self.limit_bytes / MiB_bytes:.1f} MiB of decoded "
                f"images. Try again when some requests have finished, or raise {OPTION_NAME}.",
                HTTPStatus.SERVICE_UNAVAILABLE,
            )

    def acquire(self, state: AglaRequestState) -> None:
        """Add one choice's reference to `state`."""
        if state not in self._ref_counts:
            self._add_bytes(state.nbytes)
        self._ref_counts[state] += 1

    def release(self, state: AglaRequestState) -> bool:
        """Remove one reference. The last one cancels the view, and returns True."""
        self._ref_counts[state] -= 1
        if self._ref_counts[state]:
            return False
        del self._ref_counts[state]
        state.is_cancelled, nbytes = True, state.nbytes
        if state.sibling_prompt is None or state.sibling_prompt.cancel():
            self._add_bytes(-nbytes)
        else:
            state.sibling_prompt.add_done_callback(lambda _: self._add_bytes(-nbytes))
        return True

    def _add_bytes(self, nbytes: int) -> None:
        with self._lock:
            self.used_bytes += nbytes
        get_metrics().image_bytes.inc(nbytes)


def _get_limit_bytes(config: AglaConfig, vllm_config: VllmConfig) -> int:
    if config.image_memory_gb is not None:
        return int(config.image_memory_gb * GiB_bytes)
    host_bytes = psutil.virtual_memory().total
    host_bytes = min(host_bytes, get_cgroup_memory_limit() or host_bytes)
    num_api_servers = max(vllm_config.parallel_config._api_process_count, 1)
    return host_bytes // DEFAULT_HOST_MEMORY_DIVISOR // num_api_servers
