"""Validates a request's AGLA options, and attaches its metadata and its state."""

import weakref
from typing import Any

from PIL import Image
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from agla_vllm.config import (
    MAX_IMAGES,
    PLUGIN_NAME,
    AglaConfig,
    OptionError,
    RequestOptions,
)
from agla_vllm.frontend.memory_budget import ImageMemoryBudget
from agla_vllm.frontend.pairing_policy import PairingPolicy
from agla_vllm.frontend.request_context import AglaResponseInfo, RequestContext, get_request_context
from agla_vllm.frontend.request_state import AglaRequestState, ExtraArgsWithState
from agla_vllm.matching.batching import SharedMatcher
from agla_vllm.matching.images import validate_array
from agla_vllm.matching.query import MAX_QUERY_CHARS
from agla_vllm.matching.views import create_view
from agla_vllm.multimodal.inputs import VisualInputs
from agla_vllm.multimodal.prompt import IS_SIBLING_KEY, SOURCE_KEY, RenderedPrompt, SourcePrompt
from agla_vllm.multimodal.registry import TRANSFORM_CLASSES
from agla_vllm.protocol import QUERY_KEY, VISUAL_MODALITIES, AglaMetadata, Role, copy_with_metadata

MAX_VIEW_PIXELS = 1 << 26  # Per request: agla_view_size can make large views of tiny images.
# From each end of a raw prompt. Image placeholders among them decode to nothing.
MAX_DECODED_TOKENS = 8 * MAX_QUERY_CHARS
OPT_OUT_HINT = f"Set {PLUGIN_NAME}: 0 to decode without AGLA."


class AglaInputProcessor:
    def __init__(
        self,
        config: AglaConfig,
        input_processor: InputProcessor,
        pairing_policy: PairingPolicy,
        memory_budget: ImageMemoryBudget,
        matcher: SharedMatcher | None,
    ) -> None:
        self._matcher = matcher
        self._config = config
        self._renderer = input_processor.renderer
        self._vllm_config = input_processor.vllm_config
        self._encoder_cache_size = input_processor.mm_encoder_cache_size
        self._pairing_policy = pairing_policy
        self._memory_budget = memory_budget

    def process_request(self, request: EngineCoreRequest, rendered: RenderedPrompt) -> None:
        """Attach metadata to a request that has images.

        Raises:
            VLLMValidationError: If AGLA cannot apply to it (400).
            GracefulHTTPError: If its images exceed the memory budget for now (503).
        """
        if request.sampling_params is None or IS_SIBLING_KEY in rendered:
            return
        context = get_request_context()
        try:
            self._attach_metadata(request, rendered, context or RequestContext())
        except GracefulHTTPError:
            if context:
                context.has_capacity = self._memory_budget.has_capacity
            raise
        if context:  # A route keeps its rendered prompt until it ends, but never uses it again.
            rendered.pop(SOURCE_KEY, None)

    def _attach_metadata(
        self, request: EngineCoreRequest, rendered: RenderedPrompt, context: RequestContext
    ) -> None:
        params = request.sampling_params
        try:
            extra_args = context.default_extra_args | (params.extra_args or {})
            options = self._config.resolve_request_options(extra_args)
        except OptionError as error:
            raise VLLMValidationError(str(error), parameter=error.parameter) from None
        if not any(feature.modality in VISUAL_MODALITIES for feature in request.mm_features or ()):
            return
        if not options.agla:
            _set_metadata(request, AglaMetadata(Role.PLAIN), rendered.get(SOURCE_KEY))
            return
        if context.returns_logprobs_only:
            raise VLLMValidationError(
                "This route returns the model's own probabilities, to which AGLA does not apply. "
                "Send the header X-AGLA: 0 to use it with images."
            )

        try:
            state = self._create_state(request, rendered, options, context)
        except OptionError as error:
            message = f"{error}. {OPT_OUT_HINT}"
            raise VLLMValidationError(message, parameter=error.parameter) from None
        metadata, state.history_key = self._pairing_policy.select_pairing(
            params, options, state.view, request.cache_salt
        )
        _set_metadata(request, metadata, state.source, state)

    def _create_state(
        self,
        request: EngineCoreRequest,
        rendered: RenderedPrompt,
        options: RequestOptions,
        context: RequestContext,
    ) -> AglaRequestState:
        """Raises OptionError if AGLA cannot apply to the request."""
        if (source := rendered.get(SOURCE_KEY)) is None:
            raise OptionError(
                "AGLA needs an image's pixels, which image_embeds, pre-rendered features and "
                "beam search do not carry"
            )
        self._validate_visual_inputs(source.visual_inputs, options)
        view = create_view(options)
        if not self._config.has_matcher and view.reads_relevance:
            raise OptionError(
                f"agla_view {options.view} needs a matcher, and this server was started without "
                "one (see --agla-matcher)",
                "agla_view",
            )
        TRANSFORM_CLASSES[view.target](self._vllm_config.model_config).validate_prompt(rendered)
        if request.resumable:
            raise OptionError("AGLA cannot be applied to streamed input")
        for modality, items in source.prompt["multi_modal_data"].items():
            if isinstance(items, list) and any(item is None for item in items):
                raise OptionError(f"AGLA needs the {modality} itself, not only its uuid")
        self.validate_last_token(request)
        seed = request.sampling_params.seed
        view = create_view(options, self._get_query(source, options), seed, self._matcher)
        nbytes = source.get_nbytes()
        self._memory_budget.check_capacity(nbytes)
        return AglaRequestState(
            source=source,
            nbytes=nbytes,
            view=view,
            options=options,
            seed=seed,
            arrival_time=request.arrival_time,
            priority=request.priority,
            lora_request=request.lora_request,
            is_http=context.is_http,
            response_info=AglaResponseInfo(applied=True, skipped=view.skip_reason),
        )

    def _validate_visual_inputs(self, visual_inputs: VisualInputs, options: RequestOptions) -> None:
        images = visual_inputs.images
        if len(images) > MAX_IMAGES:
            raise OptionError(
                f"AGLA takes at most {MAX_IMAGES} images and video frames a request, got "
                f"{len(images)}; --media-io-kwargs sets how many frames are decoded"
            )
        if len(images) * (options.view_size or 0) ** 2 > MAX_VIEW_PIXELS:
            raise OptionError(
                f"{len(images)} views of agla_view_size {options.view_size} exceed "
                f"{MAX_VIEW_PIXELS} pixels; lower it",
                "agla_view_size",
            )
        for image in images:
            _validate_image(image)
        mm_config = self._vllm_config.model_config.multimodal_config
        if "video" in visual_inputs.items and mm_config.is_multimodal_pruning_enabled():
            raise OptionError("AGLA cannot be applied to video under --video-pruning-rate")

    def validate_last_token(self, request: EngineCoreRequest) -> None:
        """Check that a member's last token can run in a later step than the tokens before it."""
        placeholder = request.mm_features[-1].mm_position
        num_prompt_tokens = len(request.prompt_token_ids)
        if placeholder.offset + placeholder.length < num_prompt_tokens:
            return
        is_chunking_disabled = self._vllm_config.scheduler_config.disable_chunked_mm_input
        num_pair_embeds = 2 * placeholder.get_num_embeds()
        if (
            num_prompt_tokens < 2
            or is_chunking_disabled
            or num_pair_embeds > self._encoder_cache_size
        ):
            raise OptionError(
                "The prompt ends with a multimodal item, which AGLA supports only if prompt "
                f"length ({num_prompt_tokens}) >= 2, disable_chunked_mm_input "
                f"({is_chunking_disabled}) is False, and 2 * num_embeds ({num_pair_embeds}) <= "
                f"encoder_cache_size ({self._encoder_cache_size}). Append text to the prompt"
            )

    def _get_query(self, source: SourcePrompt, options: RequestOptions) -> str:
        query = source.chat_query if options.query is None else options.query
        if query is not None:
            return query
        if (tokenizer := self._renderer.tokenizer) is None:
            raise OptionError(f"Without a tokenizer, AGLA needs {QUERY_KEY}", QUERY_KEY)
        token_ids = source.prompt["prompt_token_ids"]
        if len(token_ids) > 2 * MAX_DECODED_TOKENS:
            token_ids = token_ids[:MAX_DECODED_TOKENS] + token_ids[-MAX_DECODED_TOKENS:]
        return tokenizer.decode(token_ids, skip_special_tokens=True)


def _set_metadata(
    request: EngineCoreRequest,
    metadata: AglaMetadata,
    source: SourcePrompt | None,
    state: AglaRequestState | None = None,
) -> None:
    request.sampling_params = params = copy_with_metadata(request.sampling_params, metadata)
    if source:
        params.extra_args = ExtraArgsWithState(params.extra_args)
        params.extra_args.source_ref, params.extra_args.state = weakref.ref(source), state


def _validate_image(image: Any) -> None:
    if image is None:
        raise OptionError(
            "AGLA needs the pixels of an image or video that was sent as a uuid alone, and they "
            "are not cached or that uuid has named two images; send the image itself"
        )
    if not isinstance(image, Image.Image):
        validate_array(image)
