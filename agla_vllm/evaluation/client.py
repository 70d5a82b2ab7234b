"""A client for an OpenAI-compatible server."""

import re
from contextlib import suppress
from typing import Any

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from agla_vllm.config import PLUGIN_NAME
from agla_vllm.evaluation import EvalError

MAX_ERROR_LENGTH = 300
# Matches the 400 from patches/input_processor.py, but not a longer flag such as --agla-matcher.
AGLA_DISABLED_PATTERN = re.compile(rf"started without --{PLUGIN_NAME}(?![\w-])")


class RequestFailedError(Exception):
    """One request failed. Unlike an EvalError, this does not stop the run."""


class ServerUnreachableError(RequestFailedError):
    """The connection failed or timed out."""


class ChatClient:
    def __init__(
        self, url: str, url_flag: str, api_key: str, max_retries: int, timeout_s: float
    ) -> None:
        """`url_flag` is the flag that set `url`, for error messages."""
        try:
            base_url = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
        except httpx.InvalidURL as error:
            raise EvalError(f"{url_flag} is not a URL: {error}") from None
        base_url = base_url.copy_with(path=base_url.path.rstrip("/") or "/v1")
        self._url_flag = url_flag
        self._metrics_url = base_url.copy_with(path=f"{base_url.path.removesuffix('/v1')}/metrics")
        self._redacted_url = base_url.copy_with(userinfo=b"", query=None)
        # By default, the client sends the user's OpenAI key, organization and project to any URL.
        omitted_headers: Any = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit)
        self._client = openai.OpenAI(
            base_url=str(base_url),
            api_key=api_key.strip() or "none",
            max_retries=max_retries,
            timeout=timeout_s,
            default_headers=omitted_headers,
        )

    def get_model_name(self, model_flag: str) -> str:
        """Return the name of the server's only model, ignoring LoRA adapters."""
        try:
            models = self._client.with_options(max_retries=1, timeout=30).models.list().data
            names = [model.id for model in models if not getattr(model, "parent", None)]
        except (openai.APIError, AttributeError, TypeError, ValueError) as error:
            raise EvalError(
                f"cannot list the models at {self._redacted_url} ({_format_error(error)}); "
                f"check {self._url_flag}"
            ) from None
        if len(names) != 1:
            raise EvalError(
                f"{self._redacted_url} lists {len(names)} models; select one with {model_flag}"
            )
        return names[0]

    def get_agla_info(self) -> dict[str, str] | None:
        """Return the labels of the metric `agla_info`: the server settings that affect a view."""
        with suppress(httpx.HTTPError, ValueError):
            text = httpx.get(self._metrics_url, timeout=10).raise_for_status().text
            for family in text_string_to_metric_families(text):
                if family.name == f"{PLUGIN_NAME}_info" and family.samples:
                    return family.samples[0].labels
        return None

    def create_completion(self, **request: Any) -> dict[str, Any]:
        """Send a chat request, and return the fields of its response that a run stores.

        Raises EvalError if the run cannot succeed, and RequestFailedError for any other failure.
        """
        try:
            response = self._client.chat.completions.create(**request)
            choice = response.choices[0]
            text, finish_reason = choice.message.content, choice.finish_reason
        except (openai.AuthenticationError, openai.NotFoundError) as error:
            raise self._make_rejection_error(error) from None
        except openai.APIConnectionError as error:
            raise ServerUnreachableError(_format_error(error)) from None
        except openai.APIError as error:
            if isinstance(error, openai.BadRequestError) and isinstance(error.body, dict):
                message = str(error.body.get("message"))
                if AGLA_DISABLED_PATTERN.search(message):
                    raise self._make_rejection_error(message) from None
            raise RequestFailedError(_format_error(error)) from None
        except (AttributeError, IndexError, TypeError, ValueError):
            raise RequestFailedError("the response is not a chat completion") from None
        is_aborted = finish_reason in ("error", "abort", "content_filter")
        if is_aborted or (not text and finish_reason != "stop"):
            raise RequestFailedError(
                f"the response has no complete answer (finish_reason={finish_reason!r})"
            )
        response_info = getattr(response, PLUGIN_NAME, None)
        return {"text": str(text or ""), "finish_reason": finish_reason, PLUGIN_NAME: response_info}

    def _make_rejection_error(self, reason: Exception | str) -> EvalError:
        return EvalError(f"{self._redacted_url} rejected the request: {_format_error(reason)}")


def _format_error(error: Exception | str) -> str:
    """Return the message on one line, truncated, and without a final period."""
    return " ".join(str(error).split())[:MAX_ERROR_LENGTH].rstrip(".")
