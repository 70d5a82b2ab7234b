"""Exact AGLA decoding for vLLM."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agla_vllm.matching.preview import make_view

__all__ = ["make_view"]


def __getattr__(name: str) -> Any:
    # Every vLLM process imports this package, so the matchers are imported on first use.
    if name == "make_view":
        from agla_vllm.matching.preview import make_view

        return make_view
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
