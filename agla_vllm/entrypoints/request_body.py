"""Reads AGLA's keys from a request's JSON body, before its prompt is rendered."""

import reprlib
from collections.abc import Mapping
from typing import Any

from agla_vllm.config import PLUGIN_NAME, AglaConfig, OptionError, RequestOptions
from agla_vllm.frontend.request_context import RequestContext


def read_request_body(
    context: RequestContext, body: Mapping[str, Any], config: AglaConfig | None
) -> None:
    """Record in `context` whether the request asks for AGLA. `config` is None without --agla.

    Raises:
        OptionError: If a key is invalid or misplaced, or the server cannot provide AGLA.
    """
    sampling_params = body.get("sampling_params")  # Of /inference/v1/generate.
    nested_args = sampling_params.get("extra_args") if isinstance(sampling_params, dict) else None
    for extra_args in (body.get("vllm_xargs"), nested_args):
        if isinstance(extra_args, dict):
            context.default_extra_args |= RequestOptions.filter_keys(extra_args)
    misplaced_args = RequestOptions.filter_keys(body)
    if config is None:
        reject_agla_keys(misplaced_args | context.default_extra_args)
        return
    if misplaced_args:
        key = reprlib.repr(next(iter(misplaced_args)))
        raise OptionError(
            f"{key} is at the top level of the body, where it has no effect. Move it into "
            f'vllm_xargs, as in "vllm_xargs": {{"{PLUGIN_NAME}": 0}}.'
        )
    context.is_enabled = config.resolve_request_options(context.default_extra_args).agla
    context.is_bypassed = config.opt_in and not context.is_enabled


def reject_agla_keys(extra_args: Mapping[str, Any]) -> None:
    """On an engine without AGLA, raise OptionError if a request asks for it."""
    if (key := RequestOptions.find_enabling_key(extra_args)) is not None:
        raise OptionError(
            f"This request asks for AGLA with {reprlib.repr(key)}, but the server was started "
            f'without --{PLUGIN_NAME} (offline, additional_config={{"{PLUGIN_NAME}": {{}}}}). '
            f"Restart it with that option, or set {PLUGIN_NAME}: 0 to decode without AGLA."
        )
