"""Measures each view's accuracy gain over greedy decoding, on a running `vllm serve --agla`.

It sends POPE's questions, and left-or-right and counting questions built from COCO's boxes.
"""

import argparse
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from openai import OpenAI
from tqdm import tqdm

from agla_vllm.evaluation.arms import parse_arms
from agla_vllm.evaluation.dataset_io import build_chat_messages, read_records
from benchmarks import coco
from benchmarks.intervals import estimate_mean_by_image

PROMPT_SUFFIX = " Answer with one word."
NUMBER_WORDS = ["zero", "one", "two", "three", "four", "five", "six"]
# Only enough for "Yes", "To the left" and " 3", so that final punctuation starts no sibling.
MAX_TOKENS_BY_CATEGORY = {"POPE": 1, "side": 3, "relation": 3, "count": 2}


def read_questions(args: argparse.Namespace) -> list[coco.Question]:
    images = coco.read_labeled_images(args.images, args.instances, args.half)
    image_paths = {image.path.name: image.path for image in images}
    questions = [
        coco.Question("POPE", image_paths[record["image"]], record["text"], record["label"].lower())
        for path in args.pope
        for _, record in read_records(path)
        if record["image"] in image_paths
    ]
    for image in images:
        questions += coco.build_spatial_questions(image)
    return questions


def parse_answer(answer: str) -> str | None:
    """Return the first yes, no, left, right or number in `answer`, with numbers as digits."""
    match = re.search(rf"\b(yes|no|left|right|\d+|{'|'.join(NUMBER_WORDS)})\b", answer.lower())
    return match and (str(NUMBER_WORDS.index(match[0])) if match[0] in NUMBER_WORDS else match[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    coco.add_arguments(parser)
    parser.add_argument("--pope", type=Path, nargs="+", default=[], help="POPE's question files.")
    parser.add_argument("--views", nargs="+", default=["zoom", "centre"])
    parser.add_argument("--base-url", default="http://127.0.0.1:8000")
    parser.add_argument("--concurrency", type=int, default=16)
    args = parser.parse_args()
    questions = read_questions(args)
    client = OpenAI(base_url=f"{args.base_url}/v1", api_key="none", max_retries=0)
    model = client.models.list().data[0].id
    arm_specs = {"greedy": "greedy"} | {view: f"agla-greedy:view={view}" for view in args.views}
    xargs_by_arm = {arm: parse_arms(spec)[0].vllm_xargs for arm, spec in arm_specs.items()}

    def request_and_grade(request: tuple[coco.Question, str]) -> bool:
        question, arm = request
        response = client.chat.completions.create(
            model=model,
            messages=build_chat_messages([question.image_path], question.text + PROMPT_SUFFIX),
            temperature=0,
            max_tokens=MAX_TOKENS_BY_CATEGORY[question.category],
            extra_body={"vllm_xargs": {**xargs_by_arm[arm], "agla_query": question.text}},
        )
        return parse_answer(response.choices[0].message.content or "") == question.label

    # Ordered by image, so that the server encodes each image once.
    unique_questions = sorted(set(questions), key=lambda q: (q.image_path, q.text))
    requests = [(question, arm) for question in unique_questions for arm in xargs_by_arm]
    with ThreadPoolExecutor(args.concurrency) as executor:
        results = tqdm(executor.map(request_and_grade, requests), total=len(requests))
        is_correct = dict(zip(requests, results, strict=True))

    def format_gain(subset: list[coco.Question], arm: str, baseline: str) -> str:
        gains_by_image = defaultdict(list)
        for question in subset:
            gain = is_correct[question, arm] - is_correct[question, baseline]
            gains_by_image[question.image_path].append(100.0 * gain)
        return "{:+.1f} ({:+.1f} to {:+.1f})".format(
            *estimate_mean_by_image(gains_by_image.values())
        )

    first_view, *other_views = args.views
    comparisons = [(view, "greedy") for view in args.views]
    comparisons += [(first_view, view) for view in other_views]
    headers = (f"{arm} - {baseline} |" for arm, baseline in comparisons)
    print("| Questions | Count | Greedy |", *headers)
    for category in MAX_TOKENS_BY_CATEGORY:
        if subset := [question for question in questions if question.category == category]:
            greedy_accuracy = np.mean([is_correct[question, "greedy"] for question in subset])
            cells = (f"{format_gain(subset, *comparison)} |" for comparison in comparisons)
            print(f"| {category} | {len(subset)} | {greedy_accuracy:.1%} |", *cells)


if __name__ == "__main__":
    main()
