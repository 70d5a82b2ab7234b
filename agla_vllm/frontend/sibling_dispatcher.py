"""Tracks primaries in the front end, and responds to the scheduler's sibling requests."""

import asyncio
import time
import weakref
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.exceptions import EngineDeadError

from agla_vllm.frontend.memory_budget import ImageMemoryBudget
from agla_vllm.frontend.metrics import Outcome, get_metrics
from agla_vllm.frontend.pairing_policy import HistoryKey, PairingPolicy
from agla_vllm.frontend.request_context import AglaResponseInfo
from agla_vllm.frontend.request_state import AglaRequestState, ExtraArgsWithState
from agla_vllm.frontend.sibling_builder import SiblingRequestBuilder, log_and_make_failure_request
from agla_vllm.protocol import NEEDS_SIBLING_STOP_REASON, TOP1_CHANGED_SENTINEL, VALIDATION_ERROR

REJECTION_ERROR_CODES = ("engine_paused", VALIDATION_ERROR)


@dataclass(eq=False)
class PrimaryState:
    """One choice of a request, from its submission to its last output."""

    request_id: str
    params: SamplingParams
    state: AglaRequestState | None  # None once its sibling response is sent, to free the images.
    response_info: AglaResponseInfo
    history_key: HistoryKey | None
    outcome: Outcome | None = "sure"  # None if the engine aborted or rejected it.


class SiblingDispatcher(ABC):
    """Only the thread that processes the engine's outputs may call its public methods."""

    def __init__(
        self,
        builder: SiblingRequestBuilder,
        memory_budget: ImageMemoryBudget,
        pairing_policy: PairingPolicy,
        engine_core: Any,
    ) -> None:
        self.primaries: dict[str, PrimaryState] = {}
        self._park_times: dict[PrimaryState, float] = {}
        self._builder = builder
        self._memory_budget = memory_budget
        self._pairing_policy = pairing_policy
        # vLLM stops an engine when its client is garbage-collected.
        self._engine_core = weakref.proxy(engine_core)
        self._metrics = get_metrics()

    def add_request(self, request: EngineCoreRequest) -> None:
        """Start tracking `request`, if it is a primary."""
        params = request.sampling_params
        extra_args = params and params.extra_args
        if isinstance(extra_args, ExtraArgsWithState) and (state := extra_args.state):
            self._memory_budget.acquire(state)
            self.primaries[request.request_id] = PrimaryState(
                request.request_id, params, state, state.response_info, state.history_key
            )

    def process_outputs(self, outputs: list[EngineCoreOutput]) -> list[EngineCoreOutput]:
        """Start a view for each sibling request. Returns the other outputs."""
        end = len(outputs)
        while end and outputs[end - 1].stop_reason == NEEDS_SIBLING_STOP_REASON:  # They are last.
            end -= 1
        outputs, sibling_requests = outputs[:end], outputs[end:]

        num_paired_tokens = num_changed_tokens = 0
        for output in outputs if self.primaries else ():
            if not (primary := self.primaries.get(output.request_id)):
                continue
            if output.new_token_ids and primary.outcome == "paired":
                num_paired_tokens += 1
                num_changed_tokens += output.num_nans_in_logits == TOP1_CHANGED_SENTINEL
            if output.finish_reason is None:
                continue
            is_rejected = output.error and output.error.code in REJECTION_ERROR_CODES
            if is_rejected or output.finish_reason == FinishReason.ABORT:
                primary.outcome = None
            elif output.finish_reason == FinishReason.ERROR:
                primary.outcome = "failed"
            if output.error:  # Offline, vLLM does not return the error.
                output.stop_reason = output.error.message
        if num_paired_tokens:
            self._metrics.paired_tokens.inc(num_paired_tokens)
            self._metrics.changed_tokens.inc(num_changed_tokens)

        for sibling_request in sibling_requests:
            if (primary := self.primaries.get(sibling_request.request_id)) and primary.state:
                self._start_view(primary, primary.state)
        return outputs

    def finish_request(self, request_id: str) -> AglaResponseInfo | None:
        """Stop tracking a request. Returns None if it is a primary that failed or was aborted."""
        if not (primary := self._remove_request(request_id)):
            return AglaResponseInfo()
        if primary.outcome:
            self._metrics.requests.labels(primary.outcome).inc()
        if primary.outcome not in ("sure", "paired"):
            return None
        if primary.history_key:
            self._pairing_policy.record_outcome(primary.history_key, primary.outcome == "paired")
        return primary.response_info

    def abort_request(self, request_id: str) -> None:
        self._remove_request(request_id)

    def cancel_pending_siblings(self) -> None:
        """Cancel every view, after the engine has aborted every request."""
        for primary in list(self._park_times):
            self._release_resources(primary)

    def _remove_request(self, request_id: str) -> PrimaryState | None:
        if primary := self.primaries.pop(request_id, None):
            self._release_resources(primary)
        return primary

    def _start_view(self, primary: PrimaryState, state: AglaRequestState) -> None:
        primary.outcome, primary.response_info.paired = "paired", True
        self._park_times[primary] = time.monotonic()
        self._metrics.parked_requests.inc()
        future = self._builder.view_scheduler.submit_view(state)
        future.add_done_callback(lambda _: self._on_view_ready(primary))

    def _build_response(self, primary: PrimaryState) -> EngineCoreRequest | None:
        """Return the sibling response, or None if the primary has finished in the meantime."""
        if primary.state is None:
            return None
        self._metrics.view_wait_seconds.observe(time.monotonic() - self._park_times[primary])
        response = self._builder.build_request(primary.request_id, primary.params, primary.state)
        self._release_resources(primary)
        return response

    def _release_resources(self, primary: PrimaryState) -> None:
        """Free a primary's images, and cancel its view."""
        state, primary.state = primary.state, None
        if self._park_times.pop(primary, None) is not None:
            self._metrics.parked_requests.dec()
        if state and self._memory_budget.release(state):
            primary.params.extra_args.state = None  # vLLM keeps them until the request ends.

    @abstractmethod
    def _on_view_ready(self, primary: PrimaryState) -> None:
        """Arrange for the sibling response to be sent. Called from any thread."""


class AsyncSiblingDispatcher(SiblingDispatcher):
    """For `AsyncLLM`: the event loop sends each response."""

    def _start_view(self, primary: PrimaryState, state: AglaRequestState) -> None:
        self._loop = asyncio.get_running_loop()
        super()._start_view(primary, state)

    def _on_view_ready(self, primary: PrimaryState) -> None:
        if primary.state and not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._send_response(primary), self._loop)

    async def _send_response(self, primary: PrimaryState) -> None:
        if not (response := self._build_response(primary)):
            return
        with suppress(EngineDeadError, ReferenceError):  # vLLM fails the primary itself.
            try:
                await self._engine_core.add_request_async(response)
            except Exception as error:
                failure = log_and_make_failure_request(response.request_id, error)
                await self._engine_core.add_request_async(failure)


class SyncSiblingDispatcher(SiblingDispatcher):
    """For `LLMEngine`, whose socket only the thread that calls `step` may use."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._ready_primaries: SimpleQueue[PrimaryState] = SimpleQueue()

    def _on_view_ready(self, primary: PrimaryState) -> None:
        self._ready_primaries.put(primary)

    def send_ready_siblings(self, num_unfinished_requests: int) -> None:
        """Send the finished views. Blocks while every request is parked, or `step` would hang."""
        while not self._ready_primaries.empty() or 0 < num_unfinished_requests == len(
            self._park_times
        ):
            if response := self._build_response(self._ready_primaries.get()):
                self._engine_core.add_request(response)
