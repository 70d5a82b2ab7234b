"""Views on a model with dynamic resolution, whose processor a request may tell not to resize."""

import dataclasses
import functools

import pytest

from agla_vllm.utils.logging import logger
from benchmarks.tiny_models import make_test_image
from tests.support.engines import assert_no_leaks
from tests.support.family_oracles import WholeSequenceOracle

pytestmark = [
    pytest.mark.ci,
    pytest.mark.parametrize("harness", ["qwen2_vl"], indirect=True, scope="module"),
]
ALL_MEDIA = [{"image": [make_test_image(seed, (160, 128))]} for seed in range(3)]
NO_RESIZE_FIELDS = {"mm_processor_kwargs": {"do_resize": False}}


@pytest.mark.parametrize("view", ["zoom", "centre"])
def test_a_crop_equals_the_oracle_without_resizing(harness, view):
    processor = functools.partial(harness.oracle.processor, do_resize=False)
    oracle = WholeSequenceOracle(harness.oracle.model, processor)
    requests, expected = dataclasses.replace(harness, oracle=oracle).make_cases(ALL_MEDIA, view)
    requests = [(prompt | NO_RESIZE_FIELDS, params) for prompt, params in requests]
    harness.assert_outputs_equal(requests, expected)


@pytest.mark.parametrize("options", [{}, {"agla_ratio": 0.75}], ids=["fitted", "fixed ratio"])
def test_a_zoom_sibling_has_as_many_image_tokens_as_its_primary(harness, options):
    with harness.record_embedding_counts() as embedding_counts:
        harness.generate_paired_token(ALL_MEDIA[0], agla_view="zoom", **options)
    assert embedding_counts == [[10 * 8], [10 * 8]]


def test_a_rejected_view_logs_the_cause_without_the_prompt(harness, caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])  # vLLM's loggers do not propagate.
    text = f"{harness.placeholders['image']}confidential diagnosis"
    options = {"agla_view_size": 50, "agla_query": "secret"}  # The patch size is 8.
    assert harness.generate_paired_token(ALL_MEDIA[0], text, **options).finish_reason == "length"

    output = harness.generate_paired_token(ALL_MEDIA[0], text, NO_RESIZE_FIELDS, **options)
    assert (output.finish_reason, list(output.token_ids)) == ("error", [])
    assert "RuntimeError; see the server's log" in output.stop_reason
    assert "is invalid for input of size" in caplog.text
    for private_text in ("confidential", "diagnosis", "secret", "image_pad", "data="):
        assert private_text not in caplog.text
    assert_no_leaks(harness.llm)
