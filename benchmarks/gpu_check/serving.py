"""Measures plain vLLM and AGLA over HTTP, and the matcher's peak memory.

The servers run one after the other, each with the default KV cache size, as in production.
"""

import sys
import uuid
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from vllm.utils.mem_constants import GiB_bytes

from agla_vllm.matching.batching import MAX_QUEUED_IMAGES
from agla_vllm.matching.loading import get_weight_bytes
from agla_vllm.matching.query import MAX_QUERY_CHARS
from agla_vllm.startup.matcher_placement import CUDA_CONTEXT_BYTES, get_reservation_bytes
from benchmarks.gpu_check.workloads import HAS_GPU, PAIRED_FRACTION, WORKLOADS, Workload
from benchmarks.speed.http_runner import HttpRunner, start_server
from benchmarks.speed.process import get_gpu_bytes, measure_job
from benchmarks.speed.report import Run, format_ratio, summarize_runs
from benchmarks.speed.workload import BenchmarkConfig, BenchmarkRequest, Job

EAGER_EXTRA_ARGS = {"agla_pairing": "eager"}
AGLA_ARMS = {"lazy": {"agla_pairing": "lazy"}, "eager": EAGER_EXTRA_ARGS}
MAX_MODEL_LEN = 1024  # Enough for every workload, and for a 24 GB GPU to start.
# The workloads are sized for a GPU that serves this many short answers per second.
REFERENCE_REQUEST_RATE = 30
PAIRED_FRACTION_TOLERANCE = 0.05
MASK_RATIO = 0.2  # A random matcher's cosine is near 0, so it would mask nothing.


def make_job(
    requests: list[BenchmarkRequest], concurrency: int, max_tokens: int, extra_args: dict[str, Any]
) -> Job:
    sampling = {"max_tokens": max_tokens, "temperature": 0}
    return Job(requests, concurrency, sampling, extra_args, uuid.uuid4().hex)


class ServingCheck:
    def __init__(self, data_directory: Path, report_path: Path) -> None:
        self._data_directory, self._report_path = data_directory, report_path
        self._runs: dict[Workload, list[Run]] = defaultdict(list)
        self._memory_text = ""
        agla_options = {"matcher": str(data_directory / "matcher"), "ratio": MASK_RATIO}
        engine_args = {"disable_uvicorn_access_log": True, "max_model_len": MAX_MODEL_LEN}
        self._config = BenchmarkConfig(str(data_directory / "model"), engine_args, agla_options)

    def run_check(self) -> None:
        with start_server(self._config, False, sys.stdout) as runner:
            self._warm_up(runner, {})
            workloads = plan_workloads(self._warm_up(runner, {}))
            self._measure_throughput(runner, {"plain": {}}, workloads)
        with start_server(self._config, True, sys.stdout) as runner:
            for extra_args in AGLA_ARMS.values():
                self._warm_up(runner, extra_args)
            try:
                self._check_matcher_memory(runner)  # First, so that a timeout cannot omit it.
            finally:
                self._measure_throughput(runner, AGLA_ARMS, workloads)

    def _warm_up(self, runner: HttpRunner, extra_args: dict[str, Any]) -> float:
        """Load the kernels for the largest batch. Returns the requests per second."""
        concurrency = WORKLOADS[0].concurrency
        requests = WORKLOADS[0].build_requests(self._data_directory)[:concurrency]
        return concurrency / runner.run(make_job(requests, concurrency, 2, extra_args)).elapsed_s

    def _measure_throughput(
        self, runner: HttpRunner, arms: dict[str, dict[str, Any]], workloads: list[Workload]
    ) -> None:
        for workload in workloads:
            requests = workload.build_requests(self._data_directory)
            for arm, extra_args in arms.items():
                job = make_job(requests, workload.concurrency, workload.max_tokens, extra_args)
                self._runs[workload].append(measure_job(runner, job, "http", arm))
                self._write_report()

    def _check_matcher_memory(self, runner: HttpRunner) -> None:
        """Fill the matcher's queue with large images, under the longest queries of each kind."""
        size, num_images = ((4000, 3000), MAX_QUEUED_IMAGES) if HAS_GPU else ((800, 600), 2)
        image = Image.open(self._data_directory / "0.jpg").resize(size)
        paths = [self._data_directory / f"large-{index}.jpg" for index in range(num_images)]
        for index, path in enumerate(paths):
            image.paste((index, 0, 0), (0, 0, 64, 64))
            image.save(path)
        for num_chars, num_requests in (
            (128, num_images),  # The most windows that one text pass takes.
            (MAX_QUERY_CHARS, num_images),
            (2, 1),  # The gauge is updated when the next batch starts.
        ):
            extra_args = EAGER_EXTRA_ARGS | {"agla_query": "a " * (num_chars // 2)}
            requests = [BenchmarkRequest((path,), "w1") for path in paths[:num_requests]]
            runner.run(make_job(requests, num_requests, 1, extra_args))

        reserved_bytes = get_reservation_bytes(
            get_weight_bytes(self._config.agla_options["matcher"])
        )
        if not HAS_GPU:
            self._memory_text = "Not measured: the matcher ran on the CPU."
            self._write_report()
            return
        allocator_bytes = read_metric(runner.url, "agla_matcher_gpu_peak_bytes")
        process_bytes = get_gpu_bytes({runner.pid})
        source = "measured by NVML" if process_bytes else "estimated: NVML hides the process"
        peak_bytes = process_bytes or allocator_bytes + CUDA_CONTEXT_BYTES
        self._memory_text = (
            f"Peak: {allocator_bytes / GiB_bytes:.2f} GiB in PyTorch's allocator, and "
            f"{peak_bytes / GiB_bytes:.2f} GiB with the CUDA context ({source}). "
            f"Reserved: {reserved_bytes / GiB_bytes:.2f} GiB."
        )
        self._write_report()
        if peak_bytes > reserved_bytes:
            raise SystemExit(f"The matcher exceeded its reservation. {self._memory_text}")

    def _write_report(self) -> None:
        """Write all measurements so far. Called after each, so that a timeout loses none."""
        lines = [
            "## Throughput\n",
            "| Workload | Concurrency | Arm | Paired | Requests/s | To plain | Target "
            "| API server CPU, ms per request | Client CPU |",
            "|---" * 9 + "|",
        ]
        for workload, runs in self._runs.items():
            lines += [format_row(workload, row) for row in summarize_runs(runs)]
        if self._memory_text:
            lines += ["\n## Matcher memory\n", self._memory_text]
        self._report_path.write_text("\n".join(lines) + "\n")


def plan_workloads(request_rate: float) -> list[Workload]:
    """Return the runs of each arm: two of each workload, or fewer requests on a slower GPU."""
    if not HAS_GPU:
        return list(WORKLOADS)
    scale = 2 * request_rate / REFERENCE_REQUEST_RATE
    if scale >= 2:
        return list(WORKLOADS) * 2
    return [
        replace(w, num_requests=max(int(w.num_requests * min(scale, 1)), w.concurrency))
        for w in WORKLOADS
    ]


def format_row(workload: Workload, row: dict[str, Any]) -> str:
    ratio, target_text = row["throughput_to"].get("plain"), ""
    if ratio and workload.target_ratio and row["arm"] == "lazy":
        outcome = "met" if ratio["all"] >= workload.target_ratio else "missed"
        target_text = f"{workload.target_ratio}: {outcome}"
        paired_error = abs(row["share_paired"] - PAIRED_FRACTION)
        if workload.prompt == WORKLOADS[0].prompt and paired_error > PAIRED_FRACTION_TOLERANCE:
            target_text = f"not judged: the target assumes {PAIRED_FRACTION:.0%} paired"
    cells = (
        workload.name,
        workload.concurrency,
        row["arm"],
        f"{row['share_paired']:.0%}",
        f"{row['requests_per_second']['all']:.2f}",
        format_ratio(ratio),
        target_text,
        f"{row['front_end_cpu_ms_per_request']:.1f}",
        f"{row['client_cpu_fraction']:.0%}",
    )
    return f"| {' | '.join(map(str, cells))} |"


def read_metric(url: str, name: str) -> float:
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    return next(family.samples[0].value for family in families if family.name == name)


if __name__ == "__main__":
    ServingCheck(*map(Path, sys.argv[1:])).run_check()
