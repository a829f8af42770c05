"""Simulated devices for a CPU build of torch: `cuda:0`, `cuda:1` and `mps`.

`pytest --simulate` installs them. docs/accelerators.md says what they show and what they do not.
The first run compiles them into build/simulator/.

A `_foreach_*` call counts as one launch if it passes the checks in torch's ForeachUtils.h, and else
as one for each tensor. It works through its list in order, where a GPU's would race on ties. A wait
is a synchronisation, a blocking transfer, a CUDA transfer with pageable memory, or an operator such
as `item`. On MPS, addresses are handles 64 bytes apart, and there is no float64 and no attention.
"""

import contextlib
import ctypes
import dataclasses
from collections import Counter

import torch

from . import build, torch_api
from .torch_api import ops


def can_install():
    return torch.accelerator.current_accelerator() is None


def is_installed():
    return hasattr(ops, "install")


def install():
    """For good, and before the first backward pass, when autograd counts the devices."""
    if is_installed():
        return
    if not can_install():
        raise RuntimeError(f"the simulator needs a CPU build of torch, not {torch.__version__}")
    torch.ops.load_library(build.library())
    ops.install()
    torch_api.patch()


@contextlib.contextmanager
def mps_mode(*, pins=False):
    """Makes MPS torch's accelerator, as `torch.accelerator` and a backward pass on it need.

    Unless it `pins`, memory that is asked for as pinned is the device's, as in torch 2.13.
    """
    ops.set_accelerator(torch.device("mps"))
    ops.set_mps_pins(pins)
    try:
        yield
    finally:
        ops.set_accelerator(torch.device("cuda"))


@dataclasses.dataclass
class Counts:
    """Over all devices and threads."""

    # Launches by name, as "lerp_". Views, allocations and work on no elements are not launches.
    operators: Counter = dataclasses.field(default_factory=Counter)
    # Read plus written, by each launch. A transfer reads on one side and writes on the other.
    bytes_moved: int = 0
    waits: int = 0
    allocations: int = 0
    pinned_allocations: int = 0
    # Above the level at the start.
    peak_bytes: int = 0
    peak_pinned_bytes: int = 0

    @property
    def launches(self):
        return self.operators.total()


@contextlib.contextmanager
def counting():
    """Gives `Counts`, which are filled in when the block ends."""
    counts = Counts()
    ops.open_tally()
    try:
        yield counts
    finally:
        for name, total in ops.close_tally().items():
            if name.startswith("launch "):
                counts.operators[name.removeprefix("launch ")] = total
            else:
                setattr(counts, name, total)


@contextlib.contextmanager
def failing_allocation(after=0, *, pinned=False):
    """Lets `after` allocations succeed. The next one alone raises `torch.OutOfMemoryError`."""
    ops.fail_after(after, pinned)
    try:
        yield
    finally:
        ops.fail_after(-1, pinned)


@contextlib.contextmanager
def calling_before_waits(function):
    """Lets a test look at the host's memory in the middle of a call."""
    pointer = ctypes.CFUNCTYPE(None)(function)
    ops.call_before_waits(ctypes.cast(pointer, ctypes.c_void_p).value)
    try:
        yield
    finally:
        ops.call_before_waits(0)
