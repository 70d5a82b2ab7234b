"""Reads COCO's annotations, and builds questions from its bounding boxes."""

import argparse
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.coco_translations import CLASS_NAMES

Box = tuple[float, float, float, float]  # Left, top, right and bottom, normalized to [0, 1].

LANGUAGES = ("en", "zh", "de")
MAX_INSTANCE_COUNT = 6  # Above this, COCO often leaves instances unlabeled.
MAX_QUESTIONS_PER_CATEGORY = 2  # Per image, so that images with many objects do not dominate.
PLURALS = {"person": "people", "knife": "knives", "mouse": "mice", "sheep": "sheep"}
# One box contains a pair, so both counting and singular questions would be ambiguous.
PLURAL_ONLY_CLASSES = {"skis", "scissors"}


@dataclass(frozen=True)
class LabeledImage:
    path: Path
    boxes: dict[str, list[Box]]  # By class name.
    crowd_classes: set[str]  # Classes that have an `iscrowd` annotation.


@dataclass(frozen=True)
class Question:
    category: str
    image_path: Path
    text: str
    label: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", type=Path, required=True, help="A directory of COCO images.")
    parser.add_argument("--instances", type=Path, required=True, help="COCO's instances_*.json.")
    parser.add_argument(
        "--half",
        choices=["tuning", "held-out"],
        help="Use every second image, in file name order. Default: all images.",
    )


def read_labeled_images(
    image_directory: Path, instances_path: Path, half: str | None
) -> list[LabeledImage]:
    """Return the images that `instances_path` lists and `image_directory` contains."""
    instances = json.loads(instances_path.read_text("utf-8-sig"))
    class_names = {category["id"]: category["name"] for category in instances["categories"]}
    annotations_by_image = defaultdict(list)
    for annotation in instances["annotations"]:
        annotations_by_image[annotation["image_id"]].append(annotation)

    images = []
    for record in sorted(instances["images"], key=lambda record: record["file_name"]):
        image = LabeledImage(image_directory / record["file_name"], {}, set())
        for annotation in annotations_by_image[record["id"]]:
            name = class_names[annotation["category_id"]]
            image_size = [record["width"], record["height"]]
            x, y, width, height = annotation["bbox"] / np.tile(image_size, 2)
            image.boxes.setdefault(name, []).append((x, y, x + width, y + height))
            if annotation["iscrowd"]:
                image.crowd_classes.add(name)
        if image.path.exists():
            images.append(image)
    if not images:
        raise SystemExit(
            f"--images {image_directory} contains no image listed in --instances {instances_path}."
        )
    return images if half is None else images[half == "held-out" :: 2]


def build_presence_question(class_name: str, language: str = "en") -> str:
    """Return POPE's question about `class_name`, in one of LANGUAGES."""
    if language == "en":
        return f"Is there {'an' if class_name[0] in 'aeiou' else 'a'} {class_name} in the image?"
    chinese, german = CLASS_NAMES[class_name]
    return {"zh": f"图片里有{chinese}吗\uff1f", "de": f"Gibt es {german} im Bild?"}[language]


def build_spatial_questions(image: LabeledImage) -> list[Question]:
    """Return position and counting questions, whose answers a crop could change."""
    excluded_classes = image.crowd_classes | PLURAL_ONLY_CLASSES
    boxes_by_class = {
        name: boxes for name, boxes in image.boxes.items() if name not in excluded_classes
    }
    unique_boxes = {name: boxes[0] for name, boxes in boxes_by_class.items() if len(boxes) == 1}
    questions_by_category = {
        "side": _iter_side_questions(unique_boxes),
        "relation": _iter_relation_questions(unique_boxes),
        "count": _iter_count_questions(boxes_by_class),
    }
    return [
        Question(category, image.path, text, label)
        for category, questions in questions_by_category.items()
        for text, label in itertools.islice(questions, MAX_QUESTIONS_PER_CATEGORY)
    ]


def _iter_side_questions(unique_boxes: dict[str, Box]) -> Iterator[tuple[str, str]]:
    for name, (left, _, right, _) in unique_boxes.items():
        if abs(offset := (left + right) / 2 - 0.5) > 0.1:
            text = f"Is the {name} on the left or the right side of the image?"
            yield text, "left" if offset < 0 else "right"


def _iter_relation_questions(unique_boxes: dict[str, Box]) -> Iterator[tuple[str, str]]:
    for (name, box), (other_name, other_box) in itertools.combinations(unique_boxes.items(), 2):
        if box[2] < other_box[0] or other_box[2] < box[0]:
            text = f"Is the {name} to the left or to the right of the {other_name}?"
            yield text, "left" if box[0] < other_box[0] else "right"


def _iter_count_questions(boxes_by_class: dict[str, list[Box]]) -> Iterator[tuple[str, str]]:
    for name, boxes in sorted(boxes_by_class.items(), key=lambda item: -len(item[1])):
        if len(boxes) <= MAX_INSTANCE_COUNT:
            plural = PLURALS.get(name, name + ("es" if name.endswith(("s", "ch", "sh")) else "s"))
            yield f"How many {plural} are in the image?", str(len(boxes))
