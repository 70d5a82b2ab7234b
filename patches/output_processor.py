"""`OutputProcessor`: passes each request's start, outputs and end to the front end."""

import functools
from typing import Any

from vllm.v1.engine.output_processor import OutputProcessor

from agla_vllm.frontend.accessor import get_frontend

from .patching import Function, patch_function


@functools.cache
def install() -> None:
    @patch_function(OutputProcessor, "add_request", "self", "request")
    def add_request(original: Function, self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        original(self, request, *args, **kwargs)
        if frontend := get_frontend(self):
            frontend.dispatcher.add_request(request)
            frontend.reporter.add_request(request.request_id)
            if frontend.resender:
                frontend.resender.add_request(request)

    @patch_function(OutputProcessor, "process_outputs", "self", "engine_core_outputs")
    def process_outputs(
        original: Function, self: Any, outputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not (frontend := get_frontend(self)):
            return original(self, outputs, *args, **kwargs)
        if frontend.resender:
            outputs = frontend.resender.process_outputs(outputs)
        processed = original(self, frontend.dispatcher.process_outputs(outputs), *args, **kwargs)
        frontend.reporter.annotate_outputs(processed.request_outputs)
        return processed

    @patch_function(OutputProcessor, "_finish_request", "self", "req_state")
    def finish_request(original: Function, self: Any, req_state: Any) -> None:
        original(self, req_state)
        if not (frontend := get_frontend(self)):
            return
        if response_info := frontend.dispatcher.finish_request(req_state.request_id):
            frontend.reporter.finish_request(req_state, response_info)
        else:
            frontend.reporter.abort_request(req_state.request_id)
            # vLLM assumes that a request with an error never ran, and would not release its LoRA.
            self.lora_states.request_finished(req_state.request_id, req_state.lora_name)

    @patch_function(OutputProcessor, "abort_requests", "self")
    def abort_requests(original: Function, self: Any, *args: Any, **kwargs: Any) -> list[str]:
        request_ids = original(self, *args, **kwargs)
        if frontend := get_frontend(self):
            for request_id in request_ids:
                frontend.dispatcher.abort_request(request_id)
                frontend.reporter.abort_request(request_id)
                if frontend.resender:
                    frontend.resender.abort_request(request_id)
        return request_ids
