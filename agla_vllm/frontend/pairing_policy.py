"""Decides when a request's sibling starts: on arrival, when it is needed, or never."""

import threading
from importlib.metadata import entry_points
from typing import NamedTuple

from cachetools import LRUCache
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor.loader import LOGITSPROCS_GROUP

from agla_vllm.config import RequestOptions
from agla_vllm.matching.views.base import View
from agla_vllm.protocol import LOGIT_ADJUSTMENT_PARAMS, AglaMetadata, Role

LONG_OUTPUT_TOKENS = 16
EAGER_STREAK_THRESHOLD = 16  # After this many consecutive paired requests, `auto` is eager.
LAZY_PROBE_INTERVAL = 8  # One in this many stays lazy, to detect the end of a streak.
HISTORY_CACHE_SIZE = 4096
_DEFAULT_PARAMS = SamplingParams()


class HistoryKey(NamedTuple):
    """Hashes that group similar requests: by cache_salt and beta, and also by query."""

    without_query: int
    with_query: int


class PairingPolicy:
    def __init__(self, vllm_config: VllmConfig) -> None:
        self._vllm_config = vllm_config
        # The list always has the plugin's own processor. vLLM also loads any that is installed.
        num_configured = len(vllm_config.model_config.logits_processors)
        self._has_other_processors = num_configured > 1 or bool(
            entry_points(group=LOGITSPROCS_GROUP)
        )
        self._streaks: LRUCache[int, int] = LRUCache(HISTORY_CACHE_SIZE)
        self._request_counts: LRUCache[int, int] = LRUCache(HISTORY_CACHE_SIZE)
        self._lock = threading.Lock()

    def select_pairing(
        self, params: SamplingParams, options: RequestOptions, view: View, cache_salt: str | None
    ) -> tuple[AglaMetadata, HistoryKey | None]:
        """Return a primary's metadata, and a key if its outcome should be recorded."""
        primary_weight, sibling_weight = options.weights
        if view.is_identity and not self._adjusts_logits(params):
            # Both members' logits would be equal.
            primary_weight, sibling_weight = primary_weight + sibling_weight, 0.0
        lazy = AglaMetadata(Role.PRIMARY, (primary_weight, sibling_weight), options.beta)
        eager = lazy._replace(is_eager=True)
        if sibling_weight == 0:
            return lazy, None
        if self._requires_eager(params) or options.pairing == "eager":
            return eager, None
        if options.pairing == "auto" and self._prefers_eager(params, options):
            return eager, None
        if options.pairing == "lazy" or params.max_tokens < LONG_OUTPUT_TOKENS:
            return lazy, None
        key = HistoryKey(
            hash((cache_salt, options.beta)), hash((cache_salt, options.beta, view.query))
        )
        return (eager, None) if self._predicts_sibling(key) else (lazy, key)

    def record_outcome(self, history_key: HistoryKey, needed_sibling: bool) -> None:
        with self._lock:
            for key in history_key:
                self._streaks[key] = self._streaks.get(key, 0) + 1 if needed_sibling else 0

    def _predicts_sibling(self, history_key: HistoryKey) -> bool:
        with self._lock:
            is_known_query = history_key.with_query in self._streaks
            key = history_key.with_query if is_known_query else history_key.without_query
            if self._streaks.get(key, 0) < EAGER_STREAK_THRESHOLD:
                return False
            self._request_counts[key] = count = self._request_counts.get(key, 0) + 1
            return count % LAZY_PROBE_INTERVAL > 0

    def _adjusts_logits(self, params: SamplingParams) -> bool:
        """Return whether anything but a mask changes the primary's logits before fusion."""
        return self._has_other_processors or any(
            (getattr(params, name) or None) != (getattr(_DEFAULT_PARAMS, name) or None)
            for name in LOGIT_ADJUSTMENT_PARAMS
        )

    def _requires_eager(self, params: SamplingParams) -> bool:
        """Return whether lazy pairing would change the response."""
        returns_fused_logits = self._vllm_config.model_config.logprobs_mode == "processed_logits"
        return (
            # vLLM sends these with the first token, which may be withheld.
            params.prompt_logprobs is not None
            or params.prompt_logprob_token_ids is not None
            # Even a sole candidate's fused logit includes the sibling's.
            or (returns_fused_logits and params.num_logprobs is not None)
        )

    def _prefers_eager(self, params: SamplingParams, options: RequestOptions) -> bool:
        """Return whether a sibling is nearly certain, or resuming the primary is expensive."""
        model_config = self._vllm_config.model_config
        # max_tokens alone predicts little, and a wrong guess costs far more eager than lazy.
        min_output_tokens = params.max_tokens if params.ignore_eos else params.min_tokens
        return bool(
            options.beta == 0
            or min_output_tokens >= LONG_OUTPUT_TOKENS
            or not self._vllm_config.cache_config.enable_prefix_caching
            or params.skip_reading_prefix_cache
            or model_config.is_hybrid
            or model_config.is_attention_free
            or model_config.get_sliding_window() is not None
        )
