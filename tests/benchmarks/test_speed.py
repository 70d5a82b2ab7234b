"""The speed benchmark's workload and metrics. No test here asserts a time."""

import json
import subprocess
import sys

import pytest
from PIL import Image

from benchmarks import kernel
from benchmarks.speed.__main__ import parse_args
from benchmarks.speed.report import Run, summarize_runs
from benchmarks.speed.workload import RequestResult, read_requests
from benchmarks.tiny_models import make_test_image
from tests.support.server import get_user_environment


@pytest.fixture
def path_args(tmp_path):
    records = [{"image": f"{i}.png", "text": f"w{i} w{k}"} for i in range(4) for k in range(3)]
    for i in range(4):
        make_test_image(i).save(tmp_path / f"{i}.png")
    questions = tmp_path / "questions.jsonl"
    questions.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, records)))
    return ["--images", str(tmp_path), "--questions", str(questions), "--out", str(tmp_path)]


def test_per_image_limit_rotates_the_selected_question(path_args):
    requests = read_requests(parse_args(["model", *path_args, "--per-photo", "1", "--suffix", "?"]))
    assert [request.text for request in requests] == ["w0 w0?", "w1 w1?", "w2 w2?", "w3 w0?"]


def test_metrics_pool_the_repeats_and_report_their_range():
    def make_run(arm, elapsed_s, token_times, is_paired=False):
        results = [RequestResult({0: token_times}, [7] * len(token_times), is_paired)] * 2
        return Run("http", 8, arm, elapsed_s, results, {"host": elapsed_s}, 0.01 * elapsed_s, 0.5)

    runs = [make_run("plain", 1, [1]), make_run("default", 2, [1, 3], True)]
    runs += [make_run("default", 8, [5]), make_run("plain", 2, [1])]
    _, row = summarize_runs(runs)
    assert row["requests_per_second"] == {"all": 0.4, "min": 0.25, "max": 1}
    assert row["tokens_per_second"]["all"] == 0.6
    assert row["throughput_to"]["plain"] == {"all": 0.3, "min": 0.25, "max": 0.5}
    assert row["first_token_seconds"]["median"] == 3
    assert row["between_tokens_seconds"] == {"median": 2, "p99": 2}
    assert (row["share_paired"], row["same_answers_as"]["plain"]) == (0.5, 0.5)
    assert row["peak_mib"] == {"host": 8}
    assert (row["front_end_cpu_ms_per_request"], row["client_cpu_fraction"]) == (25, 0.1)


def test_torch_reference_matches_kernel():
    # compare_with_reference raises on a mismatch.
    assert min(kernel.compare_with_reference(num_pairs=2, vocab_size=300, num_repeats=1)) > 0


@pytest.mark.slow
def test_arms_agree_on_a_model_scaled_to_a_paired_fraction(path_args, tmp_path, tiny_siglip):
    options = """--layers 2 --width 256 --share-in-doubt 0.5 --interfaces offline --concurrency 4
    --requests 12 --repeats 1 --arms default eager transformers plain"""
    engine_args = json.dumps({"max_model_len": 1024, "kv_cache_memory_bytes": 64 << 20})
    command = [sys.executable, "-m", "benchmarks.llava_shaped", *path_args, *options.split()]
    command += ["--engine", engine_args, "--agla", json.dumps({"matcher": tiny_siglip})]
    subprocess.run(command, env=get_user_environment(), check=True)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [(row["arm"], row["share_paired"]) for row in rows] == [
        ("default", 0.5),
        ("eager", 1),
        ("transformers", 1),
        ("plain", 0),
    ]
    assert [rows[0]["same_answers_as"][arm] for arm in ("eager", "transformers")] == [1, 1]
    assert Image.open(tmp_path / "chart.png").width > 500
