"""A second process, for settings read once at start-up, a clean heap or another rank."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from functools import cache, cached_property
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar
from unittest import mock

from bench import harness

T = TypeVar("T")
W = TypeVar("W", bound="Worker")
DEADLINE_SECONDS = 600


class Worker:
    """Runs module-level functions on request. Starts on first use; a `with` block ends it."""

    def __init__(self, **environment: str) -> None:
        self._environment = environment
        self._process: BaseProcess | None = None

    def __enter__(self: W) -> W:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()

    @cached_property
    def _pipe(self) -> Connection:
        # Spawned: a forked child would inherit the heap, and fault on each page it writes.
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        with theirs, mock.patch.dict(os.environ, self._environment):
            process.start()
        self._process = process
        return ours

    def submit(self, function: Callable[..., object], *args: object) -> None:
        self._pipe.send((function, args))

    def result(self) -> Any:
        if not self._pipe.poll(DEADLINE_SECONDS):
            raise TimeoutError(f"a worker gave no answer in {DEADLINE_SECONDS} s")
        try:
            value, notes, failure = self._pipe.recv()
        except EOFError:
            raise RuntimeError("a worker died: it crashed or ran out of memory") from None
        if failure:
            raise RuntimeError(f"a worker failed:\n{failure}")
        for text in notes:
            harness.note(text)
        return value

    def call(self, function: Callable[..., T], *args: object) -> T:
        self.submit(function, *args)
        value: T = self.result()
        return value


@cache
def shared_worker(**environment: str) -> Worker:
    """One for each environment, which lasts as long as this process does."""
    return Worker(**environment)


def in_fresh_process(function: Callable[..., T], *args: object) -> T:
    with Worker() as worker:
        return worker.call(function, *args)


def _serve(pipe: Connection) -> None:
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((function(*args), harness.notes, None))
        except Exception:
            pipe.send((None, [], traceback.format_exc()))
