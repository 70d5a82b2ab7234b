"""Formats a run's metrics as a table for the terminal, and as a self-contained HTML page."""

import io
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import jinja2

from agla_vllm.evaluation.arms import Arm, get_comparisons
from agla_vllm.evaluation.dataset_io import make_data_url
from agla_vllm.evaluation.scoring import Estimate, Scores
from agla_vllm.evaluation.suites.base import Metric

COLOR_BY_DIRECTION = {"better": "#1a7f37", "worse": "#c2410c", "unclear": "#59636e"}


class Report:
    def __init__(
        self, arms: list[Arm], scores: Scores, reported_metrics: tuple[Metric, ...]
    ) -> None:
        self._scores, self._reported_metrics = scores, reported_metrics
        comparisons = get_comparisons(arms)
        # Compare with the controls only, or the table would grow quadratically with the arms.
        control_comparisons = [
            (arm, baseline)
            for arm, baseline in comparisons
            if baseline.is_control and not arm.is_control
        ]
        self._comparisons = [
            (arm.name, baseline.name) for arm, baseline in control_comparisons or comparisons
        ]

    def format_table(self) -> str:
        """Return a text table with a row per arm and a column per reported metric."""
        metrics = self._reported_metrics
        rows = [["arm", *(metric.label for metric in metrics)]]
        rows += [
            [arm_name, *(_format_value(estimates[metric.key], metric) for metric in metrics)]
            for arm_name, estimates in self._scores.items()
        ]
        name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ([name.ljust(name_width), *map(str.rjust, cells, widths)] for name, *cells in rows)
        return "\n".join(map("  ".join, lines))

    def render_html(self, **template_variables: Any) -> str:
        metric_by_key = {metric.key: metric for metric in self._reported_metrics}
        all_metrics = [
            metric_by_key.get(key) or Metric(key, key.replace("_plus", "+").replace("_", " "))
            for key in next(iter(self._scores.values()))
        ]
        metric_rows = {
            metric.label: [
                _format_value(estimates[metric.key], metric) for estimates in self._scores.values()
            ]
            for metric in all_metrics
        }
        difference_rows = {
            comparison: [
                (_format_difference(difference, metric), difference.is_significant)
                for metric, difference in self._iter_differences(*comparison)
            ]
            for comparison in self._comparisons
        }
        source = files(__package__).joinpath("report.html.jinja").read_text("utf-8")
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        return environment.from_string(source).render(
            arm_names=list(self._scores),
            reported_metrics=self._reported_metrics,
            metric_rows=metric_rows,
            difference_rows=difference_rows,
            chart_url=self._render_chart() if self._comparisons else None,
            **template_variables,
        )

    def _iter_differences(
        self, arm_name: str, baseline_name: str
    ) -> Iterator[tuple[Metric, Estimate]]:
        estimates, baseline_estimates = self._scores[arm_name], self._scores[baseline_name]
        for metric in self._reported_metrics:
            yield metric, estimates[metric.key] - baseline_estimates[metric.key]

    def _render_chart(self) -> str:
        """Plot the differences in the first reported metric. Returns an SVG data URL."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 0.9 + 0.3 * len(self._comparisons)), layout="constrained")
        axes, metric = figure.subplots(), self._reported_metrics[0]
        scale = 100 if metric.is_ratio else 1
        for row, comparison in enumerate(self._comparisons):
            _, difference = next(self._iter_differences(*comparison))
            color = COLOR_BY_DIRECTION[difference.get_direction(metric)]
            bounds = [scale * bound for bound in difference.interval or ()]
            axes.plot(bounds, [row] * len(bounds), color=color)
            axes.plot(scale * difference.value, row, "o", color=color)
        axes.axvline(0, color="black", linewidth=0.8)
        labels = [f"{arm} against {baseline}" for arm, baseline in self._comparisons]
        axes.set_yticks(range(len(labels)), labels, parse_math=False)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        better_side = "right" if metric.higher_is_better else "left"
        unit = ", in percentage points" if metric.is_ratio else ""
        axes.set_xlabel(f"Difference in {metric.label}{unit} ({better_side} is better)")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(buffer := io.BytesIO(), format="svg")
        return make_data_url(buffer.getvalue(), "image/svg+xml")


def _format_value(estimate: Estimate, metric: Metric) -> str:
    return f"{estimate.value:.1%}" if metric.is_ratio else f"{estimate.value:.2f}"


def _format_difference(difference: Estimate, metric: Metric) -> str:
    def format_signed(value: float) -> str:
        return f"{100 * value:+z.1f}" if metric.is_ratio else f"{value:+z.2f}"

    text = format_signed(difference.value)
    if difference.interval:
        text += f"\n({' to '.join(map(format_signed, difference.interval))})"
    return text
