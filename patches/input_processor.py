"""`InputProcessor`: passes each request to AglaInputProcessor, or rejects it if AGLA is off."""

import functools
from typing import Any

from vllm.exceptions import VLLMError, VLLMValidationError
from vllm.multimodal.cache import LruKeyReplicatedSenderCache
from vllm.renderers.inputs.preprocess import parse_model_prompt
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from agla_vllm.config import OptionError
from agla_vllm.entrypoints.request_body import reject_agla_keys
from agla_vllm.frontend.accessor import get_frontend
from agla_vllm.frontend.request_context import get_request_context
from agla_vllm.protocol import make_mm_cache_sync_request

from .patching import Function, patch_function


class UnsentMediaError(Exception):
    """The cause of a rejection whose new media a concurrent request expects the engine to have."""

    def __init__(self, request: EngineCoreRequest) -> None:
        super().__init__("The engine has not received this request's media.")
        self.sync_request = make_mm_cache_sync_request(request)


@functools.cache
def install() -> None:
    @patch_function(InputProcessor, "process_inputs", "self", "request_id", "prompt")
    def process_inputs(
        original: Function, self: Any, request_id: str, prompt: Any, *args: Any, **kwargs: Any
    ) -> Any:
        frontend, is_dict = get_frontend(self), isinstance(prompt, dict)
        if frontend and is_dict and "type" not in prompt and prompt.get("multi_modal_data"):
            # vLLM would render a raw prompt itself, and its SourcePrompt would be lost.
            tok_params = self.renderer.default_cmpl_tok_params
            tok_params = tok_params.with_kwargs(**(kwargs.get("tokenization_kwargs") or {}))
            parsed_prompt = parse_model_prompt(self.model_config, prompt)
            (prompt,) = self.renderer.render_cmpl([parsed_prompt], tok_params)
        request = original(self, request_id, prompt, *args, **kwargs)
        try:
            if frontend:
                frontend.input_processor.process_request(request, prompt if is_dict else {})
            else:
                _reject_agla_keys(request)
        except VLLMError as error:
            # Rendering recorded the new media as sent to the engine, which has not received them.
            mm_hashes = [f.mm_hash for f in request.mm_features or () if f.data is not None]
            self.renderer.queue_mm_cache_invalidations(mm_hashes)
            mm_cache = self.renderer.mm_processor_cache
            if frontend and mm_hashes and isinstance(mm_cache, LruKeyReplicatedSenderCache):
                raise error from UnsentMediaError(request)
            raise
        return request


def _reject_agla_keys(request: EngineCoreRequest) -> None:
    """Raise a 400 if the request asks for AGLA, since vLLM would ignore its keys."""
    context, params = get_request_context(), request.sampling_params
    extra_args = context.default_extra_args if context else {}
    try:
        reject_agla_keys(extra_args | ((params and params.extra_args) or {}))
    except OptionError as error:
        raise VLLMValidationError(str(error)) from None
