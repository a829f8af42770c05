"""Rules for the source that no linter has."""

import ast
import pathlib
import re

ROOT = pathlib.Path(__file__).parents[1]
PACKAGE = ROOT / "fastclone"
FILES = [path for path in PACKAGE.rglob("*.py*") if path.suffix in (".py", ".pyi")]


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].partition(".")[0]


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
