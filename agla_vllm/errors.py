"""Start-up errors, and how a command line prints them."""

import functools
import sys
from types import TracebackType


class StartupError(Exception):
    """A configuration problem whose message alone states the cause and the remedy."""


class IncompatibleConfigError(StartupError, ValueError):
    """A vLLM configuration under which AGLA cannot run or cannot be exact."""

    def __init__(self, *reasons: str) -> None:
        super().__init__(f"--agla cannot be used with {'; nor with '.join(reasons)}.")


class MatcherError(StartupError, RuntimeError):
    """A matcher cannot be loaded, placed or reached."""


@functools.cache
def install_startup_error_hook() -> None:
    """Print an uncaught StartupError without its traceback."""
    previous_hook = sys.excepthook

    def print_exception(
        error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, StartupError):
            print(f"Error: {error}", file=sys.stderr)
        else:
            previous_hook(error_type, error, traceback)

    sys.excepthook = print_exception
