"""Keeps a sibling's placeholder tokens consistent with the embeddings of its views."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.inputs import PlaceholderRange

from agla_vllm.matching.images import to_rgb
from agla_vllm.multimodal.prompt import RenderedPrompt, SourcePrompt

Placeholders = Mapping[str, Sequence[PlaceholderRange]]  # By modality.


def resize_expanded_placeholders(
    source: SourcePrompt, views: Sequence[Image.Image], processor: Any
) -> list[int]:
    """Return the token ids from which to render the prompt with these views.

    Mistral's chat template expands each image's tokens for the image's size, and its processor
    only locates them. For a view of another size, they must be replaced.
    """
    token_ids, placeholders = source.prompt["prompt_token_ids"], source.mm_placeholders["image"]
    is_expanded = token_ids == source.rendered_token_ids and any(p.length > 1 for p in placeholders)
    images = source.visual_inputs.items["image"]
    if not is_expanded or all(v.size == to_rgb(i).size for v, i in zip(views, images, strict=True)):
        return token_ids
    mm_items = processor.info.parse_mm_data({"image": list(views)})
    updates = processor._get_prompt_updates(
        mm_items, source.prompt.get("mm_processor_kwargs") or {}, {}
    )
    update = next(update for update in updates if update.modality == "image")
    token_ids = list(token_ids)
    for index, placeholder in reversed(list(enumerate(placeholders))):
        end = placeholder.offset + placeholder.length
        token_ids[placeholder.offset : end] = update.resolve(index).content.full
    return token_ids


def validate_placeholders(rendered: RenderedPrompt, source: SourcePrompt) -> None:
    """Raise if the sibling has placeholder tokens that no embedding replaces."""
    primary = np.asarray(source.rendered_token_ids), source.mm_placeholders
    sibling = np.asarray(rendered["prompt_token_ids"]), rendered["mm_placeholders"]
    # Both counts use the same ids, so that their occurrences in the prompt's text cancel out.
    placeholder_ids = _find_placeholder_ids(*primary)
    num_extra = _count_unfilled_tokens(*sibling, placeholder_ids)
    num_extra -= _count_unfilled_tokens(*primary, placeholder_ids)
    if num_extra > 0:
        raise VLLMValidationError(
            f"its prompt has {num_extra} more placeholder tokens than its views have embeddings"
        )


def _find_placeholder_ids(token_ids: np.ndarray, mm_placeholders: Placeholders) -> list[int]:
    """Return the most frequent ids among the tokens that each item's embeddings replace."""
    placeholder_ids = set()
    for placeholder in itertools.chain(*mm_placeholders.values()):
        embedded_ids = token_ids[placeholder.offset : placeholder.offset + placeholder.length]
        if placeholder.is_embed is not None:
            embedded_ids = embedded_ids[placeholder.is_embed.bool().numpy()]
        values, counts = np.unique(embedded_ids, return_counts=True)
        placeholder_ids.update(values[counts == counts.max(initial=0)].tolist())
    return list(placeholder_ids)


def _count_unfilled_tokens(
    token_ids: np.ndarray, mm_placeholders: Placeholders, placeholder_ids: Sequence[int]
) -> int:
    """Count the occurrences of `placeholder_ids` outside every range of `mm_placeholders`."""
    is_unfilled = np.isin(token_ids, placeholder_ids)
    for placeholder in itertools.chain(*mm_placeholders.values()):
        is_unfilled[placeholder.offset : placeholder.offset + placeholder.length] = False
    return int(is_unfilled.sum())
