"""Every route that generates, on one server with the tiny models."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import pytest
import torch
from PIL import Image

from benchmarks.tiny_models import JSON_TOKENS, VOCABULARY, make_test_image
from tests.support.server import (
    FAULTY_VLLM_COMMAND,
    make_user_message,
    run_server,
    to_data_url,
    wait_until,
)

PAIRED, UNPAIRED, PLAIN = ({"applied": a, "paired": p} for a, p in [(1, 1), (1, 0), (0, 0)])
FLAGS = """--agla-alpha 1 --agla-beta 0.1 --kv-cache-memory-bytes 16M --shutdown-timeout 60
--enable-scale-out --reasoning-parser deepseek_r1 --enable-auto-tool-choice
--tool-call-parser pythonic --enable-prompt-tokens-details"""
THINK, STOP_THINKING = map(VOCABULARY.index, ("<think>", "</think>"))


@pytest.fixture(scope="module")
def server(tiny_llava, tiny_siglip):
    nan_check_env = {"VLLM_RAISE_ON_LOGIT_NANS": "1", "VLLM_COMPUTE_NANS_IN_LOGITS": "1"}
    options = {"program": FAULTY_VLLM_COMMAND, "environment": nan_check_env}
    with run_server(tiny_llava, tiny_siglip, *FLAGS.split(), **options) as server:
        yield server


def decode_tokens(result):
    return [VOCABULARY[token] for token in result.tokens]


def call_chat_api(server, xargs, stream):
    """Return the text and the field `agla` for image 0 and "w2". So do the next two functions."""
    response = server.chat(make_test_image(0), "w2", xargs, max_tokens=12, stream=stream)
    if not stream:
        return response.choices[0].message.reasoning, response.agla
    chunks = list(response)
    deltas = (getattr(chunk.choices[0].delta, "reasoning", "") for chunk in chunks)
    return "".join(deltas), chunks[-1].agla


def call_responses_api(server, xargs, stream):
    image = {"type": "input_image", "image_url": to_data_url(make_test_image(0)), "detail": "auto"}
    response = server.client.responses.create(
        model=server.model,
        input=[{"role": "user", "content": [image, {"type": "input_text", "text": "w2"}]}],
        max_output_tokens=12,
        temperature=0,
        stream=stream,
        extra_body={"vllm_xargs": xargs},
    )
    last_event = list(response)[-1] if stream else response
    if stream and last_event.type == "error":
        raise openai.OpenAIError(last_event.message)
    return (last_event.response if stream else last_event).output[0].content[
        0
    ].text, last_event.agla


def call_messages_api(server, xargs, stream):
    source = {
        "type": "base64",
        "media_type": "image/png",
        "data": to_data_url(make_test_image(0)).split(",")[1],
    }
    content = [{"type": "image", "source": source}, {"type": "text", "text": "w2"}]
    response = anthropic.Anthropic(
        base_url=server.url, api_key="none", max_retries=0
    ).messages.create(
        model=server.model,
        messages=[{"role": "user", "content": content}],
        max_tokens=12,
        stream=stream,
        extra_body={"vllm_xargs": xargs, "temperature": 0},
    )
    if not stream:
        return response.content[0].thinking, response.agla
    events = list(response)
    deltas = (getattr(getattr(event, "delta", None), "thinking", "") for event in events)
    return "".join(deltas), events[-1].agla


def test_one_request_equals_the_oracle(server, run_oracle):
    response = server.chat(make_test_image(0), "w2", max_tokens=12)
    assert (response.choices[0].token_ids, response.agla) == (run_oracle(0, "w2").tokens, PAIRED)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("call_api", [call_chat_api, call_responses_api, call_messages_api])
class TestEachApi:
    def test_the_response_is_exact_and_reports_paired(self, server, run_oracle, call_api, stream):
        text, response_info = call_api(server, {}, stream)
        assert (text.split(), response_info) == (decode_tokens(run_oracle(0, "w2")), PAIRED)

    def test_unpaired_and_plain_responses_report_their_state(self, server, call_api, stream):
        unpaired, plain = (
            call_api(server, keys, stream) for keys in ({"agla_beta": 1}, {"agla": 0})
        )
        assert (unpaired, plain) == ((plain[0], UNPAIRED), (unpaired[0], PLAIN))

    @pytest.mark.parametrize(
        ("xargs", "status_code", "cause"),
        [({"agla_beta": 2}, 400, "agla_beta must be"), ({"agla_query": "raise"}, 500, "AGLA view")],
    )
    def test_an_error_names_its_cause(self, server, call_api, stream, xargs, status_code, cause):
        with pytest.raises((openai.OpenAIError, anthropic.APIError), match=cause) as exc_info:
            call_api(server, xargs, stream)
        assert stream or exc_info.value.status_code == status_code


def test_a_batch_of_chats_and_sagemakers_route_are_exact(server, run_oracle):
    body = {"model": server.model, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
    chats = [[make_user_message("w1", make_test_image(seed))] for seed in range(2)]
    batch = server.http.post("/v1/chat/completions/batch", json=body | {"messages": chats}).json()
    single = server.http.post("/invocations", json=body | {"messages": chats[1]}).json()
    actual = [choice["token_ids"] for choice in batch["choices"] + single["choices"]]
    assert actual == [run_oracle(seed, "w1").tokens for seed in (0, 1, 1)]
    assert batch["agla"] == single["agla"] == PAIRED


def test_the_generate_route_accepts_an_image_and_rejects_rendered_features(server, run_oracle):
    params = {"sampling_params": {"max_tokens": 12, "temperature": 0}}
    parts = [{"type": "image_url", "url": to_data_url(make_test_image(1))}]
    ids = list(map(VOCABULARY.index, ["<image>", "w1", "w0"]))
    body = {"token_ids": ids, "content_parts": parts, **params}
    body["sampling_params"]["extra_args"] = {"agla_query": "w1"}
    response = server.http.post("/inference/v1/generate", json=body).json()
    assert (response["choices"][0]["token_ids"], response["agla"]) == (
        run_oracle(1, "w1").tokens,
        PAIRED,
    )

    chat = {
        "model": server.model,
        "messages": [make_user_message("w1", make_test_image(1))],
        "max_tokens": 2,
    }
    rendered = server.http.post("/v1/chat/completions/render", json=chat).json()
    rejection = server.http.post("/inference/v1/generate", json=rendered)
    assert (rejection.status_code, "pre-rendered features" in rejection.text) == (400, True)
    response = server.http.post("/inference/v1/generate", json=rendered, headers={"X-AGLA": "0"})
    assert response.json()["agla"] == PLAIN


def test_text_reports_not_applied_and_other_routes_have_no_agla_field(server):
    assert server.client.completions.create(model=server.model, prompt="w1").agla == PLAIN
    assert "agla" not in server.http.post("/tokenize", json={"prompt": "w1"}).json()


def test_decisions_on_an_image_are_rejected_unless_agla_is_off(server):
    question = {"type": "choice", "instructions": "w1", "criteria": {"w2": "w2", "w3": "w3"}}
    body = {
        "state": "w1",
        "questions": {"q": question},
        "images": [to_data_url(make_test_image(0))],
    }
    rejection = server.http.post("/v1/systemone", json=body)
    assert (rejection.status_code, "X-AGLA: 0" in rejection.text) == (400, True)
    response = server.http.post("/v1/systemone", json=body, headers={"X-AGLA": "0"})
    assert response.json()["agla"] == PLAIN


def test_beam_search_is_rejected_unless_agla_is_off(server):
    beam_options = {"body": {"use_beam_search": True}, "n": 2, "max_tokens": 2}
    with pytest.raises(openai.BadRequestError, match="beam search"):
        server.chat(make_test_image(0), "w1", **beam_options)
    assert server.chat(make_test_image(0), "w1", {"agla": 0}, **beam_options).agla == PLAIN


def test_the_plausibility_mask_applies_after_a_tool_schema(server, run_oracle):
    digits = {"type": "array", "items": {"enum": [1, 2, 3, 4, 5, 6]}, "minItems": 8, "maxItems": 8}
    schema = {"type": "object", "properties": {"x": digits}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    start, comma, end, *numbers = map(VOCABULARY.index, JSON_TOKENS)
    allowed_ids_by_step = [[STOP_THINKING], [start], *[numbers, [comma]] * 7, numbers, [end]]

    def apply_schema_mask(logits, tokens):
        logits[
            [i for i in range(len(logits)) if i not in allowed_ids_by_step[len(tokens)]]
        ] = -torch.inf

    expected = json.loads(
        "".join(
            decode_tokens(
                run_oracle(3, "<think>", len(allowed_ids_by_step), adjust=apply_schema_mask)
            )[1:]
        )
    )
    body = {"thinking_token_budget": 0}
    response = server.chat(make_test_image(3), "<think>", body=body, tools=[tool], tool_choice=tool)
    (call,) = response.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("f", expected)


def test_reasoning_ends_on_its_budget_and_both_parts_are_exact(server, run_oracle):
    def force_end_of_reasoning(logits, tokens):
        if len(tokens) == 4:
            logits[STOP_THINKING] = 500

    expected = decode_tokens(run_oracle(2, "w1 <think>", adjust=force_end_of_reasoning))
    response = server.chat(
        make_test_image(2), "w1 <think>", body={"thinking_token_budget": 5}, max_tokens=12
    )
    parts = response.choices[0].message
    assert (parts.reasoning.split(), parts.content.split()) == (expected[:4], expected[5:])


def test_rotated_and_transparent_images_give_the_tokens_of_their_pixels(server, run_oracle):
    exif = Image.Exif()
    exif[Image.ExifTags.Base.Orientation] = 6
    rotated, transparent = make_test_image(1).rotate(90), make_test_image(1).convert("RGBA")
    rotated.info["exif"] = exif.tobytes()
    for image in (rotated, transparent):
        response = server.chat(image, "w1", max_tokens=12)
        assert response.choices[0].token_ids == run_oracle(1, "w1").tokens


def test_a_request_id_in_the_sibling_format_is_an_ordinary_id(server, run_oracle):
    response = server.chat(
        make_test_image(0), "w2", body={"request_id": "x/sibling-0"}, max_tokens=12
    )
    assert response.choices[0].token_ids == run_oracle(0, "w2").tokens


@pytest.mark.parametrize("xargs", [{"agla_beta": 1.5}, {"agla_bet": 1}, {"agla_metadata": [2, 0]}])
def test_an_invalid_key_gets_a_400_that_names_it_and_corrupts_no_cache(server, xargs):
    (key,) = xargs
    image = make_test_image(len(key) + 100)
    with pytest.raises(openai.BadRequestError, match=key):
        server.chat(image, "w1", xargs)
    assert server.chat(image, "w1", max_tokens=1).choices[0].finish_reason == "length"


def test_concurrent_responses_are_exact_and_each_metric_counts_them(server, run_oracle):
    results = [run_oracle(seed, "w1") for seed in range(40, 48)]
    expected = {
        'agla_requests_total{outcome="paired"}': 8,
        "agla_paired_tokens_total": sum(12 - result.first_ambiguous_step for result in results),
        "agla_changed_tokens_total": sum(result.num_changed_tokens for result in results),
        "agla_view_wait_seconds_count": 8,
        "agla_matcher_batch_size_sum": 8,
        "agla_matcher_cache_queries_total": 8,
        "agla_matcher_cache_hits_total": 0,
        "vllm:generation_tokens_total": 8 * 12,
        "vllm:prompt_tokens_total": 8 * 38,
        "vllm:prefix_cache_queries_total": 8 * 38,
        "vllm:mm_cache_queries_total": 8,
        "vllm:request_success_total": 8,
        "vllm:time_to_first_token_seconds_count": 8,
        "vllm:num_preemptions_total": 0,
        "vllm:corrupted_requests_total": 0,
    }
    assert not server.get_leaked_resources()
    before = server.get_metrics(*expected)
    with ThreadPoolExecutor(8) as executor:
        images = map(make_test_image, range(40, 48))
        responses = list(
            executor.map(lambda image: server.chat(image, "w1", max_tokens=12), images)
        )
    assert [r.choices[0].token_ids for r in responses] == [result.tokens for result in results]
    usage = (r.usage for r in responses)
    counts = {
        (u.prompt_tokens, u.completion_tokens, u.prompt_tokens_details.cached_tokens) for u in usage
    }
    assert counts == {(38, 12, 0)}
    assert not server.get_leaked_resources()
    samples = zip(expected, server.get_metrics(*expected), before, strict=True)
    assert {name: new - old for name, new, old in samples} == expected


def test_the_matcher_cache_is_isolated_by_cache_salt(server):
    def count_cache_hits(salt):
        before = server.get_metric("agla_matcher_cache_hits_total")
        server.chat(
            make_test_image(50), "w1", {"agla_pairing": "eager"}, {"cache_salt": salt}, max_tokens=1
        )
        return server.get_metric("agla_matcher_cache_hits_total") - before

    assert [count_cache_hits("a"), count_cache_hits("a"), count_cache_hits("b")] == [0, 1, 0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("has_image", "xargs", "expected"),
    [(True, {}, "1"), (True, {"agla": 0}, "0"), (False, {}, "0")],
)
def test_a_header_says_whether_agla_applied(server, stream, has_image, xargs, expected):
    images = [make_test_image(0)] * has_image
    parts = [{"type": "input_image", "image_url": to_data_url(i), "detail": "auto"} for i in images]
    bodies = {
        "/v1/chat/completions": {"messages": [make_user_message("w2", *images)], "max_tokens": 1},
        "/v1/responses": {
            "input": [{"role": "user", "content": [*parts, {"type": "input_text", "text": "w2"}]}],
            "max_output_tokens": 1,
        },
    }
    for route, body in bodies.items():
        response = server.http.post(route, json=body | {"stream": stream, "vllm_xargs": xargs})
        assert response.headers["X-AGLA-Applied"] == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("body", [{"agla": 0}, {"agla_view": "zoom"}])
def test_a_key_at_the_top_level_is_a_400_that_names_vllm_xargs(server, body, stream):
    with pytest.raises(openai.BadRequestError, match=f"{next(iter(body))}.* vllm_xargs"):
        server.chat(make_test_image(0), "w2", body=body, stream=stream)


def test_new_images_that_are_sent_streamed_and_not_at_once_never_miss_the_cache(server):
    def get_token_ids(seed, stream):
        xargs = {"agla": seed % 2}
        response = server.chat(make_test_image(seed), "w1", xargs, max_tokens=2, stream=stream)
        chunks = list(response) if stream else [response]
        return [t for chunk in chunks for t in getattr(chunk.choices[0], "token_ids", None) or ()]

    with ThreadPoolExecutor(80) as executor:
        seeds = [seed for seed in range(300, 340) for _ in range(2)]
        results = list(executor.map(get_token_ids, seeds, [True, False] * 40))
    assert results[::2] == results[1::2]
    assert {len(token_ids) for token_ids in results} == {2}
    assert not server.get_leaked_resources()


def test_the_dashboard_queries_only_served_metrics_and_every_agla_metric(server):
    dashboard = json.loads((Path(__file__).parents[2] / "docs/grafana.json").read_text())
    queries = " ".join(t["expr"] for panel in dashboard["panels"] for t in panel["targets"])
    queried = set(re.findall(r"(?:agla_|vllm:)\w+", queries))
    metrics_text = server.http.get("/metrics").text
    assert queried <= set(re.findall(r"^[\w:]+", metrics_text, re.MULTILINE))
    agla_metrics = re.findall(r"# TYPE (agla_\w+?)(?<!_created) ", metrics_text)
    assert len(agla_metrics) == 11
    assert [name for name in agla_metrics if name not in queries] == ["agla_info"]


def test_a_drain_at_shutdown_finishes_a_parked_request(server, run_oracle):
    """This test must run last, because it stops the server."""
    with ThreadPoolExecutor(1) as executor, server.inject_matcher_fault("block"):
        future = executor.submit(server.chat, make_test_image(21), "w4", max_tokens=12)
        wait_until(lambda: server.get_metric("agla_parked_requests"))
        server.process.terminate()
        with pytest.raises(TimeoutError):
            future.result(timeout=2)
        (server.fault_directory / "block").unlink()
        assert future.result().choices[0].token_ids == run_oracle(21, "w4").tokens
    assert server.process.wait(60) == 0
