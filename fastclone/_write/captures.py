"""CUDA graphs. A replay repeats every argument, so the noise of its rounding needs a counter."""

from __future__ import annotations

import torch
from torch import Tensor

from .._internals import memory

# The counter's step is large, so that no element gets a neighbour's noise from the replay before.
_BETWEEN_REPLAYS = 0x61C88647

# Each GPU's counter. Captured graphs hold the addresses, so the counters are never freed.
_counters: dict[int, Tensor] = {}


def is_gpu_build() -> bool:
    """Whether this torch was built for CUDA or ROCm. Asking starts neither."""
    return bool(torch.version.cuda or torch.version.hip)


def is_capturing(gpu: int) -> bool:
    with torch.cuda.device(gpu):
        return torch.cuda.is_current_stream_capturing()


def refuse_if_capturing(what: str) -> None:
    """For a step that a replay would get wrong. Asking does not start the GPU."""
    is_started = is_gpu_build() and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    if is_started and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"a CUDA graph cannot capture {what}")


def prepare(device: torch.device) -> None:
    """Makes the device's counter. In a capture it is too late: each replay would reset it."""
    if device.type != "cuda" or device.index in _counters:
        return
    if is_capturing(device.index):
        raise RuntimeError(
            "cannot capture the first update of a 16-bit average in a CUDA graph: every replay "
            "would round with the same noise. Warm up with one update outside the capture."
        )
    if is_gpu_build():
        with memory.ordinary_tensors():
            counter = torch.zeros((), dtype=torch.int32, device=device)
        # Under a dispatch mode, the counter may be a fake tensor.
        if type(counter) is Tensor:
            _counters.setdefault(device.index, counter)


def advanced_counter(device: torch.device) -> Tensor | None:
    """Within a capture, a number on the device that changes with each replay. Otherwise None."""
    prepare(device)
    if device.type != "cuda" or not is_capturing(device.index):
        return None
    return _counters[device.index].add_(_BETWEEN_REPLAYS)
