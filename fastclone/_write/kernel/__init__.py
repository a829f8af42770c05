"""One Triton kernel that writes a whole model on a GPU, from a table of its tensors' addresses.

`program` is the kernel, and alone imports Triton. `tables` lays out and uploads what it reads,
`launch` starts it, and `status` decides whether it may run, with the help of `self_check`.
The native module lists the tensors that it takes, and without that module `scan` does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ..._internals import signals
from . import launch, scan, status, tables
from .launch import Lerp, Mean
from .tables import Kind

__all__ = ["Lerp", "Mean", "planned", "run_natively", "run_with", "scan", "status", "tables"]


def planned(make: Callable[..., Any], arguments: tuple[Any, ...], wants_kernel: bool = True) -> Any:
    """A native `Update` or `Mean`, which leaves the kernel its part only if it can run now."""
    plan = make(*arguments, is_on := wants_kernel and status.is_on())
    return make(*arguments, False) if is_on and not status.can_run(plan.kernel_kinds) else plan


def run_natively(plan: Any, numbers: Lerp | Mean, *arguments: Any) -> None:
    """Runs all of a plan that is `planned`. Its `run` tells autograd of the kernel's part too."""
    if kinds := plan.kernel_kinds:
        run_with(zip(kinds, plan.kernel_rows(), strict=True), numbers, lambda: plan.run(*arguments))
    else:
        plan.run(*arguments)


def run_with(
    work: Iterable[tuple[Kind, bytes]], numbers: Lerp | Mean, other_writes: Callable[[], None]
) -> None:
    """Launches the kernel last, so that running out of memory comes before any write."""
    launches = [launch.prepare(kind, rows, numbers) for kind, rows in work]
    with signals.deferred():
        other_writes()
        for start in launches:
            start()
