"""The `vllm` command, with fault injection in the matcher. Run this file by path.

A query with the word "raise", "oom" or "hang" triggers that fault. The matcher blocks while the
file "block" exists in $FAULT_DIRECTORY, and fails every call while the file "fail" does. The
word "count" writes the number of earlier batches to the file "count".
"""

import itertools
import os
import time
import weakref
from pathlib import Path

HANG_DURATION_S = 15


def inject_matcher_faults():
    import torch

    from agla_vllm.matching.matchers.base import Matcher

    compute_relevance, directory = Matcher.compute_relevance, Path(os.environ["FAULT_DIRECTORY"])
    batch_indices = itertools.count(-1)  # The first call is the start-up probe.

    def compute_relevance_with_faults(self, features, queries):
        batch_index = next(batch_indices)
        words = " ".join(query.text for query in queries).split()
        while (directory / "block").exists():
            time.sleep(0.02)
        if "raise" in words or (directory / "fail").exists():
            raise RuntimeError(f"Injected fault for queries {queries}")
        if "count" in words:
            (directory / "count").write_text(str(batch_index))
        if "oom" in words:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if "hang" in words:
            time.sleep(HANG_DURATION_S)
        return compute_relevance(self, features, queries)

    Matcher.compute_relevance = compute_relevance_with_faults


def add_live_image_gauge():
    """Export the number of live decoded images, independently of `agla_held_image_bytes`."""
    import gc

    from prometheus_client import Gauge

    from agla_vllm.multimodal import cache

    live_images, copy_media = weakref.WeakValueDictionary(), cache._copy_media

    def copy_and_track(item):
        if (image := copy_media(item)) is not None:
            live_images[id(image)] = image
        return image

    def count_live_images():
        gc.collect()
        return len(live_images)

    cache._copy_media = copy_and_track
    gauge = Gauge("test_live_images", "Decoded images that are still referenced.")
    gauge.set_function(count_live_images)


def enable_decisions_route():
    """Enable /v1/systemone, which needs an architecture and labels that the tiny model lacks."""
    from vllm.entrypoints.openai.decisions import strategies

    strategies.READ_STRATEGIES["LlavaForConditionalGeneration"] = strategies.NextTokenStrategy
    strategies.type_label_ids = lambda *_: {"A": 4, "B": 5}


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    enable_decisions_route()
    inject_matcher_faults()
    add_live_image_gauge()
    main()
