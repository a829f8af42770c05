"""Carries `clone`'s rules into another class's own `__deepcopy__`."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ._graph import is_a
from ._rebuild import MISSING

if TYPE_CHECKING:
    from ._policy import Policy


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
