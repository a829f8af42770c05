"""Whether the kernel may run. Whatever goes wrong at its first use turns it off for the process."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection

import torch

from .. import captures
from . import launch, self_check
from .tables import Kind

_SWITCH = "FASTCLONE_DISABLE_TRITON"

_problem: str | None = None
_checked_gpus: set[int] = set()
_compiled: set[Kind] = set()


def is_on() -> bool:
    """Whether the kernel may run, as far as is known without importing Triton."""
    return _problem is None and captures.is_gpu_build()


def why_off() -> str | None:
    """Why the kernel cannot run, or None. It imports Triton, but starts no GPU."""
    global _problem
    if not captures.is_gpu_build():
        return "this torch is not built for CUDA or ROCm"
    _problem = _problem or _why_unusable()
    return _problem


def checked_gpus() -> tuple[str, ...]:
    return () if _problem else tuple(f"cuda:{gpu}" for gpu in sorted(_checked_gpus))


def can_run(kinds: Collection[Kind]) -> bool:
    """Whether these launches can run. It compiles them, so none can fail midway."""
    # A graph would go on reading a table after the cache has dropped it.
    if any(map(captures.is_capturing, {gpu for _, gpu, _, _ in kinds})):
        return False
    return _compiled.issuperset(kinds) or (why_off() is None and _made_ready(kinds))


def _why_unusable() -> str | None:
    if os.environ.get(_SWITCH, "") not in ("", "0"):
        return f"{_SWITCH} is set"
    try:
        program = launch.program()
    except Exception as error:
        return f"Triton cannot be imported: {_summary(error)}"
    if not isinstance(program.write, program.triton.JITFunction):
        # The interpreter would read the GPU's addresses as if they were the host's.
        return "Triton's interpreter is on"
    return None


def _made_ready(kinds: Collection[Kind]) -> bool:
    global _problem
    try:
        for kind in kinds:
            if (gpu := kind[1]) not in _checked_gpus:
                self_check.run(gpu)
                # The warm-up before a capture ends up here, and must leave the counter ready.
                captures.prepare(torch.device("cuda", gpu))
                _checked_gpus.add(gpu)
            launch.compile_for(kind)
            _compiled.add(kind)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _problem = f"it failed on cuda:{gpu}: {_summary(error)}"
        message = f"fastclone: torch's operators replace the Triton kernel, as {_problem}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _problem is None


def _summary(error: Exception) -> str:
    """The error's type and last line, which is where a compiler gives the cause."""
    return "".join(
        [type(error).__name__, *(f": {s}" for s in str(error).strip().splitlines()[-1:])]
    )
