"""vLLM's FastAPI application: adds AglaMiddleware."""

import functools
from typing import Any

from starlette.middleware import Middleware
from vllm.entrypoints.launchers import app as launcher

from agla_vllm.entrypoints.middleware import AglaMiddleware

from .patching import Function, patch_function


@functools.cache
def install() -> None:
    @patch_function(launcher, "init_entrypoints_middleware", "args", "app")
    def init_middleware(original: Function, args: Any, app: Any, *other_args: Any) -> None:
        original(args, app, *other_args)
        app.user_middleware.append(Middleware(AglaMiddleware))  # Innermost: before any gzip.
