"""`BaseRenderer`: attaches a SourcePrompt to each rendered prompt that has images."""

import functools
from typing import Any

from vllm.renderers.base import BaseRenderer

from agla_vllm.frontend.accessor import get_frontend
from agla_vllm.frontend.query_selection import select_query
from agla_vllm.frontend.request_context import get_request_context
from agla_vllm.multimodal.cache import SaltedUuids
from agla_vllm.multimodal.processor import get_processor_lock
from agla_vllm.multimodal.prompt import (
    SOURCE_KEY,
    VISUAL_INPUTS_KEY,
    SourcePrompt,
)

from .patching import Function, patch_function


@functools.cache
def install() -> None:
    @patch_function(BaseRenderer, "process_for_engine", "self", "prompt")
    def process_for_engine(
        original: Function, self: Any, prompt: Any, *args: Any, **kwargs: Any
    ) -> Any:
        prompt, source = _capture_source(self, prompt, kwargs.get("tok_params"))
        rendered = original(self, prompt, *args, **kwargs)
        return source.attach_to(rendered) if source else rendered

    @patch_function(BaseRenderer, "process_for_engine_async", "self", "prompt")
    async def process_for_engine_async(
        original: Function, self: Any, prompt: Any, *args: Any, **kwargs: Any
    ) -> Any:
        prompt, source = _capture_source(self, prompt, kwargs.get("tok_params"))
        rendered = await original(self, prompt, *args, **kwargs)
        return source.attach_to(rendered) if source else rendered

    @patch_function(BaseRenderer, "render_chat", "self", "conversations")
    def render_chat(
        original: Function, self: Any, conversations: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(self, conversations, *args, **kwargs)
        _set_chat_queries(conversations, result[1])
        return result

    @patch_function(BaseRenderer, "render_chat_async", "self", "conversations")
    async def render_chat_async(
        original: Function, self: Any, conversations: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = await original(self, conversations, *args, **kwargs)
        _set_chat_queries(conversations, result[1])
        return result

    @patch_function(BaseRenderer, "_process_multimodal", "self", "prompt", "mm_data", "mm_uuids")
    def process_multimodal(
        original: Function, self: Any, prompt: Any, mm_data: Any, mm_uuids: Any, **kwargs: Any
    ) -> Any:
        visual_inputs = None
        if isinstance(mm_uuids, SaltedUuids) and (frontend := get_frontend(self)):
            visual_inputs, mm_data, mm_uuids = frontend.media_cache.capture_media(mm_data, mm_uuids)
        with get_processor_lock():
            rendered = original(self, prompt, mm_data, mm_uuids, **kwargs)
        if visual_inputs and visual_inputs.items:
            rendered[VISUAL_INPUTS_KEY] = visual_inputs
        return rendered


def _capture_source(renderer: Any, prompt: Any, tok_params: Any) -> tuple[Any, SourcePrompt | None]:
    """Return the prompt to render, and its source if AGLA may apply to it."""
    context = get_request_context()
    if not get_frontend(renderer) or (context and context.is_bypassed):
        return prompt, None
    source = SourcePrompt.capture(prompt, tok_params)
    if source and context:
        context.has_visual_inputs = True
    if prompt.get("multi_modal_data"):
        salted_uuids = SaltedUuids(prompt.get("multi_modal_uuids"), prompt.get("cache_salt"))
        prompt = {**prompt, "multi_modal_uuids": salted_uuids}
    return prompt, source


def _set_chat_queries(conversations: Any, rendered_prompts: Any) -> None:
    for messages, rendered in zip(conversations, rendered_prompts, strict=True):
        if source := rendered.get(SOURCE_KEY):
            source.chat_query = select_query(messages)
