"""What a bug report needs."""

from __future__ import annotations

import platform
from dataclasses import dataclass

import torch

from . import _native, _patch
from ._version import __version__
from ._write import kernel


@dataclass(frozen=True)
class Info:
    """The state of fastclone in this process. `info` describes the fields."""

    version: str
    torch_version: str
    python_version: str
    platform: str
    native: bool
    binary: str | None
    problem: str | None
    patched: bool
    threads: int
    huge_pages: str | None
    cached_bytes: int = 0
    loops: tuple[str, ...] = ()
    triton: bool = False
    triton_problem: str | None = None
    triton_checked: tuple[str, ...] = ()

    def __str__(self) -> str:
        checked = ", ".join(self.triton_checked) or "no GPU yet"
        rows = {
            "fastclone": self.version,
            "torch": self.torch_version,
            "python": self.python_version,
            "platform": self.platform,
            "native": "yes" if self.native else f"no ({self.problem})",
            "binary": self.binary,
            "triton": f"yes (checked on {checked})"
            if self.triton
            else f"no ({self.triton_problem})",
            "patched": "yes" if self.patched else "no",
            "threads": self.threads,
            "huge pages": self.huge_pages,
            "kept pages": f"{self.cached_bytes} bytes",
            "loops": "; ".join(self.loops) or None,
        }
        return "\n".join(f"{name:<12}{value}" for name, value in rows.items() if value is not None)


def info() -> Info:
    """Reports versions and whether the native core is in use, loading it as a copy would.

    The result prints as a table, as `python -m fastclone info` does, and has these fields:

    - `native`: whether copies go through the native core;
    - `binary`, `problem`: the native module's file, or why there is none;
    - `triton`: whether averages and swaps on a GPU go through the Triton kernel, and not through
      torch's `_foreach_*` operators. Its first use on a GPU checks it, which can turn it off;
    - `triton_checked`, `triton_problem`: the GPUs on which it has passed, or why it is off;
    - `patched`: whether `copy.deepcopy` goes through fastclone;
    - `cached_bytes`: the size of the freed pages that are kept for a loop's next copy;
    - `huge_pages`: the system's transparent huge page mode, as the native module sees it;
    - `loops`: the loop that timing has found fastest, for each job that has run long enough;
    - `threads`, `version`, `torch_version`, `python_version` and `platform`.

    Examples:
        >>> fastclone.info().threads == torch.get_num_threads()
        True
    """
    module, triton_problem = _native.load(), kernel.status.why_off()
    return Info(
        version=__version__,
        torch_version=str(torch.__version__),
        python_version=platform.python_version(),
        platform=platform.platform(),
        native=module is not None,
        binary=module.__file__ if module else None,
        problem=_native.why_unavailable(),
        patched=_patch.is_patched(),
        threads=torch.get_num_threads(),
        huge_pages=module.huge_pages() if module else None,
        cached_bytes=module.kept_bytes() if module else 0,
        loops=tuple(module.chosen_loops()) if module else (),
        triton=triton_problem is None,
        triton_problem=triton_problem,
        triton_checked=kernel.status.checked_gpus(),
    )


def empty_cache() -> None:
    """Gives back at once the freed pages that are kept for a loop's next copy.

    They are CPU memory, which `info().cached_bytes` counts. Without this call they go back after
    `FASTCLONE_KEEP_SECONDS` with no copy. The Triton kernel's tables of addresses, some kilobytes
    of a GPU's memory, are freed too.

    Examples:
        >>> fastclone.empty_cache()
        >>> fastclone.info().cached_bytes
        0
    """
    kernel.tables.forget()
    if module := _native.load():
        module.give_back_kept_pages()
