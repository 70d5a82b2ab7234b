"""Sends streamed requests to a server. Bodies are encoded before the timer starts."""

import asyncio
import io
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import aiohttp
import httpx

from agla_vllm.evaluation.dataset_io import build_chat_messages
from benchmarks.launch import VLLM_COMMAND, launch_server
from benchmarks.speed.workload import BenchmarkConfig, Job, JobResult, RequestResult

MAX_EVENT_BYTES = 1 << 24  # The first event of a stream lists every prompt token.


@dataclass
class HttpRunner:
    pid: int
    url: str
    model: str

    def run(self, job: Job) -> JobResult:
        for cache in ("prefix", "mm", "encoder"):
            httpx.post(f"{self.url}/reset_{cache}_cache", timeout=None).raise_for_status()
        fields = {"model": self.model, "stream": True, "return_token_ids": True}
        fields |= job.sampling_params | {"vllm_xargs": job.extra_args, "cache_salt": job.cache_salt}
        chats = (build_chat_messages(request.image_paths, request.text) for request in job.requests)
        bodies = [json.dumps(fields | {"messages": messages}).encode() for messages in chats]
        return asyncio.run(self._send_requests(bodies, job.concurrency))

    async def _send_requests(self, bodies: list[bytes], concurrency: int) -> JobResult:
        results = [RequestResult() for _ in bodies]
        pending = zip(bodies, results, strict=True)
        async with aiohttp.ClientSession(
            self.url,
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=MAX_EVENT_BYTES,
        ) as session:

            async def send_pending_requests() -> None:
                for body, result in pending:
                    await _send_request(session, body, result)

            start_time, start_cpu_s = time.perf_counter(), time.process_time()
            await asyncio.gather(*(send_pending_requests() for _ in range(concurrency)))
            elapsed_s = time.perf_counter() - start_time
            return JobResult(elapsed_s, results, time.process_time() - start_cpu_s)


async def _send_request(session: aiohttp.ClientSession, body: bytes, result: RequestResult) -> None:
    start_time = time.perf_counter()
    async with session.post("/v1/chat/completions", data=io.BytesIO(body)) as response:
        if not response.ok:
            raise SystemExit(
                f"A request failed with HTTP {response.status}: {await response.text()}"
            )
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise SystemExit(f"A request failed: {event['error']}")
            for choice in event["choices"]:
                token_ids = choice.get("token_ids") or []
                result.add_tokens(choice["index"], token_ids, time.perf_counter() - start_time)
            result.is_paired = event.get("agla", {}).get("paired", False)


@contextmanager
def start_server(
    config: BenchmarkConfig, with_agla: bool, log_file: IO[str]
) -> Iterator[HttpRunner]:
    """Run `vllm serve` with the engine arguments of `config`, and yield a runner for it."""
    agla_args = {"additional_config": {"agla": config.agla_options}} if with_agla else {}
    command = [*VLLM_COMMAND, "serve", config.model]
    for name, value in (config.engine_args | agla_args).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            command += [f"--{flag}" if value else f"--no-{flag}"]
        else:
            command += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}  # Enables the cache reset routes.
    with launch_server(command, environment, log_file) as (process, url):
        yield HttpRunner(process.pid, url, config.model)
