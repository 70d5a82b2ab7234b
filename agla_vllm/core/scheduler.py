"""The scheduler: takes a primary through the states unpaired, parked, paired and finished."""

import itertools
import time
import uuid
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from vllm.config import VllmConfig
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from agla_vllm.core.block_retention import KVBlockRetentionManager
from agla_vllm.core.lockstep import RUNNING, LockstepManager, RequestPair, get_last_position
from agla_vllm.core.queues import dequeue_request, prioritize_request
from agla_vllm.core.validation import compute_max_pair_len, validate_scheduler
from agla_vllm.protocol import (
    NEEDS_SIBLING_STOP_REASON,
    VALIDATION_ERROR,
    VISUAL_MODALITIES,
    AglaMetadata,
    Role,
    copy_with_metadata,
    get_metadata,
)
from agla_vllm.utils.logging import logger

MISSING_METADATA_ERROR = "This request's images did not pass through the AGLA front end."
SIBLING_REJECTED_ERROR = "The engine rejected this request's AGLA sibling; see the server's log."


class PairScheduler(Scheduler):
    """Parks a primary that needs a sibling, requests one, and runs both in lockstep."""

    def __new__(cls, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> "PairScheduler":
        is_async = vllm_config.scheduler_config.async_scheduling
        return super().__new__(AsyncPairScheduler if is_async else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        validate_scheduler(self)
        self.kv_cache_manager: KVBlockRetentionManager = KVBlockRetentionManager(
            self.kv_cache_manager, replays_prefix=bool(self.prefix_replay_tokens)
        )
        self.lockstep = LockstepManager()
        self.max_pair_len = compute_max_pair_len(self)
        if self.max_pair_len < self.max_model_len:
            logger.warning(
                "AGLA requests are limited to %d tokens (max_model_len=%d), because the KV cache "
                "must hold two sequences for each. To raise the limit, raise "
                "--kv-cache-memory-bytes or --gpu-memory-utilization.",
                self.max_pair_len,
                self.max_model_len,
            )
        self.unpaired_primaries: set[Request] = set()  # They have not needed a sibling yet.
        self.parked_requests: set[Request] = set()  # They are in no queue.
        self.is_draining = False  # The engine shuts down once its requests have finished.
        self.counts_parked_requests = False  # True while the load balancer reads the counts.
        self._pending_sibling_requests: list[Request] = []
        self._pending_length_capped: list[Request] = []
        self._finishing_pairs: list[RequestPair] = []
        self._pair_ids = itertools.count()

    # Adding requests

    def add_request(self, request: Request) -> None:
        metadata = get_metadata(request.sampling_params)
        if metadata and metadata.role in (Role.SIBLING, Role.FAILURE):
            self._handle_sibling_response(request, metadata)
            return
        super().add_request(request)
        if metadata is None:
            if any(feature.modality in VISUAL_MODALITIES for feature in request.mm_features):
                self._fail_request(request, MISSING_METADATA_ERROR)
        elif metadata.role == Role.PRIMARY:
            self._add_primary(request, metadata)

    def _add_primary(self, primary: Request, metadata: AglaMetadata) -> None:
        if metadata.weights[1]:  # Otherwise it never gets a sibling.
            # A lazy request is limited before it needs a sibling, so that it stops where an eager
            # one with a view of the same length would.
            max_tokens = self.max_pair_len - primary.num_prompt_tokens
            min_tokens = max(primary.sampling_params.min_tokens, 1)
            if max_tokens < min_tokens:
                message = (
                    f"The prompt has {primary.num_prompt_tokens} tokens and needs at least "
                    f"{min_tokens} for its output, but this server's KV cache limits an AGLA "
                    f"request to {self.max_pair_len}, because it runs two sequences. Shorten the "
                    "prompt, or set agla: 0 to decode without AGLA."
                )
                self._fail_request(primary, message, VALIDATION_ERROR)
                return
            primary.max_tokens = min(primary.max_tokens, max_tokens)
        if metadata.is_eager:
            self._request_sibling(primary)
        else:
            self.unpaired_primaries.add(primary)

    def _handle_sibling_response(self, response: Request, metadata: AglaMetadata) -> None:
        if not self.is_parked(response.request_id):  # It finished while its view was rendered.
            if self.finished_req_ids_dict is not None and response.request_id not in self.requests:
                # The load balancer has counted the response as a new request.
                self.finished_req_ids_dict[response.client_index].add(response.request_id)
            return
        primary = self.requests[response.request_id]
        self._idle_step = None
        max_tokens = self.max_pair_len - response.num_prompt_tokens
        if metadata.role == Role.FAILURE:
            self._fail_request(primary, metadata.error)
        elif max_tokens <= 0 and not primary.num_output_tokens:
            message = (
                f"With its AGLA view, the prompt has {response.num_prompt_tokens} tokens, and this "
                f"server limits an AGLA request to {self.max_pair_len}. Shorten the prompt, or "
                "lower agla_view_size."
            )
            self._fail_request(primary, message, VALIDATION_ERROR)
        elif max_tokens <= primary.num_output_tokens:
            self._pending_length_capped.append(primary)
        else:
            primary.max_tokens = response.max_tokens = min(primary.max_tokens, max_tokens)
            self._start_pair(primary, response)

    def _start_pair(self, primary: Request, sibling: Request) -> None:
        pair, pair_id = RequestPair(primary, sibling), next(self._pair_ids)
        for member in pair.members:
            metadata = get_metadata(member.sampling_params)
            assert metadata is not None
            member.sampling_params = copy_with_metadata(
                member.sampling_params, metadata._replace(pair_id=pair_id)
            )
        sibling.request_id = f"{primary.request_id}/sibling-{uuid.uuid4().hex}"
        sibling.append_output_token_ids(list(primary.output_token_ids))
        # As a resumed request, it is counted in neither usage nor the prefix cache's hit rate.
        sibling.prefill_stats, sibling.num_preemptions = None, 1
        self.requests[sibling.request_id] = sibling
        self.parked_requests.remove(primary)
        self.lockstep.add_pair(pair)

        if _has_started(primary):  # It has already waited in the queue.
            self.waiting.prepend_requests(reversed(pair.members))
        else:
            for member in pair.members:
                self._enqueue_waiting_request(member)

    # Parking

    def is_parked(self, request_id: str) -> bool:
        return self.requests.get(request_id) in self.parked_requests

    def _request_sibling(self, primary: Request) -> None:
        self._park_request(primary, retain_blocks=True)
        self._pending_sibling_requests.append(primary)

    def _fail_request(self, request: Request, message: str, code: str = "agla_error") -> None:
        self._park_request(request, retain_blocks=False)
        self.grammar_compile_error_reqs[request.request_id] = RequestError(code, message)

    def _park_request(self, request: Request, retain_blocks: bool) -> None:
        if request in self.parked_requests:
            return
        if request.status == RUNNING:
            with self.kv_cache_manager.retain_blocks(request) if retain_blocks else nullcontext():
                self._force_preempt(request)
            self._uncount_preemption(request)
        dequeue_request(self, request)
        self.unpaired_primaries.discard(request)
        self.parked_requests.add(request)

    # Scheduling a step

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        for member in self._get_members_to_drain():
            prioritize_request(self, member)
        if sibling := self.lockstep.get_blocking_sibling():
            prioritize_request(self, sibling)
        self.lockstep.begin_step(self._can_sample)
        output = super().schedule(*args, **kwargs)
        for pair in self.lockstep.end_step(output.num_scheduled_tokens, len(self.running)):
            self._rewind_pair(pair)
        return output

    def _can_sample(self, pair: RequestPair) -> bool:
        """Return whether vLLM's own conditions let the next step run both members' last tokens."""
        return all(
            member.status == RUNNING
            and get_last_position(member) == member.num_computed_tokens < self.max_model_len - 1
            and member.next_decode_eligible_step <= self.current_step + 1
            for member in pair.members
        ) and not self._needs_no_more_steps(pair.primary)

    def _clip_prefill_chunk_end(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int
    ) -> int:
        """Hold back a member's last token until its pair is ready."""
        pair = self.lockstep.pair_by_request.get(request)
        if pair and not pair.is_ready:
            num_tokens_before_last = get_last_position(request) - num_computed_tokens
            num_new_tokens = min(num_new_tokens, num_tokens_before_last)
            if num_tokens_before_last == 0:
                # If its last token is an image placeholder, the other member may be blocked on
                # the encoder cache space that this request holds.
                self.encoder_cache_manager.free(request)
        # vLLM's own clipping is for speculation and aligned prefills, which start-up rejects.
        return num_new_tokens if num_new_tokens > 0 else 0

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        pair = self.lockstep.pair_by_request.get(request)
        if pair and not self.lockstep.try_admit(request, pair):
            return False
        return super()._handle_blocked_waiting_request(request)

    def _get_local_prefix_cache_hit(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> Any:
        if request in self.lockstep.pair_by_request:
            # One token is needed to admit it, and one is held back.
            limit = request.get_max_cache_hit_length(max_cache_hit_length)
            max_cache_hit_length = min(limit, request.num_tokens - 2)
        return super()._get_local_prefix_cache_hit(request, max_cache_hit_length)

    # Preemption

    def _preempt_request(
        self, request: Request, timestamp: float, drop_stale_output: bool = False
    ) -> None:
        if self.policy == SchedulingPolicy.PRIORITY:
            self.kv_cache_manager.evict_unwritten_blocks(request)
        pair = self.lockstep.pair_by_request.get(request)
        # A pair's in-flight token must reach both members or neither. An unpaired primary's may
        # follow a withheld token, and is then invalid.
        drop_stale_output |= pair is not None or request in self.unpaired_primaries
        super()._preempt_request(request, timestamp, drop_stale_output)
        if pair:
            self.lockstep.record_preemption(pair)
            if request is pair.sibling:
                self._uncount_preemption(request)

    def _rewind_pair(self, pair: RequestPair) -> None:
        """Move both members to the head of the queue. They resume through the prefix cache."""
        for member in reversed(pair.members):
            if member.status == RUNNING:
                self._force_preempt(member)
            dequeue_request(self, member)
            self.waiting.prepend_request(member)

    def _force_preempt(self, request: Request) -> None:
        self.running.remove(request)
        self._preempt_request(request, time.monotonic(), drop_stale_output=True)

    def _uncount_preemption(self, request: Request) -> None:
        """Remove the latest preemption from vLLM's metrics, which count clients' requests."""
        if self.collect_stats:
            self._num_preempted_reqs -= 1
            request.events.pop()

    # Processing a step's output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        for primary in self._get_requests_needing_sibling(scheduler_output, model_runner_output):
            self._request_sibling(primary)
        length_capped = []
        if capped_ids := [primary.request_id for primary in self._pending_length_capped]:
            length_capped = self.finish_requests(capped_ids, RequestStatus.FINISHED_LENGTH_CAPPED)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self._finish_pairs()

        def emit_output(primary: Request, **fields: Any) -> None:
            # Appended last: packed logprobs are indexed by an output's position.
            client_outputs = outputs.setdefault(primary.client_index, EngineCoreOutputs())
            client_outputs.outputs.append(EngineCoreOutput(primary.request_id, [], **fields))

        for primary in length_capped:
            emit_output(primary, finish_reason=FinishReason.LENGTH, events=primary.take_events())
        for primary in self._pending_sibling_requests:
            if primary in self.parked_requests:
                emit_output(primary, stop_reason=NEEDS_SIBLING_STOP_REASON)
        self._pending_length_capped.clear()
        self._pending_sibling_requests.clear()
        return outputs

    def _get_requests_needing_sibling(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> list[Request]:
        """Return the unpaired primaries that computed their last token and sampled none."""
        if not self.unpaired_primaries:
            return []
        sampled_token_ids = model_runner_output.sampled_token_ids or ()
        return [
            request
            for request_id, token_ids in zip(
                model_runner_output.req_ids, sampled_token_ids, strict=False
            )
            if not token_ids
            and (request := self.requests.get(request_id)) in self.unpaired_primaries
            and not request.num_stale_output_tokens
            and request.num_computed_tokens - request.num_in_flight_tokens
            == request.num_tokens - scheduler_output.num_scheduled_tokens[request_id]
        ]

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        token_ids, stopped = super()._update_request_with_output(request, new_token_ids, is_stale)
        pair = self.lockstep.pair_by_request.get(request)
        if pair is None or request is pair.primary:
            return token_ids, stopped
        if stopped:  # At max_tokens. A sibling emits no output, and finishes with its primary.
            request.status = RUNNING
        return [], False

    # Finishing requests

    def _free_request(self, request: Request, delay_free_blocks: bool = False) -> Any:
        self.unpaired_primaries.discard(request)
        self.parked_requests.discard(request)
        if pair := self.lockstep.pair_by_request.get(request):
            self._finishing_pairs.append(pair)
        return super()._free_request(request, delay_free_blocks)

    def _finish_pairs(self) -> None:
        """Finish the other member of each pair of which one member has finished."""
        while self._finishing_pairs:
            pair = self._finishing_pairs.pop()
            if pair.primary not in self.lockstep.pair_by_primary:
                continue
            self.lockstep.remove_pair(pair)
            if not pair.primary.is_finished():
                self._fail_request(pair.primary, SIBLING_REJECTED_ERROR)
            super().finish_requests(pair.sibling.request_id, RequestStatus.FINISHED_ABORTED)

    def finish_requests(
        self, request_ids: str | Iterable[str] | None, finished_status: RequestStatus
    ) -> list[Request]:
        """Finish requests, and both members of a pair. Returns them, without siblings."""
        client_requests = [
            request
            for request in super().finish_requests(request_ids, finished_status)
            if (pair := self.lockstep.pair_by_request.get(request)) is None
            or request is pair.primary
        ]
        self._finish_pairs()
        return client_requests

    # Load balancing and metrics

    def get_request_counts(self) -> tuple[int, int]:
        """Count sequences. For the load balancer, a parked primary counts as two."""
        num_running, num_waiting = super().get_request_counts()
        num_parked = len(self.parked_requests) if self.counts_parked_requests else 0
        return num_running, num_waiting + 2 * num_parked

    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        """Count clients' requests: no sibling, and a parked primary as deferred."""
        if (stats := super().make_stats(*args, **kwargs)) is None:
            return None
        unsynchronized_pairs = self.lockstep.unsynchronized_pairs
        stats.num_skipped_waiting_reqs += len(self.parked_requests)
        stats.num_running_reqs -= len(self.lockstep.pair_by_primary) - len(unsynchronized_pairs)
        for pair in unsynchronized_pairs:
            if pair.sibling.status == RUNNING:
                stats.num_running_reqs -= 1
            elif pair.sibling in self.deferred_waiting:
                stats.num_skipped_waiting_reqs -= 1
            else:
                stats.num_waiting_reqs -= 1
        return stats

    # Pausing and draining

    def _get_members_to_drain(self) -> list[Request]:
        """Return the waiting members that a pause with mode=wait must still finish."""
        if self.pause_state != PauseState.PAUSED_NEW:
            return []
        return [
            member
            for pair in self.lockstep.pair_by_primary.values()
            if _has_started(pair.primary)
            for member in pair.members
            if member.status != RUNNING
        ]

    def get_num_unfinished_requests(self) -> int:
        """Count parked requests only where the engine must not go idle: they make it busy-wait."""
        count = super().get_num_unfinished_requests()
        if self.pause_state == PauseState.PAUSED_NEW:
            num_started = sum(map(_has_started, self.parked_requests))
            return count + len(self._get_members_to_drain()) + num_started
        # The ranks of a mixture of experts step together, and offline nothing would wake them.
        has_peers = self.parallel_config.data_parallel_size > 1
        if self.pause_state == PauseState.UNPAUSED and (self.is_draining or has_peers):
            return count + len(self.parked_requests)
        return count

    def has_requests(self) -> bool:
        # These are sent with a step's outputs, so they need a step.
        has_pending_outputs = bool(
            self._pending_sibling_requests
            or self._pending_length_capped
            or self.grammar_compile_error_reqs
            or self.finished_req_ids_dict
        )
        is_unpaused = self.pause_state == PauseState.UNPAUSED
        return super().has_requests() or (has_pending_outputs and is_unpaused)


class AsyncPairScheduler(PairScheduler, AsyncScheduler):
    pass


def _has_started(request: Request) -> bool:
    return request.status in (RUNNING, RequestStatus.PREEMPTED)
