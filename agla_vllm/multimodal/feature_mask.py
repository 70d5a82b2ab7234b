"""The `feature` view: finds the image tokens whose embeddings the worker must zero."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from PIL import Image, ImageOps
from torch.nn.functional import adaptive_avg_pool2d

from agla_vllm.config import OptionError
from agla_vllm.multimodal.prompt import (
    MASKED_POSITIONS_KEY,
    RenderedPrompt,
    make_cache_key,
    set_modality_items,
)
from agla_vllm.multimodal.view_transform import RenderTask, ViewTransform

# In these model types, each image token is one cell of the processed image, in row-major order.
GRID_MODEL_TYPES = ("llava", "idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl")
GRID_REQUIREMENT = "The view `feature` needs image tokens that form one plain grid"


class FeatureMaskTransform(ViewTransform):
    def validate_model(self) -> None:
        if (model_type := self.model_config.hf_config.model_type) not in GRID_MODEL_TYPES:
            raise OptionError(
                f"{GRID_REQUIREMENT}, as in {', '.join(GRID_MODEL_TYPES)}; this model is a "
                f"{model_type}"
            )

    def validate_prompt(self, rendered: RenderedPrompt) -> None:
        placeholders = rendered["mm_placeholders"]
        if placeholders.get("video"):
            raise OptionError("The view `feature` cannot mask a video; choose another agla_view")
        self.validate_model()
        if any(len(image.extract_embeds_range()) != 1 for image in placeholders["image"]):
            raise OptionError(f"{GRID_REQUIREMENT}, but this image is split into tiles or rows")

    def apply(self, task: RenderTask) -> RenderedPrompt:
        images, relevances = zip(*task.matches, strict=True)
        rendered = task.render(images)
        options = task.view.options.model_copy(update={"view_size": None})
        view = dataclasses.replace(task.view, options=options)
        white_images = (Image.new("RGB", image.size, "white") for image in images)
        masks = list(map(view.make, white_images, relevances))
        # Rendering the masks shows how the model's processor crops, pads and orders an image.
        positions = _find_masked_positions(
            task.render(masks), task.render(map(ImageOps.invert, masks))
        )
        # The sibling shares its primary's encoder output, but no KV block with another mask.
        set_modality_items(rendered, "mm_hashes", "image", task.source.mm_hashes["image"])
        cache_salt = make_cache_key(task.source.cache_salt, positions)
        return rendered | {MASKED_POSITIONS_KEY: positions, "cache_salt": cache_salt}


def _find_masked_positions(masks: RenderedPrompt, inverted_masks: RenderedPrompt) -> list[int]:
    """Return the prompt positions of the image tokens that are more than half masked."""
    positions = []
    for (start, brightness), (_, inverted_brightness) in zip(
        _iter_token_brightness(masks), _iter_token_brightness(inverted_masks), strict=True
    ):
        positions += (start + torch.nonzero(brightness < inverted_brightness)[:, 0]).tolist()
    return positions


def _iter_token_brightness(rendered: RenderedPrompt) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield, for each image, its first token's position and each token's mean pixel value."""
    placeholders, items = rendered["mm_placeholders"]["image"], rendered["mm_kwargs"]["image"]
    for placeholder, item in zip(placeholders, items, strict=True):
        ((start, _),) = placeholder.extract_embeds_range()
        pixels, num_tokens = item["pixel_values"].data.float(), placeholder.get_num_embeds()
        if pixels.ndim == 2:  # Flattened patches, in the order of their tokens.
            yield start, pixels.reshape(num_tokens, -1).mean(1)
        else:
            grid_size = math.isqrt(num_tokens)
            cells = adaptive_avg_pool2d(pixels.flatten(0, -3), grid_size).mean(0)
            # The first token may be a class token, which has no cell.
            yield start + num_tokens - grid_size**2, cells.flatten()
