"""`OpenAIServingResponses`: ends a failed stream with an error event.

vLLM would drop the connection, because the event that it builds fails its own validation.
"""

import functools
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from openai.types.responses import ResponseErrorEvent
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.exceptions import VLLMError

from .patching import Function, patch_function


@functools.cache
def install() -> None:
    @patch_function(
        OpenAIServingResponses, "_convert_generation_error_to_streaming_response", "self", "e"
    )
    def reraise_error(original: Function, self: Any, error: VLLMError) -> None:
        raise error

    @patch_function(OpenAIServingResponses, "responses_stream_generator", "self")
    async def generate_events(
        original: Function, self: Any, *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        num_events = 0
        try:
            async with aclosing(original(self, *args, **kwargs)) as events:
                async for event in events:
                    num_events += 1
                    yield event
        except VLLMError as error:
            info = self.create_error_response(error).error
            yield ResponseErrorEvent(
                type="error", code=info.type, message=info.message, sequence_number=num_events
            )
