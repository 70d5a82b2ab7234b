"""Enables Triton's interpreter, even after Triton has been imported, and reduces its overhead."""

import dataclasses
import functools
import os
import sys
from typing import Any


def interpret_triton() -> None:
    """Make every Triton kernel run in the interpreter."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return
    os.environ["TRITON_INTERPRET"] = "1"
    if "triton" not in sys.modules:
        return

    # `triton.jit` reads TRITON_INTERPRET at import time, so functions such as `tl.max` are already
    # bound to the compiler.
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    get_interpreted_function = functools.cache(InterpretedFunction)

    def call(self: JITFunction, *args: Any, **kwargs: Any) -> Any:
        return get_interpreted_function(self.fn)(*args, **kwargs)

    def run(self: JITFunction, *args: Any, **kwargs: Any) -> Any:
        return get_interpreted_function(self.fn).run(*args, **kwargs)

    JITFunction.__call__, JITFunction.run = call, run


@functools.cache
def patch_interpreter_caching() -> None:
    """Remove three redundant computations that take most of the interpreter's time."""
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # `_get_np_dtype` rebuilds its dtype table for each operation. Pointer types are unhashable.
    get_dtype = interpreter._get_np_dtype
    get_cached_dtype = functools.cache(get_dtype)
    interpreter._get_np_dtype = lambda dtype: (
        get_dtype(dtype) if dtype.scalar.is_ptr() else get_cached_dtype(dtype.scalar)
    )

    # The interpreter checks each integer operation for overflow, but never asserts on the result.
    interpreter_builder.options = dataclasses.replace(
        interpreter_builder.options, sanitize_overflow=False
    )

    # `__call__` patches `triton.language` again on each nested call. Once per launch is enough.
    original_run, original_call = InterpretedFunction.run, InterpretedFunction.__call__
    patched_functions: set[InterpretedFunction] = set()

    def call(self: InterpretedFunction, *args: Any, **kwargs: Any) -> Any:
        if self in patched_functions:
            return self.rewrite()(*args, **kwargs)
        patched_functions.add(self)
        return original_call(self, *args, **kwargs)

    def run(self: InterpretedFunction, *args: Any, **kwargs: Any) -> Any:
        patched_functions.clear()  # The previous launch reverted its patches.
        return original_run(self, *args, **kwargs)

    InterpretedFunction.__call__, InterpretedFunction.run = call, run
