"""One server under matcher faults, client disconnects, pauses, sleep and an abrupt shutdown."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import openai
import pytest

from benchmarks.tiny_models import make_test_image
from tests.support.server import FAULTY_VLLM_COMMAND, make_user_message, run_server, wait_until

FLAGS = """--agla-alpha 1 --agla-beta 0.1 --kv-cache-memory-bytes 16M --agla-timeout 16
--agla-image-memory-gb 0.00390625 --enable-log-requests"""  # 4 MiB.
EAGER = {"agla_pairing": "eager"}


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def shared_server(tiny_llava, tiny_siglip, log_path):
    options = {"program": FAULTY_VLLM_COMMAND, "environment": {"VLLM_SERVER_DEV_MODE": "1"}}
    with (
        log_path.open("w") as file,
        run_server(tiny_llava, tiny_siglip, *FLAGS.split(), log_file=file, **options) as server,
    ):
        yield server


@pytest.fixture
def server(shared_server, run_oracle):
    """After each test, asserts that the server has no leak and that its next response is exact."""
    yield shared_server
    assert not shared_server.get_leaked_resources()
    assert generate_tokens(shared_server, 0) == run_oracle(0, "w4").tokens
    assert shared_server.is_healthy()


@pytest.fixture
def executor():
    with ThreadPoolExecutor(48) as executor:
        yield executor


def generate_tokens(server, seed, xargs=None, max_tokens=12):
    response = server.chat(make_test_image(seed), "w4", xargs, max_tokens=max_tokens)
    return response.choices[0].token_ids


@contextmanager
def park_requests(server, executor, seeds, xargs=None):
    """Yield a future for each seed's request, which stays parked until this context exits."""
    with server.inject_matcher_fault("block"):
        futures = [executor.submit(generate_tokens, server, seed, xargs) for seed in seeds]
        wait_until(lambda: server.get_metric("agla_parked_requests") == len(futures))
        yield futures


def test_one_startup_log_line_states_the_matcher_the_options_and_the_memory(
    shared_server, log_path
):
    (line,) = re.findall("AGLA is on: .*", log_path.read_text())
    assert re.search(r"siglip\w* on cpu, with 0.00 GiB of weights.* 0.50 GiB .*beta=0.1", line)


@pytest.mark.parametrize(("fault", "cause"), [("raise", "RuntimeError"), ("oom", "OutOfMemory")])
def test_a_fault_fails_its_request_and_no_other_in_its_batch(
    server, executor, run_oracle, fault, cause
):
    with park_requests(server, executor, [1, 2, 3]) as futures:
        faulty_future = executor.submit(generate_tokens, server, 4, {"agla_query": fault})
        wait_until(lambda: server.get_metric("agla_parked_requests") == 4)
    with pytest.raises(openai.InternalServerError, match=cause):
        faulty_future.result()
    expected = [run_oracle(seed, "w4").tokens for seed in (1, 2, 3)]
    assert [future.result() for future in futures] == expected


def test_a_matcher_timeout_fails_its_request_and_not_the_next_one(server, executor, run_oracle):
    num_batches = server.get_metric("agla_matcher_batch_size_count")
    hung_future = executor.submit(generate_tokens, server, 1, {"agla_query": "hang"})
    wait_until(lambda: server.get_metric("agla_matcher_batch_size_count") > num_batches)
    assert generate_tokens(server, 2) == run_oracle(2, "w4").tokens
    with pytest.raises(
        openai.InternalServerError, match="agla-matcher task exceeded run_timeout_s=8"
    ):
        hung_future.result()
    wait_until(lambda: not server.get_metric("test_live_images"))


def test_a_fault_in_mid_stream_is_an_error_event_after_the_tokens_so_far(server, run_oracle):
    expected = run_oracle(10, "w4")
    assert expected.first_ambiguous_step
    tokens = []
    with pytest.raises(openai.APIError, match="AGLA view"):
        for chunk in server.chat(make_test_image(10), "w4", {"agla_query": "raise"}, stream=True):
            tokens += getattr(chunk.choices[0], "token_ids", None) or ()
    assert tokens == expected.tokens[: expected.first_ambiguous_step]


def test_health_fails_with_the_matcher_and_plain_requests_succeed(server):
    with server.inject_matcher_fault("fail"):
        with pytest.raises(openai.InternalServerError):
            generate_tokens(server, 1)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert len(generate_tokens(server, 1, {"agla": 0})) == 12
    wait_until(server.is_healthy)


def test_many_parked_requests_block_no_other_request(server, executor):
    with park_requests(server, executor, range(100, 140), EAGER | {"agla_beta": 1}) as futures:
        plain_tokens = generate_tokens(server, 1, {"agla": 0}, 2)
        assert generate_tokens(server, 1, {"agla_beta": 1}, 2) == plain_tokens
        names = "vllm:num_requests_waiting{", "vllm:num_requests_running"
        wait_until(lambda: server.get_metrics(*names) == [40, 0], timeout_s=3)
    assert all(future.result() for future in futures)


def test_time_to_first_token_includes_the_wait_for_a_view(server, executor):
    names = "vllm:time_to_first_token_seconds_sum", "agla_view_wait_seconds_sum"
    before = server.get_metrics(*names)
    with park_requests(server, executor, [1], EAGER) as (future,):
        time.sleep(1)
    future.result()
    after = server.get_metrics(*names)
    first_token_s, view_wait_s = (new - old for new, old in zip(after, before, strict=True))
    assert first_token_s > view_wait_s > 1


def test_images_above_the_memory_budget_are_rejected_until_it_has_capacity(server, executor):
    def send_square_image(size, xargs=EAGER):
        return server.chat(make_test_image(1, (size, size)), "w4", xargs, max_tokens=1)

    with pytest.raises(openai.BadRequestError, match=r"1\.4 MiB.* at most 1\.0 MiB a request"):
        send_square_image(600)
    with server.inject_matcher_fault("block"):
        futures = [executor.submit(send_square_image, 512) for _ in range(4)]
        wait_until(lambda: server.get_metric("agla_held_image_bytes") == 4 << 20)
        with pytest.raises(openai.APIStatusError, match="--agla-image-memory-gb") as exc_info:
            send_square_image(48)
        assert exc_info.value.status_code == 503
        assert send_square_image(600, {"agla": 0}).choices
    assert all(future.result().agla["paired"] for future in futures)


@pytest.mark.parametrize("xargs", [EAGER, {"agla": 0}])
def test_a_long_stream_counts_once_keeps_no_image_and_ends_on_disconnect(server, xargs):
    with server.chat(make_test_image(0), "w3", xargs, max_tokens=200, stream=True) as stream:
        next(stream)
        names = "test_live_images", "agla_held_image_bytes", "vllm:num_requests_running"
        assert server.get_metrics(*names) == [0, 0, 1]


@pytest.mark.parametrize("timeout_s", [0.001, 0.02, 1])
def test_a_disconnect_before_or_during_rendering_leaks_nothing(server, timeout_s):
    body = {
        "messages": [make_user_message("w4", make_test_image(200 + int(1000 * timeout_s)))],
        "n": 3,
    }
    with server.inject_matcher_fault("block"):
        with pytest.raises(httpx.TimeoutException):
            timeout = httpx.Timeout(9, read=timeout_s)
            server.http.post("/v1/chat/completions", json=body, timeout=timeout)
        wait_until(lambda: not server.get_metric("agla_parked"), timeout_s=5)


@pytest.mark.parametrize(
    ("stop_route", "resume_route"),
    [
        ("/pause?mode=wait", "/resume"),
        pytest.param("/pause?mode=keep", "/resume", marks=pytest.mark.slow),
        pytest.param("/sleep?level=1&mode=wait", "/wake_up", marks=pytest.mark.slow),
        ("/sleep?level=1&mode=keep", "/wake_up"),
        ("/reset_prefix_cache?reset_running_requests=true", "/reset_mm_cache"),
    ],
)
def test_a_pair_and_a_parked_request_stay_exact_across_a_pause_sleep_or_reset(
    server, executor, run_oracle, stop_route, resume_route
):
    num_tokens = server.get_metric("agla_paired_tokens_total")
    pair_future = executor.submit(generate_tokens, server, 5, EAGER, 100)
    wait_until(lambda: server.get_metric("agla_paired_tokens_total") > num_tokens)
    with park_requests(server, executor, [6]) as (future,):
        stop_future = executor.submit(server.http.post, stop_route)
        time.sleep(0.5)
    stop_future.result().raise_for_status()
    if stop_route.endswith("wait"):
        future.result(timeout=5)
    server.http.post(resume_route).raise_for_status()
    assert pair_future.result() == run_oracle(5, "w4", 100).tokens
    assert future.result() == run_oracle(6, "w4").tokens


def test_a_pause_that_aborts_ends_a_parked_request_without_its_view(server, executor):
    num_requests = server.get_metric("agla_requests_total")
    with park_requests(server, executor, [7], EAGER) as (future,):
        server.http.post("/pause?mode=abort").raise_for_status()
        assert not future.result(timeout=5)
    with pytest.raises(openai.APIStatusError, match="paused"):
        generate_tokens(server, 7)
    assert server.get_metric("agla_requests_total") == num_requests
    server.http.post("/resume").raise_for_status()


def test_sleep_empties_the_matchers_cache(server):
    def count_cache_hits():
        before = server.get_metric("agla_matcher_cache_hits_total")
        generate_tokens(server, 8, EAGER, 1)
        return server.get_metric("agla_matcher_cache_hits_total") - before

    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    for route in ("/sleep?level=1", "/wake_up"):
        server.http.post(route).raise_for_status()
    assert count_cache_hits() == 0


def test_no_prompt_query_or_pixel_reaches_the_log(server, log_path):
    for query in ("private", "private raise", "private " * 5000):
        with suppress(openai.APIError):
            xargs = {"agla_query": query}
            list(server.chat(make_test_image(1), "private", xargs, max_tokens=9, stream=True))
    text = log_path.read_text()
    assert "Received request" in text
    assert re.search("Cannot make the AGLA sibling.*RuntimeError: Injected fault for", text)
    assert not re.search(r"private|base64|tensor\(", text)


def test_a_shutdown_with_pairs_in_flight_and_a_hung_matcher_leaves_no_process(
    shared_server, executor
):
    """This test must run last, because it stops the server."""
    pair_future = executor.submit(generate_tokens, shared_server, 5, EAGER, 200)
    wait_until(lambda: shared_server.get_metric("vllm:num_requests_running"))
    with park_requests(shared_server, executor, [9], EAGER) as (future,):
        shared_server.process.terminate()
        assert shared_server.process.wait(60) == 0
    for request in (pair_future, future):
        request.exception(timeout=5)

    def has_process_group_exited():
        try:
            os.killpg(shared_server.process.pid, 0)
        except ProcessLookupError:
            return True

    wait_until(has_process_group_exited, timeout_s=20)
