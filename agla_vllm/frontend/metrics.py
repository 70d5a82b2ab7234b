"""The plugin's Prometheus metrics, served at vLLM's `/metrics`."""

import functools
from typing import Literal, get_args

import torch
from prometheus_client import Counter, Gauge, Histogram

Outcome = Literal["sure", "paired", "failed"]


class AglaMetrics:
    def __init__(self) -> None:
        self.requests = Counter(
            "agla_requests_total",
            "Finished AGLA requests: sure (no sibling ran), paired or failed.",
            ["outcome"],
        )
        for outcome in get_args(Outcome):
            self.requests.labels(outcome)
        self.paired_tokens = Counter(
            "agla_paired_tokens_total", "Tokens that were sampled with a sibling."
        )
        self.changed_tokens = Counter(
            "agla_changed_tokens_total", "Tokens on which the sibling changed the top-1 token."
        )
        self.view_wait_seconds = Histogram(
            "agla_view_wait_seconds",
            "Time from the scheduler's sibling request to the front end's response.",
            buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300),
        )
        self.parked_requests = Gauge(
            "agla_parked_requests", "Requests that wait for a view.", multiprocess_mode="livesum"
        )
        self.image_bytes = Gauge(
            "agla_held_image_bytes",
            "Decoded images that are kept in case a view is needed.",
            multiprocess_mode="livesum",
        )
        self.batch_size = Histogram(
            "agla_matcher_batch_size", "Images in each matcher batch.", buckets=(1, 2, 4, 8, 16)
        )
        self.info = Gauge(
            "agla_info",
            "The server's settings that determine a view. Always 1.",
            ["matcher", "ratio", "view_size", "mm_processor_kwargs"],
            multiprocess_mode="max",
        )
        self.gpu_peak_bytes = Gauge(
            "agla_matcher_gpu_peak_bytes",
            "The most GPU memory that PyTorch has reserved in one API server's process.",
            multiprocess_mode="livemax",
        )
        self.cache_queries = Counter(
            "agla_matcher_cache_queries_total", "Images whose features the matcher needed."
        )
        self.cache_hits = Counter(
            "agla_matcher_cache_hits_total", "Images whose features the matcher had cached."
        )

    def observe_batch(self, batch_size: int, num_cache_hits: int) -> None:
        self.batch_size.observe(batch_size)
        self.cache_queries.inc(batch_size)
        self.cache_hits.inc(num_cache_hits)

    def observe_gpu_memory(self, device: str | None) -> None:
        if device and torch.cuda.is_initialized() and torch.device(device).type == "cuda":
            self.gpu_peak_bytes.set(torch.cuda.max_memory_reserved(device))


get_metrics = functools.cache(AglaMetrics)  # One per process, however many engines it starts.
