"""The base class of matchers: models that score an image's patches against a query."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig

from agla_vllm.matching.relevance import Relevance
from agla_vllm.matching.resizing import resize_to_tensor
from agla_vllm.utils.onednn import use_onednn

# These bound the activation memory of a text model pass, for any number and length of queries.
MAX_TOKENS_PER_PASS = 1024
MAX_WINDOWS_PER_PASS = 16
MIN_MULTILINGUAL_VOCAB_SIZE = 100_000  # English text models have about 32,000 tokens.


@dataclass(frozen=True)
class Query:
    text: str
    cache_salt: str | None = None  # Part of the key of anything cached from `text`.


@dataclass(frozen=True)
class Window:
    """One input of the text model: all or part of a query."""

    token_ids: list[int]
    cache_salt: str | None = None  # The query's.


@dataclass(frozen=True)
class WindowScores:
    patch_scores: Tensor  # [num_windows, num_patches]
    image_cosines: Tensor  # [num_windows]: the cosine similarity with the whole image.


@dataclass(frozen=True)
class Checkpoint:
    """A matcher's loaded components, on the CPU, independent of the file format."""

    model: Any
    tokenizer: Any
    image_mean: Sequence[float]
    image_std: Sequence[float]


class Matcher(ABC):
    """Computes relevance. A query that exceeds the text model's context is split into windows.

    A forward pass must store no state on the model: a hung pass runs concurrently with later ones.
    """

    model_class: ClassVar[Any]  # The transformers class whose checkpoints select this matcher.
    supports_half_precision: ClassVar[bool] = True  # Applies to the image encoder only.
    # The largest multiple of `image_size` that `encode_pixels` accepts.
    high_resolution_scale: ClassVar[int] = 1

    @classmethod
    def update_config(cls, config: PreTrainedConfig) -> PreTrainedConfig:
        """Correct a checkpoint's config before its model is built."""
        return config

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.model = checkpoint.model.to(device).eval().requires_grad_(False)
        self.device = torch.device(device)
        if self.device.type == "cpu":
            use_onednn(self.model)
        self.image_size: int = self.model.config.vision_config.image_size
        self.tokenizer = checkpoint.tokenizer
        self.image_mean = torch.tensor(checkpoint.image_mean, device=device).view(3, 1, 1)
        self.image_std = torch.tensor(checkpoint.image_std, device=device).view(3, 1, 1)
        self.use_half_precision = self.device.type == "cuda" and self.supports_half_precision
        self.is_offloaded = False

    @property
    def is_multilingual(self) -> bool:
        """Whether the text model reads scripts other than Latin."""
        return len(self.tokenizer) >= MIN_MULTILINGUAL_VOCAB_SIZE

    def offload_weights(self) -> None:
        """Move the weights to the host, and release the device memory."""
        self.is_offloaded = True
        self.model.to("cpu")
        torch.cuda.empty_cache()

    @torch.inference_mode(False)
    def restore_weights(self) -> None:
        """Move offloaded weights back to the device."""
        if self.is_offloaded:
            self.model.to(self.device)
            self.is_offloaded = False

    def probe(self) -> None:
        """Run every stage on a blank image, to raise any error that a request would."""
        self.restore_weights()
        features = self.encode_images([self.preprocess_image(Image.new("RGB", (8, 8)))])
        self.compute_relevance(features, [Query("probe")])[0].heat()

    def preprocess_image(self, image: Image.Image, use_high_resolution: bool = False) -> Tensor:
        """Resize an RGB image to the model's input size. Runs on the caller's thread."""
        return resize_to_tensor(image, self.get_input_size(use_high_resolution), self.device)

    def get_input_size(self, use_high_resolution: bool) -> int:
        return self.image_size * (self.high_resolution_scale if use_high_resolution else 1)

    # GradCAM cannot differentiate through tensors that were created under inference_mode.
    @torch.inference_mode(False)
    @torch.no_grad()
    def encode_images(self, pixel_values: Sequence[Tensor]) -> list[Tensor]:
        """Return each preprocessed image's features: most of the cost, and query-independent."""
        normalized = (torch.stack(list(pixel_values)) / 255 - self.image_mean) / self.image_std
        use_autocast = self.use_half_precision
        with torch.autocast(self.device.type, torch.float16) if use_autocast else nullcontext():
            features = self.encode_pixels(normalized)
        # Copy each row, because a cached slice would keep the whole batch alive.
        return [row.to(torch.float32, copy=True) for row in features]

    @torch.inference_mode(False)
    @torch.no_grad()
    def compute_relevance(
        self, features: Sequence[Tensor], queries: Sequence[Query]
    ) -> list[Relevance]:
        """Return the relevance of the patches in `features[i]` to `queries[i]`, for each i."""
        windows: list[Window] = []
        window_features: list[Tensor] = []
        window_counts: list[int] = []
        for image_features, query in zip(features, queries, strict=True):
            query_windows = self.tokenize_query(query.text)
            windows += (Window(token_ids, query.cache_salt) for token_ids in query_windows)
            window_features += [image_features] * len(query_windows)
            window_counts.append(len(query_windows))

        max_length = max(len(window.token_ids) for window in windows)
        batch_size = min(MAX_WINDOWS_PER_PASS, max(1, MAX_TOKENS_PER_PASS // max_length))
        batches = (slice(start, start + batch_size) for start in range(0, len(windows), batch_size))
        outputs = [
            self.score_windows(torch.stack(window_features[batch]), windows[batch])
            for batch in batches
        ]
        patch_scores = torch.cat([output.patch_scores for output in outputs])
        cosines = torch.cat([output.image_cosines for output in outputs])
        # The only device-to-host copy. The zero term propagates any non-finite patch score.
        cosines = (cosines + 0 * patch_scores.sum(1)).cpu()
        if not cosines.isfinite().all():
            raise ValueError("the matcher's relevance is not finite")
        grids = patch_scores.unflatten(1, (math.isqrt(patch_scores.shape[1]), -1))
        return [
            Relevance(
                self.merge_window_scores(query_grids),
                self.get_mask_ratio(query_cosines.max().item()),
            )
            for query_grids, query_cosines in zip(
                grids.split(window_counts), cosines.split(window_counts), strict=True
            )
        ]

    def split_token_windows(self, text: str, max_length: int) -> list[list[int]]:
        """Tokenize `text` into the fewest near-equal windows of at most `max_length` tokens."""
        token_ids = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        num_windows = max(1, math.ceil(len(token_ids) / max_length))
        return [window.tolist() for window in np.array_split(np.array(token_ids, int), num_windows)]

    @abstractmethod
    def encode_pixels(self, pixel_values: Tensor) -> Tensor:
        """Return features [num_images, 1 + num_patches, hidden_size] for normalized pixels."""

    @abstractmethod
    def tokenize_query(self, query: str) -> list[list[int]]:
        """Return the token ids of each of a query's windows. There must be at least one."""

    @abstractmethod
    def score_windows(self, features: Tensor, windows: list[Window]) -> WindowScores:
        """Score `windows[i]` against the image in `features[i]`, for each i."""

    @abstractmethod
    def merge_window_scores(self, grids: Tensor) -> Tensor:
        """Reduce one query's scores from [num_windows, grid_size, grid_size] to a single grid."""

    @abstractmethod
    def get_mask_ratio(self, cosine: float) -> float:
        """Return the fraction of the image to mask, given the image-text cosine similarity."""
