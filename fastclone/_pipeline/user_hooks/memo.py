"""Carries `clone`'s rules into another class's own `__deepcopy__`."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..._graph import closures as _callables
from ..._graph import objects as _graph
from ..._graph.objects import is_a
from ..._internals import classes as stock
from ..._protocol.copier import MISSING
from ..index import Index, everything_in

if TYPE_CHECKING:
    from ..cloner import Policy


class RoutedMemo(MutableMapping[Any, Any], dict[Any, Any]):  # type: ignore[misc, metaclass]
    """The memo as a foreign `__deepcopy__` sees it: it seems to hold every part of the source.

    `copy.deepcopy` asks the memo first, so whatever the hook copies with it follows our rules.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def get(self, key: Any, default: Any = None) -> Any:
        found = self._policy.memo.get(key, MISSING)
        if found is MISSING:
            found = self._policy.route(key)
        return default if found is MISSING else found

    def __contains__(self, key: object) -> bool:
        # A tensor's `__deepcopy__`, called directly, asks this way.
        policy = self._policy
        return key in policy.memo or (
            is_a(policy.index.members.get(key), Tensor) and policy.route(key) is not MISSING  # type: ignore[call-overload]
        )

    def __getitem__(self, key: Any) -> Any:
        return self._policy.memo[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._policy.memo[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._policy.memo[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._policy.memo)

    def __len__(self) -> int:
        return len(self._policy.memo)

    def __bool__(self) -> bool:
        # Hooks often begin with `memo = memo or {}`.
        return True

    def copy(self) -> dict[Any, Any]:
        return self._policy.memo.copy()


def revisit_callables(policy: Policy, result: Any) -> None:
    """Deals with the source's callables that a hook has put in `result`, unseen by the policy.

    Since Python 3.14 `copy.deepcopy` returns them without asking the memo, so they are rebound
    here. The others join `policy.callables`, to be warned of.
    """
    index = policy.index
    stored = {id(obj) for obj in index.others if is_a(obj, _callables.CAPTURING)}
    stored -= set(map(id, index.inert_functions)) | policy.selection.shared.keys()
    settled = {id(copy) for _, copy in policy.callables}
    stored -= settled
    # What a hook returns as it is stays shared, with all that it holds.
    made = [y for x, y in policy.hooked() if y is not x and policy.find_hook(x) is not None]
    if not stored or stored.isdisjoint(map(id, Index(made, policy.selection.shared).others)):
        return
    in_result = everything_in(result)
    made = [y for y in made if id(y) in in_result]

    def is_copys(obj: Any) -> bool:
        if id(obj) in settled or id(obj) in policy.selection.shared:
            return False
        # A tuple of callables is its own copy.
        return id(obj) not in index.members or is_a(obj, tuple)

    unbound = []
    for holder in [obj for _, obj in _graph.walk(made, is_copys) if is_copys(obj)][1:]:
        for name, x, _ in _graph.parts(holder):
            if id(x) not in stored:
                continue
            may_rebind = stock.ATOMS_SKIP_THE_MEMO and _holds_only_memoised(policy, x)
            if not may_rebind or _graph.replace(holder, {name: policy.copy(x)}):
                unbound.append((x, x))
    policy.callables += unbound


def _holds_only_memoised(policy: Policy, x: Any) -> bool:
    """Otherwise the hook has made its own copy of that part, and rebinding would make a second."""
    held = filter(policy.is_copied, _callables.reachable([x]))
    return all(id(obj) in policy.memo or policy.index.is_only_captured(obj) for obj in held)
