"""The `agla` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from agla_vllm.config import AglaConfig, ViewOptions
from agla_vllm.evaluation import command as evaluation


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="agla", description="Tools for `vllm serve --agla`.")
    subparsers = parser.add_subparsers(required=True, dest="command")
    view_parser = subparsers.add_parser("view", help="Write the view that a sibling would receive.")
    view_parser.add_argument("image", type=Path, help="The input image file.")
    view_parser.add_argument("query", help="The text to match against the image.")
    view_parser.add_argument("-o", "--out", type=Path, required=True, help="The output image file.")
    view_parser.add_argument(
        "--matcher", default="siglip", help=AglaConfig.get_help_text("matcher", "siglip")
    )
    view_parser.add_argument(
        "--device", help="The matcher's device. Default: the GPU if there is one."
    )
    view_parser.add_argument(
        "--seed", type=int, help="The request's seed, for the `random` and `noise` views."
    )
    view_parser.add_argument(
        "--explain", action="store_true", help="Write the image, heat map and view side by side."
    )
    for name, option in ViewOptions.model_fields.items():
        flag = f"--{name.replace('_', '-')}"
        view_parser.add_argument(flag, default=option.default, help=ViewOptions.get_help_text(name))
    view_parser.set_defaults(run=_write_view)
    eval_parser = subparsers.add_parser("eval", help="Measure whether AGLA helps a server's model.")
    evaluation.add_arguments(eval_parser)
    eval_parser.set_defaults(run=evaluation.evaluate)

    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        hint = " Run the same command to resume." * (arguments.command == "eval")
        parser.exit(130, f"agla {arguments.command}: interrupted.{hint}\n")
    except (OSError, ValueError, RuntimeError) as error:
        parser.exit(1, f"agla {arguments.command}: {error}\n")


def _write_view(arguments: argparse.Namespace) -> None:
    output_path = arguments.out
    if output_path.exists() and output_path.samefile(arguments.image):
        raise ValueError(f"--out {output_path} is the input image; choose another path")
    if not output_path.parent.is_dir():
        raise ValueError(f"--out {output_path}: directory {output_path.parent} does not exist")
    if output_path.suffix.lower() not in Image.registered_extensions():
        raise ValueError(f"--out {output_path} has no image extension; use .png or .jpg")

    # These imports take seconds, so they are deferred to keep --help fast.
    from transformers import logging

    from agla_vllm import make_view

    logging.set_verbosity_error()
    names = "image", "query", "matcher", "device", "seed", "explain", *ViewOptions.model_fields
    make_view(**{name: getattr(arguments, name) for name in names}).save(output_path)
