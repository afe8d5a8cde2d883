"""Imports point down, the core knows no optional feature, and only the backend names a library."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import gmm_xp

ROOT = Path(gmm_xp.__file__).parent
LAYERS = [
    *("_backend", "_model", "_validation", "_columns", "_dataset", "_preprocessing", "_kernels"),
    *("_regularization", "_em", "_initialization", "_fit", "_extensions", "_distribution"),
    *("_migrations", "_io", "_mixture_base", "_mixture_dispatch", "_mixture", "_inference"),
    *("_model_selection", "_estimators", "plot"),
]
SOLVER_LAYERS = ("_model", "_kernels", "_regularization", "_em", "_initialization", "_fit")
FEATURE_TERMS = ("noise_", "_noise", "fixed", "measurement_cov", "n_factors", "bayes", "stream")


def find_imports():
    """Map each module but the top one to the names that it imports."""
    imports = {}
    for path in sorted(set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}):
        parts = path.relative_to(ROOT.parent).with_suffix("").parts
        names = imports[".".join(parts).removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or node.names[0].name)
                names.add(importlib.util.resolve_name(name, ".".join(parts[:-1])))
    return imports


def test_imports_point_down_and_form_no_cycle():
    imports = find_imports()
    assert set(imports) <= set(graphlib.TopologicalSorter(imports).static_order())
    for module, names in imports.items():
        layers = [name.split(".")[1] for name in names if name.startswith("gmm_xp.")]
        assert max(map(LAYERS.index, layers), default=0) <= LAYERS.index(module.split(".")[1]), (
            module
        )


def test_imports_of_array_libraries_stay_in_backend():
    for module, names in find_imports().items():
        libraries = {name.split(".")[0] for name in names} & {"torch", "cupy", "jax", "dask"}
        assert not libraries or module.startswith("gmm_xp._backend"), module


@pytest.mark.parametrize("layer", SOLVER_LAYERS)
def test_conditions_in_core_name_no_optional_feature(layer):
    for path in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.If | ast.IfExp | ast.While):
                condition = ast.unparse(node.test).lower()
                assert not any(term in condition for term in FEATURE_TERMS), (path, condition)
