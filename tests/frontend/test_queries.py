"""How the query and the view behave in a conversation, on an offline engine."""

import pytest

from agla_vllm.matching import batching
from agla_vllm.matching.query import MAX_QUERY_CHARS
from benchmarks.tiny_models import make_test_image
from tests.support.engines import get_token_ids, make_params, make_prompt
from tests.support.prompts import LOW_BETA_OPTIONS, TEXT


def make_image_part(seed):
    return {"type": "image_pil", "image_pil": make_test_image(seed)}


def test_a_question_in_the_system_message_is_the_query(llm, get_expected_tokens):
    messages = [
        {"role": "system", "content": "w1 w2"},
        {"role": "user", "content": [make_image_part(2)]},
    ]
    (output,) = llm.chat(messages, make_params(10, **LOW_BETA_OPTIONS), use_tqdm=False)
    expected = get_expected_tokens("w1 w2 <image> w0", [make_test_image(2)], "w1 w2", 10)
    assert (get_token_ids(output), output.agla) == (expected, {"applied": True, "paired": True})


@pytest.mark.parametrize("source", ["message", "agla_query"])
def test_a_pasted_document_is_served_and_its_query_is_bounded(llm, rendered_queries, source):
    document = f"w1 {'x' * 40_000} w2"  # The tiny tokenizer reads the middle as one token.
    text, keys = (document, {}) if source == "message" else ("w3", {"agla_query": document})
    messages = [{"role": "user", "content": [make_image_part(2), {"type": "text", "text": text}]}]
    params = make_params(2, agla_pairing="eager", **keys)
    # Without truncation, vLLM rejects this many characters for so short a context.
    truncation = {"truncate_prompt_tokens": 100}
    (output,) = llm.chat(messages, params, use_tqdm=False, tokenization_kwargs=truncation)
    (query,) = rendered_queries
    assert output.outputs[0].finish_reason == "length"
    assert (query[:2], query[-2:], len(query) <= MAX_QUERY_CHARS) == ("w1", "w2", True)


@pytest.mark.parametrize(
    ("query", "view", "reason"),
    [
        ("图片里有勺子吗", "pixel", "query_unreadable"),
        ("图片里有勺子吗", "zoom", "query_unreadable"),
        ("", "pixel", "query_empty"),
    ],
)
def test_a_response_says_why_its_view_was_skipped(generate, oracle, query, view, reason):
    image = make_test_image(2)
    params = make_params(8, agla_query=query, agla_view=view, **LOW_BETA_OPTIONS)
    (output,) = generate(make_prompt(TEXT, image), params)
    assert output.agla == {"applied": True, "paired": False, "skipped": reason}
    assert get_token_ids(output) == oracle.decode_greedy(TEXT, [image], [image], 8, 1, 0.1).tokens


@pytest.mark.parametrize(
    ("keys", "second_query", "is_shared"),
    [
        ({"agla_view": "centre"}, "w2", True),
        ({"agla_method": "vcd"}, "w2", True),
        ({"agla_view": "random", "agla_ratio": 0.3}, "w2", True),
        ({"agla_view": "zoom"}, "w1", True),
        ({"agla_view": "zoom"}, "w2", False),
    ],
)
def test_a_later_turn_reuses_the_view_unless_its_query_changes_it(
    generate, encoded_images, request, keys, second_query, is_shared
):
    counts = []
    for text, query in ((TEXT, "w1"), (f"{TEXT} w4 w5", second_query)):
        prompt = make_prompt(text, make_test_image(35), cache_salt=request.node.name)
        generate(prompt, make_params(1, agla_query=query, agla_pairing="eager", **keys))
        counts.append(len(encoded_images))
    assert counts[1] - counts[0] == (0 if is_shared else 1)


def test_views_that_differ_in_seed_or_options_are_not_shared(generate, encoded_images):
    variants = [{"seed": 1}, {"seed": 2}, {"agla_ratio": 0.4}, {"agla_view_size": 32}, {}, {}]
    for variant in variants:
        keys = {"agla_view": "random", "agla_ratio": 0.3, "agla_pairing": "eager"} | variant
        generate(make_prompt(TEXT, make_test_image(36)), make_params(1, **keys))
    assert len(encoded_images) == 1 + 5


def test_the_plugin_never_hashes_an_images_pixels(generate, monkeypatch):
    monkeypatch.setattr(batching, "compute_digest", lambda _: 1 / 0)
    (output,) = generate(make_prompt(TEXT, make_test_image(37)), make_params(1, agla_beta=0))
    assert output.agla == {"applied": True, "paired": True}
