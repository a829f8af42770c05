"""The limit: a model's bytes as one block, copied with no graph and none of fastclone's code."""

import ctypes
import mmap
import os
import shlex
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from bench import models, system
from bench.checks import require, same_bits
from bench.harness import Config, Contender, Unavailable

_HUGE_PAGE = 2 << 20
_TRIAL_BYTES = 256 << 20  # Several times a large cache.
_METHODS = range(6)  # `enum method` in limit.c.


def into_fresh(nbytes: int, config: Config) -> Contender:
    """Into fresh huge pages on the CPU; one device-to-device copy on an accelerator."""
    block = _block(nbytes, config.device)
    timed = partial(Contender, check=partial(_check, block), device=config.device, fresh=nbytes)
    if not config.on_cpu:
        return timed(block.clone)
    # Which stores are fastest depends on the machine. Choosing beforehand leaves the limit with
    # as many samples as its rivals.
    trial = block[: _TRIAL_BYTES // block.itemsize]

    def seconds(method: int) -> float:
        run = partial(_into_huge_pages, _kernel(), trial, method)
        return min(timeit.repeat(run, number=1, repeat=3))

    return timed(partial(_into_huge_pages, _kernel(), block, min(_METHODS, key=seconds)))


def into_used(nbytes: int, config: Config, loops: int = 1, pinned: bool = False) -> Contender:
    """One `copy_` into memory that is already allocated: on the same device, or pinned."""
    block = _block(nbytes, config.device)
    target = torch.empty_like(block, device="cpu" if pinned else None, pin_memory=pinned)
    run = partial(target.copy_, block, non_blocking=True)
    return Contender(run, partial(_check, block), target.zero_, loops, config.device)


@lru_cache(maxsize=1)
def _block(nbytes: int, device: str) -> Tensor:
    # Allocated and filled as a model's weights are, so it is no easier to read.
    holder = models.materialize(partial(torch.nn.Embedding, nbytes // 4, 1), device)
    return holder.get_parameter("weight").detach().view(-1)


def _check(block: Tensor, result: Tensor) -> None:
    require(result.data_ptr() != block.data_ptr(), "the block is shared")
    require(same_bits(result.to(block.device), block), "the block differs")


def _into_huge_pages(kernel: Callable[..., None], block: Tensor, method: int) -> Tensor:
    pages = mmap.mmap(-1, block.nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % _HUGE_PAGE
    target = torch.frombuffer(pages, dtype=block.dtype, count=len(block), offset=offset)
    kernel(target.data_ptr(), block.data_ptr(), block.nbytes, torch.get_num_threads(), method)
    return target


@cache
def _kernel() -> Callable[..., None]:
    if not system.LINUX:
        raise Unavailable("huge pages need Linux")
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/limit.so", Path(__file__).with_suffix(".c")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        flags = ["-O2", "-march=native", "-pthread", "-shared", "-fPIC"]
        try:
            subprocess.run([*compiler, *flags, source, "-o", library], check=True)
            kernel = ctypes.CDLL(library).copy_block
        except (OSError, subprocess.CalledProcessError) as error:
            raise Unavailable("limit.c could not be built") from error
    kernel.argtypes = [*[ctypes.c_void_p] * 2, ctypes.c_size_t, *[ctypes.c_int] * 2]
    kernel.restype = None
    return kernel
