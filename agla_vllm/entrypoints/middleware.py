"""Sets each HTTP request's context, and adds AGLA's field and header to generated responses."""

import json

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agla_vllm.config import PLUGIN_NAME
from agla_vllm.frontend.request_context import RequestContext, set_request_context

REQUEST_HEADER = f"x-{PLUGIN_NAME}"  # The key `agla`, for routes that take no `vllm_xargs`.
RESPONSE_HEADER = f"x-{PLUGIN_NAME}-applied"  # For clients that drop unknown fields.


class AglaMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self.app(scope, receive, send)
        header_value = Headers(scope=scope).get(REQUEST_HEADER)
        default_extra_args = {} if header_value is None else {PLUGIN_NAME: header_value}
        with set_request_context(RequestContext(default_extra_args, is_http=True)) as context:
            await self.app(scope, receive, _ResponseEditor(send, context))


class _ResponseEditor:
    """An ASGI `send` that edits bytes: parsing the body would cost more than the rest of AGLA."""

    def __init__(self, send: Send, context: RequestContext) -> None:
        self._send, self._context = send, context
        self._is_stream = False
        self._pending_start: Message | None = None  # Delayed until the body's length is known.

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._process_start_message(message)
            if self._pending_start:
                return
        elif start_message := self._pending_start:
            self._pending_start = None
            if message["body"].endswith(b"}") and not message.get("more_body"):
                message["body"] = message["body"][:-1] + self._encode_suffix()
                MutableHeaders(scope=start_message)["content-length"] = str(len(message["body"]))
            await self._send(start_message)
        elif self._is_stream and self._context.is_finished:
            # JSON escapes newlines, so only the end of an event matches.
            event_end = self._encode_suffix() + b"\n\n"
            message["body"] = bytes(message["body"]).replace(b"}\n\n", event_end)
        await self._send(message)

    def _process_start_message(self, message: Message) -> None:
        context, headers = self._context, MutableHeaders(scope=message)
        content_type = headers.get("content-type", "")
        is_stream = content_type.startswith("text/event-stream")
        is_generated_json = content_type == "application/json" and context.is_finished
        if message["status"] != 200 or not (is_stream or is_generated_json):
            return
        if context.is_enabled is not None or context.is_finished:  # The server has AGLA.
            headers[RESPONSE_HEADER] = str(int(context.is_applied))
        if not context.is_bypassed:
            self._is_stream = is_stream
            self._pending_start = message if is_generated_json else None

    def _encode_suffix(self) -> bytes:
        """Return the field `agla`, followed by the closing brace of the JSON object."""
        value = json.dumps(self._context.response_info.to_dict(), separators=(",", ":"))
        return f',"{PLUGIN_NAME}":{value}}}'.encode()
