"""ROPE's default setting: the model classifies five boxed objects in one answer."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agla_vllm.evaluation.dataset_io import read_records, resolve_image_path, wrap_parse_errors
from agla_vllm.evaluation.suites.base import (
    CLASSIFICATION_METRICS,
    Grade,
    Metric,
    Question,
    Suite,
    Totals,
    compute_f1,
    safe_divide,
)
from agla_vllm.evaluation.suites.rope_classes import CLASSES

NUM_OBJECTS = 5


def parse_answer(answer: str) -> list[str] | None:
    """Parse comma-separated `label: class` by position, as ROPE's scorer does.

    Returns None if the answer is malformed.
    """
    fields = [part.split(": ") for part in answer.lower().split(", ")]
    return [field[1] for field in fields[:NUM_OBJECTS]] if min(map(len, fields)) > 1 else None


class Rope(Suite):
    title = "ROPE"
    questions_help = "ROPE's *_data.json files, which are concatenated. --images is ROPE's root."
    default_max_tokens = 64
    default_prompt = (
        "Five objects in this image are marked by red boxes. Choose a class for each from this "
        "list: {classes}. Answer in exactly this form, with a name from the list in place of each "
        "word class, and add no brackets, full stop or other words: "
        "obj1: class, obj2: class, obj3: class, obj4: class, obj5: class"
    )
    reported_metrics = (*CLASSIFICATION_METRICS, Metric("malformed_share", "malformed"))

    def read_questions(self, path: Path) -> Iterator[Question]:
        for location, record in read_records(path):
            with wrap_parse_errors(location):
                # Some records name the original image. The copy with boxes is always a PNG.
                relative_path = Path(record["folder"].strip().lstrip("/")).with_suffix(".png")
                image_path = resolve_image_path(self.args.images, str(relative_path))
                split = relative_path.parts[0].lower()
                source = record["data_source"].strip().upper()
                if (split, source) not in CLASSES:
                    raise ValueError(f"ROPE has no split {split!r} with data_source {source!r}")
                ground_truth = [item["name"].strip().lower() for item in record["objects"]]
                if len(ground_truth) != NUM_OBJECTS:
                    raise ValueError(f"expected {NUM_OBJECTS} objects, got {len(ground_truth)}")
                text = self.args.prompt.replace("{classes}", CLASSES[split, source])
                yield Question(image_path, text, ground_truth)

    def build_prompt(self, question: Question) -> str:
        return question.text

    def grade_answer(self, question: Question, answer: str) -> Grade:
        num_correct = self.count_outcomes([(question, answer)])["correct"]
        return Grade(num_correct, f"{num_correct} of {NUM_OBJECTS} correct")

    def count_outcomes(self, answers: list[tuple[Question, str]]) -> Counter[str]:
        counts = Counter[str]()
        for question, answer in answers:
            predictions = parse_answer(answer)
            counts.update(questions=1, malformed=predictions is None)
            predictions = predictions or [""] * NUM_OBJECTS
            for actual, predicted in zip(question.ground_truth, predictions, strict=False):
                counts.update(["scored", f"actual/{actual}", f"predicted/{predicted}"])
                if predicted == actual:
                    counts.update(["correct", f"correct/{predicted}"])
        return counts

    def compute_metrics(self, totals: Totals) -> dict[str, Any]:
        """Weight precision and recall by class. Both exclude objects without a prediction."""
        classes = [key.removeprefix("correct/") for key in totals if key.startswith("correct/")]
        weighted_precision_sum = sum(
            safe_divide(totals[f"correct/{name}"], totals[f"predicted/{name}"])
            * totals[f"actual/{name}"]
            for name in classes
        )
        precision = safe_divide(weighted_precision_sum, totals["scored"])
        recall = safe_divide(totals["correct"], totals["scored"])
        return {
            "accuracy": safe_divide(totals["correct"], NUM_OBJECTS * totals["questions"]),
            "precision": precision,
            "recall": recall,
            "f1": compute_f1(precision, recall),
            "malformed_share": safe_divide(totals["malformed"], totals["questions"]),
        }
