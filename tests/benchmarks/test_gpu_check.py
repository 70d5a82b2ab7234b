"""`make check-gpu`. No test here asserts a time."""

import subprocess
import sys

import psutil
import pytest
import torch

from benchmarks.gpu_check.__main__ import run_stages, write_report
from benchmarks.gpu_check.steps import Step, run_step
from tests.support.server import get_user_environment, wait_until


def make_step(name, code):
    return Step(name, f"The step {name}", ("-c", code))


def test_the_check_continues_past_a_failing_step_and_reports_its_log(tmp_path):
    stages = [[make_step("first", "raise SystemExit('no driver')")], [make_step("second", "")]]
    report = write_report(run_stages(stages, 300, tmp_path), tmp_path).read_text()
    assert "| first | The step first | FAILED |" in report
    assert "| second | The step second | passed |" in report
    assert "first.log\n\n    no driver" in report


def test_a_step_that_times_out_is_killed_with_its_servers(tmp_path):
    code = """import subprocess
server = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(server.pid)
server.wait()"""
    result = run_step(make_step("hangs", code), 3, tmp_path)
    assert result.status == "TIMED OUT"
    pid = int(result.log_tail)
    wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie", 10)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run `make check-gpu` itself")
def test_without_a_gpu_the_check_runs_at_a_small_size_and_reports_it(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--time-limit=1700", "--out", tmp_path]
    environment = get_user_environment() | {"HF_HOME": str(tmp_path / "empty")}
    subprocess.run(command, env=environment, check=True)
    report = (tmp_path / "report.md").read_text()
    assert "No GPU was found" in report
    assert "vllm 0.36" in report
    assert report.count("| passed |") == 7
    for arm, paired in (("plain", "0%"), ("lazy", "14%"), ("eager", "100%")):
        assert f"| Short answers | 4 | {arm} | {paired} |" in report
