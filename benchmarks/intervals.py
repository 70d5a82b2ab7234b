"""Confidence intervals for metrics whose questions are grouped by image."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from agla_vllm.evaluation.scoring import estimate_metrics


def estimate_mean_by_image(
    values_per_image: Iterable[Sequence[float]],
) -> tuple[float, float, float]:
    """Return the mean over all questions, and its 95% bootstrap interval, resampled by image."""
    counts: Any = [
        Counter({"sum": sum(values), "count": len(values)}) for values in values_per_image
    ]
    estimates = estimate_metrics(counts, lambda totals: {"mean": totals["sum"] / totals["count"]})
    mean = estimates["mean"]
    return mean.value, *(mean.interval or (math.nan, math.nan))
