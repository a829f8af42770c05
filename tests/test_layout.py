"""The package's imports run one way, down the table in docs/architecture.md."""

import ast
import graphlib
import pathlib
import re

ROOT = pathlib.Path(__file__).parents[1]
PACKAGE = ROOT / "fastclone"
FILES = [path for path in PACKAGE.rglob("*.py*") if path.suffix in (".py", ".pyi")]


def file_of(path):
    candidates = path / "__init__.py", path.with_suffix(".py"), path.with_suffix(".pyi")
    return next((file for file in candidates if file.exists()), None)


def imported_files(path):
    """Inside functions too, and those that are for type checking only."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            yield from (file_of(base / alias.name) or file_of(base) for alias in node.names)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            assert "fastclone" not in ast.unparse(node), f"{path} must import relatively"


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].partition(".")[0]


def documented_rows():
    text = (ROOT / "docs" / "architecture.md").read_text()
    table = text.partition("| `fastclone/` |")[2].partition("\n\n")[0]
    return {
        name.rstrip("/"): row
        for row, line in enumerate(table.splitlines()[2:])
        for name in re.findall("`(.+?)`", line.split("|")[1])
    }


def test_imports_have_no_cycle():
    graph = {path: set(imported_files(path)) for path in FILES}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index(PACKAGE / "_native/build.py") < order.index(PACKAGE / "_native/__init__.py")
    assert PACKAGE / "_C.pyi" in graph[PACKAGE / "_protocol/copier.py"]


def test_imports_run_down_the_documented_table():
    rows = documented_rows()
    assert set(map(layer_of, FILES)) == rows.keys()
    imports = [(path, other) for path in FILES for other in imported_files(path)]
    assert [pair for pair in imports if rows[layer_of(pair[1])] < rows[layer_of(pair[0])]] == []


def test_only_mend_is_imported_from_the_code_for_user_hooks():
    fenced = PACKAGE / "_pipeline/user_hooks"
    entered = {
        other
        for path in FILES
        for other in imported_files(path)
        if other.parent == fenced != path.parent
    }
    assert entered == {fenced / "mend.py"}


def test_the_layers_know_nothing_of_fsdp_torchscript_or_optimizers():
    names = re.compile(r"fsdp|FSDP|torch\.jit|ScriptModule|DTensor|torch\.optim|Optimizer|LRSched")
    layers = [path for path in FILES if layer_of(path) != "_kinds"]
    nodes = ((path, node) for path in layers for node in ast.walk(ast.parse(path.read_text())))
    code = ((path, ast.unparse(n)) for path, n in nodes if isinstance(n, (ast.Name, ast.Attribute)))
    assert [(path.name, text) for path, text in code if names.search(text)] == []


def unguarded(node, is_late=False):
    """The line of each use of what could leave a lock held in a forked child."""
    if isinstance(node, ast.With) and ast.unparse(node.items[0]) == "forks.importing":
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
    paths = set(PACKAGE.rglob("*.py")) - {PACKAGE / "_internals/forks.py"}
    assert [(p.name, line) for p in paths for line in unguarded(ast.parse(p.read_text()))] == []
    assert list(unguarded(ast.parse("def late():\n    import os"))) == [2]
