"""Check exactness, throughput and memory on this machine's GPU, and write one report.

It downloads nothing. Without a GPU it runs at a small size on the CPU platform.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pynvml
import torch

from benchmarks.gpu_check.steps import Step, StepResult, run_step

HAS_GPU = torch.cuda.device_count() > 0
TIME_LIMIT_S = 470  # With this process's own start-up, 8 minutes.
TEST_TIME_FRACTION = 0.4  # Of the time limit, so that a test that hangs leaves time to measure.
PACKAGES = ("agla-vllm", "vllm", "torch", "triton", "transformers")
EXACTNESS_TEST = "tests/core/test_exactness.py::test_lazy_and_eager_tokens_equal_the_oracle"
HTTP_TEST = "tests/entrypoints/test_routes.py::test_one_request_equals_the_oracle"
MATCHER_TEST = "tests/matching/test_devices.py::test_default_device_gives_the_same_mask_as_the_cpu"


def build_stages(data_directory: Path, output_directory: Path) -> list[list[Step]]:
    """Return the steps, grouped into stages. On a GPU, a stage's steps run concurrently."""

    def make_test_step(name: str, description: str, node_id: str) -> Step:
        options = "-q", "-m", "", "-p", "no:cacheprovider", f"--basetemp={data_directory / name}"
        return Step(name, description, ("-m", "pytest", *options, node_id))

    def make_module_step(name: str, description: str, module: str, *args: object) -> Step:
        return Step(name, description, ("-m", f"benchmarks.{module}", *map(str, args)))

    features = "CUDA graphs, torch.compile and async scheduling, with no host sync"
    untimed_steps = [
        make_test_step(
            "exactness",
            f"Tokens equal the oracle's under {features if HAS_GPU else 'async scheduling'}",
            f"{EXACTNESS_TEST}[async]",
        ),
        make_test_step(
            "kernel", "The fusion kernel equals the formula", "tests/worker/test_fusion_kernel.py"
        ),
        make_test_step("matchers", "Each matcher's mask equals its CPU result", MATCHER_TEST),
        make_test_step("http", "One request over HTTP equals the oracle", HTTP_TEST),
        make_module_step("models", "Write random weights", "gpu_check.workloads", data_directory),
    ]
    if HAS_GPU:
        description = "The same with a KV cache that forces preemptions"
        untimed_steps.insert(
            1, make_test_step("preemption", description, f"{EXACTNESS_TEST}[tiny-kv]")
        )
    kernel_sizes = ("--pairs", 1, 256) if HAS_GPU else ("--pairs", 2, "--vocabularies", 1000)
    bandwidth_step = make_module_step(
        "bandwidth",
        "The fusion kernel's memory bandwidth",
        "kernel",
        *kernel_sizes,
        f"--report={output_directory / 'bandwidth.md'}",
    )
    serving_step = make_module_step(
        "serving",
        "Throughput, and the matcher's memory within its reservation",
        "gpu_check.serving",
        data_directory,
        output_directory / "serving.md",
    )
    return [untimed_steps, [bandwidth_step], [serving_step]]


def run_stages(
    stages: list[list[Step]], time_limit_s: float, output_directory: Path
) -> list[StepResult]:
    """Run every step, whether or not an earlier one failed."""
    deadline = time.monotonic() + time_limit_s

    def run_within_limit(step: Step) -> StepResult:
        timeout_s = deadline - time.monotonic()
        if step not in stages[-1]:
            timeout_s = min(timeout_s, TEST_TIME_FRACTION * time_limit_s)
        result = run_step(step, timeout_s, output_directory)
        print(f"{step.name}: {result.status} in {result.elapsed_s:.0f} s", flush=True)
        return result

    results: list[StepResult] = []
    for steps in stages:
        with ThreadPoolExecutor(len(steps) if HAS_GPU else 1) as executor:
            results += executor.map(run_within_limit, steps)
    return results


def describe_machine() -> str:
    num_cores = len(os.sched_getaffinity(0))
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    software = f"Python {platform.python_version()}, {versions}."
    if not HAS_GPU:
        return (
            f"**No GPU was found.** This ran at a small size on the CPU platform, on {num_cores} "
            f"cores, so it says nothing about CUDA.\n\n{software}"
        )
    driver = "unknown"
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
    gpu = torch.cuda.get_device_properties(0)
    return (
        f"{gpu.name} with {gpu.total_memory / 2**30:.0f} GiB, driver {driver}, CUDA "
        f"{torch.version.cuda}, {num_cores} CPU cores. Throughput is on random weights in the "
        f"shapes of LLaVA-1.5-7B and BLIP-ITM large.\n\n{software}"
    )


def write_report(results: list[StepResult], output_directory: Path) -> Path:
    table = ["| Step | Check | Result | Seconds |", "|---" * 4 + "|"]
    sections = []
    for result in results:
        step = result.step
        table.append(
            f"| {step.name} | {step.description} | {result.status} | {result.elapsed_s:.0f} |"
        )
        if (section_path := output_directory / f"{step.name}.md").exists():
            sections.append(section_path.read_text().strip())
            section_path.unlink()
        if result.status != "passed":
            log_tail = "\n".join(f"    {line}" for line in result.log_tail.splitlines())
            sections.append(f"## The end of {step.name}.log\n\n{log_tail}")
    report_path = output_directory / "report.md"
    parts = ["# agla-vllm GPU check", describe_machine(), "\n".join(table), *sections]
    report_path.write_text("\n\n".join(parts) + "\n")
    return report_path


def main() -> None:
    parser = argparse.ArgumentParser("make check-gpu", description=__doc__)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("gpu-check"),
        help="The directory for report.md and the logs. Default: %(default)s.",
    )
    parser.add_argument(
        "--time-limit",
        type=float,
        default=TIME_LIMIT_S,
        help="Seconds for all steps. Raise it for a slow GPU. Default: %(default)s.",
    )
    args = parser.parse_args()
    output_directory = args.out.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as data_directory:
        stages = build_stages(Path(data_directory), output_directory)
        results = run_stages(stages, args.time_limit, output_directory)
    report_path = write_report(results, output_directory)
    print(f"\n{report_path.read_text()}\nThe report and the logs are in {output_directory}.")
    sys.exit(any(result.status != "passed" for result in results))


if __name__ == "__main__":
    main()
