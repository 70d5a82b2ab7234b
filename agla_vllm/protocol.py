"""The messages that the front end, the scheduler and the sampler exchange.

vLLM's message types cannot be extended, so the protocol uses these fields of theirs:

- `SamplingParams.extra_args[METADATA_KEY]` carries a request's AglaMetadata.
- `SamplerOutput.num_sampled` is set to 0 for a primary that has several candidate tokens and no
  sibling. The scheduler then receives no token for it, and parks it.
- `EngineCoreOutput.stop_reason` is NEEDS_SIBLING_STOP_REASON in a *sibling request*: an output
  without tokens, with which the scheduler asks the front end for a sibling.
- `EngineCoreRequest.request_id` is the primary's own id in the *sibling response*, so vLLM routes
  the response to the primary's engine and accepts it during a pause.
- `num_nans_in_logits` is TOP1_CHANGED_SENTINEL for a token whose top-1 the sibling changed. vLLM
  copies that count from the device with the token, drops it with the token, and reports it only
  above 0.
- `Scheduler.grammar_compile_error_reqs` holds requests to fail. vLLM finishes each with its error
  after the next step.
- `Request.num_preemptions` starts at 1 for a sibling, which keeps it out of the prefix cache's
  hit rate.
"""

import copy
import uuid
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from agla_vllm.config import RequestOptions

# A client cannot set this key: the front end rejects unknown keys that start with "agla".
METADATA_KEY = "agla_metadata"
NEEDS_SIBLING_STOP_REASON = "agla:needs-sibling"
TOP1_CHANGED_SENTINEL = -1
NO_PAIR_ID = -1
VALIDATION_ERROR = "validation_error"  # The RequestError code that vLLM returns as a 400.
RESERVATION_KEY = "agla_gpu_reservation"  # In `additional_config`: a GpuReservation.
QUERY_KEY = RequestOptions.get_external_name("query")
VISUAL_MODALITIES = ("image", "video")
LOGIT_ADJUSTMENT_PARAMS = (
    "logit_bias",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


class Role(IntEnum):
    PLAIN = 0  # Has images, and is decoded without AGLA.
    PRIMARY = 1
    SIBLING = 2
    FAILURE = 3  # A sibling response that fails the primary.


class AglaMetadata(NamedTuple):
    role: int
    weights: Sequence[float] = (1.0, 0.0)  # Of the primary's logits and of the sibling's.
    beta: float = 1.0
    is_eager: bool = False
    pair_id: int = NO_PAIR_ID  # The scheduler sets it on both members.
    error: str = ""
    masked_positions: Sequence[int] = ()  # In a sibling's prompt: the embeddings to zero.


class GpuReservation(NamedTuple):
    """GPU memory that the KV cache must leave free for matchers."""

    num_bytes: int
    description: str  # Names the matcher and the options that reduce its memory.


def get_reservation(additional_config: object) -> GpuReservation | None:
    fields = additional_config.get(RESERVATION_KEY) if isinstance(additional_config, dict) else None
    return GpuReservation(*fields) if fields else None


def get_metadata(params: SamplingParams | None) -> AglaMetadata | None:
    fields = params.extra_args.get(METADATA_KEY) if params and params.extra_args else None
    return AglaMetadata(*fields) if fields else None  # It is serialized as a list.


def copy_with_metadata(params: SamplingParams, metadata: AglaMetadata) -> SamplingParams:
    """Return a copy of `params`, which callers and the choices of `n > 1` may share."""
    params = copy.copy(redact_query(params))
    params.extra_args = {**(params.extra_args or {}), METADATA_KEY: metadata}
    return params


def make_failure_request(request_id: str, message: str, client_index: int = 0) -> EngineCoreRequest:
    """Return the sibling response that finishes a parked primary with an error."""
    metadata = AglaMetadata(Role.FAILURE, error=message)
    return EngineCoreRequest(
        request_id=request_id,
        prompt_token_ids=[0],
        mm_features=None,
        sampling_params=copy_with_metadata(SamplingParams(), metadata),
        pooling_params=None,
        arrival_time=0.0,
        lora_request=None,
        cache_salt=None,
        data_parallel_rank=None,
        client_index=client_index,
    )


def make_mm_cache_sync_request(request: EngineCoreRequest) -> EngineCoreRequest:
    """Return a request that puts the media of `request` into the engine's cache, and aborts."""
    sync_request = copy.copy(request)
    sync_request.request_id = f"agla-media-{uuid.uuid4().hex}"
    sync_request.abort_immediately = True
    sync_request.sampling_params = copy_with_metadata(
        SamplingParams(max_tokens=1), AglaMetadata(Role.PLAIN)
    )
    return sync_request


def redact_query(params: Any) -> Any:
    """Return `params` without `agla_query`: vLLM logs parameters where it would omit a prompt."""
    if QUERY_KEY in (getattr(params, "extra_args", None) or {}):
        params = copy.copy(params)
        params.extra_args = {k: v for k, v in params.extra_args.items() if k != QUERY_KEY}
    return params
