"""What the front end keeps of a request in case it needs a sibling."""

import weakref
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Any

from vllm.lora.request import LoRARequest

from agla_vllm.config import RequestOptions
from agla_vllm.frontend.pairing_policy import HistoryKey
from agla_vllm.frontend.request_context import AglaResponseInfo
from agla_vllm.matching.views.base import View
from agla_vllm.multimodal.prompt import RenderedPrompt, SourcePrompt


@dataclass(eq=False)
class AglaRequestState:
    """The inputs of a request's sibling. The choices of `n > 1` share one, and so one view."""

    source: SourcePrompt
    nbytes: int  # Of its decoded media.
    view: View
    options: RequestOptions
    seed: int | None
    arrival_time: float
    priority: int
    lora_request: LoRARequest | None
    is_http: bool
    response_info: AglaResponseInfo
    history_key: HistoryKey | None = None
    is_cancelled: bool = False
    sibling_prompt: Future[RenderedPrompt] | None = None  # Set by the first sibling request.

    def raise_if_cancelled(self) -> None:
        """Stop rendering the view of a request that has finished."""
        if self.is_cancelled:
            raise CancelledError


class ExtraArgsWithState(dict[str, Any]):
    """`extra_args` that carry the state from the input processor to the output processor.

    vLLM passes only the request between the two. Only the dict is serialized.
    """

    state: AglaRequestState | None = None  # None for a request with `agla: 0`.
    source_ref: weakref.ref[SourcePrompt]  # Weak: vLLM keeps this dict until the request ends.

    def __reduce__(self) -> tuple[type[dict[str, Any]], tuple[dict[str, Any]]]:
        return dict, (dict(self),)
