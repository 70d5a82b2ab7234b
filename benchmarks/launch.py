"""Starts `vllm serve` on the loopback interface, in a separate process group."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO

import httpx

VLLM_COMMAND = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main"]
LOOPBACK_ENV = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
SHUTDOWN_TIMEOUT_S = 20


def is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False


@contextmanager
def launch_server(
    command: Sequence[str], environment: Mapping[str, str], log_file: IO[str] | None = None
) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """Run `command` on a free port, and yield its process and URL once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)],
        env={**environment, **LOOPBACK_ENV},
        stdout=log_file,
        stderr=log_file,
        start_new_session=True,
    )
    try:
        while not is_healthy(url := f"http://127.0.0.1:{port}"):
            if process.poll() is not None:
                log_name = log_file.name if log_file else "its output above"
                raise SystemExit(
                    f"The server exited with code {process.returncode} during start-up; "
                    f"see {log_name}."
                )
            time.sleep(0.2)
        yield process, url
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(SHUTDOWN_TIMEOUT_S)
            os.killpg(process.pid, signal.SIGKILL)
