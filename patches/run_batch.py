"""`vllm run-batch`: runs each line through BatchRequestRunner."""

import functools
import sys
from typing import Any

from agla_vllm.config import AglaConfig
from agla_vllm.entrypoints.run_batch import BatchRequestRunner

from .patching import Function, patch_function

_runners: list[BatchRequestRunner] = []  # At most one: `vllm run-batch` has one engine.


def register_config(config: AglaConfig) -> None:
    """Apply the patch with these options, if this process is `vllm run-batch`."""
    _runners[:] = [BatchRequestRunner(config)]
    install()


@functools.cache
def install() -> None:
    if not (run_batch := sys.modules.get("vllm.entrypoints.launchers.run_batch")):
        return

    @patch_function(run_batch, "run_request", "serving_engine_func", "request")
    async def run_request(original: Function, handler: Function, request: Any) -> Any:
        (runner,) = _runners

        async def handle_body(body: Any) -> Any:
            runner.read_body(body)
            return await handler(body)

        return await runner.run_request(lambda: original(handle_body, request))
