"""Runs an engine in a subprocess, and measures a process's memory and CPU time."""

import multiprocessing
import os
import pkgutil
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import IO, Any

import psutil
import pynvml

from benchmarks.launch import LOOPBACK_ENV
from benchmarks.speed.report import Run
from benchmarks.speed.workload import Job, JobResult, Runner

EXIT_TIMEOUT_S = 20
MEMORY_POLL_INTERVAL_S = 0.5


@dataclass
class ProcessRunner:
    """Forwards jobs to a runner in a subprocess."""

    pid: int
    pipe: Connection
    log_path: str

    def run(self, job: Job) -> JobResult:
        self.pipe.send(job)
        return self.receive_message()

    def receive_message(self) -> Any:
        try:
            return self.pipe.recv()
        except EOFError:
            raise SystemExit(
                f"The runner process (pid {self.pid}) exited; see {self.log_path}."
            ) from None


@contextmanager
def start_process(
    runner_name: str, runner_args: tuple[Any, ...], log_file: IO[str]
) -> Iterator[ProcessRunner]:
    """Construct a runner in a subprocess, and yield its proxy once it is ready.

    `runner_name` is "module:Class" within this package. Only the subprocess imports it.
    """
    context = multiprocessing.get_context("spawn")
    parent_pipe, child_pipe = context.Pipe()
    process = context.Process(
        target=_serve_jobs, args=(runner_name, runner_args, child_pipe, log_file.name)
    )
    process.start()
    child_pipe.close()
    try:
        runner = ProcessRunner(process.pid or 0, parent_pipe, log_file.name)
        runner.receive_message()
        yield runner
    finally:
        parent_pipe.close()
        process.join(EXIT_TIMEOUT_S)
        if process.is_alive():  # It is still running a job, and its engine would outlive it.
            root = psutil.Process(process.pid)
            for member in [*root.children(recursive=True), root]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


def _serve_jobs(
    runner_name: str, runner_args: tuple[Any, ...], pipe: Connection, log_path: str
) -> None:
    """Run each job from `pipe` until the parent closes it."""
    # CUDA cannot be used after a fork.
    os.environ.update(LOOPBACK_ENV, VLLM_WORKER_MULTIPROC_METHOD="spawn")
    log_fd = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    for stream_fd in (1, 2):
        os.dup2(log_fd, stream_fd)
    with pipe, suppress(EOFError):
        runner = pkgutil.resolve_name(f"{__package__}.{runner_name}")(*runner_args)
        with closing(runner):
            pipe.send("ready")
            while True:
                pipe.send(runner.run(pipe.recv()))


def measure_job(runner: Runner, job: Job, interface: str, arm: str) -> Run:
    """Run a job, and record its peak memory and the CPU time of the front end and the client."""
    front_end = psutil.Process(runner.pid)
    with track_peak_memory(runner.pid) as peak_mib:
        start_cpu_s = sum(front_end.cpu_times()[:2])
        result = runner.run(job)
        front_end_cpu_s = sum(front_end.cpu_times()[:2]) - start_cpu_s
    return Run(
        interface,
        job.concurrency,
        arm,
        result.elapsed_s,
        result.request_results,
        peak_mib,
        front_end_cpu_s,
        result.client_cpu_s,
    )


def get_gpu_bytes(process_ids: set[int]) -> int:
    """Return the GPU memory that these processes use, or 0 where NVML does not list them."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        devices = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return sum(
            process.usedGpuMemory or 0
            for device in devices
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(device)
            if process.pid in process_ids
        )
    return 0


@contextmanager
def track_peak_memory(pid: int) -> Iterator[dict[str, int]]:
    """Yield a dict that tracks the peak memory, in MiB, of a process and its descendants.

    It has no "gpu" key if NVML does not list their process ids, as in most containers.
    """
    root, peak_mib, stop_event = psutil.Process(pid), {"host": 0}, threading.Event()
    processes = [root, *root.children(recursive=True)]

    def update_peaks() -> None:
        host_bytes = sum(process.memory_info().rss for process in processes if process.is_running())
        peak_mib["host"] = max(peak_mib["host"], host_bytes >> 20)
        if gpu_bytes := get_gpu_bytes({process.pid for process in processes}):
            peak_mib["gpu"] = max(peak_mib.get("gpu", 0), gpu_bytes >> 20)

    def poll_memory() -> None:
        while not stop_event.wait(MEMORY_POLL_INTERVAL_S):
            update_peaks()

    threading.Thread(target=poll_memory, daemon=True).start()
    try:
        yield peak_mib
        update_peaks()
    finally:
        stop_event.set()
