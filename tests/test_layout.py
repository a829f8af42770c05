"""The package's imports run one way, down the table in docs/architecture.md."""

import ast
import graphlib
import pathlib
import re

ROOT = pathlib.Path(__file__).parents[1]
PACKAGE = ROOT / "fastclone"
FILES = [path for path in PACKAGE.rglob("*.py") if not path.name.startswith("__")]


def run_time_nodes(node):
    """Those inside functions too, but none that is for type checking only."""
    yield node
    is_typing = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_typing else ast.iter_child_nodes(node):
        yield from run_time_nodes(child)


def imported_files(path):
    for node in run_time_nodes(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            names = [base / alias.name for alias in node.names] if base.is_dir() else [base]
            yield from (name.with_suffix(".py") for name in names)


def documented_rows():
    """The row of each file in the table, which may name a whole folder."""
    text = (ROOT / "docs" / "architecture.md").read_text()
    table = text.partition("| `fastclone/` |")[2].partition("\n\n")[0]
    return {
        path: row
        for row, line in enumerate(table.splitlines()[2:])
        for name in re.findall("`(.+?)`", line.split("|")[1])
        for path in FILES
        if path.parent == PACKAGE / name or path == PACKAGE / f"{name}.py"
    }


def test_imports_have_no_cycle():
    graph = {path: set(imported_files(path)) for path in FILES}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index(PACKAGE / "_build.py") < order.index(PACKAGE / "_native.py")
    assert PACKAGE / "_build.py" in graph[PACKAGE / "_native.py"]


def test_imports_run_down_the_documented_table():
    rows = documented_rows()
    assert set(FILES) - rows.keys() == set()
    imports = [(path, other) for path in FILES for other in imported_files(path)]
    assert [(path.name, other.name) for path, other in imports if rows[other] < rows[path]] == []


def unguarded(node, is_late=False):
    """The line of each use of what could leave a lock held in a forked child."""
    if isinstance(node, ast.With) and ast.unparse(node.items[0]) == "_forks.importing":
        return
    if is_late and isinstance(node, (ast.Import, ast.ImportFrom)):
        yield node.lineno
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "importlib.import_module":
        yield node.lineno
    if "functools.cached_property" in map(ast.unparse, getattr(node, "decorator_list", ())):
        yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from unguarded(child, is_late or isinstance(node, ast.FunctionDef))


def test_late_imports_and_cached_properties_are_safe_to_fork_in():
    paths = set(PACKAGE.rglob("*.py")) - {PACKAGE / "_forks.py"}
    assert [(p.name, line) for p in paths for line in unguarded(ast.parse(p.read_text()))] == []
    assert list(unguarded(ast.parse("def late():\n    import os"))) == [2]
