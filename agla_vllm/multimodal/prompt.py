"""A prompt before multimodal processing, from which its sibling's prompt is rendered."""

import copy
import dataclasses
import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from vllm.renderers import TokenizeParams

from agla_vllm.multimodal.inputs import VisualInputs, get_media_nbytes
from agla_vllm.protocol import VISUAL_MODALITIES

# Keys that the plugin adds to vLLM's rendered prompts, which a client cannot set.
SOURCE_KEY = "agla_source"
VISUAL_INPUTS_KEY = "agla_visual_inputs"
IS_SIBLING_KEY = "agla_is_sibling"
MASKED_POSITIONS_KEY = "agla_masked_positions"

_CACHE_KEY_SECRET = secrets.token_bytes(32)

RenderedPrompt = dict[str, Any]  # vLLM's EngineInput.


@dataclass(eq=False)
class SourcePrompt:
    prompt: dict[str, Any]  # Token ids with unexpanded placeholders, processor options and audio.
    may_be_truncated: bool
    chat_query: str | None = None  # None for a raw prompt.
    # The remaining fields describe the primary's rendered prompt.
    visual_inputs: VisualInputs = field(default_factory=lambda: VisualInputs({}))
    mm_hashes: dict[str, list[str]] = field(default_factory=dict)
    rendered_token_ids: list[int] = field(default_factory=list)
    mm_placeholders: dict[str, list[Any]] = field(default_factory=dict)
    video_lengths: list[int] = field(default_factory=list)  # In tokens.
    text_margins: tuple[int, int] | None = None  # Set if the prompt may have been truncated.

    @classmethod
    def capture(cls, prompt: Mapping[str, Any], tok_params: TokenizeParams | None) -> Self | None:
        """Copy a tokenized prompt. Returns None if it has no image or video."""
        mm_data = prompt.get("multi_modal_data") or {}
        has_visual_inputs = any(mm_data.get(modality) is not None for modality in VISUAL_MODALITIES)
        if not has_visual_inputs or "prompt_token_ids" not in prompt:
            return None
        # Rendering mutates a prompt, and a caller may reuse its buffers. MediaCache copies images.
        mm_data = copy.deepcopy({k: v for k, v in mm_data.items() if k not in VISUAL_MODALITIES})
        token_ids = list(prompt["prompt_token_ids"])
        may_be_truncated = tok_params is not None and tok_params.truncate_prompt_tokens is not None
        return cls(
            {**prompt, "prompt_token_ids": token_ids, "multi_modal_data": mm_data}, may_be_truncated
        )

    def attach_to(self, rendered: RenderedPrompt) -> RenderedPrompt:
        """Record the result of rendering this prompt, and add this object to it."""
        if visual_inputs := rendered.pop(VISUAL_INPUTS_KEY, None):  # None for image_embeds.
            self.visual_inputs, self.mm_hashes = visual_inputs, rendered["mm_hashes"]
            self.rendered_token_ids = rendered["prompt_token_ids"]
            self.mm_placeholders = rendered["mm_placeholders"]
            self.video_lengths = get_video_lengths(rendered)
            if self.may_be_truncated and any(rendered["mm_placeholders"].values()):
                self.text_margins = get_text_margins(rendered)
            rendered[SOURCE_KEY] = self
        return rendered

    @property
    def cache_salt(self) -> str | None:
        return self.prompt.get("cache_salt")

    def get_nbytes(self) -> int:
        """Return the size of the decoded media."""
        other_media = self.prompt["multi_modal_data"].values()
        return get_media_nbytes([*self.visual_inputs.items.values(), *other_media])

    def get_image_ids(self) -> list[str]:
        """Return an id for each image and frame, from the hashes that vLLM has computed."""
        frames_by_item = self.visual_inputs.group_by_item(self.visual_inputs.images)
        return [
            f"{mm_hash}/{index}"
            for modality, items in frames_by_item.items()
            for mm_hash, frames in zip(self.mm_hashes[modality], items, strict=True)
            for index in range(len(frames))
        ]


def get_text_margins(rendered: RenderedPrompt) -> tuple[int, int]:
    """Return the number of tokens before the first placeholder, and after the last."""
    placeholders = [item for items in rendered["mm_placeholders"].values() for item in items]
    start = min(placeholder.offset for placeholder in placeholders)
    end = max(placeholder.offset + placeholder.length for placeholder in placeholders)
    return start, len(rendered["prompt_token_ids"]) - end


def trim_to_text_margins(rendered: RenderedPrompt, num_before: int, num_after: int) -> None:
    """Truncate the text around the placeholders to these margins, in place."""
    current_before, current_after = get_text_margins(rendered)
    token_ids = rendered["prompt_token_ids"]
    start, end = current_before - num_before, len(token_ids) - (current_after - num_after)
    rendered["prompt_token_ids"] = token_ids[start:end]
    rendered["mm_placeholders"] = {
        modality: [dataclasses.replace(item, offset=item.offset - start) for item in placeholders]
        for modality, placeholders in rendered["mm_placeholders"].items()
    }


def get_video_lengths(rendered: RenderedPrompt) -> list[int]:
    return [placeholder.length for placeholder in rendered["mm_placeholders"].get("video", ())]


def set_modality_items(rendered: RenderedPrompt, key: str, modality: str, items: list[Any]) -> None:
    """Set `rendered[key][modality]`, without mutating the mapping, which a cache may share."""
    rendered[key] = type(rendered[key])({**rendered[key], modality: items})


def make_cache_key(*parts: object) -> str:
    """Return a keyed hash of `parts`, which no client can send as a `uuid` or a `cache_salt`."""
    return hashlib.blake2b(ascii(parts).encode(), key=_CACHE_KEY_SECRET, digest_size=32).hexdigest()
