"""Views: the transforms that produce a sibling's images. `agla_vllm.registry` lists them."""

import operator
from collections.abc import Sequence

import numpy as np

from agla_vllm.config import ViewOptions
from agla_vllm.matching.batching import SharedMatcher
from agla_vllm.matching.images import ImageLike, to_rgb
from agla_vllm.matching.query import is_latin_script, normalize_query
from agla_vllm.matching.relevance import UNIFORM_RELEVANCE, Relevance
from agla_vllm.matching.views.base import UnreadableQueryView, View
from agla_vllm.registry import get_view_class


def create_view(
    options: ViewOptions,
    query: str = "",
    seed: int | None = None,
    matcher: SharedMatcher | None = None,
) -> View:
    """Create one request's view. If `matcher` cannot read `query`, the view is the image."""
    query = normalize_query(query)
    rng = np.random.default_rng(operator.index(seed or 0) % (1 << 64))
    view = get_view_class(options.view)(options, query, rng)
    if matcher and view.needs_matcher and not (matcher.is_multilingual or is_latin_script(query)):
        return UnreadableQueryView(options, query, rng)
    return view


def compute_relevances(
    images: Sequence[ImageLike],
    view: View,
    matcher: SharedMatcher | None,
    cache_salt: str | None = None,
    image_ids: Sequence[str] | None = None,
) -> list[Relevance]:
    """Return the relevance of at most one batch of images, uniform if `view` needs no matcher."""
    if not view.needs_matcher:
        return [UNIFORM_RELEVANCE] * len(images)
    assert matcher is not None
    return matcher.match_images(
        list(map(to_rgb, images)), view.query, cache_salt, view.use_high_resolution, image_ids
    )
