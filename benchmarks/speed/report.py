"""Aggregates timed runs into metrics, a table and a chart."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.workload import RequestResult


@dataclass(frozen=True)
class Run:
    """The measurements of one job on one arm."""

    interface: str
    concurrency: int
    arm: str
    elapsed_s: float
    request_results: list[RequestResult]
    peak_mib: dict[str, int]
    front_end_cpu_s: float  # Of the API server, or offline of the process that calls `LLM`.
    client_cpu_s: float

    @property
    def num_tokens(self) -> int:
        return sum(
            len(times) for result in self.request_results for times in result.token_times.values()
        )


def summarize_runs(runs: Iterable[Run]) -> list[dict[str, Any]]:
    """Return one row of metrics per interface, concurrency and arm, pooled over the repeats."""
    groups = defaultdict[tuple[str, int], dict[str, list[Run]]](lambda: defaultdict(list))
    for run in runs:
        groups[run.interface, run.concurrency][run.arm].append(run)
    return [
        {"interface": interface, "concurrency": concurrency, "arm": arm}
        | _compute_metrics(arm_runs, runs_by_arm)
        for (interface, concurrency), runs_by_arm in groups.items()
        for arm, arm_runs in runs_by_arm.items()
    ]


def _compute_metrics(runs: list[Run], runs_by_arm: dict[str, list[Run]]) -> dict[str, Any]:
    """Return one arm's metrics, under the keys of results.json."""
    results = [result for run in runs for result in run.request_results]
    choice_times = [times for result in results for times in result.token_times.values() if times]
    durations_s = [run.elapsed_s for run in runs]
    # Arms are compared repeat by repeat, because each repeat has different requests.
    baselines = {arm: others for arm, others in runs_by_arm.items() if len(others) == len(runs)}
    return {
        "requests": len(results),
        "requests_per_second": _compute_ratio(
            [len(run.request_results) for run in runs], durations_s
        ),
        "tokens_per_second": _compute_ratio([run.num_tokens for run in runs], durations_s),
        "throughput_to": {
            arm: _compute_ratio([run.elapsed_s for run in baseline_runs], durations_s)
            for arm, baseline_runs in baselines.items()
        },
        "first_token_seconds": _compute_percentiles([times[0] for times in choice_times]),
        "between_tokens_seconds": _compute_percentiles(
            [latency for times in choice_times for latency in np.diff(times)]
        ),
        "peak_mib": {
            device: max(run.peak_mib.get(device, 0) for run in runs) for device in runs[0].peak_mib
        },
        "front_end_cpu_ms_per_request": (
            1e3 * sum(run.front_end_cpu_s for run in runs) / len(results)
        ),
        "client_cpu_fraction": sum(run.client_cpu_s for run in runs) / sum(durations_s),
        "share_paired": float(np.mean([result.is_paired for result in results])),
        "same_answers_as": {
            arm: _compute_agreement(results, baseline_runs)
            for arm, baseline_runs in baselines.items()
        },
    }


def _compute_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> dict[str, float]:
    """Return the ratio of the sums, and the range of the elementwise ratios."""
    ratios = np.divide(numerators, denominators)
    return {"all": sum(numerators) / sum(denominators), "min": ratios.min(), "max": ratios.max()}


def _compute_percentiles(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    return {"median": np.median(values).item(), "p99": float(np.quantile(values, 0.99))}


def _compute_agreement(results: list[RequestResult], baseline_runs: list[Run]) -> float:
    """Return the fraction of requests whose tokens equal the baseline's."""
    baseline_results = (result for run in baseline_runs for result in run.request_results)
    matches = [
        result.token_ids == baseline.token_ids
        for result, baseline in zip(results, baseline_results, strict=True)
    ]
    return float(np.mean(matches))


def format_ratio(ratio: dict[str, float] | None) -> str:
    return "{all:.2f} ({min:.2f} to {max:.2f})".format(**ratio) if ratio else ""


def _format_percentiles(percentiles: dict[str, float] | None) -> str:
    return "{median:.3g} / {p99:.3g}".format(**percentiles) if percentiles else ""


def format_table(rows: list[dict[str, Any]]) -> str:
    """Return the rows as a Markdown table."""
    lines = [
        "| Interface | Concurrency | Arm | Paired | Requests/s | Tokens/s | To plain | To eager "
        "| First token, s | Between tokens, s | Peak MiB, host / GPU "
        "| Front end CPU, ms per request |",
        "|---" * 12 + "|",
    ]
    for row in rows:
        cells = (
            row["interface"],
            str(row["concurrency"]),
            row["arm"],
            f"{row['share_paired']:.0%}",
            format_ratio(row["requests_per_second"]),
            f"{row['tokens_per_second']['all']:.1f}",
            format_ratio(row["throughput_to"].get("plain")),
            format_ratio(row["throughput_to"].get("eager")),
            _format_percentiles(row["first_token_seconds"]),
            _format_percentiles(row["between_tokens_seconds"]),
            " / ".join(map(str, row["peak_mib"].values())),
            f"{row['front_end_cpu_ms_per_request']:.1f}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw_chart(rows: list[dict[str, Any]], title: str, output_path: Path) -> None:
    """Write a bar chart of each arm's throughput, grouped by interface and concurrency."""
    from matplotlib.figure import Figure

    groups = list(dict.fromkeys((row["interface"], row["concurrency"]) for row in rows))
    arms = list(dict.fromkeys(row["arm"] for row in rows))
    figure = Figure(figsize=(max(7, 3 + 1.3 * len(groups)), 4), layout="constrained")
    axes, bar_width = figure.subplots(), 0.8 / len(arms)
    for arm_index, arm in enumerate(arms):
        arm_rows = [row for row in rows if row["arm"] == arm]
        group_indices = [groups.index((row["interface"], row["concurrency"])) for row in arm_rows]
        positions = np.array(group_indices) + (arm_index + 0.5) * bar_width - 0.4
        rates = [list(row["requests_per_second"].values()) for row in arm_rows]
        pooled_rates, min_rates, max_rates = np.array(rates).T
        errors = np.abs([pooled_rates - min_rates, max_rates - pooled_rates])
        axes.bar(positions, pooled_rates, bar_width, yerr=errors, label=arm)
    labels = [f"{interface}\nconcurrency {concurrency}" for interface, concurrency in groups]
    axes.set_xticks(range(len(groups)), labels)
    axes.set_ylabel("Requests per second, with the range over repeats")
    axes.set_title(title, parse_math=False, fontsize="medium")
    figure.legend(loc="outside right upper")
    figure.savefig(output_path, dpi=120)
