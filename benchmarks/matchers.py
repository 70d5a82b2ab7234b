"""Measure how well matchers localize the object in a POPE question, against COCO's boxes."""

import argparse
import math
import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from agla_vllm.config import ViewOptions
from agla_vllm.matching.batching import BatchedMatcher
from agla_vllm.matching.images import to_rgb
from agla_vllm.matching.loading import load_matcher
from agla_vllm.matching.relevance import HEATMAP_SIZE
from agla_vllm.matching.views import compute_relevances, create_view
from agla_vllm.matching.views.masks import mask_lowest_scores
from benchmarks import coco
from benchmarks.intervals import estimate_mean_by_image

Heatmaps = list[list[Tensor]]  # Indexed by image, and then by the object classes in that image.


def rasterize_boxes(boxes: Sequence[coco.Box]) -> Tensor:
    """Return the union of `boxes` as a boolean mask of the heat map's size."""
    mask = torch.zeros(HEATMAP_SIZE, HEATMAP_SIZE, dtype=torch.bool)
    for left, top, right, bottom in np.array(boxes).clip(0, 0.9999) * HEATMAP_SIZE:
        mask[int(top) : math.floor(bottom) + 1, int(left) : math.floor(right) + 1] = True
    return mask


def compute_heatmaps(
    matcher: BatchedMatcher, samples: Sequence[coco.LabeledImage], language: str
) -> tuple[Heatmaps, list[float]]:
    """Return the server's heat map for POPE's question about each object, and the mask ratios.

    The matcher's cache encodes each image once, for all classes and languages.
    """
    heatmaps: Heatmaps = []
    mask_ratios = []
    for sample in samples:
        image = to_rgb(sample.path)
        heatmaps.append([])
        for class_name in sample.boxes:
            question = coco.build_presence_question(class_name, language)
            view = create_view(ViewOptions(), question, matcher=matcher)
            (relevance,) = compute_relevances([image], view, matcher, image_ids=[str(sample.path)])
            heatmaps[-1].append(relevance.heat().cpu())
            mask_ratios.append(relevance.mask_ratio)
    return heatmaps, mask_ratios


def format_ratios(ratios: Sequence[float]) -> str:
    return f"{np.mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""


def print_mask_changes(
    float32_heatmaps: Heatmaps, float16_heatmaps: Heatmaps, ratio: float
) -> None:
    changed_ratios = [
        (mask_lowest_scores(full, ratio) != mask_lowest_scores(half, ratio)).float().mean().item()
        for image_heatmaps in zip(float32_heatmaps, float16_heatmaps, strict=True)
        for full, half in zip(*image_heatmaps, strict=True)
    ]
    print(
        f"Float16 changes {np.mean(changed_ratios):.3%} of a view's pixels on average, "
        f"and at most {max(changed_ratios):.3%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    coco.add_arguments(parser)
    parser.add_argument("--matchers", nargs="+", default=["siglip", "blip-vqa"])
    parser.add_argument("--languages", nargs="+", choices=coco.LANGUAGES, default=["en"])
    parser.add_argument("--ratio", type=float, default=0.2, help="The fraction of pixels to mask.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--half-precision",
        action="store_true",
        help="Also report the fraction of each mask that a float16 image encoder changes.",
    )
    arguments = parser.parse_args()
    mask_ratio = arguments.ratio
    samples = coco.read_labeled_images(arguments.images, arguments.instances, arguments.half)
    samples = [sample for sample in samples if sample.boxes]
    print(f"{sum(len(sample.boxes) for sample in samples)} objects in {len(samples)} images")
    print(
        "| Relevance | Peak in the object | Object kept | Object masked ÷ image masked (95%) | "
        "Own mask ratio (range) |"
    )

    def print_row(label: str, heatmaps: Heatmaps, own_ratios: Sequence[float] = ()) -> None:
        peak_hits, relative_losses = [], defaultdict(list)
        for index, sample in enumerate(samples):
            for heatmap, boxes in zip(heatmaps[index], sample.boxes.values(), strict=True):
                is_object = rasterize_boxes(boxes)
                is_masked = ~mask_lowest_scores(heatmap, mask_ratio)
                peak_hits.append(is_object.flatten()[heatmap.argmax()].item())
                object_masked_ratio = is_masked[is_object].float().mean().item()
                relative_losses[index].append(object_masked_ratio / mask_ratio)
        mean_loss, lower, upper = estimate_mean_by_image(relative_losses.values())
        kept_ratio = 1 - mean_loss * mask_ratio
        print(
            f"| {label} | {np.mean(peak_hits):.0%} | {kept_ratio:.1%} | "
            f"{mean_loss:.2f} ({lower:.2f} to {upper:.2f}) | {format_ratios(own_ratios)} |",
            flush=True,
        )

    torch.manual_seed(0)
    shape = HEATMAP_SIZE, HEATMAP_SIZE
    print_row("Random", [[torch.rand(shape) for _ in sample.boxes] for sample in samples])
    coordinates = torch.linspace(-1, 1, HEATMAP_SIZE)
    center_heatmap = -torch.hypot(coordinates, coordinates[:, None])
    print_row("Center", [[center_heatmap] * len(sample.boxes) for sample in samples])
    for name in arguments.matchers:
        matcher = load_matcher(name, arguments.device)
        # Each precision has its own feature cache.
        float32_matcher, float16_matcher = (
            BatchedMatcher(matcher, cache_bytes=sys.maxsize, use_worker_thread=False)
            for _ in range(2)
        )
        for language in arguments.languages:
            label = f"`{name}`, {language}"
            matcher.use_half_precision = False
            float32_heatmaps, own_ratios = compute_heatmaps(float32_matcher, samples, language)
            if not any(heatmap.any() for heatmaps in float32_heatmaps for heatmap in heatmaps):
                print(f"| {label} | No view: the query is unreadable | | | |")
                continue
            print_row(label, float32_heatmaps, own_ratios)
            if arguments.half_precision:
                matcher.use_half_precision = True
                float16_heatmaps, own_ratios = compute_heatmaps(float16_matcher, samples, language)
                print_row(f"{label}, float16", float16_heatmaps, own_ratios)
                print_mask_changes(float32_heatmaps, float16_heatmaps, mask_ratio)


if __name__ == "__main__":
    main()
