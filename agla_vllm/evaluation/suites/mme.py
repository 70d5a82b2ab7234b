"""MME: two yes-or-no questions per image, grouped by subtask."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agla_vllm.evaluation import EvalError
from agla_vllm.evaluation.dataset_io import (
    parse_yes_no_label,
    read_lines,
    read_records,
    resolve_image_path,
    wrap_parse_errors,
)
from agla_vllm.evaluation.suites.base import (
    Grade,
    Metric,
    Question,
    Suite,
    Totals,
    grade_exact_match,
    safe_divide,
)

QUESTIONS_DIRECTORY = "questions_answers_yn"
IMAGE_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPG", ".PNG", ".JPEG")


def parse_answer(answer: str) -> str:
    """Classify an answer by its first four characters, as MME's scorer does."""
    return next((word for word in ("yes", "no") if word in answer[:4].lower()), "neither")


class Mme(Suite):
    title = "MME"
    questions_help = "MME's root directory, subtask directories, or JSON Lines in POPE's format."
    default_max_tokens = 8
    reported_metrics = (
        Metric("score", "score", is_ratio=False),
        Metric("accuracy", "accuracy"),
        Metric("accuracy_plus", "accuracy+"),
    )

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self._subtasks: list[str] = []

    def read_questions(self, path: Path) -> Iterator[Question]:
        if path.is_dir():
            for tsv_path in sorted(path.rglob("[!.]*.[tT][xX][tT]")):
                if not tsv_path.stem.lower().startswith("readme"):
                    yield from self._read_tsv(tsv_path)
        elif path.suffix.lower() == ".txt":
            yield from self._read_tsv(path)
        else:
            for location, record in read_records(path):
                with wrap_parse_errors(location):
                    image_path = resolve_image_path(self.args.images, record["image"])
                    subtask = record.get("setting") or record["image"].split("/")[0]
                    yield _make_question(subtask, image_path, record["text"], record["label"])

    def _read_tsv(self, path: Path) -> Iterator[Question]:
        """Read one image's questions, or a subtask's in the scorer's format, which names images."""
        directory = path.absolute().parent
        if directory.name.lower() == QUESTIONS_DIRECTORY:
            directory = directory.parent
        for location, line in read_lines(path):
            with wrap_parse_errors(location):
                match line.split("\t"):
                    case [text, label]:
                        subtask = directory.name
                        image_names = [path.stem + suffix for suffix in IMAGE_SUFFIXES]
                    case [image_name, text, label, *_]:
                        subtask, image_names = path.stem, [image_name]
                    case _:
                        raise ValueError("expected a tab between the question and its label")
                candidate_paths = [
                    resolve_image_path(self.args.images, f"{subdirectory}/{name}")
                    for subdirectory in (subtask, f"{subtask}/images", ".")
                    for name in image_names
                ]
                image_path = next(filter(Path.is_file, candidate_paths), candidate_paths[0])
                yield _make_question(subtask, image_path, text, label)

    def finalize_questions(self, questions: list[Question]) -> list[Question]:
        """Check that each image has two questions, and record the sampled subtasks."""
        question_counts = Counter((question.group, question.image_path) for question in questions)
        for (subtask, image_path), count in question_counts.items():
            if count != 2:
                raise EvalError(
                    f"MME requires 2 questions per image, but {subtask} has {count} on {image_path}"
                )
        self._subtasks = list(dict.fromkeys(question.group for question in questions))
        return questions

    def grade_answer(self, question: Question, answer: str) -> Grade:
        return grade_exact_match(parse_answer(answer), question.ground_truth)

    def count_outcomes(self, answers: list[tuple[Question, str]]) -> Counter[str]:
        outcomes_by_image, counts = defaultdict(list), Counter[str]()
        for question, answer in answers:
            is_correct = parse_answer(answer) == question.ground_truth
            outcomes_by_image[question.group, question.image_path].append(is_correct)
        for (subtask, _), outcomes in outcomes_by_image.items():
            image_counts = {"images": 1, "correct": sum(outcomes), "both_correct": all(outcomes)}
            counts.update(image_counts)
            counts.update({f"{subtask}/{name}": count for name, count in image_counts.items()})
        return counts

    def compute_metrics(self, totals: Totals) -> dict[str, Any]:
        def compute_accuracies(prefix: str) -> dict[str, Any]:
            num_images = totals[f"{prefix}images"]
            return {
                "accuracy": safe_divide(totals[f"{prefix}correct"], 2 * num_images),
                "accuracy_plus": safe_divide(totals[f"{prefix}both_correct"], num_images),
            }

        subtask_metrics = {
            f"{subtask}_{name}": value
            for subtask in self._subtasks
            for name, value in compute_accuracies(f"{subtask}/").items()
        }
        # A resample of a small run can lack a subtask. Rescale, so that it does not count as 0.
        num_present = sum(totals[f"{subtask}/images"] > 0 for subtask in self._subtasks)
        score = 100 * sum(subtask_metrics.values()) * len(self._subtasks) / num_present
        return {"score": score, **compute_accuracies(""), **subtask_metrics}


def _make_question(subtask: str, image_path: Path, text: str, label: str) -> Question:
    return Question(image_path, text.strip(), parse_yes_no_label(label), subtask.strip().lower())
