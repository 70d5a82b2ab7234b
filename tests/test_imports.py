"""Checks the direction of imports and the package list, by parsing the source."""

import ast
import importlib.util
import tomllib
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORIES = ("agla_vllm", "patches", "benchmarks", "examples", "tools")

# A component is a top-level module or subpackage of agla_vllm, or another source directory.
# "agla_vllm" is the package's __init__.py, which exports make_view.
OPTIONS = {"config", "errors", "registry"}
ENGINE = {*OPTIONS, "protocol", "utils", "vllm"}
PLUGIN = {
    *ENGINE,
    *("agla_vllm", "arg_utils", "core", "cpu", "entrypoints", "evaluation", "frontend"),
    *("matching", "models", "multimodal", "startup", "worker"),
}
ALLOWED_DEPENDENCIES = {
    "errors": set(),
    "registry": set(),
    "config": {"errors", "registry"},
    "arg_utils": OPTIONS,
    "protocol": {*OPTIONS, "vllm"},
    "utils": {"errors"},
    # These run without vLLM.
    "matching": {*OPTIONS, "utils"},
    "agla_vllm": {"matching"},
    "evaluation": {*OPTIONS, "agla_vllm", "matching", "utils"},
    "cli": {*OPTIONS, "agla_vllm", "evaluation", "matching", "utils"},
    # The engine core's and the worker's processes load no matcher and no front end.
    "core": ENGINE,
    "worker": ENGINE,
    "cpu": {"utils", "vllm"},
    "models": {"vllm"},
    # The API server's process.
    "multimodal": {*ENGINE, "matching"},
    "startup": {*ENGINE, "matching", "multimodal"},
    "frontend": {*ENGINE, "matching", "multimodal"},
    "entrypoints": {*ENGINE, "frontend"},
    # Only tools/ imports patches/, and nothing imports tests/.
    "patches": PLUGIN,
    "benchmarks": PLUGIN,
    "tools": {*PLUGIN, "patches"},
    "examples": {"agla_vllm", "vllm"},
}


def list_source_paths(*directories):
    return sorted(path for name in directories for path in (REPOSITORY_ROOT / name).rglob("*.py"))


def get_package_name(path):
    """Return the import name of the package that contains `path`."""
    parts = path.parent.relative_to(REPOSITORY_ROOT).parts
    return ".".join(("agla_vllm", *parts) if parts[0] == "patches" else parts)


def get_component(name):
    """Return the component of a dotted name, or None for a third party other than vLLM."""
    root, *children = name.split(".")
    if root == "agla_vllm" and children and children[0] not in ("__init__", "make_view"):
        return children[0]
    return root if root in (*SOURCE_DIRECTORIES, "tests", "vllm") else None


def iter_imports(source, package_name):
    """Yield the line number and absolute name of each import, including those in functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative_name = "." * node.level + (node.module or "")
            module_name = importlib.util.resolve_name(relative_name, package_name)
            yield from ((node.lineno, f"{module_name}.{alias.name}") for alias in node.names)


def get_path_component(path):
    return get_component(f"{get_package_name(path)}.{path.stem}")


def test_the_table_lists_every_component():
    components = set(map(get_path_component, list_source_paths(*SOURCE_DIRECTORIES)))
    assert components == set(ALLOWED_DEPENDENCIES)


@pytest.mark.parametrize("component", ALLOWED_DEPENDENCIES)
def test_a_component_imports_only_its_allowed_dependencies(component):
    allowed = {*ALLOWED_DEPENDENCIES[component], component, None}
    violations = [
        f"{path.relative_to(REPOSITORY_ROOT)}:{line_number} imports {name}"
        for path in list_source_paths(*SOURCE_DIRECTORIES)
        if get_path_component(path) == component
        for line_number, name in iter_imports(path.read_text(), get_package_name(path))
        if get_component(name) not in allowed
    ]
    assert violations == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import vllm.config", "vllm"),
        ("from agla_vllm import frontend", "frontend"),
        ("from ..matching.views import masks", "matching"),
        ("def load():\n    from agla_vllm.patches import register", "patches"),
        ("from tests.support import engines", "tests"),
    ],
)
def test_each_form_of_import_is_detected(source, expected):
    [(_, name)] = iter_imports(source, "agla_vllm.core")
    assert get_component(name) == expected


def test_pyproject_lists_every_package():
    pyproject = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    expected = set(map(get_package_name, list_source_paths("agla_vllm", "patches")))
    assert sorted(pyproject["tool"]["setuptools"]["packages"]) == sorted(expected)
