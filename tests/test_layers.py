"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import lmppl
from lmppl.models.registry import MODEL_REGISTRY

ROOT = Path(lmppl.__file__).parent
# From the lowest to the highest. A module that is listed by itself is not in the layer of its package.
LAYERS = [
    "version",
    "errors",
    "utils",
    "config",
    "data",
    "config.job_file",
    "tokenization",
    "windowing",
    "models",
    "metrics",
    "storage",
    "reporting",
    "distributed",
    "pipeline",
    "filtering",
    "api",
    "integrations",
    "cli",
    "__main__",
    "",
]
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.rglob("*.py"))
}


def iter_imports(module):
    """Also those inside functions, and those that the model registry makes by name."""
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)
    if module == "lmppl.models.registry":
        yield from (f"lmppl.models.{kind.factory_path.partition(':')[0]}" for kind in MODEL_REGISTRY)


GRAPH = {module: set(iter_imports(module)) & MODULES.keys() for module in MODULES}


def test_no_module_imports_from_a_later_layer():
    def get_layer_index(module):
        name = module.partition(".")[2]
        return LAYERS.index(name if name in LAYERS else name.partition(".")[0])

    assert [
        (module, other)
        for module in GRAPH
        for other in GRAPH[module]
        if get_layer_index(other) > get_layer_index(module)
    ] == []


def test_there_is_no_circle_of_imports():
    assert set(TopologicalSorter(GRAPH).static_order()) == set(MODULES)


def test_only_the_entry_points_import_by_name():
    by_name = {module for module in MODULES if {"importlib", "pkgutil"} & set(iter_imports(module))}
    assert by_name == {"lmppl", "lmppl.models.registry"}


@pytest.mark.parametrize("library", ["torch", "transformers", "triton", "peft"])
def test_only_the_neural_package_imports(library):
    users = {
        module
        for module in MODULES
        if any(name.partition(".")[0] == library for name in iter_imports(module))
    }
    assert users
    assert all(module.startswith("lmppl.models.neural.") for module in users)
