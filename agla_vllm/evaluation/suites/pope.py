"""POPE and RePOPE: yes-or-no questions about whether an image contains an object."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agla_vllm.evaluation.dataset_io import (
    parse_yes_no_label,
    read_records,
    resolve_image_path,
    wrap_parse_errors,
)
from agla_vllm.evaluation.suites.base import (
    CLASSIFICATION_METRICS,
    Grade,
    Metric,
    Question,
    Suite,
    Totals,
    compute_f1,
    grade_exact_match,
    safe_divide,
)


def parse_answer(answer: str) -> str:
    """Return "yes" unless the first sentence contains a negation, as POPE's scorer does."""
    words = answer.partition(".")[0].replace(",", "").split(" ")
    return "yes" if {"No", "no", "not"}.isdisjoint(words) else "no"


class Pope(Suite):
    title = "POPE"
    questions_help = "POPE's or RePOPE's files, which are concatenated."
    default_max_tokens = 64
    default_prompt = "{question} Please answer this question with one word."
    reported_metrics = (
        *CLASSIFICATION_METRICS,
        Metric("yes_share", "yes ratio"),
        Metric("unclear_share", "unclear"),
    )

    def read_questions(self, path: Path) -> Iterator[Question]:
        for location, record in read_records(path):
            with wrap_parse_errors(location):
                image_path = resolve_image_path(self.args.images, record["image"])
                text = (record["text"] or "").strip()
                yield Question(image_path, text, parse_yes_no_label(record["label"]))

    def grade_answer(self, question: Question, answer: str) -> Grade:
        return grade_exact_match(parse_answer(answer), question.ground_truth)

    def count_outcomes(self, answers: list[tuple[Question, str]]) -> Counter[str]:
        counts = Counter(
            f"{parse_answer(answer)} for {question.ground_truth}" for question, answer in answers
        )
        counts["unclear"] = sum(
            parse_answer(answer) == "yes" and not re.search(r"\byes\b", answer, re.IGNORECASE)
            for _, answer in answers
        )
        return counts

    def compute_metrics(self, totals: Totals) -> dict[str, Any]:
        true_positives, false_positives = totals["yes for yes"], totals["yes for no"]
        false_negatives, true_negatives = totals["no for yes"], totals["no for no"]
        predicted_positives = true_positives + false_positives
        num_questions = predicted_positives + false_negatives + true_negatives
        precision = safe_divide(true_positives, predicted_positives)
        recall = safe_divide(true_positives, true_positives + false_negatives)
        return {
            "accuracy": safe_divide(true_positives + true_negatives, num_questions),
            "precision": precision,
            "recall": recall,
            "f1": compute_f1(precision, recall),
            "yes_share": safe_divide(predicted_positives, num_questions),
            "unclear_share": safe_divide(totals["unclear"], num_questions),
        }
