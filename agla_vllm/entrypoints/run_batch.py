"""Runs the lines of `vllm run-batch`, retrying each that an HTTP client would get a 503 for."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from agla_vllm.config import PLUGIN_NAME, AglaConfig
from agla_vllm.entrypoints.request_body import read_request_body
from agla_vllm.frontend.request_context import (
    RequestContext,
    get_request_context,
    set_request_context,
)

POLL_INTERVAL_S = 0.02


class BatchRequestRunner:
    def __init__(self, config: AglaConfig) -> None:
        self._config = config
        self._retry_lock = asyncio.Lock()

    def read_body(self, body: Any) -> None:
        """Read AGLA's keys from a line's body. Raises OptionError if one is invalid."""
        context = get_request_context()
        assert context is not None
        read_request_body(context, vars(body) | (body.model_extra or {}), self._config)

    async def run_request(self, handle_request: Callable[[], Awaitable[Any]]) -> Any:
        """Return a line's output, once the image memory budget has had capacity for it."""
        context = RequestContext()
        output = await _run_attempt(handle_request, context)
        while has_capacity := context.has_capacity:
            context = RequestContext()
            # One retry at a time, or every rejected line would decode its images again at once.
            async with self._retry_lock:
                while not has_capacity():
                    await asyncio.sleep(POLL_INTERVAL_S)
                attempt = asyncio.create_task(_run_attempt(handle_request, context))
                while not (context.num_started or attempt.done()):
                    await asyncio.sleep(POLL_INTERVAL_S)
            output = await attempt
        return output


async def _run_attempt(
    handle_request: Callable[[], Awaitable[Any]], context: RequestContext
) -> Any:
    with set_request_context(context):
        output = await handle_request()
    if context.is_finished and not context.is_bypassed and output.response.body is not None:
        setattr(output.response.body, PLUGIN_NAME, context.response_info.to_dict())
    return output
