import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from benchmarks import tiny_models
from tests.support.server import get_user_environment, wait_until

# Loopback only, and no usage statistics. The token is for this run's cluster alone.
RAY_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
RAY_ENV |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
os.environ.update(RAY_ENV)


@pytest.fixture(scope="session")
def deep_llava(tmp_path_factory):
    """A tiny LLaVA with one layer for each of three pipeline stages."""
    tiny_models.write_llava(directory := str(tmp_path_factory.mktemp("deep")), num_layers=3)
    return directory


@pytest.fixture(scope="session")
def ray_address():
    """The address of a Ray cluster. Its two GPUs are logical resources only."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as home_directory:  # A short path, for Ray's sockets.
        # Without this file, the head node queries cloud metadata addresses.
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block"]
        command += [f"--port={port}", f"--temp-dir={home_directory}", "--node-ip-address=127.0.0.1"]
        command += ["--num-cpus=6", "--num-gpus=2", "--object-store-memory=200000000"]
        command += ["--include-dashboard=false", "--disable-usage-stats"]
        log_path = Path(home_directory, "log")
        environment = (
            get_user_environment() | RAY_ENV | {"HOME": home_directory, "PYTHONUNBUFFERED": "1"}
        )
        with log_path.open("w") as file:
            head = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
        wait_until(lambda: "runtime started" in log_path.read_text() or head.poll() is not None)
        assert head.poll() is None, log_path.read_text()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            if ray := sys.modules.get("ray"):
                ray.shutdown()
            children = psutil.Process(head.pid).children(recursive=True)
            head.terminate()
            head.wait()
            for process in psutil.wait_procs(children, timeout=10)[1]:
                process.kill()
