"""`validate_placeholders`, on the layouts of placeholder tokens that processors produce."""

import pytest
import torch
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.inputs import PlaceholderRange

from agla_vllm.multimodal.placeholders import validate_placeholders
from agla_vllm.multimodal.prompt import SourcePrompt


def render_prompt(layout, has_embedding_mask):
    """Return a prompt with a token per character. "[...]" is a placeholder, "i" an image token."""
    token_ids, placeholders = [], []
    for index, part in enumerate(layout.replace("]", "[").split("[")):
        if index % 2:
            is_embed = torch.tensor([c == "i" for c in part]) if has_embedding_mask else None
            placeholders.append(PlaceholderRange(len(token_ids), len(part), is_embed))
        token_ids += map(ord, part)
    return {"prompt_token_ids": token_ids, "mm_placeholders": {"image": placeholders}}


def validate_layouts(primary_layout, sibling_layout, has_embedding_mask):
    primary = render_prompt(primary_layout, has_embedding_mask)
    source = SourcePrompt({}, may_be_truncated=False)
    source.rendered_token_ids = primary["prompt_token_ids"]
    source.mm_placeholders = primary["mm_placeholders"]
    validate_placeholders(render_prompt(sibling_layout, has_embedding_mask), source)


@pytest.mark.parametrize("has_embedding_mask", [True, False])
@pytest.mark.parametrize(
    ("primary_layout", "sibling_layout"),
    [
        pytest.param("a[ii,ii.]b", "a[iii,iii,iii.]b", id="larger grid"),
        pytest.param("a,[ii,ii,]b,", "a,[i,]b,", id="separator as frequent as the image token"),
        pytest.param("a,[i,]b,", "a,[ii,ii,]b,", id="the same in the primary"),
        pytest.param("i[iiii]i", "i[ii]i", id="image token in the text"),
        pytest.param("a[iiii]b", "a[ii],[ii],[ii]b", id="separators outside the placeholders"),
        pytest.param("a[]b", "a[]b", id="empty placeholder"),
    ],
)
def test_a_consistent_sibling_is_accepted(primary_layout, sibling_layout, has_embedding_mask):
    validate_layouts(primary_layout, sibling_layout, has_embedding_mask)


@pytest.mark.parametrize("has_embedding_mask", [True, False])
def test_image_tokens_outside_the_placeholders_are_rejected(has_embedding_mask):
    with pytest.raises(VLLMValidationError, match="has 3 more placeholder tokens"):
        validate_layouts("i[iii,iii.]b", "iiii,[iii.]b", has_embedding_mask)
