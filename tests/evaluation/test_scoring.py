from collections import Counter

import numpy as np
import pytest

from agla_vllm.evaluation.arms import parse_arms
from agla_vllm.evaluation.scoring import estimate_metrics, format_verdict
from agla_vllm.evaluation.suites.base import Metric


def estimate_accuracy(accuracies, questions_per_image=1):
    counts_per_image = [
        Counter(correct=questions_per_image * accuracy, questions=questions_per_image)
        for accuracy in accuracies
    ]
    return estimate_metrics(
        counts_per_image, lambda totals: {"x": totals["correct"] / totals["questions"]}
    )


def test_interval_resamples_images_and_matches_the_normal_approximation():
    accuracies = [0, 1] * 200
    low, high = estimate_accuracy(accuracies, questions_per_image=6)["x"].interval
    assert (low, high) == pytest.approx((0.5 - 0.049, 0.5 + 0.049), abs=0.004)


def test_interval_on_few_images_approximates_the_t_interval():
    samples = np.random.default_rng(0).normal(size=(5, 6))
    widths = [
        np.ptp(estimate_accuracy(sample)["x"].interval) / sample.std(ddof=1) for sample in samples
    ]
    assert np.mean(widths) == pytest.approx(2 * 2.571 / 6**0.5, rel=0.1)  # t(0.975, df=5)


def test_difference_is_paired():
    baseline = np.random.default_rng(0).uniform(0, 0.9, 30)
    difference = estimate_accuracy(baseline + 0.01)["x"] - estimate_accuracy(baseline)["x"]
    assert difference.interval == pytest.approx((0.01, 0.01)) and difference.is_significant


@pytest.mark.parametrize(
    ("accuracies", "higher_is_better", "expected"),
    [
        (
            {"sampling": [0] * 8, "greedy": [1] * 7 + [0], "cut": [1] * 8, "agla": [1] * 8},
            True,
            "In x, agla is better than sampling (by 100.0 points), and shows no measurable "
            "difference from greedy or cut.",
        ),
        (
            {"zoom": [1] * 8, "greedy": [0] * 8},
            False,
            "In x, zoom is worse than greedy (by 100.0 points).",
        ),
        (
            {"zoom": [1] * 5, "greedy": [0] * 5},
            True,
            "With fewer than 6 images there is no measurable difference.",
        ),
        (
            {"centre:alpha=2": [0] * 8, "zoom": [1] * 8},
            True,
            "In x, zoom is better than centre:alpha=2 (by 100.0 points).",
        ),
        ({"zoom": [1] * 8}, True, "Only zoom ran, so there is nothing to compare."),
    ],
)
def test_verdict_follows_the_intervals(accuracies, higher_is_better, expected):
    scores = {arm: estimate_accuracy(values) for arm, values in accuracies.items()}
    metric, num_images = (
        Metric("x", "x", True, higher_is_better),
        len(next(iter(accuracies.values()))),
    )
    assert format_verdict(parse_arms(",".join(accuracies)), scores, metric, num_images) == expected
