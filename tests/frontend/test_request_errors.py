"""Rejections, failures and aborts, on an offline engine."""

import re

import numpy as np
import pytest
import torch
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams
from vllm.v1.request import Request

from agla_vllm.core.scheduler import SIBLING_REJECTED_ERROR
from agla_vllm.frontend import input_processor
from agla_vllm.protocol import Role, get_metadata
from benchmarks.tiny_models import make_test_image
from tests.support.engines import (
    count_outcomes,
    get_token_ids,
    make_params,
    make_prompt,
)
from tests.support.prompts import LOW_BETA_OPTIONS, QUERY, TEXT


def test_too_many_images_are_rejected(generate, monkeypatch):
    monkeypatch.setattr(input_processor, "MAX_IMAGES", 1)
    with pytest.raises(
        VLLMValidationError, match="at most 1 images and video frames a request, got 2"
    ):
        generate(
            make_prompt("<image> <image> w1", make_test_image(1), make_test_image(2)),
            make_params(2),
        )


def test_offline_beam_search_on_an_image_is_rejected(llm):
    with pytest.raises(VLLMValidationError, match="beam search"):
        llm.beam_search(
            [make_prompt(TEXT, make_test_image(1))], BeamSearchParams(beam_width=2, max_tokens=2)
        )


def test_views_above_max_view_pixels_are_rejected(generate, monkeypatch):
    monkeypatch.setattr(input_processor, "MAX_VIEW_PIXELS", 2 * 100**2 - 1)
    with pytest.raises(VLLMValidationError, match="2 views of agla_view_size 100 exceed"):
        generate(
            make_prompt("<image> <image> w1", make_test_image(1), make_test_image(2)),
            make_params(2, agla_view_size=100),
        )


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (torch.zeros(36, 128), {}, "image_embeds, pre-rendered features and beam search do not"),
        (torch.zeros(36, 128), {}, "Set agla: 0"),
        (np.zeros((48, 48, 3), np.float32), {}, "needs 8-bit pixels"),
        (make_test_image(6), {"agla_beta": -1}, "agla_beta must be between 0 and 1, got -1"),
        (
            make_test_image(6),
            {"agla_metadata": [2, 0, 0, 0, 0, ""]},
            "Unknown AGLA key 'agla_metadata'",
        ),
    ],
)
def test_an_unsupported_request_is_rejected_without_corrupting_caches(
    generate, image, options, message
):
    with pytest.raises(VLLMValidationError, match=re.escape(message)):
        generate(make_prompt(TEXT, image), make_params(2, **options))
    (output,) = generate(make_prompt(TEXT, image), make_params(2, agla=0))
    assert output.outputs[0].finish_reason == "length"


def test_a_view_error_fails_only_its_request(generate, get_expected_tokens, rendered_queries):
    params = [
        make_params(8, agla_query=query, logprobs=1, **LOW_BETA_OPTIONS) for query in ("w99", QUERY)
    ]
    with count_outcomes() as outcome_counts:
        failed, succeeded = generate([make_prompt(TEXT, make_test_image(2))] * 2, params)
    assert failed.outputs[0].finish_reason == "error"
    assert failed.outputs[0].stop_reason == (
        "The AGLA view of this request could not be made: RuntimeError; see the server's log."
    )
    assert get_token_ids(succeeded) == get_expected_tokens(TEXT, [make_test_image(2)], QUERY, 8)
    assert outcome_counts == {"failed": 1, "paired": 1}


def test_a_sibling_rejected_by_the_engine_fails_only_its_request(
    generate, get_expected_tokens, monkeypatch
):
    from_engine_core_request, rejected = Request.from_engine_core_request, []

    def reject_the_first_sibling(request, *args):
        if get_metadata(request.sampling_params).role == Role.SIBLING and not rejected:
            rejected.append(request.request_id)
            raise RuntimeError("/a/private/path")
        return from_engine_core_request(request, *args)

    monkeypatch.setattr(Request, "from_engine_core_request", reject_the_first_sibling)
    outputs = generate(
        [make_prompt(TEXT, make_test_image(2))] * 2, make_params(8, **LOW_BETA_OPTIONS)
    )
    failed, succeeded = sorted(outputs, key=lambda output: output.outputs[0].finish_reason)
    assert (failed.outputs[0].finish_reason, failed.outputs[0].stop_reason) == (
        "error",
        SIBLING_REJECTED_ERROR,
    )
    assert get_token_ids(succeeded) == get_expected_tokens(TEXT, [make_test_image(2)], QUERY, 8)


@pytest.mark.parametrize("num_steps", range(6))
def test_an_abort_at_any_step_leaks_nothing(llm, generate, num_steps):
    llm.llm_engine.add_request(
        "aborted", make_prompt(TEXT, make_test_image(2)), make_params(30, **LOW_BETA_OPTIONS)
    )
    for _ in range(num_steps):
        llm.llm_engine.step()
    llm.llm_engine.abort_request(["aborted"])
    assert len(generate("w1", make_params(2))) == 1
