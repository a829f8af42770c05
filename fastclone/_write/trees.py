"""Lists two trees of ordinary modules, for pairing by position where there is no native walk.

Each step maps C functions over a whole level of modules, so that no Python code runs for each
module.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._internals import classes, loading, torch_nn
from .roles import Role, native_rules, role_of_class

_chain = itertools.chain.from_iterable
_tables = operator.itemgetter(*torch_nn.REGISTRIES, torch_nn.NON_PERSISTENT)


class Tree(NamedTuple):
    parameters: list[Any]
    # The persistent buffers only.
    buffers: list[Any]
    # The modules that have non-persistent buffers.
    caching: list[Any]


def uniform_trees(roots: list[Any], roles: tuple[int, int]) -> tuple[Tree, Tree] | None:
    """Lists both trees. None if their names differ anywhere, or a module has its side's role."""
    try:
        ours, theirs = (_listed(root, role) for root, role in zip(roots, roles, strict=True))
    except KeyError:
        # A module whose `__init__` has not run. Pairing by name has the error for it.
        return None
    return (ours[0], theirs[0]) if ours and theirs and ours[1] == theirs[1] else None


def _listed(root: Any, role: int) -> tuple[Tree, list[Any]] | None:
    """Lists one tree, with an outline that is equal for two trees only if their lists pair up."""
    roles, seen = classes.Answers(role_of_class), set[int]()
    level, tree, outline = [root], Tree([], [], []), list[Any]()
    while level:
        if any(roles[cls] & (role | Role.UNUSUAL | Role.MANAGES) for cls in set(map(type, level))):
            return None
        fields: list[Any] = list(map(vars, level))
        tables = list(_chain(map(_tables, fields)))
        parameters, buffers, children, unsaved = (tables[at::4] for at in range(4))
        # A module that comes again further down may be its own ancestor.
        parents = set(map(id, itertools.compress(level, children)))
        if not seen.isdisjoint(parents) or _any_has_role(level, fields, role):
            return None
        seen |= parents
        if any(unsaved):
            tree.caching.extend(itertools.compress(level, unsaved))
            outline.append(list(map(bool, unsaved)))
            pairs = zip(buffers, unsaved, strict=True)
            buffers = [
                {n: b for n, b in t.items() if n not in left} if left else t for t, left in pairs
            ]
        if not {dict}.issuperset(map(type, _chain((parameters, buffers, children)))):
            return None
        tree.parameters.extend(_present(parameters, outline))
        tree.buffers.extend(_present(buffers, outline))
        level = list(_present(children, outline))
    return tree, outline


def _present(tables: list[dict[str, Any]], outline: list[Any]) -> Iterable[Any]:
    """The tables' values that are not None. The tables' layout is added to `outline`."""
    values = list(_chain(map(dict.values, filter(None, tables))))
    are_present = list(map(operator.is_not, values, itertools.repeat(None)))
    outline += list(map(len, tables)), list(_chain(tables)), are_present
    return itertools.compress(values, are_present)


def _any_has_role(modules: list[Any], fields: list[dict[str, Any]], role: int) -> bool:
    """Whether any of the modules has hooks or methods of its own for the role."""
    rules = native_rules()
    for flag, names, has_own in (
        (Role.SAVES, rules.saving, loading.instance_saves),
        (Role.LOADS, rules.loading, loading.instance_loads),
    ):
        if not role & flag:
            continue
        for name in names:
            values = map(dict.get, fields, itertools.repeat(name))
            if any(map(has_own, itertools.compress(modules, values))):
                return True
    return False
