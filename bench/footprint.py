"""How much memory a copy takes. Meant for a fresh process, whose heap has no slack to hide in."""

from collections.abc import Callable
from typing import TypeVar

from bench import system
from bench.results import Figures, Target, at_most, figure

T = TypeVar("T")


def measure(run: Callable[[], T], check: Callable[[T], object]) -> Figures:
    """The growth in resident memory at its highest, and once only the result is left."""
    system.settle()
    system.reset_peak()
    before = system.memory("VmRSS")
    result = run()
    peak = system.memory("VmHWM") - before
    system.settle()
    held = system.memory("VmRSS") - before
    check(result)
    return {"peak": figure("bytes", peak), "held": figure("bytes", held)}


def peak_target(figures: Figures, needed: str) -> Target:
    """The peak may exceed the named figure by 2% or 8 MB, whichever is more."""
    size = figures[needed]["best"]
    bound = size + max(0.02 * size, 8e6)
    return at_most(f"peak (within 2% or 8 MB of {needed})", "bytes", figures["peak"]["best"], bound)
