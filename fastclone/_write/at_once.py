"""The shortcut for a call that is one native write, with nothing to look at or to do around it.

On a small model, the steps of a plan would take several times as long as the write.
"""

from __future__ import annotations

from typing import Any

from .by_position import Positions, cache_pairs
from .operation import Operation
from .writes import Writes


def lists_written(targets: list[Any], sources: list[Any], operation: Operation) -> bool:
    """Writes two lists of plain tensors. Returns False, with nothing written, for anything else."""
    return len(targets) == len(sources) and _run(Writes(targets, sources, len(targets), operation))


def modules_written(found: Positions, operation: Operation) -> bool:
    if found.others or not found.all_ordinary or any(found.managers):
        return False
    targets, sources = found.parameters
    changed = len(targets)
    if operation.buffers != "keep" and (found.buffers[0] or found.caching[0]):
        cached = cache_pairs(found, operation)
        targets, sources = (found.parameters[n] + found.buffers[n] + cached[n] for n in (0, 1))
        changed = len(targets) if operation.changes_buffers else changed
    return _run(Writes(targets, sources, changed, operation))


def _run(writes: Writes) -> bool:
    if writes.leftovers or writes.unaveraged or not writes.targets:
        return False
    writes.run()
    return True
