"""Carries `clone`'s rules into another class's own `__deepcopy__`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from .._protocol.copier import MISSING


class RoutedMemo(MutableMapping[Any, Any], dict[Any, Any]):  # type: ignore[misc, metaclass]
    """The memo as a foreign `__deepcopy__` sees it: it seems to hold every part of the source.

    `copy.deepcopy` asks the memo first, so whatever the hook copies follows `clone`'s rules.
    """

    def __init__(
        self, memo: dict[Any, Any], route: Callable[[Any], Any], is_tensor: Callable[[Any], bool]
    ) -> None:
        """Given an `id`, `route` copies that part of the source, or else gives MISSING."""
        self._memo, self._route, self._is_tensor = memo, route, is_tensor
        # The threads that a hook starts take turns, since a rebuild is not thread-safe. A nested
        # hook has a lock of its own, so that it can wait for threads too.
        self._turn = threading.RLock()

    def get(self, key: Any, default: Any = None) -> Any:
        with self._turn:
            found = self._memo[key] if key in self._memo else self._route(key)
        return default if found is MISSING else found

    def __contains__(self, key: object) -> bool:
        # `Tensor.__deepcopy__`, when a hook calls it directly, asks the memo with `in`.
        return key in self._memo or (self._is_tensor(key) and self.get(key, MISSING) is not MISSING)

    def __getitem__(self, key: Any) -> Any:
        return self._memo[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._memo[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._memo[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._memo)

    def __len__(self) -> int:
        return len(self._memo)

    def __bool__(self) -> bool:
        # Hooks often begin with `memo = memo or {}`.
        return True

    def copy(self) -> dict[Any, Any]:
        return self._memo.copy()
