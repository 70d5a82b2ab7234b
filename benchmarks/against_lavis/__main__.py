"""Compare LAVIS and agla-vllm on the paper's view: CPU latency, and differing pixels."""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from agla_vllm import make_view
from benchmarks import coco
from benchmarks.against_lavis.fixtures import run_lavis_worker, write_weights

VIEW_SIZE = 384


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    coco.add_arguments(parser)
    parser.add_argument("--size", choices=["base", "large"], default="base")
    parser.add_argument("--limit", type=int, default=20, help="The number of images to time.")
    arguments = parser.parse_args()
    samples = coco.read_labeled_images(arguments.images, arguments.instances, arguments.half)

    latencies_by_cache_state, differing_pixel_counts = defaultdict(list), []
    with tempfile.TemporaryDirectory() as directory:
        print("Weights:", write_weights(arguments.size, Path(directory)))
        with run_lavis_worker(arguments.size, Path(directory, "lavis.pth")) as compute_reference:
            for sample in samples[: arguments.limit + 1]:  # The first image is the warm-up.
                image = Image.open(sample.path).convert("RGB")
                # The second query finds the image's features in the cache.
                class_names = {
                    "Uncached": next(iter(sample.boxes), "dog"),
                    "Cached": "traffic cone",
                }
                for cache_state, class_name in class_names.items():
                    query = coco.build_presence_question(class_name)
                    expected = compute_reference(sample.path, query)
                    start_time = time.perf_counter()
                    view = make_view(image, query, directory, view_size=VIEW_SIZE, device="cpu")
                    latency_s = time.perf_counter() - start_time
                    lavis_latency_s = float(expected["latency_s"])
                    latencies_by_cache_state[cache_state].append((lavis_latency_s, latency_s))
                    is_different = (np.asarray(view) != expected["view"]).any(2)
                    differing_pixel_counts.append(int(is_different.sum()))

    for cache_state, (_warm_up, *latencies) in latencies_by_cache_state.items():
        lavis_median_s, median_s = map(statistics.median, zip(*latencies, strict=True))
        q1, q2, q3 = statistics.quantiles(lavis_s / agla_s for lavis_s, agla_s in latencies)
        print(
            f"{cache_state} image: LAVIS {lavis_median_s:.2f} s, agla-vllm {median_s:.3f} s, "
            f"speedup {q2:.1f} (quartiles {q1:.1f} and {q3:.1f})"
        )
    print(
        f"{differing_pixel_counts.count(0)} of {len(differing_pixel_counts)} views are identical; "
        f"the worst differs in {max(differing_pixel_counts)} of {VIEW_SIZE**2} pixels"
    )


if __name__ == "__main__":
    main()
