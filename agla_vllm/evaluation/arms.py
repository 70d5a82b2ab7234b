"""Arms: the decoding configurations that a run compares."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from agla_vllm.config import PLUGIN_NAME, AglaConfig, OptionError, RequestOptions
from agla_vllm.evaluation import EvalError

# The paper's settings. Each arm sends all of them, so that a server's defaults cannot change it.
_SAMPLED = {"temperature": 1, "method": "agla", "view": "pixel", "alpha": 2, "beta": 0.5}
_GREEDY = _SAMPLED | {"temperature": 0, "alpha": 1, "beta": 0.1}
ARMS: dict[str, dict[str, Any]] = {
    "sampling": {"temperature": 1, PLUGIN_NAME: 0},
    "greedy": {"temperature": 0, PLUGIN_NAME: 0},
    "cut": _SAMPLED | {"view": "centre", "alpha": 0},  # No sibling runs, so no matcher is needed.
    "agla": _SAMPLED,
    "agla-greedy": _GREEDY,
    "random-mask": _SAMPLED | {"view": "random"},
    "zoom": _GREEDY | {"view": "zoom"},
    "centre": _GREEDY | {"view": "centre"},
    "vcd": _SAMPLED | {"method": "vcd", "view": "noise", "alpha": 1, "beta": 0.1},
}
CONTROL_VIEWS = ("random", "centre")  # These ignore the query.
DEFAULT_ARMS = "agla,sampling,greedy,cut,random-mask"


@dataclass(frozen=True)
class Arm:
    name: str
    temperature: float
    vllm_xargs: dict[str, Any]

    @cached_property
    def options(self) -> RequestOptions:
        return AglaConfig().resolve_request_options(self.vllm_xargs)

    @property
    def uses_agla(self) -> bool:
        return self.options.agla

    @property
    def has_view(self) -> bool:
        return self.uses_agla and self.options.weights[1] != 0

    @property
    def is_control(self) -> bool:
        return not self.has_view or self.options.view in CONTROL_VIEWS


def parse_arms(text: str) -> list[Arm]:
    """Parse the comma-separated value of `--arms`, dropping duplicates."""
    specs = filter(None, map(str.strip, text.split(",")))
    names = dict.fromkeys(spec.lower() if spec.lower() in ARMS else spec for spec in specs)
    if not names:
        raise EvalError(f"--arms is empty; choose from {', '.join(ARMS)}")
    return list(map(_parse_arm, names))


def _parse_arm(name: str) -> Arm:
    """Parse `BASE:option=value:option=value`, where BASE defaults to `agla`."""
    parts = [part.strip() for part in name.split(":")]
    base = PLUGIN_NAME if "=" in parts[0] else parts.pop(0).lower()
    if base not in ARMS:
        raise EvalError(f"unknown arm {base!r} in --arms; choose from {', '.join(ARMS)}")
    if any("=" not in part for part in parts):
        raise EvalError(f"cannot parse the arm {name!r}; use the form zoom:alpha=2:temperature=1")
    overrides = {
        key.strip().lower().removeprefix(f"{PLUGIN_NAME}_"): value.strip()
        for key, value in (part.split("=", 1) for part in parts)
    }
    values = dict(ARMS[base])
    if PLUGIN_NAME in values and (agla_keys := overrides.keys() - {"temperature"}):
        raise EvalError(
            f"the arm {base} does not use AGLA, so it accepts only temperature, "
            f"got {', '.join(sorted(agla_keys))}"
        )
    if overrides.get("method", values.get("method")) != values.get("method"):
        values = {"temperature": values["temperature"]}  # Each method has its own defaults.
    values |= overrides
    raw_temperature = values.pop("temperature")
    try:
        temperature = float(raw_temperature)
    except ValueError:
        temperature = math.nan
    if not 0 <= temperature <= 2:
        raise EvalError(
            f"in the arm {name!r}: temperature must be between 0 and 2, got {raw_temperature}"
        )
    try:
        options = RequestOptions.parse(values)
    except OptionError as error:
        raise EvalError(f"in the arm {name!r}: {error}") from None
    vllm_xargs: dict[str, Any] = {PLUGIN_NAME: int(options.agla)}
    for key in ("method", "view", "alpha", "beta", *values) if options.agla else ():
        vllm_xargs.setdefault(RequestOptions.get_external_name(key), getattr(options, key))
    return Arm(name, temperature, vllm_xargs)


def _sort_controls_last(arms: list[Arm]) -> list[Arm]:
    """Order the arms: treatments, then controls with AGLA, then controls without it."""
    return sorted(arms, key=lambda arm: (arm.is_control, not arm.uses_agla))


def get_treatment_arm(arms: list[Arm]) -> Arm:
    """Return the arm that the verdict compares with the others."""
    return _sort_controls_last(arms)[0]


def get_comparisons(arms: list[Arm]) -> list[tuple[Arm, Arm]]:
    """Return each combination of two arms once, as (arm, baseline)."""
    ordered = _sort_controls_last(arms)
    return [(arm, baseline) for i, arm in enumerate(ordered) for baseline in ordered[i + 1 :]]


def select_baselines(arms: list[Arm]) -> list[tuple[Arm, Arm]]:
    """Return (arm, baseline) with one baseline per arm, for the report's disagreements.

    A baseline without AGLA is preferred, and then one with the same temperature.
    """

    def get_priority(comparison: tuple[Arm, Arm]) -> tuple[bool, bool]:
        arm, baseline = comparison
        return baseline.uses_agla, arm.temperature != baseline.temperature

    baselines: dict[str, Arm] = {}
    for arm, baseline in sorted(get_comparisons(arms), key=get_priority):
        baselines.setdefault(arm.name, baseline)
    return [(arm, baselines[arm.name]) for arm in arms if arm.name in baselines]
