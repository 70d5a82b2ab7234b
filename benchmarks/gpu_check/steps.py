"""Runs one step of the check in a subprocess, with a timeout."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.launch import LOOPBACK_ENV

REPOSITORY_ROOT = Path(__file__).parents[2]
NUM_LOG_TAIL_LINES = 15


@dataclass(frozen=True)
class Step:
    name: str  # Also the stem of its log file and of its section of the report.
    description: str
    python_args: tuple[str, ...]


@dataclass(frozen=True)
class StepResult:
    step: Step
    status: str  # "passed", "FAILED" or "TIMED OUT".
    elapsed_s: float
    log_tail: str


def run_step(step: Step, timeout_s: float, output_directory: Path) -> StepResult:
    """Run a step until it exits or `timeout_s` elapses, then kill every process that it started."""
    start_time, log_path = time.monotonic(), output_directory / f"{step.name}.log"
    with log_path.open("w") as log_file:
        process = psutil.Popen(
            [sys.executable, *step.python_args],
            cwd=REPOSITORY_ROOT,
            env=os.environ | LOOPBACK_ENV | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"},
            stdout=log_file,
            stderr=subprocess.STDOUT,
        )
    descendants: set[psutil.Process] = set()
    try:
        while process.poll() is None and time.monotonic() - start_time < timeout_s:
            with suppress(psutil.NoSuchProcess):  # Servers have their own process groups.
                descendants.update(process.children(recursive=True))
            time.sleep(0.25)
        status = {None: "TIMED OUT", 0: "passed"}.get(process.poll(), "FAILED")
    finally:
        for member in (process, *descendants):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
    log_lines = log_path.read_text(errors="replace").splitlines()
    log_tail = "\n".join(log_lines[-NUM_LOG_TAIL_LINES:])
    return StepResult(step, status, time.monotonic() - start_time, log_tail)
