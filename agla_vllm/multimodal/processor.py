"""Multimodal processors for views: vLLM's own has one thread, which new requests need."""

import copy
import sys
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.renderers import BaseRenderer

_workqueue_lock = threading.Lock()


def get_processor_lock() -> AbstractContextManager[Any]:
    """Return the lock that every thread holds while it runs a multimodal processor.

    numba's `workqueue` threading layer, which Kimi's processors use, aborts the process when two
    threads enter it. vLLM's warm-up selects the layer. Other processors need no lock.
    """
    if numba := sys.modules.get("numba"):
        with suppress(ValueError):  # No parallel function has run.
            if numba.threading_layer() == "workqueue":
                return _workqueue_lock
    return nullcontext()


class ViewProcessorPool:
    """Gives each concurrent caller its own processor, since vLLM never shares one."""

    def __init__(self, renderer: BaseRenderer) -> None:
        """Copy `renderer`. Call this before the front end is attached, so that no patch applies."""
        self._template = copy.copy(renderer)
        # Siblings overtake other requests, and the cache that the engine mirrors depends on their
        # order. A separate cache would take gigabytes for views that seldom recur.
        self._template._mm_processor_cache = self._template._mm_processor_only_cache = None
        self._creation_lock = threading.Lock()
        # A stack, so that further processors are loaded only under contention.
        self._idle_renderers = [self._create_renderer()]

    def get_template_processor(self) -> Any:
        """Return vLLM's own processor, for calls that neither tokenize nor process media."""
        return self._template.mm_processor

    def process_prompt(self, prompt: dict[str, Any], arrival_time: float) -> dict[str, Any]:
        try:
            renderer = self._idle_renderers.pop()
        except IndexError:
            renderer = self._create_renderer()
        try:
            return renderer.process_for_engine(prompt, arrival_time, skip_mm_cache=True)
        except ValueError as error:
            # vLLM wraps a processor's error in one that gives the inputs instead of the cause.
            raise error.__cause__ or error from None
        finally:
            self._idle_renderers.append(renderer)

    def _create_renderer(self) -> BaseRenderer:
        renderer = copy.copy(self._template)
        with self._creation_lock:
            # With another tokenizer object, vLLM also loads another transformers processor.
            renderer.mm_processor = MULTIMODAL_REGISTRY.create_processor(
                renderer.model_config, tokenizer=_copy_tokenizer(renderer.tokenizer)
            )
        return renderer


def _copy_tokenizer(tokenizer: Any) -> Any:
    """Return a shallow copy. For vLLM's thread-safe wrapper, `copy.copy` returns one object."""
    if tokenizer is None:
        return None
    tokenizer_copy = object.__new__(type(tokenizer))
    vars(tokenizer_copy).update(vars(tokenizer))
    return tokenizer_copy
