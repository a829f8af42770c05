"""The package's imports run one way."""

import ast
import graphlib
import pathlib

PACKAGE = pathlib.Path(__file__).parents[1] / "fastclone"


def imported_files(path):
    """At import time: not for type checking only, and not inside a function."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            names = [base / alias.name for alias in node.names] if base.is_dir() else [base]
            yield from (name.with_suffix(".py") for name in names)


def test_imports_have_no_cycle():
    graph = {path: set(imported_files(path)) for path in PACKAGE.rglob("*.py")}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index(PACKAGE / "_rebuild.py") < order.index(PACKAGE / "_deepcopy.py")
