"""Image formats, uuids and encoder caching, on an offline engine."""

import numpy as np
import pytest
import torch
from vllm.exceptions import VLLMValidationError

from benchmarks.tiny_models import make_test_image
from tests.support.engines import (
    get_token_ids,
    make_params,
    make_prompt,
)
from tests.support.prompts import LOW_BETA_OPTIONS, QUERY, TEXT


def test_requests_that_share_an_image_and_a_query_encode_it_and_its_view_once(
    generate, encoded_images
):
    generate([make_prompt(TEXT, make_test_image(33))] * 6, make_params(2, agla_pairing="eager"))
    assert len(encoded_images) == 2


def test_a_uuid_first_sent_without_agla_never_resolves_to_a_later_image(generate):
    def send_request(image, **options):
        return generate(
            make_prompt(TEXT, image, multi_modal_uuids={"image": ["v"]}), make_params(2, **options)
        )

    send_request(make_test_image(4), agla=0)
    send_request(make_test_image(5))
    with pytest.raises(VLLMValidationError, match="send the image itself"):
        send_request(None)


def test_arrays_tensors_and_raw_prompts_give_the_same_tokens(llm, generate, get_expected_tokens):
    array = np.asarray(make_test_image(3))
    llm.llm_engine.add_request(
        "1000000", make_prompt(TEXT, make_test_image(3)), make_params(10, **LOW_BETA_OPTIONS)
    )
    outputs = generate(
        [make_prompt(TEXT, array), make_prompt(TEXT, torch.tensor(array))],
        make_params(10, **LOW_BETA_OPTIONS),
    )
    expected = get_expected_tokens(TEXT, [make_test_image(3)], QUERY, 10)
    assert [get_token_ids(output) for output in outputs] == [expected] * 3


def test_a_uuid_resolves_to_its_image_while_it_is_unambiguous(generate, get_expected_tokens):
    def send_request(image, **prompt_fields):
        request = make_prompt(TEXT, image, multi_modal_uuids={"image": ["u"]}, **prompt_fields)
        return get_token_ids(generate(request, make_params(10, **LOW_BETA_OPTIONS))[0])

    first, second = (
        get_expected_tokens(TEXT, [make_test_image(seed)], QUERY, 10) for seed in (4, 5)
    )
    assert send_request(make_test_image(4)) == send_request(None) == first
    assert send_request(make_test_image(5), cache_salt="another tenant") == second
    assert send_request(None, cache_salt="another tenant") == second
    with pytest.raises(VLLMValidationError, match="send the image itself"):
        send_request(None, cache_salt="a third tenant")
    assert send_request(None) == first

    assert send_request(make_test_image(5)) == second
    with pytest.raises(VLLMValidationError, match="send the image itself"):
        send_request(None)


@pytest.mark.parametrize("convert", [lambda image: image, np.array])
def test_reusing_an_image_buffer_does_not_change_the_request(llm, get_expected_tokens, convert):
    buffer = convert(make_test_image(7))
    llm.enqueue(make_prompt(TEXT, buffer), make_params(10, **LOW_BETA_OPTIONS), use_tqdm=False)
    buffer.fill(0) if isinstance(buffer, np.ndarray) else buffer.paste(make_test_image(8))
    (output,) = llm.wait_for_completion(use_tqdm=False)
    assert get_token_ids(output) == get_expected_tokens(TEXT, [make_test_image(7)], QUERY, 10)


def test_equal_views_share_an_encoder_output_within_a_salt_only(generate, encoded_images):
    counts = []
    for text, salt in [("w1", "a"), ("w2", "a"), ("w1", "b")]:
        request = make_prompt(f"{text} <image> w1", make_test_image(30), cache_salt=salt)
        generate(request, make_params(1, agla_query="w5", agla_pairing="eager"))
        counts.append(len(encoded_images))
    assert counts == [2, 2, 3]


def test_a_sibling_needs_nothing_from_the_engines_image_cache(llm, get_expected_tokens):
    llm.generate(
        make_prompt(TEXT, make_test_image(31)), make_params(8, **LOW_BETA_OPTIONS), use_tqdm=False
    )
    llm.enqueue(
        make_prompt(TEXT, make_test_image(31)), make_params(8, **LOW_BETA_OPTIONS), use_tqdm=False
    )
    llm.llm_engine.engine_core.reset_mm_cache()  # The front end's cache is not reset.
    llm.llm_engine.engine_core.reset_encoder_cache()
    llm.reset_prefix_cache()
    (output,) = llm.wait_for_completion(use_tqdm=False)
    llm.reset_mm_cache()
    assert get_token_ids(output) == get_expected_tokens(TEXT, [make_test_image(31)], QUERY, 8)


@pytest.mark.parametrize("size", [(1, 1), (3, 2000), (8000, 6000)])
def test_an_image_of_any_size_is_served(generate, size):
    request = make_prompt(TEXT, make_test_image(2, size))
    paired, plain = generate(
        [request] * 2, [make_params(2, agla_pairing="eager"), make_params(2, agla=0)]
    )
    assert (paired.prompt_token_ids, paired.agla["paired"]) == (plain.prompt_token_ids, True)
    assert paired.outputs[0].finish_reason == "length"
