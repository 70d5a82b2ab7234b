"""Runs `vllm serve --agla` in a subprocess, on the loopback interface."""

import base64
import io
import os
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from openai import OpenAI

from agla_vllm.cpu import has_nvidia_gpu
from benchmarks.launch import LOOPBACK_ENV, VLLM_COMMAND, is_healthy, launch_server

GPU_MEMORY_UTILIZATION = 0.05  # vLLM starts only if this fraction of the GPU's memory is free.
FAULTY_VLLM_COMMAND = [sys.executable, "-P", Path(__file__).with_name("faulty_vllm.py")]
# Set by our tests or by the CPU platform in this process, and never by a user.
TEST_ONLY_ENV_VARS = (
    "TRITON_INTERPRET",
    "OMP_NUM_THREADS",
    "GOMP_SPINCOUNT",
    "VLLM_ENABLE_V1_MULTIPROCESSING",
)
# Each is 0 on an idle server that has no leak.
RESOURCE_METRICS = (
    "vllm:num_requests_running{",
    "vllm:num_requests_waiting{",
    "vllm:kv_cache_usage_perc",
    "agla_parked_requests",
    "agla_held_image_bytes",
    "test_live_images",
)


def get_user_environment():
    environment = {
        name: value for name, value in os.environ.items() if name not in TEST_ONLY_ENV_VARS
    }
    # The CPU platform sets this too. On a machine with a GPU, the user has.
    if environment.get("CUDA_VISIBLE_DEVICES") == "" and not has_nvidia_gpu():
        del environment["CUDA_VISIBLE_DEVICES"]
    return environment | LOOPBACK_ENV


def to_data_url(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG", exif=image.getexif())
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def make_user_message(text, *images):
    parts = [{"type": "image_url", "image_url": {"url": to_data_url(image)}} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


class Server:
    def __init__(self, process, url, model, fault_directory):
        self.process, self.model, self.url = process, model, url
        self.fault_directory = fault_directory
        self.client = OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.http = httpx.Client(base_url=self.url, timeout=120)

    def is_healthy(self):
        return is_healthy(self.url)

    def chat(self, image, text, xargs=None, body=None, **options):
        return self.client.chat.completions.create(
            messages=[make_user_message(text, image) if image else make_user_message(text)],
            extra_body={"vllm_xargs": xargs or {}, "return_token_ids": True, **(body or {})},
            **({"model": self.model, "temperature": 0} | options),
        )

    def get_metrics(self, *prefixes):
        """Return, for each prefix, the sum of the samples that start with it."""
        lines = self.http.get("/metrics").text.splitlines()
        return [
            sum(float(line.split()[-1]) for line in lines if line.startswith(prefix))
            for prefix in prefixes
        ]

    def get_metric(self, prefix):
        return self.get_metrics(prefix)[0]

    def get_leaked_resources(self):
        """Return the RESOURCE_METRICS that are still above 0 after up to 20 s."""
        with suppress(AssertionError):
            wait_until(lambda: not any(self.get_metrics(*RESOURCE_METRICS)), timeout_s=20)
        return {
            name: n
            for name, n in zip(RESOURCE_METRICS, self.get_metrics(*RESOURCE_METRICS), strict=True)
            if n
        }

    @contextmanager
    def inject_matcher_fault(self, fault):
        """Make the matcher of FAULTY_VLLM_COMMAND "block" or "fail" within this context."""
        (self.fault_directory / fault).touch()
        try:
            yield
        finally:
            (self.fault_directory / fault).unlink(missing_ok=True)


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"condition is still false after {timeout_s} s"
        time.sleep(0.1)


@contextmanager
def run_server(model, matcher, *flags, environment=None, program=VLLM_COMMAND, log_file=None):
    command = [*program, "serve", model, "--dtype", "float32", "--agla", "--agla-matcher", matcher]
    command += ["--gpu-memory-utilization", str(GPU_MEMORY_UTILIZATION)]
    with tempfile.TemporaryDirectory() as fault_directory:
        env = get_user_environment() | {"FAULT_DIRECTORY": fault_directory} | (environment or {})
        with launch_server([*command, *flags], env, log_file) as (process, url):
            yield Server(process, url, model, Path(fault_directory))
