"""Measure one matcher's views per second, with one caller and with a full batch of callers."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from PIL import Image

from agla_vllm.config import ViewOptions
from agla_vllm.matching.batching import MAX_BATCH_SIZE, BatchedMatcher
from agla_vllm.matching.images import to_rgb
from agla_vllm.matching.loading import load_matcher
from agla_vllm.matching.views import compute_relevances, create_view


def measure_view_rates(
    matcher: BatchedMatcher, images: list[Image.Image], num_callers: int
) -> list[float]:
    """Return views per second on uncached images, and then on the same images with new queries."""
    cache_salt = str(time.monotonic())

    def render_view(image: Image.Image, index: int) -> None:
        view = create_view(ViewOptions(), f"Is there a spoon {index} in the image?")
        view(image, *compute_relevances([image], view, matcher, cache_salt))

    rates = []
    with ThreadPoolExecutor(num_callers) as executor:
        for first_index in (0, len(images)):
            start_time = time.perf_counter()
            list(executor.map(render_view, images, range(first_index, first_index + len(images))))
            rates.append(len(images) / (time.perf_counter() - start_time))
    return rates


def main(argv: list[str] | None = None) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matchers", nargs="+", default=["siglip", "blip-vqa"])
    parser.add_argument("--photo", default="docs/photo.jpg")
    parser.add_argument(
        "--views",
        type=int,
        default=64,
        help="The number of images. Their features must fit in the matcher's cache.",
    )
    arguments = parser.parse_args(argv)
    images = [to_rgb(arguments.photo).resize((640, 480)) for _ in range(arguments.views)]
    for index, image in enumerate(images):
        image.putpixel((0, 0), (index % 256, index // 256, 0))  # Makes each image distinct.

    print(torch.cuda.get_device_name() if device == "cuda" else "CPU")
    print("| Matcher | Callers | Uncached images | Cached images |")
    for name in arguments.matchers:
        matcher = BatchedMatcher(load_matcher(name, device))
        matcher.probe().result()
        for num_callers in (1, MAX_BATCH_SIZE):
            rates = measure_view_rates(matcher, images, num_callers)
            print(f"| `{name}` | {num_callers} |", *(f"{rate:.1f} |" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
