"""Holds back Python's signal handlers, such as Ctrl-C's, while a target is half written."""

from __future__ import annotations

import contextlib
import functools
import operator
import signal
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from .dynamo import untraced

# The public functions look each handler up in an enum, which takes longer than a small update.
_raw: Any = vars(signal)["_signal"]
_NUMBERS = sorted(map(int, signal.valid_signals()))
_in_progress = threading.local()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Handlers of the signals that arrive during the block run at its end."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or getattr(_in_progress, "is_deferring", False):
        yield
        return
    installed = zip(_NUMBERS, map(_raw.getsignal, _NUMBERS), strict=True)
    handlers = {number: handler for number, handler in installed if callable(handler)}
    arrived: dict[int, Any] = {}
    is_open = True

    def stand_in(number: int, frame: Any) -> None:
        # Another handler may raise before this stand-in is removed, so it must also work after the
        # block.
        if is_open:
            arrived[number] = frame
        else:
            handlers[number](number, frame)

    def put_back(number: int) -> None:
        if _raw.getsignal(number) is stand_in:
            _raw.signal(number, handlers[number])

    try:
        for number in handlers:
            _raw.signal(number, stand_in)
        _in_progress.is_deferring = True
        yield
    finally:
        _in_progress.is_deferring = False
        try:
            is_open = False
            for number in handlers:
                put_back(number)
        except BaseException:
            _call_each([functools.partial(put_back, number) for number in handlers])
            raise
        finally:
            _call_each([functools.partial(handlers[n], n, frame) for n, frame in arrived.items()])


def _call_each(calls: list[Callable[[], object]]) -> None:
    """Makes every call, even if an earlier one raises."""
    if calls:
        try:
            calls[0]()
        finally:
            _call_each(calls[1:])


class _Stepper:
    """Reading `step` calls `advance`, which lets a format string resume a generator from C code."""

    advance: Callable[[], object]
    step = property(operator.methodcaller("advance"))


class Block(functools.partial[str]):
    """A context manager whose `leave` runs wherever an interrupt lands, on the way in or out.

    A signal handler can raise on the first line of an `__enter__` or `__exit__` that is written in
    Python, before any `try`. So both are C functions here, and resume a generator that is already
    inside its `try`. `leave` must do nothing if there is nothing to undo.
    """

    __enter__ = __exit__ = functools.partial.__call__

    def __new__(cls, enter: Callable[[], object], leave: Callable[[], object]) -> Block:
        stepper = _Stepper()
        stepper.advance = functools.partial(
            next, _steps(enter, leave, weakref.proxy(stepper)), None
        )
        stepper.advance()
        # `str.format` ignores the arguments that `__exit__` is given, and returns a false value.
        return super().__new__(cls, "{0.step!s:.0}".format, stepper)


@untraced
def _steps(
    enter: Callable[[], object], leave: Callable[[], object], stepper: _Stepper
) -> Generator[None]:
    is_entered = False
    try:
        yield
        is_entered = True
        with deferred():
            enter()
        yield
        with deferred():
            leave()
            stepper.advance = _refuse_reuse
    except BaseException as error:
        # A block that is never entered, as in a bare `swap(a, b)`, ends with a GeneratorExit.
        if is_entered or not isinstance(error, GeneratorExit):
            with deferred():
                leave()
        if not isinstance(error, GeneratorExit):
            stepper.advance = _refuse_reuse
        raise


def _refuse_reuse() -> None:
    raise RuntimeError("this `with` block is over. Make the call again for another")
