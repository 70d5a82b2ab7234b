"""Starlette's `Request`: reads AGLA's keys from the body that the route parses anyway."""

import functools
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException
from starlette.requests import Request

from agla_vllm.config import OptionError
from agla_vllm.entrypoints.request_body import read_request_body
from agla_vllm.frontend.accessor import get_frontend
from agla_vllm.frontend.request_context import get_request_context

from .patching import Function, patch_function


@functools.cache
def install() -> None:
    @patch_function(Request, "json", "self")
    async def parse_json(original: Function, self: Request) -> Any:
        body = await original(self)
        context = get_request_context()
        engine = context and getattr(self.app.state, "engine_client", None)
        if context and engine and isinstance(body, dict):
            frontend = get_frontend(engine)
            try:
                read_request_body(context, body, frontend.config if frontend else None)
            except OptionError as error:
                # FastAPI would replace any other exception by a generic parsing error.
                raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from None
        return body
