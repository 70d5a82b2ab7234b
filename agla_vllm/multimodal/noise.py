"""The `noise` view, which VCD adds to the image processor's output."""

import dataclasses
import functools
import re
from typing import Any

import torch
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.layers.fusion.mm_input_norm import _load_norm_params
from vllm.multimodal.inputs import MultiModalKwargsItem

from agla_vllm.multimodal.prompt import RenderedPrompt, set_modality_items
from agla_vllm.multimodal.view_transform import RenderTask, ViewTransform

# The names of pixel fields in vLLM's models. Some have two: the whole image, and its tiles.
PIXEL_FIELD_PATTERN = re.compile(
    r".*pixel_values.*|images|images_crop|input_image_embeds|patches|vision_pixels"
)
UNKNOWN_PIXEL_FORMAT_ERROR = "The view `noise` does not know how this model takes its pixels"


class NoiseTransform(ViewTransform):
    def apply(self, task: RenderTask) -> RenderedPrompt:
        rendered = task.render(image for image, _ in task.matches)
        for modality in task.source.visual_inputs.items:
            items = [self._add_to_item(item, task.view) for item in rendered["mm_kwargs"][modality]]
            set_modality_items(rendered, "mm_kwargs", modality, items)
        return rendered

    def _add_to_item(self, item: MultiModalKwargsItem, view: Any) -> MultiModalKwargsItem:
        noisy_fields = {
            name: dataclasses.replace(field, data=self._add_to_pixels(field.data, view))
            for name, field in item.items()
            if PIXEL_FIELD_PATTERN.fullmatch(name)
        }
        if not noisy_fields:
            raise VLLMValidationError(UNKNOWN_PIXEL_FORMAT_ERROR)
        return MultiModalKwargsItem({**item, **noisy_fields})

    def _add_to_pixels(self, pixels: Any, view: Any) -> Any:
        if not isinstance(pixels, torch.Tensor):
            return [self._add_to_pixels(tile, view) for tile in pixels]
        if pixels.dtype == torch.uint8:
            return view.add_to_uint8(pixels, *self._mean_and_std)
        return view.add_to_normalized(pixels)

    @functools.cached_property
    def _mean_and_std(self) -> list[list[float]]:
        """The values with which vLLM normalizes uint8 pixels on the device, in uint8 units."""
        mean, std, rescale_factor = norm_params = _load_norm_params(self.model_config)
        if norm_params.is_identity:  # The model has its own normalization.
            raise VLLMValidationError(UNKNOWN_PIXEL_FORMAT_ERROR)
        return [[value / rescale_factor for value in values] for values in (mean, std)]
