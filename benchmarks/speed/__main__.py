"""Time plain vLLM, AGLA and a transformers loop on the same requests, with interleaved runs."""

import argparse
import itertools
import json
import os
import platform
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from agla_vllm.config import AglaConfig, OptionError
from benchmarks.speed.http_runner import start_server
from benchmarks.speed.process import measure_job, start_process
from benchmarks.speed.report import Run, draw_chart, format_table, summarize_runs
from benchmarks.speed.workload import (
    BenchmarkConfig,
    BenchmarkRequest,
    Job,
    Runner,
    add_workload_arguments,
    read_requests,
)


class Arm(NamedTuple):
    engine: str
    extra_args: dict[str, Any]  # Of each request.


ARMS = {
    "plain": Arm("vllm", {}),
    "off": Arm("agla", {"agla": 0}),
    "default": Arm("agla", {}),
    "eager": Arm("agla", {"agla_pairing": "eager"}),
    "transformers": Arm("transformers", {}),
}
INTERFACES = ["offline", "http"]
# Two engines and the transformers loop run on one GPU. Both engines get the same KV cache size.
GPU_MEMORY_UTILIZATION, KV_CACHE_MEMORY_FRACTION = 0.35, 0.17


def parse_json_object(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object, got {text!r}")
    return options


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add_argument = parser.add_argument
    add_argument("model", help="A Hugging Face model ID or a local directory.")
    add_workload_arguments(parser)
    add_argument(
        "--out",
        type=Path,
        required=True,
        help="The directory for results.json, chart.png and logs.",
    )
    add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS), help="Default: all.")
    add_argument(
        "--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES, help="Default: both."
    )
    add_argument("--concurrency", nargs="+", type=int, default=[1, 8, 64], help="Default: 1 8 64.")
    add_argument(
        "--requests",
        nargs="+",
        type=int,
        help="Requests per repeat, one value per --concurrency. Default: max(3 * concurrency, 12).",
    )
    add_argument(
        "--repeats", type=int, default=3, help="Each uses the workload's next requests. Default: 3."
    )
    add_argument(
        "--choices", type=int, default=1, help="`n`. Above 1, decoding is sampled, not greedy."
    )
    add_argument(
        "--engine", type=parse_json_object, default={}, help="vLLM's engine arguments, as JSON."
    )
    add_argument(
        "--agla",
        type=parse_json_object,
        default={},
        help="AGLA's options, as JSON. The default matcher is siglip.",
    )
    return parser


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    """Parse and validate the command line, and fill in the defaults that depend on the device."""
    parser = create_parser()
    args = parser.parse_args(argv)
    args.requests = args.requests or [max(3 * concurrency, 12) for concurrency in args.concurrency]
    if len(args.requests) != len(args.concurrency):
        parser.error(
            f"--requests needs one value per --concurrency ({len(args.concurrency)}), "
            f"got {len(args.requests)}"
        )
    for flag, value in {
        "--repeats": args.repeats,
        "--choices": args.choices,
        "--max-tokens": args.max_tokens,
        "--photos-per-request": args.photos_per_request,
        "--requests": min(args.requests),
        "--concurrency": min(args.concurrency),
    }.items():
        if value < 1:
            parser.error(f"{flag} must be at least 1, got {value}")
    args.agla = {"matcher": "siglip"} | args.agla
    try:
        AglaConfig.parse(args.agla)
    except OptionError as error:
        parser.error(str(error).replace("--agla-", "in --agla, "))
    if torch.cuda.device_count():
        total_bytes = torch.cuda.get_device_properties(0).total_memory
        memory_args = {
            "gpu_memory_utilization": GPU_MEMORY_UTILIZATION,
            "kv_cache_memory_bytes": int(KV_CACHE_MEMORY_FRACTION * total_bytes),
        }
        args.engine = memory_args | args.engine
    return args


def start_runner(
    engine: str, interface: str, config: BenchmarkConfig, log_file: IO[str]
) -> AbstractContextManager[Runner]:
    if engine == "transformers":
        return start_process("hf_runner:HFRunner", (config,), log_file)
    if interface == "http":
        return start_server(config, engine == "agla", log_file)
    return start_process("offline_runner:OfflineRunner", (config, engine == "agla"), log_file)


def measure_interface(
    args: argparse.Namespace, requests: list[BenchmarkRequest], interface: str
) -> Iterator[Run]:
    """Start the engines that the arms need, and yield each run as it finishes."""
    config = BenchmarkConfig(args.model, args.engine, args.agla)
    with ExitStack() as stack:
        runners = {}
        for engine in dict.fromkeys(ARMS[arm].engine for arm in args.arms):
            log_file = stack.enter_context((args.out / f"{interface}-{engine}.log").open("a"))
            runners[engine] = stack.enter_context(start_runner(engine, interface, config, log_file))
            warm_up_runner(runners[engine], requests, args, has_agla=engine != "vllm")
        yield from run_interleaved_arms(runners, requests, args, interface)


def _get_sampling_params(args: argparse.Namespace) -> dict[str, int]:
    return {"max_tokens": args.max_tokens, "n": args.choices, "temperature": int(args.choices > 1)}


def warm_up_runner(
    runner: Runner, requests: list[BenchmarkRequest], args: argparse.Namespace, has_agla: bool
) -> None:
    # A GPU selects and loads kernels for each new batch size.
    concurrency = max(args.concurrency) if torch.cuda.device_count() else 2
    params = _get_sampling_params(args) | {"max_tokens": 2}
    extra_args = ARMS["eager" if has_agla else "plain"].extra_args
    runner.run(Job(requests[-concurrency:], concurrency, params, extra_args, "warm-up"))


def run_interleaved_arms(
    runners: dict[str, Runner],
    requests: list[BenchmarkRequest],
    args: argparse.Namespace,
    interface: str,
) -> Iterator[Run]:
    """For each concurrency and repeat, run every arm on the same requests."""
    arms, params = list(dict.fromkeys(args.arms)), _get_sampling_params(args)
    for concurrency, num_requests in zip(args.concurrency, args.requests, strict=True):
        request_cycle = itertools.cycle(requests)
        for _ in range(args.repeats):
            job_requests = list(itertools.islice(request_cycle, min(num_requests, len(requests))))
            for arm in arms:
                engine, extra_args = ARMS[arm]
                job = Job(job_requests, concurrency, params, extra_args, uuid.uuid4().hex)
                yield measure_job(runners[engine], job, interface, arm)
            arms.reverse()  # So that a drift in the machine's speed biases no arm.


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    requests = read_requests(args)
    for num_requests, concurrency in zip(args.requests, args.concurrency, strict=True):
        if min(len(requests), num_requests) < concurrency:
            raise SystemExit(
                f"--concurrency ({concurrency}) must be at most --requests ({num_requests}) and "
                f"the number of requests in the workload ({len(requests)})."
            )
    args.out.mkdir(parents=True, exist_ok=True)
    cpu_description = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    metadata = {
        "arguments": vars(args),
        "device": torch.cuda.get_device_name() if torch.cuda.device_count() else cpu_description,
        "versions": {
            name: version(name) for name in ("agla-vllm", "vllm", "torch", "transformers")
        },
    }
    runs = []
    for interface in dict.fromkeys(args.interfaces):
        for run in measure_interface(args, requests, interface):
            print(
                f"{interface}, concurrency {run.concurrency}, {run.arm}: {run.elapsed_s:.1f} s",
                flush=True,
            )
            runs.append(run)
            results = json.dumps(metadata | {"rows": summarize_runs(runs)}, indent=2, default=str)
            (args.out / "results.json").write_text(results)
    rows = summarize_runs(runs)
    draw_chart(rows, f"{args.model} on {metadata['device']}", args.out / "chart.png")
    print(format_table(rows))


if __name__ == "__main__":
    main()
