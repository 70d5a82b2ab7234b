"""`LLMEngine`: starts the front end, sends siblings before each step, and handles sleep mode."""

import functools
from typing import Any

from vllm.v1.engine.llm_engine import LLMEngine

from agla_vllm.frontend.accessor import get_frontend
from agla_vllm.frontend.engine_startup import start_engine
from agla_vllm.frontend.sibling_dispatcher import SyncSiblingDispatcher

from .patching import Function, patch_function


@functools.cache
def install() -> None:
    @patch_function(LLMEngine, "__init__", "self", "vllm_config")
    def initialize(
        original: Function, self: Any, vllm_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        constructor = functools.partial(original, self, vllm_config, *args, **kwargs)
        start_engine(self, constructor, vllm_config, SyncSiblingDispatcher)

    @patch_function(LLMEngine, "step", "self")
    def step(original: Function, self: Any) -> Any:
        if frontend := get_frontend(self):
            assert isinstance(frontend.dispatcher, SyncSiblingDispatcher)
            frontend.dispatcher.send_ready_siblings(self.get_num_unfinished_requests())
        return original(self)

    @patch_function(LLMEngine, "sleep", "self", "level", "mode")
    def sleep(
        original: Function,
        self: Any,
        level: int = 1,
        mode: str = "abort",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        frontend = get_frontend(self)
        if frontend and mode == "wait" and frontend.dispatcher.primaries:
            # It would block the only thread that can send their siblings.
            raise RuntimeError(
                'sleep(mode="wait") cannot finish AGLA requests. '
                'Call wait_for_completion() first, or use mode="keep".'
            )
        original(self, level, mode, *args, **kwargs)
        if frontend and mode == "abort":
            # The aborted requests' outputs arrive only with the next step.
            frontend.dispatcher.cancel_pending_siblings()
        if frontend and level >= 1:
            frontend.sleep()

    @patch_function(LLMEngine, "wake_up", "self")
    def wake_up(original: Function, self: Any, *args: Any, **kwargs: Any) -> bool:
        is_awake = original(self, *args, **kwargs)
        if is_awake and (frontend := get_frontend(self)):
            frontend.wake_up()
        return is_awake
