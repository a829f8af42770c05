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
# The kinds that have been compiled, and have passed their check.
_checked: set[Kind] = set()


def is_on() -> bool:
    """Whether the kernel may run, as far as is known without importing Triton."""
    return _problem is None and captures.is_gpu_build()


def why_off() -> str | None:
    """Why the kernel cannot run, or None. It imports Triton, but starts no GPU."""
    global _problem
    if not captures.is_gpu_build():
        return "this torch is not built for CUDA or ROCm"
    if not torch.cuda.device_count():
        return "there is no GPU"
    _problem = _problem or _why_unusable()
    return _problem


def checked_gpus() -> tuple[str, ...]:
    return () if _problem else tuple(f"cuda:{gpu}" for gpu in sorted(_gpus_in(_checked)))


def can_run(kinds: Collection[Kind]) -> bool:
    """Whether these launches can run. It compiles them, so none can fail midway."""
    # A graph would go on reading a table after the cache has dropped it.
    if any(map(captures.is_capturing, _gpus_in(kinds))):
        return False
    return _checked.issuperset(kinds) or (why_off() is None and _made_ready(kinds))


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
        for gpu in _gpus_in(kinds):
            _check(gpu, [(job, to, source) for job, its_gpu, to, source in kinds if its_gpu == gpu])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _problem = f"it failed on cuda:{gpu}: {_summary(error)}"
        message = f"fastclone: torch's operators replace the Triton kernel, as {_problem}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _problem is None


def _check(gpu: int, cases: list[self_check.Case]) -> None:
    if gpu not in _gpus_in(_checked):
        cases = cases + self_check.USUAL_CASES
    kinds = {(job, gpu, to, source): (job, to, source) for job, to, source in cases}
    if new := [case for kind, case in kinds.items() if kind not in _checked]:
        self_check.run(gpu, new)
    # The update that warms up for a capture comes this way.
    captures.prepare(torch.device("cuda", gpu))
    _checked.update(kinds)


def _gpus_in(kinds: Collection[Kind]) -> set[int]:
    return {gpu for _, gpu, _, _ in kinds}


def _summary(error: Exception) -> str:
    """The error's type and last line, which is where a compiler gives the cause."""
    return "".join(
        [type(error).__name__, *(f": {s}" for s in str(error).strip().splitlines()[-1:])]
    )
