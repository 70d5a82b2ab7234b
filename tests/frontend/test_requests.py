"""Sampling parameters, chats, sleep mode and response fields, on an offline engine."""

import re

import numpy as np
import pytest
from scipy import stats
from vllm.sampling_params import StructuredOutputsParams

from agla_vllm import make_view
from agla_vllm.frontend.accessor import get_frontend
from benchmarks.tiny_models import VOCABULARY, make_test_image
from tests.support.engines import (
    MAX_MODEL_LEN,
    count_outcomes,
    get_scheduler,
    get_token_ids,
    make_params,
    make_prompt,
)
from tests.support.prompts import LOW_BETA_OPTIONS, QUERY, TEXT


def test_sampled_tokens_follow_the_fused_distribution(generate, oracle, tiny_siglip):
    image, num_samples = make_test_image(4), 300
    view = make_view(image, QUERY, tiny_siglip, ratio=0.5)
    fused, unfused = (
        oracle.compute_first_distribution(TEXT, [image], [view], alpha, 0.1, 1.5)
        for alpha in (1, 0)
    )
    params = make_params(
        1, temperature=1.5, n=num_samples, seed=0, agla_ratio=0.5, **LOW_BETA_OPTIONS
    )
    (output,) = generate(make_prompt(TEXT, image), params)
    counts = np.bincount(
        [get_token_ids(output, i)[0] for i in range(num_samples)], minlength=len(fused)
    )

    def compute_p_value(distribution):
        is_candidate = distribution.numpy() > 0
        return stats.chisquare(
            counts[is_candidate], num_samples * distribution.numpy()[is_candidate]
        ).pvalue

    assert num_samples * fused[fused > 0].min() > 5  # The chi-square test requires this.
    assert counts[fused.numpy() == 0].sum() == 0
    assert compute_p_value(fused) > 0.01
    assert compute_p_value(unfused) < 1e-6


def test_text_and_agla_0_pass_through_uncounted(generate, oracle, rendered_queries):
    with count_outcomes() as outcome_counts:
        text, disabled = generate(
            ["w1 w2", make_prompt(TEXT, make_test_image(2))],
            [make_params(8), make_params(8, agla=0)],
        )
    assert get_token_ids(text) == oracle.decode_greedy("w1 w2", None, None, 8, alpha=0).tokens
    assert (
        get_token_ids(disabled)
        == oracle.decode_greedy(TEXT, [make_test_image(2)], [make_test_image(2)], 8, alpha=0).tokens
    )
    assert (outcome_counts, rendered_queries) == ({}, [])


@pytest.mark.parametrize("pairing", ["lazy", "eager"])
def test_logprobs_are_the_unfused_logprobs_of_the_primary(generate, oracle, tiny_siglip, pairing):
    expected = oracle.decode_greedy(
        TEXT, [make_test_image(2)], [make_view(make_test_image(2), QUERY, tiny_siglip)], 8, 1, 0.1
    )
    (output,) = generate(
        make_prompt(TEXT, make_test_image(2)),
        make_params(8, logprobs=3, agla_pairing=pairing, **LOW_BETA_OPTIONS),
    )
    assert get_token_ids(output) == expected.tokens
    for step, raw_logprobs in zip(output.outputs[0].logprobs, expected.raw_logprobs, strict=True):
        values = [entry.logprob for entry in step.values()]
        assert values == pytest.approx(raw_logprobs[list(step)].tolist(), abs=1e-3)


def test_prompt_logprobs_come_from_the_primary(generate, get_expected_tokens):
    params = [
        make_params(8, prompt_logprobs=0, agla=is_enabled, **LOW_BETA_OPTIONS)
        for is_enabled in (1, 0)
    ]
    paired, plain = generate([make_prompt(TEXT, make_test_image(2))] * 2, params)
    assert get_token_ids(paired) == get_expected_tokens(TEXT, [make_test_image(2)], QUERY, 8)
    actual, expected = (
        [p.logprob for step in output.prompt_logprobs[1:] for p in step.values()]
        for output in (paired, plain)
    )
    assert actual == pytest.approx(expected, abs=1e-3)


def test_every_image_of_a_chat_is_masked_for_the_last_user_text(
    llm, get_expected_tokens, rendered_queries
):
    def make_image_part(seed):
        return {"type": "image_pil", "image_pil": make_test_image(seed)}

    messages = [
        {"role": "user", "content": [make_image_part(2), {"type": "text", "text": "w1"}]},
        {"role": "user", "content": "w2 w3"},
        {"role": "assistant", "content": "w4"},
        {"role": "user", "content": [make_image_part(1), {"type": "text", "text": " "}]},
    ]
    (output,) = llm.chat(messages, make_params(10, **LOW_BETA_OPTIONS), use_tqdm=False)
    text = "<image> w1 w2 w3 w4 <image> w0"
    assert get_token_ids(output) == get_expected_tokens(
        text, [make_test_image(2), make_test_image(1)], "w2 w3", 10
    )
    assert rendered_queries == ["w2 w3"]


def test_the_choices_of_n_share_one_view(generate, rendered_queries):
    with count_outcomes() as outcome_counts:
        generate(
            make_prompt(TEXT, make_test_image(2)),
            make_params(6, temperature=1, n=4, **LOW_BETA_OPTIONS),
        )
    assert (outcome_counts, rendered_queries) == ({"paired": 4}, [QUERY])


def test_the_plausibility_mask_applies_after_allowed_token_ids(generate, get_expected_tokens):
    allowed_token_ids = list(range(40, 70))
    (output,) = generate(
        make_prompt(TEXT, make_test_image(2)),
        make_params(12, allowed_token_ids=allowed_token_ids, **LOW_BETA_OPTIONS),
    )
    assert get_token_ids(output) == get_expected_tokens(
        TEXT, [make_test_image(2)], QUERY, 12, allowed_token_ids=allowed_token_ids
    )


@pytest.mark.parametrize("pairing", ["lazy", "eager"])
def test_the_plausibility_mask_applies_after_a_grammar(generate, get_expected_tokens, pairing):
    grammar = StructuredOutputsParams(regex="(w[4-6][0-9]?)+")
    allowed_token_ids = [
        i for i, word in enumerate(VOCABULARY) if re.fullmatch(grammar.regex, word)
    ]
    params = make_params(12, structured_outputs=grammar, agla_pairing=pairing, **LOW_BETA_OPTIONS)
    (output,) = generate(make_prompt(TEXT, make_test_image(2)), params)
    assert get_token_ids(output) == get_expected_tokens(
        TEXT, [make_test_image(2)], QUERY, 12, allowed_token_ids=allowed_token_ids
    )


@pytest.mark.parametrize("pairing", ["lazy", "eager"])
@pytest.mark.parametrize("num_free_tokens", [1, 3])
def test_a_prompt_just_short_of_max_model_len_finishes(generate, pairing, num_free_tokens):
    text = "<image>" + " w5" * (MAX_MODEL_LEN - 36 - num_free_tokens)
    (output,) = generate(
        make_prompt(text, make_test_image(2)), make_params(9, agla_beta=0, agla_pairing=pairing)
    )
    assert (len(get_token_ids(output)), output.outputs[0].finish_reason) == (
        num_free_tokens,
        "length",
    )


def test_a_sleep_that_would_deadlock_is_rejected(llm):
    llm.enqueue(make_prompt(TEXT, make_test_image(2)), make_params(2), use_tqdm=False)
    with pytest.raises(RuntimeError, match="Call wait_for_completion"):
        llm.sleep(level=0, mode="wait")
    assert len(llm.wait_for_completion(use_tqdm=False)) == 1


def test_sleep_offloads_the_matcher_until_wake_up(llm, generate, get_expected_tokens, monkeypatch):
    devices, matcher = [], get_frontend(llm.llm_engine).matcher.matcher
    monkeypatch.setattr(matcher, "device", "original device")
    monkeypatch.setattr(matcher.model, "to", devices.append)
    llm.sleep(level=1)
    assert devices == ["cpu"]
    llm.wake_up()
    assert devices == ["cpu", "original device"]
    monkeypatch.undo()
    (output,) = generate(make_prompt(TEXT, make_test_image(2)), make_params(8, **LOW_BETA_OPTIONS))
    assert get_token_ids(output) == get_expected_tokens(TEXT, [make_test_image(2)], QUERY, 8)


def test_each_output_reports_applied_and_paired(generate):
    params = [
        make_params(8, 1, n=2, **LOW_BETA_OPTIONS),
        make_params(2, agla_beta=1),
        make_params(2, agla=0),
    ]
    response_infos = [
        output.agla for output in generate([make_prompt(TEXT, make_test_image(2))] * 3, params)
    ]
    assert response_infos == [{"applied": a, "paired": p} for a, p in [(1, 1), (1, 0), (0, 0)]]


def test_the_query_is_absent_from_the_parameters_that_a_crash_dumps(llm):
    params = make_params(2, agla_query="private", agla_method="view-only")
    llm.enqueue(make_prompt(TEXT, make_test_image(2)), params, use_tqdm=False)
    while not (pairs := get_scheduler(llm).lockstep.pair_by_primary):
        llm.llm_engine.step()
    (pair,) = pairs.values()
    assert "private" not in repr([member.sampling_params for member in pair.members])
    llm.wait_for_completion(use_tqdm=False)
