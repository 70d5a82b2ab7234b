"""The images and videos of a prompt, and their replacement by views."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image
from vllm.multimodal.media import MediaWithBytes

from agla_vllm.matching.images import ImageLike

T = TypeVar("T")


class Video(NamedTuple):
    """A video in the tuple form that vLLM accepts."""

    frames: Any
    metadata: dict[str, Any] | None  # Frame rate, duration and frame indices.


@dataclass(frozen=True)
class VisualInputs:
    items: dict[str, list[Any]]  # By modality. None is a uuid whose pixels are not cached.

    @property
    def images(self) -> list[ImageLike]:
        """Every image and every video frame, in order."""
        items = itertools.chain(*self.items.values())
        return [image for item in items for image in _get_frames(item)]

    @property
    def is_frame_flags(self) -> list[bool]:
        """For each element of `images`, whether it is a video frame."""
        items = itertools.chain(*self.items.values())
        return [isinstance(item, Video) for item in items for _ in range(len(_get_frames(item)))]

    def group_by_item(self, values: Iterable[T]) -> dict[str, list[list[T]]]:
        """Group one value per element of `images` by modality and item."""
        iterator = iter(values)
        return {
            modality: [list(itertools.islice(iterator, len(_get_frames(item)))) for item in items]
            for modality, items in self.items.items()
        }

    def replace_images(self, views: Iterable[Image.Image]) -> dict[str, list[Any]]:
        """Return `multi_modal_data` with one view for each element of `images`."""
        iterator = iter(views)
        return {
            modality: [_replace_item(item, iterator) for item in items]
            for modality, items in self.items.items()
        }


def get_media_nbytes(media: Any) -> int:
    """Return the size of decoded media, in any nesting of lists and tuples."""
    if isinstance(media, list | tuple):
        return sum(map(get_media_nbytes, media))
    if isinstance(media, dict):  # A video's metadata, in which a loader may keep the whole file.
        return sum(len(value) for value in media.values() if isinstance(value, bytes))
    if isinstance(media, MediaWithBytes):
        return get_media_nbytes(media.media) + len(media.original_bytes)
    if isinstance(media, Image.Image):
        return 4 * media.width * media.height
    return getattr(media, "nbytes", 0)


def _get_frames(item: Any) -> Any:
    return item.frames if isinstance(item, Video) else [item]


def _replace_item(item: Any, views: Iterator[Image.Image]) -> Any:
    if not isinstance(item, Video):
        return next(views)
    # Filled frame by frame, so that a long video's views are never in memory twice.
    first, rest = np.asarray(next(views)), map(np.asarray, views)
    frames = np.fromiter(itertools.chain([first], rest), (np.uint8, first.shape), len(item.frames))
    return Video(frames, copy.deepcopy(item.metadata))
