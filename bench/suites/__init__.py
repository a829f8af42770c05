"""The suites. Each takes a `Config` and yields rows."""

from collections.abc import Callable, Iterator

from bench.harness import Config, Row
from bench.suites import (
    accelerator,
    averaging,
    callbacks,
    clone,
    deepcopy,
    fallback,
    growth,
    inplace,
    kinds,
    memory,
    peers,
    plain,
    sharded,
    snapshot,
)

SUITES: dict[str, Callable[[Config], Iterator[Row]]] = {
    "deepcopy": deepcopy.rows,
    "loop": deepcopy.loop_rows,
    "one-thread": deepcopy.one_thread_rows,
    "no-huge-pages": deepcopy.no_huge_pages_rows,
    "memory": memory.rows,
    "plain": plain.rows,
    "clone": clone.rows,
    "kinds": kinds.rows,
    "inplace": inplace.rows,
    "averaging": averaging.rows,
    "callbacks": callbacks.rows,
    "snapshot": snapshot.rows,
    "fallback": fallback.rows,
    "peers": peers.rows,
    "sharded": sharded.rows,
    "growth": growth.rows,
    "accelerator": accelerator.rows,
}

# These read or set things that only Linux has.
LINUX_ONLY = {"no-huge-pages", "memory", "sharded", "growth"}
# These follow --device. The rest are about the CPU.
ANY_DEVICE = ["accelerator", "clone", "inplace", "averaging"]
