"""The state of one HTTP request, which may start any number of engine requests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class AglaResponseInfo:
    """The field `agla` of a response. Its field names are the response's."""

    applied: bool = False
    paired: bool = False
    skipped: str | None = None  # Why no view was made. Omitted if None.

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass
class RequestContext:
    """One HTTP request, or one line of a batch file."""

    default_extra_args: dict[str, Any] = field(default_factory=dict)
    is_http: bool = False
    is_enabled: bool | None = None  # Its resolved `agla` key, once its body has been read.
    is_bypassed: bool = False  # Under --agla-opt-in, it does not ask for AGLA.
    has_visual_inputs: bool = False
    has_capacity: Callable[[], bool] | None = None  # Set if its images exceeded the memory budget.
    returns_logprobs_only: bool = False  # The route ignores the sampled token.
    num_started: int = 0
    num_finished: int = 0
    response_info: AglaResponseInfo = field(default_factory=AglaResponseInfo)

    @property
    def is_finished(self) -> bool:
        return 0 < self.num_started == self.num_finished

    @property
    def is_applied(self) -> bool:
        """Whether AGLA applies. A stream's headers need this before its engine request exists."""
        return self.response_info.applied or bool(self.is_enabled and self.has_visual_inputs)

    def record_finished_request(self, response_info: AglaResponseInfo) -> None:
        self.num_finished += 1
        self.response_info.applied |= response_info.applied
        self.response_info.paired |= response_info.paired
        self.response_info.skipped = self.response_info.skipped or response_info.skipped


_request_context: ContextVar[RequestContext | None] = ContextVar("agla_context", default=None)
get_request_context = _request_context.get


@contextmanager
def set_request_context(context: RequestContext) -> Iterator[RequestContext]:
    token = _request_context.set(context)
    try:
        yield context
    finally:
        _request_context.reset(token)
