"""Attaches the field `agla` to the responses of finished requests."""

from typing import Any

from vllm.outputs import RequestOutput

from agla_vllm.frontend.request_context import AglaResponseInfo, RequestContext, get_request_context


class ResponseReporter:
    """Passes each AglaResponseInfo to its RequestOutput, and to its HTTP request's context."""

    def __init__(self) -> None:
        self._contexts: dict[str, RequestContext] = {}  # By internal request id.
        self._offline_infos: dict[str, dict[str, Any]] = {}  # By external id, within one step.

    def add_request(self, request_id: str) -> None:
        if context := get_request_context():
            context.num_started += 1
            self._contexts[request_id] = context

    def abort_request(self, request_id: str) -> None:
        self._contexts.pop(request_id, None)

    def finish_request(self, req_state: Any, response_info: AglaResponseInfo) -> None:
        """Report a request that succeeded. `req_state` is vLLM's RequestState."""
        if context := self._contexts.pop(req_state.request_id, None):
            context.record_finished_request(response_info)
        if req_state.queue is None:
            self._offline_infos[req_state.external_req_id] = response_info.to_dict()
        elif isinstance(req_state.queue.output, RequestOutput):  # Its consumer has not run yet.
            req_state.queue.output.agla = response_info.to_dict()

    def annotate_outputs(self, request_outputs: list[RequestOutput]) -> None:
        """Set `agla` on the finished outputs that an offline step returns."""
        for output in request_outputs:
            if output.finished:
                output.agla = self._offline_infos.get(output.request_id)
        self._offline_infos.clear()
