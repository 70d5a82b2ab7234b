"""The base class of views: transforms from an image and its relevance to a sibling's image."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from PIL import Image

from agla_vllm.config import ViewOptions
from agla_vllm.matching.relevance import Relevance
from agla_vllm.matching.resizing import resize_to_square

# The model input that a view changes: the image, the image processor's output, or the encoder's.
ViewTarget = Literal["image", "pixel_values", "embeddings"]


@dataclass(frozen=True)
class View(ABC):
    target: ClassVar[ViewTarget] = "image"
    # Whether to request a finer relevance grid, which takes the matcher longer.
    use_high_resolution: ClassVar[bool] = False
    # Whether `make` draws from `rng`. If False, requests with different seeds share the view.
    uses_rng: ClassVar[bool] = True

    options: ViewOptions
    query: str
    rng: np.random.Generator

    @property
    def reads_relevance(self) -> bool:
        """Whether `make` uses relevance. If False, no matcher runs and relevance is uniform."""
        return True

    @property
    def reads_query(self) -> bool:
        """Whether the view depends on the query. If False, all queries share its KV blocks."""
        return True

    @property
    def skip_reason(self) -> str | None:
        """The response's `agla.skipped`: why the query leaves the image unchanged."""
        return None

    @property
    def needs_matcher(self) -> bool:
        # A query with no letter or digit has no content, so its relevance is uniform.
        return self.reads_relevance and any(character.isalnum() for character in self.query)

    @property
    def is_identity(self) -> bool:
        """Whether the options and the query guarantee that the view equals the image."""
        return False

    @abstractmethod
    def make(self, image: Image.Image, relevance: Relevance) -> Image.Image:
        """Return the view of an RGB image. Must not modify `image`."""

    def squash(self, image: Image.Image) -> Image.Image:
        """Resize `image` to a square of `options.view_size`, if that is set."""
        size = self.options.view_size
        return resize_to_square(image, size) if size else image

    def __call__(self, image: Image.Image, relevance: Relevance) -> Image.Image:
        """Return the view as a new image, without the original's metadata."""
        view = self.make(image, relevance)
        view = view.copy() if view is image else view
        view.info = {}  # vLLM would hash an EXIF ImageID instead of the pixels.
        return view


class UnreadableQueryView(View):
    """Replaces a view whose query is in a script that the matcher cannot read."""

    uses_rng = False
    reads_relevance = False
    is_identity = True
    skip_reason = "query_unreadable"

    def make(self, image: Image.Image, relevance: Relevance) -> Image.Image:
        return image
