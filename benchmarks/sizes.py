"""Measure the latency of `make_view` on an uncached image, in ms, by view and image size."""

import argparse
import statistics
import time

from PIL import Image

from agla_vllm import make_view
from agla_vllm.registry import VIEWS

IMAGE_SIZES = (640, 480), (2000, 1500), (4000, 3000), (8000, 6000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", default="docs/photo.jpg")
    parser.add_argument("--matcher", default="siglip")
    parser.add_argument("--views", nargs="+", default=list(VIEWS))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    source_image = Image.open(arguments.photo).convert("RGB")

    print("| View |", *(f"{width * height / 1e6:.2g} MP |" for width, height in IMAGE_SIZES))
    for view_index, view in enumerate(arguments.views):
        medians_s = []
        for size in IMAGE_SIZES:
            image, latencies_s = source_image.resize(size), []
            for repeat in range(1 + arguments.repeats):
                image.putpixel((0, 0), (view_index, repeat, 0))  # Forces a cache miss.
                start_time = time.perf_counter()
                make_view(image, "Is there a spoon in the image?", arguments.matcher, view)
                latencies_s.append(time.perf_counter() - start_time)
            medians_s.append(statistics.median(latencies_s[1:]))  # The first is the warm-up.
        print(f"| `{view}` |", *(f"{1000 * median:.0f} |" for median in medians_s), flush=True)


if __name__ == "__main__":
    main()
