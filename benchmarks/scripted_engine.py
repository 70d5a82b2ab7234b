"""Runs the real scheduler with a scripted model and front end.

The model reads each context through the block tables, so a wrong block, a corrupt prefix cache
entry or a pair member that missed a token changes the output, as it would with real weights.
"""

import copy
import dataclasses
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm import SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from agla_vllm.core.scheduler import PairScheduler
from agla_vllm.protocol import (
    NEEDS_SIBLING_STOP_REASON,
    AglaMetadata,
    Role,
    copy_with_metadata,
    get_metadata,
)

BLOCK_SIZE = 16
IMAGE_TOKEN_ID = 3
EOS_TOKEN_ID = 2
VIEW_ERROR = "The scripted view failed."

# One position's KV cache entry: a token id, an image's identifier, or None if it is unwritten.
KVEntry = int | str | None


def compute_digest(*values: object) -> int:
    return zlib.crc32(repr(values).encode())


def predict_token(context: Sequence[KVEntry]) -> tuple[int, bool]:
    """Return the model's top-1 token, and whether there are several candidate tokens."""
    digest = compute_digest(context)
    return (EOS_TOKEN_ID if digest % 23 == 0 else 10 + digest % 3), digest % 5 == 0


def predict_fused_token(context: Sequence[KVEntry], sibling_context: Sequence[KVEntry]) -> int:
    """Return the top-1 token after fusion, which depends on the sibling only among candidates."""
    token_id, needs_sibling = predict_token(context)
    return 20 + compute_digest(context, sibling_context) % 3 if needs_sibling else token_id


@dataclass
class ScriptedRequest:
    """A client's request, and the outputs that it has received."""

    request_id: str
    mode: str = "lazy"  # Or "eager", or "plain".
    prefix_token_ids: tuple[int, ...] = (4,)  # Before the image.
    suffix_token_ids: tuple[int, ...] = (5,)
    image_id: str = "image"
    num_image_tokens: int = 12
    num_view_tokens: int = 12
    max_tokens: int = 8
    priority: int = 0
    view_fails: bool = False
    output_token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None
    error_code: str | None = None
    num_sibling_requests: int = 0

    def build_prompt(self, is_view: bool) -> list[int | str]:
        """Return the prompt, with the image's identifier at each placeholder position."""
        image_id = f"view of {self.image_id}" if is_view else self.image_id
        num_tokens = self.num_view_tokens if is_view else self.num_image_tokens
        placeholders = [f"{image_id}/{num_tokens}"] * num_tokens
        return [*self.prefix_token_ids, *placeholders, *self.suffix_token_ids]

    def compute_expected_output(self, max_model_len: int) -> tuple[list[int], bool]:
        """Return the exact output tokens, and whether the request needs a sibling."""
        prompt, sibling_prompt = self.build_prompt(is_view=False), self.build_prompt(is_view=True)
        max_tokens = min(self.max_tokens, max_model_len - len(prompt))
        token_ids: list[int] = []
        needs_sibling = False
        while len(token_ids) < max_tokens and EOS_TOKEN_ID not in token_ids:
            context, sibling_context = [*prompt, *token_ids], [*sibling_prompt, *token_ids]
            token_id, step_needs_sibling = predict_token(context)
            if self.mode != "plain":
                token_id = predict_fused_token(context, sibling_context)
                needs_sibling |= step_needs_sibling or self.mode == "eager"
                if needs_sibling and len(sibling_context) >= max_model_len:
                    break
            token_ids.append(token_id)
        return token_ids, needs_sibling


@dataclass
class WorkerRequestState:
    metadata: AglaMetadata
    prefill_token_ids: list[int]
    block_ids: list[int]
    mm_features: list[MultiModalFeatureSpec]
    num_computed_tokens: int
    last_sampled_token_id: int = 99

    def get_kv_slot(self, position: int) -> tuple[int, int]:
        """Return the block id and the offset in that block of a position."""
        return self.block_ids[position // BLOCK_SIZE], position % BLOCK_SIZE


class ScriptedWorker:
    def __init__(self) -> None:
        self.request_states: dict[str, WorkerRequestState] = {}
        self.kv_cache: dict[tuple[int, int], KVEntry] = {}
        self.encoder_cache: set[str] = set()

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput:
        self._update_states(scheduler_output)
        num_scheduled_tokens = scheduler_output.num_scheduled_tokens
        batch = [self.request_states[request_id] for request_id in num_scheduled_tokens]
        for state, num_tokens in zip(batch, num_scheduled_tokens.values(), strict=True):
            self._write_kv_cache(state, num_tokens)
        return ModelRunnerOutput(
            list(num_scheduled_tokens), sampled_token_ids=self._sample_tokens(batch)
        )

    def _update_states(self, scheduler_output: SchedulerOutput) -> None:
        for request_id in scheduler_output.finished_req_ids | scheduler_output.preempted_req_ids:
            self.request_states.pop(request_id, None)
        self.encoder_cache -= set(scheduler_output.free_encoder_mm_hashes)
        for new_request in scheduler_output.scheduled_new_reqs:
            metadata = get_metadata(new_request.sampling_params)
            assert metadata is not None
            self.request_states[new_request.req_id] = WorkerRequestState(
                metadata,
                list(new_request.prefill_token_ids),
                list(new_request.block_ids[0]),
                new_request.mm_features,
                new_request.num_computed_tokens,
            )
        cached = scheduler_output.scheduled_cached_reqs
        for request_id, block_ids in zip(cached.req_ids, cached.new_block_ids, strict=True):
            self.request_states[request_id].block_ids += block_ids[0] if block_ids else []
        for request_id in scheduler_output.scheduled_encoder_inputs:
            self.encoder_cache.add(self.request_states[request_id].mm_features[0].identifier)

    def _write_kv_cache(self, state: WorkerRequestState, num_tokens: int) -> None:
        for position in range(state.num_computed_tokens, state.num_computed_tokens + num_tokens):
            entry: KVEntry = state.last_sampled_token_id
            if position < len(state.prefill_token_ids):
                entry = state.prefill_token_ids[position]
            if entry == IMAGE_TOKEN_ID:
                entry = state.mm_features[0].identifier
                assert entry in self.encoder_cache
            self.kv_cache[state.get_kv_slot(position)] = entry
        state.num_computed_tokens += num_tokens

    def _read_context(self, state: WorkerRequestState) -> list[KVEntry]:
        slots = map(state.get_kv_slot, range(state.num_computed_tokens))
        return [self.kv_cache.get(slot) for slot in slots]

    def _sample_tokens(self, batch: list[WorkerRequestState]) -> list[list[int]]:
        """Sample as FusionLogitsProcessor does, which matches rows by pair_id even in prefill."""
        members = {(state.metadata.role, state.metadata.pair_id): state for state in batch}
        sampled_token_ids: list[list[int]] = []
        for state in batch:
            primary = members.get((Role.PRIMARY, state.metadata.pair_id))
            sibling = members.get((Role.SIBLING, state.metadata.pair_id))
            token_id, needs_sibling = predict_token(self._read_context(state))
            if primary and sibling:
                contexts = self._read_context(primary), self._read_context(sibling)
                token_id, needs_sibling = predict_fused_token(*contexts), False
            is_prefilling = state.num_computed_tokens < len(state.prefill_token_ids)
            if is_prefilling or (needs_sibling and state.metadata.role == Role.PRIMARY):
                sampled_token_ids.append([])
            else:
                state.last_sampled_token_id = token_id
                sampled_token_ids.append([token_id])
        return sampled_token_ids


@dataclass(frozen=True)
class SchedulerTestConfig:
    pipeline_parallel_size: int = 1
    num_async_steps: int = 1  # Scheduled ahead of the pipeline; 0 is synchronous scheduling.
    num_blocks: int = 64
    max_num_seqs: int = 8
    token_budget: int = 64
    policy: str = "fcfs"
    enable_prefix_caching: bool = True
    max_model_len: int = 64
    watermark: float = 0

    @property
    def max_pair_len(self) -> int:
        num_usable_blocks = self.num_blocks - 1 - int(self.watermark * self.num_blocks)
        return min(num_usable_blocks // 2 * BLOCK_SIZE, self.max_model_len)


def _copy_with_fields(config: Any, **fields: Any) -> Any:
    """Return a shallow copy of `config` with these fields, without running vLLM's validation."""
    config = copy.copy(config)
    vars(config).update(fields)
    return config


def build_scheduler(
    template: Scheduler, config: SchedulerTestConfig, scheduler_class: type[Scheduler]
) -> Scheduler:
    """Return a scheduler configured as `template`, a real engine's, except for `config`."""
    base_config = template.vllm_config
    vllm_config = _copy_with_fields(
        base_config,
        model_config=_copy_with_fields(
            base_config.model_config, max_model_len=config.max_model_len
        ),
        parallel_config=_copy_with_fields(
            base_config.parallel_config, pipeline_parallel_size=config.pipeline_parallel_size
        ),
        cache_config=_copy_with_fields(
            base_config.cache_config,
            enable_prefix_caching=config.enable_prefix_caching,
            num_gpu_blocks=config.num_blocks,
        ),
        scheduler_config=_copy_with_fields(
            base_config.scheduler_config,
            async_scheduling=config.num_async_steps > 0,
            async_scheduling_depth=config.num_async_steps + 1,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.token_budget,
            max_num_scheduled_tokens=config.token_budget,
            max_num_encoder_input_tokens=config.token_budget,
            encoder_cache_size=config.token_budget,
            policy=config.policy,
            watermark=config.watermark,
        ),
    )
    return scheduler_class(
        vllm_config=vllm_config,
        kv_cache_config=dataclasses.replace(template.kv_cache_config, num_blocks=config.num_blocks),
        structured_output_manager=template.structured_output_manager,
        block_size=BLOCK_SIZE,
        collect_stats=True,
    )


class ScriptedEngine:
    """Replaces the engine core's loop and the front end."""

    def __init__(
        self,
        template: Scheduler,
        config: SchedulerTestConfig,
        scheduler_class: type[Scheduler] = PairScheduler,
    ) -> None:
        init_none_hash(sha256)
        self.scheduler = build_scheduler(template, config, scheduler_class)
        self.worker = ScriptedWorker()
        self.requests: dict[str, ScriptedRequest] = {}
        self.pending_sibling_requests: list[ScriptedRequest] = []
        self.batch_queue: deque[tuple[SchedulerOutput, ModelRunnerOutput]] = deque()
        self.num_preemptions = 0
        self._batch_queue_size = self.scheduler.vllm_config.max_concurrent_batches
        self._block_hasher = (
            get_request_block_hasher(BLOCK_SIZE, sha256) if config.enable_prefix_caching else None
        )

    def build_engine_request(
        self, request: ScriptedRequest, metadata: AglaMetadata, params: SamplingParams
    ) -> Request:
        prompt = request.build_prompt(is_view=metadata.role == Role.SIBLING)
        placeholders = [entry for entry in prompt if isinstance(entry, str)]
        position = PlaceholderRange(offset=len(request.prefix_token_ids), length=len(placeholders))
        return Request(
            request.request_id,
            [IMAGE_TOKEN_ID if isinstance(entry, str) else entry for entry in prompt],
            copy_with_metadata(params, metadata),
            None,
            arrival_time=list(self.requests).index(request.request_id),
            mm_features=[MultiModalFeatureSpec(None, "image", placeholders[0], position)],
            priority=request.priority,
            block_hasher=self._block_hasher,
        )

    def add_request(self, request: ScriptedRequest) -> ScriptedRequest:
        self.requests[request.request_id] = request
        role = Role.PLAIN if request.mode == "plain" else Role.PRIMARY
        metadata = AglaMetadata(role, (1.0, 2.0), is_eager=request.mode == "eager")
        params = SamplingParams(max_tokens=request.max_tokens)
        params.update_from_generation_config({}, EOS_TOKEN_ID)
        self.scheduler.add_request(self.build_engine_request(request, metadata, params))
        return request

    def send_sibling_response(self, index: int = 0) -> None:
        """Respond to the pending sibling request at `index`."""
        request = self.pending_sibling_requests.pop(index)
        metadata = (
            AglaMetadata(Role.FAILURE, error=VIEW_ERROR)
            if request.view_fails
            else AglaMetadata(Role.SIBLING)
        )
        max_tokens = max(self.scheduler.max_model_len - len(request.build_prompt(is_view=True)), 1)
        params = SamplingParams(max_tokens=max_tokens)
        self.scheduler.add_request(self.build_engine_request(request, metadata, params))

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_requests() or bool(self.batch_queue)

    def step(self) -> None:
        """Fill the batch queue, then process its oldest batch, as `step_with_batch_queue` does."""
        if self.scheduler.should_schedule():
            scheduler_output = self.scheduler.schedule()
            self.batch_queue.append((scheduler_output, self.worker.execute_model(scheduler_output)))
            if len(self.batch_queue) < self._batch_queue_size:
                return
        if self.batch_queue:
            for outputs in self.scheduler.update_from_output(*self.batch_queue.popleft()).values():
                self.num_preemptions += outputs.scheduler_stats.num_preempted_reqs
                for output in outputs.outputs:
                    self._process_output(output)

    def _process_output(self, output: EngineCoreOutput) -> None:
        if "/sibling" in output.request_id:
            raise AssertionError(f"A sibling must emit no output, got {output}")
        request = self.requests[output.request_id]
        assert request.finish_reason is None
        if output.stop_reason == NEEDS_SIBLING_STOP_REASON:
            request.num_sibling_requests += 1
            self.pending_sibling_requests.append(request)
        request.output_token_ids += output.new_token_ids
        if output.finish_reason is not None:
            request.finish_reason = str(output.finish_reason)
            request.error = output.error and output.error.message
            request.error_code = output.error and output.error.code

    def run_until(self, condition: Callable[[], object], max_steps: int = 3000) -> None:
        """Step, responding to one sibling request per step, until `condition()` is true."""
        for _ in range(max_steps):
            if condition():
                return
            if not (self.has_work or self.pending_sibling_requests):
                raise AssertionError("The engine became idle before the condition was true.")
            if self.pending_sibling_requests:
                self.send_sibling_response()
            self.step()
        raise AssertionError(f"The condition is still false after max_steps={max_steps}.")

    def run_to_completion(self) -> None:
        """Step until every request has finished and the engine is idle."""
        requests = self.requests.values()
        self.run_until(
            lambda: not self.has_work and all(request.finish_reason for request in requests)
        )
