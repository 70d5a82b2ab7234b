"""Renders a sibling's prompt: its primary's, with a view of each image and frame."""

import functools
from collections.abc import Iterable, Sequence

from PIL import Image
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MediaWithBytes

from agla_vllm.frontend.request_state import AglaRequestState
from agla_vllm.matching.images import to_rgb
from agla_vllm.matching.relevance import Relevance
from agla_vllm.multimodal.placeholders import resize_expanded_placeholders, validate_placeholders
from agla_vllm.multimodal.processor import ViewProcessorPool
from agla_vllm.multimodal.prompt import (
    IS_SIBLING_KEY,
    RenderedPrompt,
    get_video_lengths,
    make_cache_key,
    trim_to_text_margins,
)
from agla_vllm.multimodal.registry import TRANSFORM_CLASSES
from agla_vllm.multimodal.view_transform import RenderTask


class ViewRenderer:
    def __init__(self, processor_pool: ViewProcessorPool, model_config: ModelConfig) -> None:
        self._processor_pool = processor_pool
        self._transforms = {target: cls(model_config) for target, cls in TRANSFORM_CLASSES.items()}

    def render_sibling_prompt(
        self, state: AglaRequestState, relevances: Sequence[Relevance]
    ) -> RenderedPrompt:
        """Make the views and run the processor. This blocks, so it needs its own thread."""
        state.raise_if_cancelled()
        # Converted one at a time, so that a video is never copied whole.
        images = map(to_rgb, state.source.visual_inputs.images)
        render = functools.partial(self._render_with_images, state)
        task = RenderTask(state.source, state.view, zip(images, relevances, strict=True), render)
        return self._transforms[state.view.target].apply(task)

    def _render_with_images(
        self, state: AglaRequestState, images: Iterable[Image.Image]
    ) -> RenderedPrompt:
        source = state.source
        visual_data = source.visual_inputs.replace_images(images)
        state.raise_if_cancelled()
        prompt = source.prompt | {"multi_modal_uuids": _make_view_uuids(state)}
        if views := visual_data.get("image"):
            processor = self._processor_pool.get_template_processor()
            prompt["prompt_token_ids"] = resize_expanded_placeholders(source, views, processor)
            # vLLM copies a bare PIL image to normalize it. A uuid replaces the hash of the bytes.
            visual_data["image"] = [MediaWithBytes(view, b"") for view in views]
        prompt["multi_modal_data"] = prompt["multi_modal_data"] | visual_data
        rendered = self._processor_pool.process_prompt(prompt, state.arrival_time)
        if state.options.view_size is None and get_video_lengths(rendered) != source.video_lengths:
            raise VLLMValidationError(
                "this model reads more of a video's file than the frames that vLLM decodes"
            )
        if source.text_margins:
            trim_to_text_margins(rendered, *source.text_margins)
        validate_placeholders(rendered, source)
        return {**rendered, IS_SIBLING_KEY: True}


def _make_view_uuids(state: AglaRequestState) -> dict[str, list[str]]:
    """Identify each view by the inputs that determine it, so that no pixel is hashed again.

    The salt is among them: vLLM's multimodal caches ignore it, and a hit would reveal a query.
    """
    source, view, options = state.source, state.view, state.options
    query = view.query if view.reads_query else None
    settings = source.cache_salt, options.view, options.ratio, options.view_size, query
    uuids: dict[str, list[str]] = {}
    previous_uuid = None
    for modality in source.visual_inputs.items:
        for mm_hash in source.mm_hashes[modality]:
            # An image's random numbers follow those of the images before it.
            rng_state = (state.seed or 0, previous_uuid) if view.uses_rng else None
            previous_uuid = make_cache_key(settings, rng_state, mm_hash)
            uuids.setdefault(modality, []).append(previous_uuid)
    return uuids
