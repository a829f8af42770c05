"""The machine and the state of this process: describing, settling and measuring them."""

import ctypes
import gc
import mmap
import os
import platform
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import fastclone

LINUX = sys.platform == "linux"
_LIBC = ctypes.CDLL(None, use_errno=True) if LINUX else None
_PR_SET_THP_DISABLE = 41


def require_native() -> None:
    """Timing the fallback by accident would give figures that mean nothing."""
    os.environ["FASTCLONE_REQUIRE_NATIVE"] = "1"
    if not fastclone.info().native:
        raise SystemExit("fastclone's native core is missing: run `python -m fastclone build`")


def busy() -> bool:
    """Whether other work is running. torch's threads then wait out a time slice per tensor."""

    def idle_seconds() -> float:
        return float(_find("/proc/uptime", r" (\S+)"))

    if not LINUX:
        return False
    before, pause = idle_seconds(), 0.2
    time.sleep(pause)
    return (idle_seconds() - before) / pause < 0.75 * (os.cpu_count() or 1)


def settle() -> None:
    """Collect garbage and hand free pages back, fastclone's too.

    Otherwise a contender is timed on pages that an earlier one faulted in, or not, by luck.
    """
    gc.collect()
    fastclone.empty_cache()
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def claim_from_host(nbytes: int) -> None:
    """Touch and free this much memory.

    A virtual machine may hand pages that lie free for a second or two back to its host. Whoever
    touches them next waits ten times as long, and it would be luck which contender that is.
    """
    if LINUX and nbytes:
        with mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE) as pages:
            pages.madvise(mmap.MADV_HUGEPAGE)
            torch.frombuffer(pages, dtype=torch.uint8)[:: mmap.PAGESIZE].zero_()


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Collections skip what exists already, which is most of the time between samples."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def memory(*fields: str) -> int:
    """The sum of these fields of the kernel's account of this process, in bytes."""
    return sum(int(_find("/proc/self/status", rf"{name}:\s+(\d+)")) * 1024 for name in fields)


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def no_huge_pages() -> Iterator[None]:
    _disable_huge_pages(True)
    try:
        yield
    finally:
        _disable_huge_pages(False)


def _disable_huge_pages(disable: bool) -> None:
    assert _LIBC is not None
    if _LIBC.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (disable, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_THP_DISABLE) failed")


def describe(device: str) -> dict[str, Any]:
    kilobytes = int(_find("/proc/meminfo", r"MemTotal:\s+(\d+)") or 0)
    device_name = getattr(torch.get_device_module(device), "get_device_name", str)
    packages = ("torch-fastclone", "transformers", "peft", "copium", "triton")
    return {
        "device": device_name(device),
        "cpu": _find("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory": f"{kilobytes / 2**20:.0f} GiB" if kilobytes else None,
        "huge pages": _find("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]"),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": torch.__version__,
        **{name: _version(name) for name in packages},
    }


def kernel_verdict() -> str:
    """Ask after the rows, since the kernel's first use can turn it off."""
    info = fastclone.info()
    if not info.triton:
        return (
            f"The Triton kernel was off ({info.triton_problem}), so torch's operators were timed."
        )
    return f"The Triton kernel passed its check on {', '.join(info.triton_checked) or 'no GPU'}."


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _find(path: str, pattern: str) -> str:
    match = re.search(pattern, Path(path).read_text()) if os.path.exists(path) else None
    return match[1] if match else ""
