"""Report the patched or overridden vLLM functions whose source differs from the recorded one."""

import argparse
import hashlib
import importlib
import inspect
import json
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

RECORD_PATH = Path(__file__).with_name("patch_targets.json")
# Not discoverable: replaced by assignment, used as a mixin, or relied on in their entirety.
EXTRA_TARGETS = (
    "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:"
    "QwenGatedDeltaNetAttention._forward_core",
    "vllm.model_executor.layers.utils:default_unquantized_gemm",
    "vllm.v1.core.sched.async_scheduler:AsyncScheduler",
    "vllm.v1.engine.core_client:DPLBAsyncMPClient",
    "vllm.v1.worker.gpu.metrics.logits:",
    "vllm.v1.worker.gpu.sample.gumbel:",
    "vllm.v1.worker.gpu.sample.logprob:",
    "vllm.v1.worker.mamba_utils:",
)


def list_plugin_modules() -> list[str]:
    """Return the name of every module and subpackage of agla_vllm, recursively."""
    # patches/ is outside agla_vllm's directory in a checkout, so it is a second root.
    roots = map(importlib.import_module, ("agla_vllm", "agla_vllm.patches"))
    # A package that fails to import is still listed, and `iter_findings` reports its error.
    modules = (
        module
        for root in roots
        for module in pkgutil.walk_packages(root.__path__, f"{root.__name__}.", lambda _: None)
    )
    return sorted({module.name for module in modules})


def discover_targets() -> list[str]:
    """Return every patch target's name. Installs every patch, so it needs a compatible vLLM."""
    importlib.import_module("vllm.entrypoints.launchers.run_batch")  # Patched only if imported.
    from agla_vllm.patches.patching import PATCH_TARGETS

    overridden: list[Any] = []
    for module in map(importlib.import_module, list_plugin_modules()):
        if module.__name__.startswith("agla_vllm.patches.") and hasattr(module, "install"):
            module.install()
        overridden += _iter_overridden_methods(module)
    functions = map(inspect.unwrap, (*PATCH_TARGETS, *overridden))
    names = {f"{function.__module__}:{function.__qualname__}" for function in functions}
    return sorted(names.union(EXTRA_TARGETS))


def _iter_overridden_methods(module: ModuleType) -> Iterator[Any]:
    """Yield each vLLM method that a class defined in `module` overrides."""
    for _, plugin_class in inspect.getmembers(module, inspect.isclass):
        if plugin_class.__module__ == module.__name__:
            bases = [base for base in plugin_class.__mro__ if base.__module__.startswith("vllm.")]
            members = (
                getattr(base, name, None) for base in bases[:1] for name in vars(plugin_class)
            )
            for method in filter(inspect.isroutine, members):
                if str(getattr(method, "__module__", "")).startswith("vllm."):
                    yield method


def compute_source_digest(name: str) -> str | None:
    """Return a digest of the source of "module:qualname", or None if it does not exist."""
    try:
        source = inspect.getsource(pkgutil.resolve_name(name))
    except (ImportError, AttributeError):
        return None
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def iter_findings(recorded_digests: dict[str, str]) -> Iterator[str]:
    """Yield a line per changed or missing target, and per plugin module that fails to import."""
    for name, recorded_digest in recorded_digests.items():
        if (digest := compute_source_digest(name)) != recorded_digest:
            yield f"{'changed' if digest else 'missing':8} {name}"
    for name in list_plugin_modules():
        try:
            importlib.import_module(name)
        except Exception as error:
            yield f"{'broken':8} {name}: {error!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--record", action="store_true", help="Record the digests of the installed vLLM."
    )
    args = parser.parse_args()
    import vllm
    from vllm.platforms import current_platform  # noqa: F401  # Selects Triton's mode.

    if args.record:
        digests = {name: compute_source_digest(name) for name in discover_targets()}
        record_text = json.dumps({"vllm": vllm.__version__, "targets": digests}, indent=2)
        RECORD_PATH.write_text(record_text + "\n")
    record = json.loads(RECORD_PATH.read_text())
    findings = list(iter_findings(record["targets"]))
    for finding in findings:
        print(finding)
    print(
        f"vLLM {vllm.__version__} against {record['vllm']}: "
        f"{len(record['targets'])} patch targets, {len(findings)} findings."
    )
    sys.exit(bool(findings))


if __name__ == "__main__":
    main()
