"""Sets of dotted names."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Set
from typing import Any

# With more paths than this, going up from each name is quicker than trying each path on it.
_FEW_PATHS = 8


def joined(path: str, name: str) -> str:
    """Joins a path and a name with a dot. Either may be empty."""
    return f"{path}.{name}" if path and name else path or name


def prefix_of(path: str) -> str:
    return path and f"{path}."


def lineage(name: str) -> Iterator[str]:
    """The name, then each path above it up to the root's."""
    yield name
    while name:
        name = name.rpartition(".")[0]
        yield name


def nearest(name: str, paths: Container[str]) -> str | None:
    """The longest of `paths` that is the name or lies above it."""
    return next(filter(paths.__contains__, lineage(name)), None)


def under(paths: Set[str], names: Mapping[str, Any]) -> set[str]:
    """The names that are one of these paths, or lie under one."""
    if not paths:
        return set()
    named = names.keys() & paths
    if len(above := paths - named) > _FEW_PATHS or "" in above:
        return named | {name for name in names if not above.isdisjoint(lineage(name))}
    stems = tuple(f"{path}." for path in above)
    return named.union([name for name in names if name.startswith(stems)]) if above else named


def split_by_owner(paths: Iterable[str], values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """For each of `paths`, none of which lies under another, the entries under it, in order."""
    groups: dict[str, dict[str, Any]] = {path: {} for path in paths}
    if "" in groups:
        return {"": dict(values)}
    stems = tuple(map(prefix_of, groups)) if len(groups) <= _FEW_PATHS else ""
    for name in [name for name in values if name.startswith(stems)]:
        if (owner := nearest(name.rpartition(".")[0], groups)) is not None:
            groups[owner][name] = values[name]
    return groups


def outermost(modules: list[tuple[str, Any]]) -> dict[str, Any]:
    """The modules that lie under no other, by path. `modules` must list parents first."""
    found: dict[str, Any] = {}
    for path, module in modules:
        if not found or nearest(path, found) is None:
            found[path] = module
    return found
