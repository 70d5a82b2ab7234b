"""`ServingStructuredDecisions`: marks `/v1/systemone` as a route that returns only logprobs."""

import functools
from typing import Any

from vllm.entrypoints.generate.structured_decisions.serving import ServingStructuredDecisions

from agla_vllm.frontend.request_context import get_request_context

from .patching import Function, patch_function


@functools.cache
def install() -> None:
    @patch_function(ServingStructuredDecisions, "create_decision", "self", "request")
    async def create_decision(original: Function, *args: Any, **kwargs: Any) -> Any:
        if context := get_request_context():
            context.returns_logprobs_only = True
        return await original(*args, **kwargs)
