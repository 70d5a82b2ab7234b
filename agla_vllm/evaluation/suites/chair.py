"""CHAIR: counts the objects in a caption that COCO's annotations and captions do not have."""

import argparse
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agla_vllm.evaluation import EvalError
from agla_vllm.evaluation.dataset_io import (
    read_json,
    read_lines,
    resolve_image_path,
    wrap_parse_errors,
)
from agla_vllm.evaluation.suites.base import Grade, Metric, Question, Suite, Totals, safe_divide
from agla_vllm.evaluation.suites.mentions import MentionExtractor


class Chair(Suite):
    title = "CHAIR"
    questions_help = "COCO's instances_*.json."
    default_max_tokens = 512
    default_prompt = "Please describe this image in detail."
    default_num_images = 500
    reported_metrics = (
        Metric("chair_s", "CHAIR-s", higher_is_better=False),
        Metric("chair_i", "CHAIR-i", higher_is_better=False),
        Metric("recall", "recall"),
        Metric("length", "words", is_ratio=False),
    )

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--captions", type=Path, nargs="+", required=True, help="COCO's captions_*.json.")
        add("--synonyms", type=Path, required=True, help="CHAIR's synonyms.txt.")

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self._extractor = MentionExtractor(line for _, line in read_lines(args.synonyms))

    def read_questions(self, path: Path) -> Iterator[Question]:
        instances = read_json(path)
        classes_by_image: dict[int, set[str]] = defaultdict(set)
        class_by_synonym = self._extractor.class_by_synonym
        with wrap_parse_errors(f"{path}, as COCO's instances,"):
            names = {category["id"]: category["name"] for category in instances["categories"]}
            if unknown_names := set(names.values()) - class_by_synonym.keys():
                raise EvalError(f"{self.args.synonyms} has no line for {min(unknown_names)!r}")
            for annotation in instances["annotations"]:
                classes = classes_by_image[annotation["image_id"]]
                classes.add(class_by_synonym[names[annotation["category_id"]]])
            for image in instances["images"]:
                image_path = resolve_image_path(self.args.images, image["file_name"])
                classes = classes_by_image[image["id"]]
                yield Question(image_path, self.args.prompt, classes, str(image["id"]))

    def finalize_questions(self, questions: list[Question]) -> list[Question]:
        """Add the classes that COCO's captions mention to each image's ground truth."""
        classes_by_image = {question.group: set(question.ground_truth) for question in questions}
        num_captions = 0
        for path in self.args.captions:
            with wrap_parse_errors(f"{path}, as COCO's captions,"):
                for annotation in read_json(path)["annotations"]:
                    if (classes := classes_by_image.get(str(annotation["image_id"]))) is not None:
                        classes.update(self._extractor.find_mentions(annotation["caption"]))
                        num_captions += 1
        if not num_captions:
            raise EvalError("--captions has no caption for any image sampled from --questions")
        return [
            dataclasses.replace(question, ground_truth=sorted(classes_by_image[question.group]))
            for question in questions
        ]

    def grade_answer(self, question: Question, answer: str) -> Grade:
        mentions = set(self._extractor.find_mentions(answer))
        hallucinated = sorted(mentions.difference(question.ground_truth))
        return Grade(not hallucinated, f"Not in the labels: {', '.join(hallucinated) or 'nothing'}")

    def count_outcomes(self, answers: list[tuple[Question, str]]) -> Counter[str]:
        counts = Counter[str]()
        for question, answer in answers:
            mentions = self._extractor.find_mentions(answer)
            num_hallucinated = sum(name not in question.ground_truth for name in mentions)
            counts.update(
                captions=1,
                hallucinated_captions=num_hallucinated > 0,
                mentions=len(mentions),
                hallucinated_mentions=num_hallucinated,
                objects=len(question.ground_truth),
                recalled_objects=len(set(mentions).intersection(question.ground_truth)),
                words=len(answer.split()),
            )
        return counts

    def compute_metrics(self, totals: Totals) -> dict[str, Any]:
        return {
            "chair_s": safe_divide(totals["hallucinated_captions"], totals["captions"]),
            "chair_i": safe_divide(totals["hallucinated_mentions"], totals["mentions"]),
            "recall": safe_divide(totals["recalled_objects"], totals["objects"]),
            "length": safe_divide(totals["words"], totals["captions"]),
        }
