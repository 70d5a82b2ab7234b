"""When a request gets a sibling: on arrival, on demand or never."""

import numpy as np
import pytest
from scipy import stats

from agla_vllm.frontend import pairing_policy
from benchmarks.tiny_models import make_test_image
from tests.support.engines import (
    count_outcomes,
    get_token_ids,
    make_params,
    make_prompt,
)
from tests.support.prompts import LOW_BETA_OPTIONS, TEXT


def test_a_seed_gives_the_same_tokens_lazy_or_eager(generate):
    runs = [(seed, pairing) for pairing in ("lazy", "eager") for seed in range(5)]
    params = [
        make_params(12, 2, seed=s, top_p=0.95, agla_pairing=pairing, **LOW_BETA_OPTIONS)
        for s, pairing in runs
    ]
    results = [
        tuple(get_token_ids(o))
        for o in generate([make_prompt(TEXT, make_test_image(4))] * len(runs), params)
    ]
    assert results[:5] == results[5:]
    assert len(set(results)) > 1


def test_a_request_with_one_candidate_renders_no_view_unless_eager(generate, rendered_queries):
    params = [
        make_params(4, agla_beta=1, agla_pairing=pairing, agla_query=pairing)
        for pairing in ("auto", "eager")
    ]
    with count_outcomes() as outcome_counts:
        lazy, eager = generate([make_prompt(TEXT, make_test_image(2))] * 2, params)
    assert get_token_ids(lazy) == get_token_ids(eager)
    assert rendered_queries == ["eager"]
    assert outcome_counts == {"sure": 1, "paired": 1}


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        ({"min_tokens": 16}, "paired"),
        ({"ignore_eos": True}, "paired"),
        ({"min_tokens": 16, "agla_pairing": "lazy"}, "sure"),
        ({"prompt_logprobs": 1, "agla_pairing": "lazy"}, "paired"),
        ({"agla_alpha": 0, "agla_pairing": "eager"}, "sure"),
    ],
)
def test_pairing_is_eager_if_lazy_is_slower_or_inexact(generate, options, outcome):
    with count_outcomes() as outcome_counts:
        generate(make_prompt(TEXT, make_test_image(2)), make_params(16, agla_beta=1, **options))
    assert outcome_counts == {outcome: 1}


def test_auto_pairing_turns_eager_after_a_streak_of_paired_requests(generate, monkeypatch):
    monkeypatch.setattr(pairing_policy, "EAGER_STREAK_THRESHOLD", 2)
    monkeypatch.setattr(pairing_policy, "LAZY_PROBE_INTERVAL", 3)

    def is_paired(has_one_candidate, query="w1", salt="history"):
        params = make_params(
            16,
            allowed_token_ids=[9] if has_one_candidate else None,
            agla_query=query,
            **LOW_BETA_OPTIONS,
        )
        (output,) = generate(make_prompt(TEXT, make_test_image(2), cache_salt=salt), params)
        return output.agla["paired"]

    assert [is_paired(True, "w2"), is_paired(False), is_paired(False)] == [False, True, True]
    assert [is_paired(True, "w3"), is_paired(True, "w3", salt="another")] == [True, False]
    assert not is_paired(True, "w2")  # A query's history takes precedence over its salt's.
    assert [is_paired(True) for _ in range(4)] == [True, True, False, False]


@pytest.mark.parametrize("options", [{"agla_query": "?"}, {"agla_ratio": 0}])
def test_an_identity_view_needs_no_sibling_and_still_scales_the_logits(generate, oracle, options):
    expected = oracle.compute_first_distribution(
        TEXT, [make_test_image(4)], [make_test_image(4)], 1, 0.1, 2
    )
    (output,) = generate(
        make_prompt(TEXT, make_test_image(4)),
        make_params(1, 2, n=300, seed=0, **options, **LOW_BETA_OPTIONS),
    )
    counts = np.bincount([get_token_ids(output, i)[0] for i in range(300)], minlength=len(expected))
    is_candidate = expected.numpy() > 0
    assert stats.chisquare(counts[is_candidate], 300 * expected.numpy()[is_candidate]).pvalue > 0.01
    assert not output.agla["paired"]


def test_an_identity_view_with_logit_bias_shares_the_encoder_output(
    generate, oracle, encoded_images
):
    def add_bias(logits, _):
        logits[40:60] += 3

    expected = oracle.decode_greedy(
        TEXT, [make_test_image(32)], [make_test_image(32)], 12, 1, 0.1, adjust=add_bias
    )
    params = make_params(
        12, logit_bias=dict.fromkeys(range(40, 60), 3.0), agla_query="?", **LOW_BETA_OPTIONS
    )
    (output,) = generate(make_prompt(TEXT, make_test_image(32)), params)
    assert expected.num_changed_tokens
    assert (get_token_ids(output), len(encoded_images)) == (expected.tokens, 1)
