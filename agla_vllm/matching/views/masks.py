"""The paper's views, which mask the regions that are least relevant to the query."""

from abc import abstractmethod

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from agla_vllm.matching.relevance import HEATMAP_SIZE, Relevance
from agla_vllm.matching.views.base import View


class Mask(View):
    """Computes a fixed-size mask on the relevance's device, then resizes it to the image."""

    resampling = Image.Resampling.NEAREST
    uses_mask_ratio = True
    uses_rng = False

    @property
    def reads_query(self) -> bool:
        return self.reads_relevance

    @property
    def skip_reason(self) -> str | None:
        is_query_empty = self.reads_relevance and not self.needs_matcher
        return "query_empty" if is_query_empty and self.is_identity else None

    @property
    def is_identity(self) -> bool:
        has_uniform_relevance = self.reads_relevance and not self.needs_matcher
        masks_nothing = has_uniform_relevance or (self.uses_mask_ratio and self.options.ratio == 0)
        return masks_nothing and self.options.view_size is None

    def make(self, image: Image.Image, relevance: Relevance) -> Image.Image:
        mask_ratio = relevance.mask_ratio if self.options.ratio is None else self.options.ratio
        keep_mask = Image.fromarray(self.compute_keep_mask(relevance, mask_ratio).cpu().numpy())
        image = self.squash(image)
        if keep_mask.getextrema() == (255, 255):
            return image
        view = Image.new("RGB", image.size)
        view.paste(image, mask=keep_mask.resize(image.size, self.resampling))
        return view

    @abstractmethod
    def compute_keep_mask(self, relevance: Relevance, mask_ratio: float) -> Tensor:
        """Return a square mask of the pixels to keep: bool, or uint8 for an opacity."""


class Pixel(Mask):
    def compute_keep_mask(self, relevance: Relevance, mask_ratio: float) -> Tensor:
        return mask_lowest_scores(relevance.heat(), mask_ratio)


class Patch(Mask):
    def compute_keep_mask(self, relevance: Relevance, mask_ratio: float) -> Tensor:
        return mask_lowest_scores(relevance.grid, mask_ratio)


class Feature(Patch):
    """The worker zeroes the embeddings of the image tokens that this mask mostly covers."""

    target = "embeddings"


class Soft(Mask):
    resampling = Image.Resampling.BILINEAR
    uses_mask_ratio = False

    def compute_keep_mask(self, relevance: Relevance, mask_ratio: float) -> Tensor:
        heat = relevance.heat()
        return (255 * torch.where(heat.any(), heat, 1.0)).round().to(torch.uint8)


class Random(Mask):
    """Masks random pixels at the same ratio as `Pixel`. It is the experimental control."""

    uses_rng = True

    @property
    def reads_relevance(self) -> bool:
        return self.options.ratio is None

    def compute_keep_mask(self, relevance: Relevance, mask_ratio: float) -> Tensor:
        scores = torch.from_numpy(self.rng.random((HEATMAP_SIZE, HEATMAP_SIZE)))
        return mask_lowest_scores(scores, mask_ratio)


def mask_lowest_scores(scores: Tensor, mask_ratio: float) -> Tensor:
    """Return False for the lowest `mask_ratio` of `scores`. Ties with the threshold are True."""
    num_scores = scores.numel()
    threshold_rank = max(num_scores - int(num_scores * (1 - mask_ratio)), 1)
    if scores.is_cpu:  # NumPy's selection is 7 times as fast.
        index = threshold_rank - 1
        return scores >= np.partition(scores.numpy(), index, axis=None)[index].item()
    return scores >= scores.flatten().kthvalue(threshold_rank).values
