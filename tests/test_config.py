import math
import re
from pathlib import Path

import pytest

from agla_vllm.config import AglaConfig, OptionError, RequestOptions


def test_a_request_overrides_only_the_options_that_it_sets():
    config = AglaConfig.parse({"alpha": 1, "beta": 0.1})
    options = config.resolve_request_options(
        {"agla_beta": "0.25", "agla_pairing": " Eager", "other": []}
    )
    assert (options.agla, options.alpha, options.beta, options.pairing) == (True, 1, 0.25, "eager")


@pytest.mark.parametrize(
    ("server_options", "extra_args", "expected"),
    [
        ({}, {"agla_method": " VCD"}, ((2, -1), 0.1, "noise")),
        ({"method": "vcd"}, {}, ((2, -1), 0.1, "noise")),
        ({"method": "vcd", "alpha": 3}, {"agla_method": "vcd"}, ((4, -3), 0.1, "noise")),
        ({"method": "vcd", "alpha": 3}, {"agla_method": "agla"}, ((1, 2), 0.5, "pixel")),
        ({"alpha": 3, "view": "zoom"}, {"agla_method": "vcd"}, ((2, -1), 0.1, "noise")),
        ({}, {"agla_method": "vcd", "agla_beta": 0, "agla_view": "soft"}, ((2, -1), 0, "soft")),
        ({"beta": 0.3, "view": "zoom"}, {"agla_method": "view-only"}, ((0, 1), 0, "zoom")),
    ],
)
def test_each_method_has_its_own_defaults(server_options, extra_args, expected):
    options = AglaConfig.parse(server_options).resolve_request_options(extra_args)
    assert (options.weights, options.beta, options.view) == expected


@pytest.mark.parametrize("value", [0, False, "0", "false", 0.0])
def test_every_false_value_disables_agla(value):
    assert not AglaConfig().resolve_request_options({"agla": value}).agla


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("agla_beta", 1.5, "agla_beta must be between 0 and 1, got 1.5"),
        ("agla_beta", -0.1, "agla_beta must be between 0 and 1, got -0.1"),
        ("agla_alpha", math.nan, "agla_alpha must be between 0 and 100, got nan"),
        ("agla_alpha", [1], "agla_alpha must be between 0 and 100, got [1]"),
        ("agla", 2, "agla must be 0 or 1, got 2"),
        ("agla_pairing", "soon", "agla_pairing must be auto, lazy or eager, got 'soon'"),
        ("agla_method", "dola", "agla_method must be agla, vcd or view-only, got 'dola'"),
        ("agla_method", ["vcd"], "agla_method must be agla, vcd or view-only"),
        ("agla_view", "pixels", "agla_view must be pixel, patch, soft,"),
        ("agla_ratio", 1, "agla_ratio must be at least 0 and below 1, got 1"),
        ("agla_view_size", 10**6, "agla_view_size must be an integer between 16 and 4096"),
        ("agla_query", 7, "agla_query must be text"),
        ("agla_alpah", 1, "Unknown AGLA key 'agla_alpah'; choose from agla, agla_alpha,"),
        ("AGLA-beta", 1, "Unknown AGLA key 'AGLA-beta'"),
        ("agla_matcher", "siglip", "Unknown AGLA key 'agla_matcher'"),
        ("agla_metadata", [2], "Unknown AGLA key 'agla_metadata'"),
    ],
)
def test_the_error_names_an_invalid_key(key, value, message):
    with pytest.raises(OptionError, match=re.escape(message)):
        AglaConfig().resolve_request_options({key: value})


def test_additional_config_enables_agla_even_when_empty():
    assert (
        AglaConfig.from_additional_config({"agla": {}})
        == AglaConfig.from_additional_config({"agla": True})
        == AglaConfig()
    )
    assert (
        AglaConfig.from_additional_config({"other": 1})
        is AglaConfig.from_additional_config({"agla": False})
        is None
    )
    with pytest.raises(OptionError, match="Unknown AGLA option 'macher'"):
        AglaConfig.from_additional_config({"agla": {"macher": "siglip"}})
    with pytest.raises(OptionError, match="must be a dict"):
        AglaConfig.from_additional_config({"agla": "siglip"})


def test_the_docs_table_matches_the_option_declarations():
    rows = []
    for name in AglaConfig.model_fields | RequestOptions.model_fields:
        option_classes = [cls for cls in (AglaConfig, RequestOptions) if name in cls.model_fields]
        flag, key = (
            f"`{k.get_external_name(name)}`" if k in option_classes else ""
            for k in (AglaConfig, RequestOptions)
        )
        rows.append(f"| {flag} | {key} | {option_classes[0].get_help_text(name)} |")
    table = "\n".join(rows)
    page = (Path(__file__).parents[1] / "docs/options.md").read_text()
    assert table in page, f"docs/options.md must contain:\n{table}"
