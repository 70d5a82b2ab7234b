"""Finds the AGLA front end from the vLLM objects that the patches receive."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agla_vllm.frontend.frontend import AglaFrontend

_OWNER_ATTRIBUTE = "_agla_frontend_owner"
_REFERENCE_ATTRIBUTE = "_agla_frontend"


def attach_frontend(engine: Any, frontend: AglaFrontend) -> None:
    """Make `engine` own `frontend`, and make it reachable from the engine's components."""
    setattr(engine, _OWNER_ATTRIBUTE, frontend)
    # Weak references, so that deleting the engine frees the matcher without a reference cycle.
    for component in (engine, engine.renderer, engine.input_processor, engine.output_processor):
        setattr(component, _REFERENCE_ATTRIBUTE, weakref.ref(frontend))


def get_frontend(component: object) -> AglaFrontend | None:
    """Return the front end of an engine, renderer, input processor or output processor.

    Returns None if that engine runs without AGLA.
    """
    reference = getattr(component, _REFERENCE_ATTRIBUTE, None)
    return reference() if reference else None
