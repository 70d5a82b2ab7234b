"""Soak a server, print the results as JSON, and fail on an incorrect response or a leak."""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import tiny_models
from tests.soak.fairness import MAX_BATCHES_WAITED, run_fairness_phase
from tests.soak.load import SoakClient, SoakRequest, make_random_request
from tests.soak.validation import INCORRECT, ResponseValidator
from tests.support.server import FAULTY_VLLM_COMMAND, run_server

# vLLM's image cache is small, so that it is full before the first memory sample.
FLAGS = (
    "--kv-cache-memory-bytes 2M --max-model-len 128 --agla-timeout 16 --mm-processor-cache-gb 0.01"
)
NUM_MEMORY_SAMPLES = 5
MAX_MEMORY_GROWTH = 0.05  # Freed memory that glibc retains varies the size by a few percent.


def run_soak(
    model: str, matcher: str, num_requests: int, concurrency: int, seed: int, log_path: Path
) -> dict[str, Any]:
    rng = random.Random(seed)
    requests = [make_random_request(rng, index) for index in range(num_requests)]
    with (
        log_path.open("w") as file,
        run_server(
            model, matcher, *FLAGS.split(), program=FAULTY_VLLM_COMMAND, log_file=file
        ) as server,
    ):
        start = time.monotonic()
        memory_mib = asyncio.run(_send_requests(server, requests, concurrency))
        result = {
            "seconds": round(time.monotonic() - start),
            "memory_mib": memory_mib,
            "preemptions": server.get_metric("vllm:num_preemptions_total"),
            "still_held": server.get_leaked_resources(),
            "is_healthy": server.is_healthy(),
        }
    outcomes = map(ResponseValidator(model, matcher), requests)
    result["fairness"] = run_fairness_phase(matcher)
    return result | {"requests": dict(Counter(outcomes).most_common())}


async def _send_requests(server: Any, requests: list[SoakRequest], concurrency: int) -> list[int]:
    """Send every request. Returns the server's memory in MiB at NUM_MEMORY_SAMPLES points."""
    client, pending_requests = SoakClient(server.url, server.model), iter(requests)
    memory_mib, num_finished = [], 0

    async def run_client() -> None:
        nonlocal num_finished
        for request in pending_requests:
            await client.send_request(request)
            num_finished += 1
            if num_finished % (len(requests) // NUM_MEMORY_SAMPLES) == 0:
                memory_mib.append(_get_memory_mib(server.process.pid))

    await asyncio.gather(*(run_client() for _ in range(concurrency)))
    return memory_mib


def _get_memory_mib(pid: int) -> int:
    """Return the resident memory of `pid` and its children, without shared libraries."""
    root = psutil.Process(pid)
    usage = (process.memory_info() for process in [root, *root.children(recursive=True)])
    return sum(info.rss - info.shared for info in usage) >> 20


def find_problems(result: dict[str, Any]) -> list[str]:
    incorrect_outcomes = [
        outcome for outcome in result["requests"] if outcome.startswith(INCORRECT)
    ]
    fairness = result["fairness"]
    checks = {
        "a small request waited for large ones": fairness["batches_waited"] > MAX_BATCHES_WAITED,
        "a request failed beside large ones": fairness["failed"],
        "resources leaked": result["still_held"],
        "the server is not healthy": not result["is_healthy"],
        "no request was preempted": not result["preemptions"],
        "memory grew": result["memory_mib"][-1] > (1 + MAX_MEMORY_GROWTH) * result["memory_mib"][0],
    }
    return incorrect_outcomes + [problem for problem, is_present in checks.items() if is_present]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--concurrency", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, default="soak.log", help="The server's log file.")
    args = parser.parse_args()
    if args.requests < NUM_MEMORY_SAMPLES or args.concurrency < 1:
        parser.error(
            f"--requests must be at least {NUM_MEMORY_SAMPLES} and --concurrency at least 1, "
            f"got {args.requests} and {args.concurrency}"
        )
    torch.set_num_threads(1)  # The oracle's models are too small to parallelize.
    with tempfile.TemporaryDirectory() as directory:
        model, matcher = f"{directory}/model", f"{directory}/matcher"
        tiny_models.write_llava(model)
        tiny_models.write_siglip(matcher)
        result = run_soak(model, matcher, args.requests, args.concurrency, args.seed, args.log)
    print(json.dumps(result, indent=2))
    sys.exit("; ".join(find_problems(result)) or 0)


if __name__ == "__main__":
    main()
