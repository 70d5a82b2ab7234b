"""The soak run's second phase: one small request among many that have 100 images each."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import tiny_models
from tests.support.server import FAULTY_VLLM_COMMAND, make_user_message, run_server, wait_until

NUM_LARGE_REQUESTS = 16
NUM_IMAGES_PER_REQUEST = 100
LARGE_QUERY = "w1 " * 10_667  # 32,000 characters.
# The large requests' first steps take 16, 8, 5... images, which is under four batches in all.
MAX_BATCHES_WAITED = 8


def run_fairness_phase(matcher: str) -> dict[str, Any]:
    """Return how many matcher batches ran before the small request's, and how many failed."""
    with tempfile.TemporaryDirectory() as model:
        tiny_models.write_llava(model, patch_size=48)  # One token per image.
        flags = "--kv-cache-memory-bytes", "16M"
        with run_server(model, matcher, *flags, program=FAULTY_VLLM_COMMAND) as server:
            return _send_requests(server)


def _send_requests(server: Any) -> dict[str, Any]:
    def send_request(seeds: range, query: str) -> int:
        message = make_user_message("w1", *map(tiny_models.make_test_image, seeds))
        body = {"messages": [message], "max_tokens": 1}
        body["vllm_xargs"] = {"agla_pairing": "eager", "agla_query": query}
        return server.http.post("/v1/chat/completions", json=body, timeout=600).status_code

    with ThreadPoolExecutor(NUM_LARGE_REQUESTS + 1) as executor:
        with server.inject_matcher_fault("block"):
            futures = [
                executor.submit(send_request, range(i, i + NUM_IMAGES_PER_REQUEST), LARGE_QUERY)
                for i in range(NUM_LARGE_REQUESTS)
            ]
            wait_until(lambda: server.get_metric("agla_parked_requests") == len(futures))
            futures.append(executor.submit(send_request, range(1), "count"))
            wait_until(lambda: server.get_metric("agla_parked_requests") == len(futures))
        num_failed = sum(future.result() != 200 for future in futures)
    return {
        "batches_waited": int((server.fault_directory / "count").read_text()),
        "batches": int(server.get_metric("agla_matcher_batch_size_count")),
        "failed": num_failed,
    }
