import json
from pathlib import Path

import pytest

from agla_vllm.cli import main
from benchmarks.tiny_models import make_test_image
from tests.support.mock_api import run_mock_api


@pytest.fixture
def api():
    with run_mock_api() as api:
        yield api


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Create eight images, and `pope.jsonl`, which labels each as having a cat and no dog."""
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    rows = []
    for i in range(8):
        make_test_image(i).save(f"images/{i}.png")
        rows += [
            {"image": f"{i}.png", "text": f"Is there a {name} w{i}?", "label": label}
            for name, label in (("cat", "yes"), ("dog", "no"))
        ]
    Path("pope.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path


@pytest.fixture
def build_argv(api):
    def build_argv(*extra_args, benchmark="pope", questions="pope.jsonl", arms="greedy", out="out"):
        argv = ["eval", benchmark, "--base-url", api.url, "--arms", arms, "--examples", "0"]
        return [*argv, "--questions", questions, "--images", "images", "--out", out, *extra_args]

    return build_argv


@pytest.fixture
def run_eval(build_argv):
    """A function that runs `agla eval` and returns the content of results.json."""

    def run_eval(*extra_args, out="out", **options):
        main(build_argv(*extra_args, out=out, **options))
        return json.loads(Path(out, "results.json").read_text())

    return run_eval


@pytest.fixture
def get_eval_error(build_argv, capsys):
    """A function that runs `agla eval`, expects exit code 1, and returns the error message."""

    def get_eval_error(*extra_args, **options):
        with pytest.raises(SystemExit, match="1"):
            main(build_argv(*extra_args, **options))
        return capsys.readouterr().err.splitlines()[-1]

    return get_eval_error
