"""Holds back Python's signal handlers, such as Ctrl-C's, while a target is half written."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

# The public functions look each handler up in an enum, which takes longer than a small update.
_raw: Any = vars(signal)["_signal"]
_NUMBERS = sorted(map(int, signal.valid_signals()))


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Handlers of the signals that arrive during the block run at its end."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: dict[int, Any] = {}
    with contextlib.ExitStack() as afterwards:
        handlers = {n: h for n in _NUMBERS if callable(h := _raw.getsignal(n))}
        for number, handler in handlers.items():
            afterwards.callback(_deliver, number, handler, arrived)
        for number, handler in handlers.items():
            afterwards.callback(_raw.signal, number, handler)
            _raw.signal(number, arrived.__setitem__)
        yield


def _deliver(number: int, handler: Any, arrived: dict[int, Any]) -> None:
    if number in arrived:
        handler(number, arrived[number])
