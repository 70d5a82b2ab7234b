"""Finds the questions on which two arms score differently, and renders their images and views."""

import functools
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from agla_vllm.evaluation.arms import Arm, select_baselines
from agla_vllm.evaluation.dataset_io import make_data_url
from agla_vllm.evaluation.run import Run
from agla_vllm.evaluation.store import RequestKey, RunStore

THUMBNAIL_SIZE = (288, 288)


@dataclass(frozen=True)
class Disagreements:
    """The questions on which one arm scores differently from its baseline."""

    arm_name: str
    baseline_name: str
    num_better: int
    num_worse: int
    examples: list[dict[str, Any]]


class ThumbnailRenderer:
    """Renders images and views as data URLs.

    The server does not return its views, so they are recomputed with the server's settings.
    """

    def __init__(self, run: Run, agla_info: dict[str, str]) -> None:
        self._run, self._agla_info = run, agla_info
        self._matcher = run.args.matcher or agla_info.get("matcher")
        self.view_error = ""  # Why the first view that failed could not be rendered.
        self.render_image = functools.cache(self._render_image)

    def _render_image(self, path: Path) -> str:
        from agla_vllm.matching.images import to_rgb  # Imports torch, which takes seconds.

        return _encode_thumbnail(to_rgb(path))

    def render_view(self, arm: Arm, question_index: int) -> str | None:
        """Return the view's thumbnail, or None if it needs a matcher that cannot be loaded."""
        from transformers import logging

        from agla_vllm import make_view
        from agla_vllm.errors import MatcherError

        logging.set_verbosity_error()
        question, options = self._run.questions[question_index], arm.options
        size_options: dict[str, Any] = {
            name: (self._agla_info.get(name) or None) if arm_value is None else arm_value
            for name, arm_value in (("ratio", options.ratio), ("view_size", options.view_size))
        }
        try:
            view = make_view(
                question.image_path,
                question.text if options.query is None else options.query,
                self._matcher or "none",
                options.view,
                seed=self._run.get_seed(question_index),
                device="cpu",  # The server may have allocated all GPU memory.
                **size_options,
            )
        except MatcherError as error:
            no_matcher_error = "The server did not report its matcher; set --matcher."
            self.view_error = self.view_error or (str(error) if self._matcher else no_matcher_error)
            self._matcher = None  # Do not try to load it again.
            return None
        return _encode_thumbnail(view)


def find_disagreements(
    run: Run, store: RunStore, texts: dict[RequestKey, str], renderer: ThumbnailRenderer
) -> list[Disagreements]:
    """Compare each arm with its baseline, and build up to `--examples` examples for each."""
    grades = {
        (arm_name, index): run.suite.grade_answer(run.questions[index], text)
        for (arm_name, index), text in texts.items()
    }

    def build_example(arm: Arm, baseline: Arm, index: int, difference: float) -> dict[str, Any]:
        question, records = run.questions[index], store.answers.records
        return {
            "question": question,
            "is_better": difference > 0,
            "image_url": renderer.render_image(question.image_path),
            "view_url": renderer.render_view(arm, index) if arm.has_view else None,
            "answers": [
                (name, records[name, index]["text"], grades[name, index].explanation)
                for name in (baseline.name, arm.name)
            ],
        }

    disagreements = []
    for arm, baseline in select_baselines(list(run.arms.values())):
        differences = [
            (index, difference)
            for (arm_name, index), grade in grades.items()
            if arm_name == arm.name
            and (difference := grade.score - grades[baseline.name, index].score)
        ]
        # Space the examples evenly over the run, so that they are an unbiased sample.
        num_examples = min(run.args.examples, len(differences))
        positions = np.linspace(0, len(differences), num_examples, endpoint=False, dtype=int)
        examples = [build_example(arm, baseline, *differences[i]) for i in positions]
        num_better = sum(difference > 0 for _, difference in differences)
        num_worse = len(differences) - num_better
        disagreements.append(
            Disagreements(arm.name, baseline.name, num_better, num_worse, examples)
        )
    return disagreements


def _encode_thumbnail(image: Image.Image) -> str:
    thumbnail, buffer = image.copy(), io.BytesIO()
    thumbnail.thumbnail(THUMBNAIL_SIZE)
    thumbnail.info = {}
    thumbnail.save(buffer, "JPEG", quality=80)
    return make_data_url(buffer.getvalue(), "image/jpeg")
