"""The source's callables that a `__deepcopy__` has put in the copy without asking the memo."""

from __future__ import annotations

from typing import Any

from ... import _graph
from ..._graph import closures, is_a
from ..._internals import stdlib
from ..cloner import Cloner
from ..index import Index, everything_in


def revisit_callables(cloner: Cloner, result: Any) -> None:
    """Deals with the source's callables that a hook has put in `result`, unseen by the cloner.

    Since Python 3.14 `copy.deepcopy` returns them without asking the memo, so they are rebound
    here. The others join `cloner.callables`, to be warned of.
    """
    index = cloner.index
    stored = {id(obj) for obj in index.others if is_a(obj, closures.CAPTURING)}
    stored -= set(map(id, index.inert_functions)) | cloner.selection.shared.keys()
    settled = {id(copy) for _, copy in cloner.callables}
    stored -= settled
    # What a hook returns as it is stays shared, with all that it holds.
    made = [y for x, y in cloner.hooked() if y is not x and cloner.find_hook(x) is not None]
    if not stored or stored.isdisjoint(map(id, Index(made, cloner.selection.shared).others)):
        return
    in_result = everything_in(result)
    made = [y for y in made if id(y) in in_result]

    def is_copys(obj: Any) -> bool:
        if id(obj) in settled or id(obj) in cloner.selection.shared:
            return False
        # A tuple of callables is its own copy.
        return id(obj) not in index.members or is_a(obj, tuple)

    unbound = []
    for holder in [obj for _, obj in _graph.walk(made, is_copys) if is_copys(obj)][1:]:
        for name, x, _ in _graph.parts(holder):
            if id(x) not in stored:
                continue
            may_rebind = stdlib.ATOMS_SKIP_THE_MEMO and _holds_only_memoised(cloner, x)
            if not may_rebind or _graph.replace(holder, {name: cloner.copy(x)}):
                unbound.append((x, x))
    cloner.callables += unbound


def _holds_only_memoised(cloner: Cloner, x: Any) -> bool:
    """Otherwise the hook has made its own copy of that part, and rebinding would make a second."""
    held = filter(cloner.is_copied, closures.reachable([x]))
    return all(id(obj) in cloner.memo or id(obj) in cloner.index.captured for obj in held)
