"""The arguments and the entry point of `agla eval`."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agla_vllm.evaluation.arms import ARMS, DEFAULT_ARMS
from agla_vllm.evaluation.suites import SUITES


def _make_int_type(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:  # argparse prints this name: "invalid integer value".
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        return int(text)

    return integer


def _add_argument(
    parser: argparse.ArgumentParser, flag: str, help_text: str, **options: Any
) -> None:
    default_text = "" if options.get("default") is None else " Default: %(default)s"
    parser.add_argument(flag, help=help_text + default_text, **options)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add a subcommand for each suite."""
    positive_int, non_negative_int = _make_int_type(minimum=1), _make_int_type(minimum=0)
    subparsers = parser.add_subparsers(required=True, dest="benchmark")
    for name, suite in SUITES.items():
        subparser = subparsers.add_parser(name, aliases=[suite.title], help=f"Run {suite.title}.")
        subparser.set_defaults(benchmark=name)
        add = functools.partial(_add_argument, subparser)
        add("--base-url", "The server's URL, with or without /v1.", default="http://127.0.0.1:8000")
        add("--questions", suite.questions_help, type=Path, nargs="+", required=True)
        add("--images", "The image directory.", type=Path, required=True)
        add("--out", "The output directory. A run in it is resumed.", type=Path, required=True)
        add(
            "--arms",
            f"A comma-separated list from {', '.join(ARMS)}. Each accepts overrides, "
            "as in zoom:alpha=2.",
            default=DEFAULT_ARMS,
        )
        suite.add_arguments(subparser)
        add("--model", "The model's name. Default: the server's only model.")
        add(
            "--photos",
            "The number of images to sample.",
            type=positive_int,
            default=suite.default_num_images,
        )
        add("--prompt", "The prompt template.", default=suite.default_prompt)
        add(
            "--max-tokens",
            "The maximum number of tokens per answer.",
            type=positive_int,
            default=suite.default_max_tokens,
        )
        add("--seed", "The seed for sampling and for random views.", type=int, default=0)
        add("--concurrency", "The maximum requests in flight.", type=positive_int, default=32)
        add("--retries", "Retries after a transient failure.", type=non_negative_int, default=4)
        add("--timeout", "The timeout per attempt, in seconds.", type=positive_int, default=1800)
        add("--skip-failed", "Exclude the images of failed requests.", action="store_true")
        add("--examples", "Disagreements per arm in the report.", type=non_negative_int, default=50)
        add("--matcher", "The matcher for the report's views. Default: the server's.")


def evaluate(args: argparse.Namespace) -> None:
    """Run or resume a benchmark, then write its results and its report."""
    # These imports take seconds, which would slow down --help.
    from agla_vllm.evaluation import scoring
    from agla_vllm.evaluation.disagreements import ThumbnailRenderer, find_disagreements
    from agla_vllm.evaluation.report import Report
    from agla_vllm.evaluation.run import Run
    from agla_vllm.evaluation.store import DIFFERENCES_FILE, REPORT_FILE, RESULTS_FILE, open_store

    run = Run(args)
    arms, metrics = list(run.arms.values()), run.suite.reported_metrics
    with open_store(args.out) as store:
        run.collect_responses(store)
        texts = run.get_texts_to_score(store)
        scores = run.compute_scores(texts)
        results = {
            arm_name: {key: estimate.value for key, estimate in estimates.items()}
            for arm_name, estimates in scores.items()
        }
        store.write_json(RESULTS_FILE, results)

        coverage = run.format_coverage(store, texts)
        verdict = scoring.format_verdict(arms, scores, metrics[0], run.count_scored_images(texts))
        differences = scoring.compute_differences(arms, scores)
        store.write_json(
            DIFFERENCES_FILE, {"verdict": verdict, "coverage": coverage, "differences": differences}
        )
        report = Report(arms, scores, metrics)
        print(coverage, report.format_table(), verdict, sep="\n\n", flush=True)

        renderer = ThumbnailRenderer(run, store.settings.get("server") or {})
        disagreements = find_disagreements(run, store, texts, renderer)
        html = report.render_html(
            title=run.suite.title,
            settings=store.settings,
            verdict=verdict,
            coverage=coverage,
            disagreements=disagreements,
            view_error=renderer.view_error,
        )
        store.write_text(REPORT_FILE, html)
        print(f"\nWrote the report to {args.out / REPORT_FILE}. {renderer.view_error}".rstrip())
