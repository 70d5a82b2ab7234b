"""Adds the `--agla*` flags to vLLM's argument parser."""

import argparse
from typing import Any

from agla_vllm.config import PLUGIN_NAME, AglaConfig, OptionError
from agla_vllm.errors import install_startup_error_hook


def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add a flag for each field of AglaConfig. Parsing moves them into `additional_config`."""
    flags = {name: AglaConfig.get_external_name(name) for name in AglaConfig.model_fields}
    # Plain `--help` shows only a group's description, so the description lists the flags.
    group = parser.add_argument_group(
        "AGLA",
        f"Decoding that reduces object hallucination: --{PLUGIN_NAME}, "
        f"{', '.join(flags.values())}.",
    )
    group.add_argument(
        f"--{PLUGIN_NAME}",
        action="store_true",
        default=argparse.SUPPRESS,
        help="Apply AGLA to every request that has an image or a video.",
    )
    for name, flag in flags.items():
        kwargs: dict[str, Any] = {"metavar": name.upper()}
        if AglaConfig.model_fields[name].annotation is bool:
            kwargs = {"action": "store_true"}
        help_text = AglaConfig.get_help_text(name)
        group.add_argument(flag, default=argparse.SUPPRESS, help=help_text, **kwargs)

    original_parse = parser.parse_known_args

    def parse_known_args(*args: Any, **kwargs: Any) -> tuple[argparse.Namespace, list[str]]:
        namespace, unknown_args = original_parse(*args, **kwargs)
        try:
            _move_to_additional_config(vars(namespace))
        except OptionError as error:
            parser.error(str(error))
        return namespace, unknown_args

    # vLLM passes the namespace to processes that have not loaded this plugin yet.
    parser.parse_known_args = parse_known_args  # type: ignore[assignment]
    return parser


def _move_to_additional_config(args: dict[str, Any]) -> None:
    flag_values = {
        name: args.pop(f"{PLUGIN_NAME}_{name}")
        for name in AglaConfig.model_fields
        if f"{PLUGIN_NAME}_{name}" in args
    }
    additional_config = args.get("additional_config") or {}
    config = AglaConfig.from_additional_config(additional_config)
    if args.pop(PLUGIN_NAME, False) or config:
        json_values = additional_config.get(PLUGIN_NAME)
        json_values = json_values if isinstance(json_values, dict) else {}
        merged = AglaConfig.parse(json_values | flag_values).model_dump(exclude_unset=True)
        args["additional_config"] = {**additional_config, PLUGIN_NAME: merged}
        install_startup_error_hook()
    elif flag_values:
        flag = AglaConfig.get_external_name(next(iter(flag_values)))
        raise OptionError(f"{flag} needs --{PLUGIN_NAME}")
