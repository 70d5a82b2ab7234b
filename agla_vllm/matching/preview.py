"""`make_view`: computes the image that a sibling would receive, without a server."""

import functools
import os
import warnings

import torch
from PIL import Image, ImageOps

from agla_vllm.config import ViewOptions
from agla_vllm.matching.batching import BatchedMatcher
from agla_vllm.matching.images import ImageLike, to_rgb
from agla_vllm.matching.loading import load_matcher
from agla_vllm.matching.relevance import Relevance
from agla_vllm.matching.views import compute_relevances, create_view
from agla_vllm.matching.views.base import UnreadableQueryView

# The layout of the output with `explain=True`, in pixels.
MAX_PANEL_SIZE = 640
PANEL_SPACING = 8


def make_view(
    image: ImageLike | str | os.PathLike[str],
    query: str,
    matcher: str | os.PathLike[str] = "siglip",
    view: str = "pixel",
    *,
    ratio: float | None = None,
    view_size: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    explain: bool = False,
) -> Image.Image:
    """Return the view of `image` for `query`, as a server with these options computes it.

    Args:
        image: A PIL image, an 8-bit array or tensor, or a file path.
        query: The text that the matcher scores the image against.
        matcher: As --agla-matcher. The matcher stays loaded between calls.
        view: As --agla-view.
        ratio: As --agla-ratio.
        view_size: As --agla-view-size.
        seed: The request's seed, for the `random` and `noise` views.
        device: The matcher's device. Defaults to the GPU if there is one.
        explain: Whether to return the image, its heat map and the view side by side.
    """
    options = ViewOptions.parse({"view": view, "ratio": ratio, "view_size": view_size})
    rgb_image, batched_matcher = to_rgb(image), None
    if create_view(options, query).needs_matcher:
        batched_matcher = _get_or_load_matcher(os.fspath(matcher), device)
    apply_view = create_view(options, query, seed, batched_matcher)
    if isinstance(apply_view, UnreadableQueryView):
        warnings.warn(
            f"The matcher {os.fspath(matcher)!r} reads only Latin script, so the view is the "
            "unchanged image. The matcher siglip2 is multilingual.",
            stacklevel=2,
        )
    (relevance,) = compute_relevances([rgb_image], apply_view, batched_matcher)
    view_image = apply_view(rgb_image, relevance)
    return _render_explanation(rgb_image, relevance, view_image) if explain else view_image


@functools.lru_cache(maxsize=2)
def _get_or_load_matcher(name: str, device: str | None) -> BatchedMatcher:
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    return BatchedMatcher(load_matcher(name, device or default_device), use_worker_thread=False)


def _render_explanation(image: Image.Image, relevance: Relevance, view: Image.Image) -> Image.Image:
    """Return the image, its heat map and the view side by side."""
    scale = min(MAX_PANEL_SIZE / max(image.size), 1)
    width, height = (max(round(length * scale), 1) for length in image.size)
    image_panel = image.resize((width, height))
    heat = Image.fromarray((255 * relevance.heat()).byte().cpu().numpy()).resize((width, height))
    colored_heat = ImageOps.colorize(heat, black="navy", mid="crimson", white="yellow")
    heat_panel = Image.blend(image_panel.convert("L").convert("RGB"), colored_heat, 0.75)
    view_panel = view.resize((max(round(view.width * height / view.height), 1), height))

    stride = width + PANEL_SPACING
    canvas = Image.new("RGB", (2 * stride + view_panel.width, height), "white")
    for index, panel in enumerate((image_panel, heat_panel, view_panel)):
        canvas.paste(panel, (index * stride, 0))
    return canvas
