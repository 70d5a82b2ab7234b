"""Wraps a function of vLLM's, after checking that it has the expected signature."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from agla_vllm.errors import StartupError

Function = Callable[..., Any]

PATCH_TARGETS: list[Function] = []  # Every function that was checked, for `make seams`.


class PatchTargetError(StartupError, RuntimeError):
    """The installed vLLM lacks a function that the plugin patches or overrides."""


def check_signature(owner: type | ModuleType, name: str, *parameters: str) -> Function:
    """Return `owner.name`. Raises PatchTargetError unless its parameters start with these."""
    function = getattr(owner, name, None)
    actual = tuple(inspect.signature(function).parameters) if function else ()
    if function is None or actual[: len(parameters)] != parameters:
        raise PatchTargetError(
            f"agla-vllm needs {owner.__name__}.{name}({', '.join(parameters)}), which this vLLM "
            "lacks. Install the vLLM that this package pins."
        )
    PATCH_TARGETS.append(function)
    return function


def patch_function(
    owner: type | ModuleType, name: str, *parameters: str
) -> Callable[[Function], None]:
    """Return a decorator that replaces `owner.name` by a wrapper.

    The wrapper gets the original function as its first argument.
    """

    def install_wrapper(wrapper: Function) -> None:
        original = check_signature(owner, name, *parameters)

        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await wrapper(original, *args, **kwargs)

        is_async = inspect.iscoroutinefunction(original)
        patched = functools.wraps(original)(call_async if is_async else call)
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(patched) if is_static else patched)

    return install_wrapper
