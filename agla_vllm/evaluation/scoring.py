"""Computes metrics, paired bootstrap intervals and the verdict from per-image counts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import stats

from agla_vllm.evaluation.arms import Arm, get_comparisons, get_treatment_arm
from agla_vllm.evaluation.suites.base import Metric, Totals

NUM_RESAMPLES = 10_000
MIN_IMAGES = 6  # With fewer, every image favors the same arm by chance more than 5% of the time.


@dataclass(frozen=True)
class Estimate:
    """A metric's value, or the difference of two, with its bootstrap distribution."""

    value: float
    # All estimates on the same images use the same resamples. None below MIN_IMAGES.
    resampled: np.ndarray | None
    num_images: int

    def __sub__(self, other: "Estimate") -> "Estimate":
        if self.resampled is None or other.resampled is None:
            return Estimate(self.value - other.value, None, self.num_images)
        return Estimate(self.value - other.value, self.resampled - other.resampled, self.num_images)

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval."""
        if self.resampled is None:
            return None
        # Hesterberg's expanded percentiles: unadjusted ones are too narrow for small samples.
        n = self.num_images
        tail = stats.norm.cdf(stats.t.ppf(0.025, n - 1) * (n / (n - 1)) ** 0.5)
        low, high = np.quantile(self.resampled, [tail, 1 - tail]).round(12).tolist()
        return low, high

    @property
    def is_significant(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]

    def get_direction(self, metric: Metric) -> str:
        """Classify a difference in `metric` as "better", "worse" or "unclear"."""
        if not self.is_significant:
            return "unclear"
        return "better" if (self.value > 0) == metric.higher_is_better else "worse"


Scores = dict[str, dict[str, Estimate]]  # By arm name, then by metric key.


def estimate_metrics(
    counts_per_image: list[Counter[str]], compute_metrics: Callable[[Totals], dict[str, Any]]
) -> dict[str, Estimate]:
    """Compute each metric, and its bootstrap distribution over images.

    The resamples depend only on the number of images, so the estimates of two arms are paired.
    """
    num_images = len(counts_per_image)
    names = sorted({name for counts in counts_per_image for name in counts})
    matrix = np.array([[counts[name] for name in names] for counts in counts_per_image], float)

    def compute_from_array(totals: np.ndarray) -> dict[str, Any]:
        return compute_metrics(defaultdict(float, zip(names, totals, strict=True)))

    def sum_counts(image_indices: np.ndarray, axis: int) -> np.ndarray:
        multiplicities = np.apply_along_axis(
            np.bincount, axis, image_indices.astype(int), minlength=num_images
        )
        return np.moveaxis(multiplicities @ matrix, -1, 0)

    values = {key: float(value) for key, value in compute_from_array(matrix.sum(0)).items()}
    if num_images < MIN_IMAGES:
        return {key: Estimate(value, None, num_images) for key, value in values.items()}
    resampled_totals = stats.bootstrap(
        [np.arange(num_images)],
        sum_counts,
        n_resamples=NUM_RESAMPLES,
        batch=500,
        method="percentile",
        random_state=0,
    ).bootstrap_distribution
    return {
        key: Estimate(values[key], resampled, num_images)
        for key, resampled in compute_from_array(resampled_totals).items()
    }


def compute_differences(arms: list[Arm], scores: Scores) -> list[dict[str, Any]]:
    """Return the records of differences.json: one per metric for every two arms."""
    return [
        {
            "arm": arm.name,
            "against": baseline.name,
            "figure": key,
            "difference": (difference := estimate - scores[baseline.name][key]).value,
            "interval": difference.interval,
        }
        for arm, baseline in get_comparisons(arms)
        for key, estimate in scores[arm.name].items()
    ]


def format_verdict(arms: list[Arm], scores: Scores, metric: Metric, num_images: int) -> str:
    """Return one sentence that compares the treatment arm with the controls in `metric`."""
    treatment = get_treatment_arm(arms)
    other_arms = [arm for arm in arms if arm is not treatment]
    if not other_arms:
        return f"Only {treatment.name} ran, so there is nothing to compare."
    if num_images < MIN_IMAGES:
        return f"With fewer than {MIN_IMAGES} images there is no measurable difference."
    baselines_by_phrase = defaultdict(list)
    for baseline in [arm for arm in other_arms if arm.is_control] or other_arms:
        difference = scores[treatment.name][metric.key] - scores[baseline.name][metric.key]
        if difference.is_significant:
            magnitude = abs(difference.value)
            amount = f"{100 * magnitude:.1f} points" if metric.is_ratio else f"{magnitude:.3g}"
            phrase = f"is {difference.get_direction(metric)} than"
            baselines_by_phrase[phrase].append(f"{baseline.name} (by {amount})")
        else:
            baselines_by_phrase["shows no measurable difference from"].append(baseline.name)
    clauses = (
        f"{phrase} {_join_names(names, 'or' if 'no' in phrase.split() else 'and')}"
        for phrase, names in sorted(baselines_by_phrase.items())
    )
    return f"In {metric.label}, {treatment.name} {', and '.join(clauses)}."


def _join_names(names: Iterable[str], conjunction: str) -> str:
    *leading, last = names
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last
