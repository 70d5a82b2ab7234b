"""Builds the sibling response for a parked primary: a sibling, or a failure."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from agla_vllm.config import OptionError
from agla_vllm.frontend.health import MatcherHealth
from agla_vllm.frontend.input_processor import AglaInputProcessor
from agla_vllm.frontend.request_state import AglaRequestState
from agla_vllm.frontend.view_scheduler import ViewScheduler
from agla_vllm.multimodal.prompt import MASKED_POSITIONS_KEY
from agla_vllm.protocol import (
    LOGIT_ADJUSTMENT_PARAMS,
    AglaMetadata,
    Role,
    copy_with_metadata,
    make_failure_request,
)
from agla_vllm.utils.logging import logger
from agla_vllm.utils.redaction import redact_message
from agla_vllm.utils.thread_pool import TaskTimeoutError


@dataclass(frozen=True)
class SiblingRequestBuilder:
    view_scheduler: ViewScheduler
    input_processor: InputProcessor
    agla_input_processor: AglaInputProcessor
    matcher_health: MatcherHealth

    def build_request(
        self, request_id: str, primary_params: SamplingParams, state: AglaRequestState
    ) -> EngineCoreRequest:
        """Return the sibling response, once rendering is done. Never raises: a primary waits."""
        future = self.view_scheduler.submit_view(state)
        if error := future.exception():
            self.matcher_health.start_probe()
            return log_and_make_failure_request(request_id, error, self._get_private_texts(state))
        try:
            rendered = future.result()
            metadata = AglaMetadata(
                Role.SIBLING, masked_positions=rendered.get(MASKED_POSITIONS_KEY, ())
            )
            sibling = self.input_processor.process_inputs(
                request_id,
                rendered,
                copy_with_metadata(_make_sibling_params(primary_params, state), metadata),
                supported_tasks=("generate",),
                arrival_time=state.arrival_time,
                priority=state.priority,
                lora_request=state.lora_request,
            )
            self.agla_input_processor.validate_last_token(sibling)
            return sibling
        except Exception as error:
            return log_and_make_failure_request(request_id, error, self._get_private_texts(state))

    def _get_private_texts(self, state: AglaRequestState) -> list[str]:
        texts = [state.view.query]
        if tokenizer := self.input_processor.tokenizer:
            token_ids = state.source.prompt["prompt_token_ids"]
            texts.append(tokenizer.decode(token_ids, skip_special_tokens=True))
        return texts


def _make_sibling_params(primary_params: SamplingParams, state: AglaRequestState) -> SamplingParams:
    # The sibling's own sample is discarded. Greedy is cheapest, but one greedy or seeded row
    # disables FlashInfer's sampler for the batch, so it is greedy only if its primary is.
    temperature = 0 if primary_params.temperature == 0 else 1
    # If the primary's logits have weight 0, bias and penalties must apply to the sibling's.
    # The user's logits processors read `extra_args`.
    inherited = (*LOGIT_ADJUSTMENT_PARAMS, "extra_args") if state.options.weights[0] == 0 else ()
    return SamplingParams(
        temperature=temperature,
        max_tokens=None,
        ignore_eos=True,
        detokenize=False,
        **{name: getattr(primary_params, name) for name in inherited},
    )


def log_and_make_failure_request(
    request_id: str, error: BaseException, private_texts: Sequence[str] = ()
) -> EngineCoreRequest:
    """Log `error` without quoting `private_texts`, and return the response that fails a primary."""
    logger.error(
        "Cannot make the AGLA sibling of request %r: %s: %s\n%s",
        request_id,
        type(error).__name__,
        redact_message(str(error), private_texts),
        "".join(traceback.format_tb(error.__traceback__) + getattr(error, "__notes__", [])[::-1]),
    )
    is_for_client = isinstance(error, VLLMValidationError | OptionError | TaskTimeoutError)
    cause = str(error) if is_for_client else f"{type(error).__name__}; see the server's log."
    message = f"The AGLA view of this request could not be made: {cause}"
    return make_failure_request(request_id, message)
