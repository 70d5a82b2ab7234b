"""`RequestLogger`: keeps `agla_query`, which is prompt text, out of the request log."""

import functools
from typing import Any

from vllm.entrypoints.serve.utils.request_logger import RequestLogger

from agla_vllm.protocol import redact_query

from .patching import Function, patch_function


@functools.cache
def install() -> None:
    parameters = "self", "request_id", "prompt", "prompt_token_ids", "prompt_embeds", "params"

    @patch_function(RequestLogger, "log_inputs", *parameters)
    def log_inputs(original: Function, *args: Any, params: Any, **kwargs: Any) -> None:
        original(*args, params=redact_query(params), **kwargs)
