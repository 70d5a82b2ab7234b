"""Sends a request again, with its media, when the engine's multimodal cache lacks them.

vLLM omits media that it has already rendered for another request. If that request is overtaken,
rejected or disconnected, the engine has not received them, and vLLM returns a 500.
"""

import asyncio
import copy
import dataclasses
import functools
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.exceptions import EngineDeadError

from agla_vllm.frontend.request_state import ExtraArgsWithState
from agla_vllm.frontend.view_scheduler import ViewScheduler
from agla_vllm.multimodal.processor import ViewProcessorPool
from agla_vllm.multimodal.prompt import SourcePrompt


class _Entry(NamedTuple):
    request: EngineCoreRequest
    source: SourcePrompt
    nbytes: int  # Of the media that only this entry keeps alive.


class MediaResender:
    """Keeps each request that omits media until its first output. For `AsyncLLM` only.

    Args:
        max_bytes: The limit on the media of requests with `agla: 0`. A primary's are kept anyway.
    """

    def __init__(
        self,
        view_scheduler: ViewScheduler,
        processor_pool: ViewProcessorPool,
        engine_core: Any,
        max_bytes: int,
    ) -> None:
        self._view_scheduler, self._processor_pool = view_scheduler, processor_pool
        self._engine_core = weakref.proxy(engine_core)
        self._entries: dict[str, _Entry] = {}
        self._resend_tasks: dict[str, asyncio.Task[None]] = {}
        self._free_bytes = max_bytes

    def add_request(self, request: EngineCoreRequest) -> None:
        extra_args = request.sampling_params and request.sampling_params.extra_args
        if not isinstance(extra_args, ExtraArgsWithState):
            return
        source = extra_args.source_ref()
        if source and any(feature.data is None for feature in request.mm_features):
            nbytes = 0 if extra_args.state else source.get_nbytes()
            if nbytes <= self._free_bytes:
                self._free_bytes -= nbytes
                self._entries[request.request_id] = _Entry(copy.copy(request), source, nbytes)

    def abort_request(self, request_id: str) -> None:
        self._pop_entry(request_id)
        if task := self._resend_tasks.pop(request_id, None):
            task.cancel()

    def process_outputs(self, outputs: list[EngineCoreOutput]) -> list[EngineCoreOutput]:
        """Resend each request that missed the cache. Returns the other outputs."""
        if not self._entries:
            return outputs
        # A miss is alone in its message, so removing it shifts no packed logprobs.
        other_outputs = []
        for output in outputs:
            entry = self._pop_entry(output.request_id)
            if entry and output.mm_cache_miss_hashes:
                self._resend_tasks[output.request_id] = asyncio.create_task(self._resend(entry))
            else:
                other_outputs.append(output)
        return other_outputs

    def _pop_entry(self, request_id: str) -> _Entry | None:
        if entry := self._entries.pop(request_id, None):
            self._free_bytes += entry.nbytes
        return entry

    async def _resend(self, entry: _Entry) -> None:
        request, num_images = entry.request, len(entry.source.visual_inputs.images)
        render = functools.partial(self._render_features, entry)
        # If the media cannot be rendered, the request misses again and vLLM returns its error.
        with suppress(Exception):
            future = self._view_scheduler.submit_render(render, num_images)
            request.mm_features = await asyncio.wrap_future(future)
        del self._resend_tasks[request.request_id]
        with suppress(EngineDeadError, ReferenceError):  # vLLM fails the request itself.
            await self._engine_core.add_request_async(request)

    def _render_features(self, entry: _Entry) -> list[Any]:
        """Return the request's `mm_features`, each with its data."""
        source = entry.source
        mm_data = source.prompt["multi_modal_data"] | source.visual_inputs.items
        prompt = source.prompt | {"multi_modal_data": mm_data, "multi_modal_uuids": None}
        rendered = self._processor_pool.process_prompt(prompt, entry.request.arrival_time)
        data_by_hash = {
            mm_hash: data
            for modality, items in rendered["mm_kwargs"].items()
            for mm_hash, data in zip(source.mm_hashes[modality], items, strict=True)
        }
        return [
            dataclasses.replace(feature, data=data_by_hash[feature.mm_hash])
            for feature in entry.request.mm_features
        ]
