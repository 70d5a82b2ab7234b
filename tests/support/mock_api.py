"""A mock OpenAI-compatible server on loopback, whose responses a test defines."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class ErrorResponse(NamedTuple):
    status: int
    message: str = "Mock failure."


class MockApi(ThreadingHTTPServer):
    """`get_response(prompt, body)` returns an answer's text, a whole choice or an ErrorResponse."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.get_response = lambda prompt, body: "Yes"
        self.model, self.has_plugin, self.metrics_text = "model", True, ""
        self.request_bodies, self.request_headers = [], []


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/metrics":
            return self._send_text(200, self.server.metrics_text)
        self._send_text(200, json.dumps({"data": [{"id": self.server.model}]}))

    def do_POST(self):
        api, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        api.request_bodies.append(body)
        api.request_headers.append(self.headers)
        content = body["messages"][0]["content"]
        prompt = content if isinstance(content, str) else content[-1]["text"]
        response = api.get_response(prompt, body)
        if isinstance(response, ErrorResponse):
            error_body = {"error": {"message": response.message}}
            return self._send_text(response.status, json.dumps(error_body))
        if isinstance(response, str):
            response = {"message": {"content": response}, "finish_reason": "stop"}
        is_applied = bool(body.get("vllm_xargs", {}).get("agla", 1))
        agla_field = {"agla": {"applied": is_applied, "paired": False}} if api.has_plugin else {}
        self._send_text(200, json.dumps({"choices": [response], **agla_field}))

    def _send_text(self, status, text):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def run_mock_api():
    with MockApi() as api:
        threading.Thread(target=api.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield api
        finally:
            api.shutdown()
