"""The interface that every benchmark suite implements."""

import argparse
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from agla_vllm.evaluation import EvalError
from agla_vllm.evaluation.dataset_io import build_chat_messages

# Each count's sum over images: a scalar, or an array with one sum per resample. 0 if absent.
Totals = Mapping[str, Any]


@dataclass(frozen=True)
class Question:
    """`text`, `ground_truth` and `group` are hashed into run.json: their values are a format."""

    image_path: Path
    text: str  # The matcher's query. The model receives it inside the suite's prompt.
    ground_truth: Any
    group: str = ""

    def __post_init__(self) -> None:
        if not self.text:
            raise ValueError("the question text is empty")


class Grade(NamedTuple):
    """The result for one answer. Two arms disagree on a question if their scores differ."""

    score: float
    explanation: str


class Metric(NamedTuple):
    key: str  # In results.json.
    label: str
    is_ratio: bool = True
    higher_is_better: bool = True


CLASSIFICATION_METRICS = (
    Metric("accuracy", "accuracy"),
    Metric("precision", "precision"),
    Metric("recall", "recall"),
    Metric("f1", "F1"),
)


class Judge(ABC):
    """Defines the requests to a second model that scores each answer."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.url: str = args.judge_url
        self.model: str | None = args.judge_model
        self.is_text_only: bool = args.judge_text_only

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser, *, required: bool) -> None:
        """Add the `--judge-*` flags. Unless `required`, `args.judge_url` may be None."""
        add = parser.add_argument
        add("--judge-url", required=required, help="The URL of the judge's OpenAI-compatible API.")
        add("--judge-model", help="The judge's model. Default: its server's only model.")
        add("--judge-text-only", action="store_true", help="Do not send images to the judge.")

    def build_messages(self, question: Question, answer: str) -> Any:
        """Return chat messages with one answer and no arm name, so order cannot bias the judge."""
        prompt = self.build_prompt(question, answer)
        if self.is_text_only:
            return [{"role": "user", "content": prompt}]
        return build_chat_messages([question.image_path], prompt)

    @abstractmethod
    def build_prompt(self, question: Question, answer: str) -> str: ...

    @abstractmethod
    def validate_judgement(self, judgement: str) -> None:
        """Raise ValueError if the suite cannot score `judgement`, which fails that request."""


class Suite(ABC):
    """A benchmark.

    Its metrics must be functions of counts summed over images, so that images can be resampled.
    """

    title: ClassVar[str]
    questions_help: ClassVar[str]
    default_max_tokens: ClassVar[int]
    default_prompt: ClassVar[str] = "{question}"
    default_num_images: ClassVar[int | None] = None  # None selects every image.
    reported_metrics: ClassVar[tuple[Metric, ...]]  # The verdict uses the first.

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        needs_placeholder = "{question}" in self.default_prompt
        if ("{question}" in args.prompt) != needs_placeholder:
            verb = "must" if needs_placeholder else "must not"
            raise EvalError(
                f"for {self.title}, --prompt {verb} contain {{question}}, got {args.prompt!r}"
            )

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        """Add the flags that only this suite has."""
        return

    def create_judge(self) -> Judge | None:
        """Return this run's judge, or None to score the answers directly.

        With a judge, `grade_answer` and `count_outcomes` receive judgements instead of answers.
        """
        return None

    @abstractmethod
    def read_questions(self, path: Path) -> Iterator[Question]:
        """Read one of the paths in `--questions`."""

    def finalize_questions(self, questions: list[Question]) -> list[Question]:
        """Validate or complete the sampled questions, where that is too slow to do for all."""
        return questions

    def build_prompt(self, question: Question) -> str:
        return str(self.args.prompt).replace("{question}", question.text)

    @abstractmethod
    def grade_answer(self, question: Question, answer: str) -> Grade:
        """Grade one answer, for the report's disagreements."""

    @abstractmethod
    def count_outcomes(self, answers: list[tuple[Question, str]]) -> Counter[str]:
        """Return the counts for the questions about one image."""

    @abstractmethod
    def compute_metrics(self, totals: Totals) -> dict[str, Any]:
        """Return each metric by its key."""


def safe_divide(numerator: Any, denominator: Any) -> Any:
    """Divide elementwise, with 0 / 0 = 0."""
    return numerator / np.where(denominator == 0, 1, denominator)


def compute_f1(precision: Any, recall: Any) -> Any:
    return safe_divide(2 * precision * recall, precision + recall)


def grade_exact_match(prediction: str, ground_truth: str) -> Grade:
    is_correct = prediction == ground_truth
    return Grade(is_correct, f"{'Correct' if is_correct else 'Incorrect'}: parsed as {prediction}")
