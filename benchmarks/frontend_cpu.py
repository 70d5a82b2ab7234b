"""Measure the API server's CPU time per request, with models whose own cost is negligible.

The image processors have LLaVA-1.5's and SigLIP's input sizes. Beta is 1, so the arm `default`
needs no sibling, and `eager` always has one.
"""

import argparse
import json
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks import tiny_models
from benchmarks.speed.__main__ import main as run_speed_benchmark

PROMPT = "Is there a spoon in the image? Please answer this question with one word."
NUM_REPEATS = 3


def write_images(source_directory: Path, directory: Path, size: list[int], count: int) -> None:
    """Write the first `count` JPEG files of `source_directory`, resized to `size`."""
    directory.mkdir()
    for path in sorted(source_directory.glob("*.jpg"))[:count]:
        Image.open(path).convert("RGB").resize(size).save(directory / path.name, quality=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="A directory of JPEG files.")
    parser.add_argument("--out", type=Path, required=True, help="The directory for the results.")
    parser.add_argument("--size", type=int, nargs=2, default=[640, 480], help="Width and height.")
    parser.add_argument("--requests", type=int, default=96, help="Per repeat. Default: 96.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model, matcher, images = (f"{directory}/{name}" for name in ("model", "matcher", "images"))
        tiny_models.write_llava(model, num_layers=1, patch_size=56, image_size=336)
        tiny_models.write_siglip(matcher, image_size=224, patch_size=32)
        write_images(args.images, Path(images), args.size, NUM_REPEATS * args.requests)
        run_speed_benchmark(
            [
                *(model, "--images", images, "--prompt", PROMPT, "--out", str(args.out)),
                *("--arms", "plain", "default", "eager", "--interfaces", "http"),
                *("--concurrency", "8", "--requests", str(args.requests), "--max-tokens", "2"),
                *("--repeats", str(NUM_REPEATS), "--engine", json.dumps({"dtype": "float32"})),
                *("--agla", json.dumps({"matcher": matcher, "beta": 1})),
            ]
        )


if __name__ == "__main__":
    main()
