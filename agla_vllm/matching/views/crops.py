"""Crop views, which magnify one region of the image. They are not from the paper.

The constants were chosen on the tuning split described in docs/quality.md.
"""

import itertools
import math
import re

import numpy as np
import torch
from PIL import Image

from agla_vllm.matching.images import CHUNK_PIXELS
from agla_vllm.matching.relevance import HEATMAP_SIZE, Relevance
from agla_vllm.matching.views.base import View
from agla_vllm.matching.views.text_rows import Box, expand_to_text_rows

HEATMAP_THRESHOLD = 0.6  # A zoom contains every pixel with this fraction of the peak relevance.
# Fractions of the image's width and height.
MARGIN_RATIO = 0.05
MIN_CROP_RATIO = 0.25
DEFAULT_CROP_RATIO = 1 / 3  # Used where relevance is uniform.
# Cropping loses position, so an axis (horizontal, vertical) that the query names is not cropped.
AXIS_PATTERNS = (r"\b(left|right)(most)?\b", r"\b(?<!on )(top|bottom|upper|lower)(most)?\b")
BICUBIC_RADIUS = 2  # In source pixels.


def magnify_box(image: Image.Image, box: Box) -> Image.Image:
    """Resize `box` to the image's size, in chunks of rows so that no large copy is made."""
    left, top, right, bottom = box
    view = Image.new("RGB", image.size)
    num_chunks = min(math.ceil(image.width * image.height / CHUNK_PIXELS), image.height)
    boundaries = (image.height * index // num_chunks for index in range(num_chunks + 1))
    for start, end in itertools.pairwise(boundaries):
        source_start, source_end = (top + y * (bottom - top) / image.height for y in (start, end))
        chunk_top = max(math.floor(source_start) - BICUBIC_RADIUS, top)
        chunk_bottom = min(math.ceil(source_end) + BICUBIC_RADIUS, bottom)
        chunk = image.crop((left, chunk_top, right, chunk_bottom))
        region = 0, source_start - chunk_top, chunk.width, source_end - chunk_top
        size = image.width, end - start
        view.paste(chunk.resize(size, Image.Resampling.BICUBIC, region), (0, start))
    return view


class Crop(View):
    uses_rng = False

    @property
    def reads_query(self) -> bool:
        return self.reads_relevance

    @property
    def is_identity(self) -> bool:
        return self.options.ratio == 0 and self.options.view_size is None

    def make(self, image: Image.Image, relevance: Relevance) -> Image.Image:
        box = self.compute_pixel_box(image, relevance)
        if self.options.view_size:
            return self.squash(image.crop(box))
        # The processor accepted the image's size, whatever its options, and a model with dynamic
        # resolution sees the crop magnified.
        return magnify_box(image, box)

    def compute_pixel_box(self, image: Image.Image, relevance: Relevance) -> Box:
        center, size_ratio = self.compute_crop_box(relevance)
        image_size = np.array(image.size)
        crop_size = np.clip(np.rint(image_size * size_ratio), 1, image_size)
        # Shift the box so that it lies inside the image.
        top_left = np.clip(np.rint(center * image_size - crop_size / 2), 0, image_size - crop_size)
        left, top, right, bottom = map(int, (*top_left, *(top_left + crop_size)))
        return left, top, right, bottom

    def compute_crop_box(self, relevance: Relevance) -> tuple[np.ndarray, np.ndarray]:
        """Return the crop's center and size, as fractions of the image's width and height."""
        ratio = self.options.ratio
        size_ratio = DEFAULT_CROP_RATIO if ratio is None else math.sqrt(1 - ratio)
        return np.full(2, 0.5), np.full(2, size_ratio)


class Center(Crop):
    """Crops the center of the image. It is the experimental control for `Zoom`."""

    @property
    def reads_relevance(self) -> bool:
        return False


class Zoom(Crop):
    """Crops the bounding box of the most relevant pixels."""

    use_high_resolution = True

    def compute_pixel_box(self, image: Image.Image, relevance: Relevance) -> Box:
        box = super().compute_pixel_box(image, relevance)
        return expand_to_text_rows(image, box) if self.options.ratio is None else box

    def compute_crop_box(self, relevance: Relevance) -> tuple[np.ndarray, np.ndarray]:
        heat = relevance.heat()
        # The maximum of each column (the x axis), and of each row (the y axis).
        profiles = torch.stack([heat.amax(0), heat.amax(1)]).cpu().numpy()
        center, size_ratio = super().compute_crop_box(relevance)
        if not profiles.any():
            return center, size_ratio
        if self.options.ratio is not None:
            return (profiles.argmax(1) + 0.5) / HEATMAP_SIZE, size_ratio

        is_relevant = profiles >= HEATMAP_THRESHOLD
        start = is_relevant.argmax(1) / HEATMAP_SIZE
        end = 1 - is_relevant[:, ::-1].argmax(1) / HEATMAP_SIZE
        size_ratio = np.maximum(end - start + 2 * MARGIN_RATIO, MIN_CROP_RATIO)
        is_axis_named = [bool(re.search(pattern, self.query.lower())) for pattern in AXIS_PATTERNS]
        return (start + end) / 2, np.where(is_axis_named, 1, size_ratio)
