"""The requests that every arm receives, and the types of their results."""

import argparse
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from agla_vllm.evaluation import EvalError
from agla_vllm.evaluation.dataset_io import (
    read_records,
    resolve_image_path,
    validate_images,
    wrap_parse_errors,
)

Question = tuple[Path, str]  # An image's path, and the text to send with it.


@dataclass(frozen=True)
class BenchmarkRequest:
    image_paths: tuple[Path, ...]
    text: str


@dataclass(frozen=True)
class BenchmarkConfig:
    """The options that are fixed when an engine starts."""

    model: str
    engine_args: dict[str, Any]
    agla_options: dict[str, Any]  # As in `additional_config`.


@dataclass(frozen=True)
class Job:
    requests: list[BenchmarkRequest]
    concurrency: int
    sampling_params: dict[str, Any]
    extra_args: dict[str, Any]
    cache_salt: str  # Unique to each job, so that it hits none of AGLA's earlier cache entries.


@dataclass
class RequestResult:
    """One request's tokens, and their arrival times in seconds since it was sent."""

    token_times: dict[int, list[float]] = field(default_factory=dict)  # By choice index.
    token_ids: list[int] = field(default_factory=list)  # Of the first choice.
    is_paired: bool = False

    def add_tokens(self, choice_index: int, token_ids: list[int], elapsed_s: float) -> None:
        self.token_times.setdefault(choice_index, []).extend([elapsed_s] * len(token_ids))
        if choice_index == 0:
            self.token_ids += token_ids


@dataclass(frozen=True)
class JobResult:
    elapsed_s: float
    request_results: list[RequestResult]
    client_cpu_s: float = 0.0  # The HTTP client's CPU time during `elapsed_s`.


class Runner(Protocol):
    """Runs jobs on an engine whose front end is the process `pid`."""

    pid: int

    def run(self, job: Job) -> JobResult: ...


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--images", type=Path, required=True, help="A directory of images.")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--questions", type=Path, help="JSON lines with the keys `image` and `text`, as in POPE."
    )
    source.add_argument("--prompt", help="One prompt for every image.")
    add_argument("--suffix", default="", help="Text to append to each question.")
    add_argument("--per-photo", type=int, help="The maximum number of questions per image.")
    add_argument(
        "--photos-per-request", type=int, default=1, help="Images per request. Default: 1."
    )
    add_argument(
        "--max-tokens", type=int, default=64, help="The maximum output length. Default: 64."
    )


def read_requests(args: argparse.Namespace) -> list[BenchmarkRequest]:
    """Return the requests that the workload arguments describe. Exits if a file is invalid."""
    try:
        questions = list(_iter_questions(args))
        validate_images(path for path, _ in questions)
    except (EvalError, OSError) as error:
        raise SystemExit(f"Cannot read the workload: {error}") from None
    if not questions and args.questions:
        raise SystemExit(f"--questions must have at least one record; {args.questions} has none.")
    if not questions:
        raise SystemExit(f"--images must contain at least one image; {args.images} has none.")
    if args.per_photo:
        questions = _limit_questions_per_image(questions, args.per_photo)
    # A request with several images takes the rest from the questions that follow its own.
    group_size = args.photos_per_request
    groups = (questions[i : i + group_size] for i in range(0, len(questions), group_size))
    return [
        BenchmarkRequest(tuple(path for path, _ in group), group[0][1] + args.suffix)
        for group in groups
    ]


def _iter_questions(args: argparse.Namespace) -> Iterator[Question]:
    if args.questions:
        for location, record in read_records(args.questions):
            with wrap_parse_errors(location):
                yield resolve_image_path(args.images, record["image"]), record["text"].strip()
    else:
        for path in sorted(args.images.iterdir()):
            if path.suffix.lower() in Image.registered_extensions() and path.name[0] != ".":
                yield path, args.prompt


def _limit_questions_per_image(questions: list[Question], limit: int) -> list[Question]:
    """Return at most `limit` questions per image."""
    total_counts, seen_counts = Counter(path for path, _ in questions), Counter[Path]()
    # Each image starts one question later, because POPE's first question is always a "yes".
    offsets = dict(zip(total_counts, itertools.count()))
    selected = []
    for path, text in questions:
        if (seen_counts[path] - offsets[path]) % total_counts[path] < limit:
            selected.append((path, text))
        seen_counts[path] += 1
    return selected
