"""Requests, failures and resumption, against a mock server."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest
from filelock import FileLock

from benchmarks.tiny_models import make_test_image
from tests.support.mock_api import ErrorResponse
from tests.support.server import wait_until

AGLA_DISABLED_MESSAGE = (
    "This request asks for AGLA with 'agla', but the server was started without --agla (offline, "
    'additional_config={"agla": {}}). Restart it with that option, or set agla: 0 to decode '
    "without AGLA"
)


def answer_correctly(prompt, body):
    return "Yes." if "cat" in prompt else "No."


def count_requests_by_prompt(api):
    return Counter(body["messages"][0]["content"][1]["text"] for body in api.request_bodies)


def test_arms_send_explicit_options_and_the_same_seed_per_question(api, run_eval):
    arms = "greedy,cut,agla,zoom,vcd,Zoom:agla_ratio=0.5:temperature=0.7,method=view-only"
    assert list(run_eval("--photos", "1", "--concurrency", "1", arms=arms)) == arms.split(",")
    first_bodies = api.request_bodies[:7]
    names = "method", "view", "alpha", "beta", "ratio"
    assert [
        (body["temperature"], *(body["vllm_xargs"].get(f"agla_{name}") for name in names))
        for body in first_bodies
    ] == [
        (0, None, None, None, None, None),
        (1, "agla", "centre", 0, 0.5, None),
        (1, "agla", "pixel", 2, 0.5, None),
        (0, "agla", "zoom", 1, 0.1, None),
        (1, "vcd", "noise", 1, 0.1, None),
        (0.7, "agla", "zoom", 1, 0.1, 0.5),
        (1, "view-only", "pixel", 2, 0, None),
    ]
    assert [body["vllm_xargs"]["agla"] for body in first_bodies] == [0] + [1] * 6
    assert len({body["seed"] for body in first_bodies}) == 1
    assert api.request_bodies[7]["seed"] != first_bodies[0]["seed"]
    query = first_bodies[2]["vllm_xargs"]["agla_query"]
    prompt = first_bodies[2]["messages"][0]["content"][1]
    assert prompt["text"] == f"{query} Please answer this question with one word."


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        ("greddy", "unknown arm 'greddy'"),
        ("zoom:beta=2", "agla_beta must be between 0 and 1"),
        ("zoom:colour=2", "Unknown AGLA option 'colour'"),
        ("zoom:temperature=hot", "temperature must be between 0 and 2, got hot"),
        ("greedy:alpha=1", "accepts only temperature, got alpha"),
        ("zoom:beta", "cannot parse the arm"),
        (" , ", "--arms is empty"),
    ],
)
def test_invalid_arm_is_rejected(arms, message, get_eval_error):
    assert message in get_eval_error(arms=arms)


def test_only_agla_arms_require_the_plugin(api, run_eval, get_eval_error):
    api.has_plugin = False
    message = get_eval_error("--concurrency", "1", arms="greedy,agla")
    assert "did not apply AGLA to the arm agla" in message
    assert len(api.request_bodies) == 2 and not Path("out/results.json").exists()
    assert run_eval(out="without_agla")["greedy"]["accuracy"] == 0.5


@pytest.mark.parametrize("extra_args", [[], ["--skip-failed"]])
def test_server_without_agla_flag_stops_the_run_at_once(extra_args, api, run_eval, get_eval_error):
    rejection = ErrorResponse(400, f"{AGLA_DISABLED_MESSAGE}.")
    api.get_response = lambda _, body: rejection if body["vllm_xargs"]["agla"] else "Yes"
    message = get_eval_error("--concurrency", "1", *extra_args, arms="greedy,agla")
    assert message.endswith(f"rejected the request: {AGLA_DISABLED_MESSAGE}")
    assert len(api.request_bodies) == 2 and not Path("out/results.json").exists()

    api.get_response, api.request_bodies = answer_correctly, []
    assert run_eval(arms="greedy,agla")["agla"]["accuracy"] == 1
    assert len(api.request_bodies) == 31  # The greedy answer was stored.


def test_error_that_names_a_longer_flag_fails_only_its_request(api, run_eval):
    rejection = ErrorResponse(400, "This server was started without --agla-matcher.")
    api.get_response = lambda prompt, _: rejection if "w3" in prompt else "Yes"
    assert run_eval("--skip-failed", arms="agla")["agla"]["accuracy"] == 0.5
    assert len(api.request_bodies) == 16


def test_transient_failure_is_retried(api, run_eval):
    api.get_response = lambda prompt, body: (
        ErrorResponse(503)
        if count_requests_by_prompt(api)[prompt] < 3
        else answer_correctly(prompt, body)
    )
    assert run_eval("--concurrency", "1")["greedy"]["accuracy"] == 1


@pytest.mark.parametrize(
    "failure",
    [
        ErrorResponse(500),
        ErrorResponse(400),
        {"message": {"content": ""}, "finish_reason": "abort"},
        {"message": {"content": None}, "finish_reason": "length"},
        {"message": {"content": ""}, "finish_reason": "length"},
        {},
    ],
)
def test_failed_request_is_not_scored_and_is_the_only_one_resent(
    failure, api, run_eval, get_eval_error
):
    api.get_response = lambda prompt, body: (
        failure if "dog w3" in prompt else answer_correctly(prompt, body)
    )
    assert "1 requests failed, so nothing is scored" in get_eval_error("--retries", "0")
    assert not Path("out/results.json").exists()
    assert run_eval("--skip-failed")["greedy"]["accuracy"] == 1
    assert "14 questions on 7 images. 1 more" in Path("out/differences.json").read_text()
    api.get_response, api.request_bodies = lambda *_: "Yes", []
    assert run_eval()["greedy"]["accuracy"] == 15 / 16
    assert len(api.request_bodies) == 1


def test_run_stops_at_the_consecutive_failure_limit(api, get_eval_error):
    api.get_response = lambda *_: ErrorResponse(400)
    message = get_eval_error("--concurrency", "1", arms="greedy,sampling,agla,cut,zoom")
    assert "50 consecutive requests failed" in message and "Mock failure" in message
    assert len(api.request_bodies) == 50


def test_skip_failed_exempts_rejected_requests_from_the_failure_limit(api, run_eval):
    api.get_response = lambda prompt, body: "Yes" if "w7" in prompt else ErrorResponse(400)
    assert run_eval("--skip-failed", arms="greedy,sampling,agla,cut")["cut"]["accuracy"] == 0.5


def test_prompt_without_question_placeholder_is_rejected(get_eval_error):
    assert "--prompt must contain {question}" in get_eval_error("--prompt", "Yes or no?")


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_interrupted_run_keeps_every_received_answer(signum, api, build_argv, run_eval):
    can_respond = threading.Event()
    api.get_response = lambda prompt, body: (
        ("w0" in prompt or can_respond.wait()) and answer_correctly(prompt, body)
    )
    agla_executable = Path(sys.executable).with_name("agla")
    with subprocess.Popen(
        [agla_executable, *build_argv("--concurrency", "3")],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # Even under nohup.
    ) as process:
        wait_until(lambda: len(api.request_bodies) == 5)
        process.send_signal(signum)
        next((line for line in process.stderr if b"Finishing" in line), None)
        can_respond.set()
        assert process.wait() != 0
    assert run_eval()["greedy"]["accuracy"] == 1
    # Only SIGKILL loses the requests in flight.
    assert len(api.request_bodies) == (19 if signum == signal.SIGKILL else 16)


@pytest.mark.parametrize(("num_removed_bytes", "num_resent"), [(1, 0), (9, 1)])
def test_truncated_last_line_loses_at_most_one_answer(num_removed_bytes, num_resent, api, run_eval):
    expected, answers_path = run_eval(), Path("out/answers.jsonl")
    answers_path.write_bytes(answers_path.read_bytes()[:-num_removed_bytes])
    assert run_eval() == expected and len(api.request_bodies) == 16 + num_resent
    assert len([json.loads(line) for line in answers_path.read_text().splitlines()]) == 16


@pytest.mark.parametrize(
    "change", ["seed", "max_tokens", "arms", "prompt", "model", "server", "label", "image"]
)
def test_resuming_with_different_settings_is_rejected(change, api, get_eval_error):
    api.metrics_text = 'agla_info{matcher="siglip"} 1\n'
    api.get_response = lambda prompt, body: ErrorResponse(400) if "w3" in prompt else "Yes"
    get_eval_error()
    extra_args = []
    if change == "model":
        api.model = "other"
    elif change == "server":
        api.metrics_text = 'agla_info{matcher="blip-vqa"} 1\n'
    elif change == "label":
        Path("pope.jsonl").write_text(Path("pope.jsonl").read_text().replace('"no"', '"yes"', 1))
    elif change == "image":
        make_test_image(9).save("images/0.png")
    else:
        extra_args = [
            f"--{change.replace('_', '-')}",
            {"arms": "cut", "prompt": "{question}"}.get(change, "5"),
        ]
    setting_name = "questions_and_photos" if change in ("label", "image") else change
    assert f"contains a run with different settings: {setting_name}" in get_eval_error(*extra_args)
    assert len(api.request_bodies) == 16


def test_format_1_run_is_rescored_without_a_server(run_eval, get_eval_error):
    shutil.copytree(Path(__file__).with_name("format_1"), ".", dirs_exist_ok=True)
    with socket.socket() as reserved_socket:  # Bound but not listening, so a request would fail.
        reserved_socket.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{reserved_socket.getsockname()[1]}"
        results = run_eval("--base-url", url, "--images", ".", arms="agla,greedy", out="run")
    assert (results["agla"]["accuracy"], results["greedy"]["accuracy"]) == (1, 0.5)
    Path("run/run.json").write_text('{"format": 2}')
    assert "is in format 2; upgrade" in get_eval_error("--images", ".", out="run")


def test_locked_or_unrelated_output_directory_is_rejected(get_eval_error):
    Path("out").mkdir()
    with FileLock("out/.lock"):
        assert "another run is writing" in get_eval_error()
    Path("out/results.json").write_text("unrelated")
    assert "contains results.json but no run.json" in get_eval_error()


def test_api_key_is_sent_only_to_its_server_and_is_not_stored(api, run_eval, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("OPENAI_ORG_ID", "for-openai")
    run_eval(out="first")
    assert not any("for-openai" in str(headers) for headers in api.request_headers)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    run_eval()
    assert {headers["authorization"] for headers in api.request_headers} == {
        "Bearer none",
        "Bearer secret",
    }
    assert not any("secret" in path.read_text() for path in Path("out").iterdir())
