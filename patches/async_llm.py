"""`AsyncLLM`: starts the front end, and includes it in health checks and sleep mode."""

import asyncio
import functools
import importlib
from typing import Any

from vllm.exceptions import VLLMError
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from agla_vllm.frontend.accessor import get_frontend
from agla_vllm.frontend.engine_startup import start_engine
from agla_vllm.frontend.sibling_dispatcher import AsyncSiblingDispatcher
from agla_vllm.multimodal.prompt import SOURCE_KEY

from . import run_batch
from .input_processor import UnsentMediaError
from .patching import Function, patch_function

ROUTE_PATCHES = (
    "api_server",
    "http_request",
    "request_logger",
    "responses",
    "structured_decisions",
)


@functools.cache
def install() -> None:
    @patch_function(AsyncLLM, "__init__", "self", "vllm_config")
    def initialize(
        original: Function, self: Any, vllm_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        _install_route_patches()
        constructor = functools.partial(original, self, vllm_config, *args, **kwargs)
        start_engine(self, constructor, vllm_config, AsyncSiblingDispatcher)
        if frontend := get_frontend(self):
            run_batch.register_config(frontend.config)

    @patch_function(AsyncLLM, "add_request", "self", "request_id", "prompt")
    async def add_request(
        original: Function, self: Any, request_id: str, prompt: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # The request refers to its source weakly, and MediaResender may need it.
        _source = prompt.get(SOURCE_KEY) if isinstance(prompt, dict) else None
        try:
            return await original(self, request_id, prompt, *args, **kwargs)
        except VLLMError as error:
            if isinstance(error.__cause__, UnsentMediaError):
                await self.engine_core.add_request_async(error.__cause__.sync_request)
            raise

    @patch_function(AsyncLLM, "check_health", "self")
    async def check_health(original: Function, self: Any) -> None:
        await original(self)
        if (frontend := get_frontend(self)) and not frontend.is_healthy():
            # The only error for which /health returns a 503.
            raise EngineDeadError("AGLA cannot make views.")

    @patch_function(AsyncLLM, "sleep", "self", "level")
    async def sleep(
        original: Function, self: Any, level: int = 1, *args: Any, **kwargs: Any
    ) -> None:
        await original(self, level, *args, **kwargs)
        if (frontend := get_frontend(self)) and level >= 1:
            await asyncio.to_thread(frontend.sleep)

    @patch_function(AsyncLLM, "wake_up", "self")
    async def wake_up(original: Function, self: Any, *args: Any, **kwargs: Any) -> bool:
        is_awake = await original(self, *args, **kwargs)
        if is_awake and (frontend := get_frontend(self)):
            await asyncio.to_thread(frontend.wake_up)
        return is_awake


def _install_route_patches() -> None:
    """These import vLLM's HTTP routes, which an offline `LLM` does not need."""
    for name in ROUTE_PATCHES:
        importlib.import_module(f".{name}", __package__).install()
