"""The tables of addresses that the kernel reads, and their way to the device."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

# The elements that one program writes.
BLOCK = 4096
# The alignment, in bytes, that the widest load needs.
_ALIGNMENT = 16

# What one launch does: "lerp", "mean", "swap" or "copy"; its GPU; its targets' and sources' types.
Kind = tuple[str, int, torch.dtype, torch.dtype]


class Table(NamedTuple):
    cells: Tensor
    rows: int
    blocks: int


def laid_out(rows: bytes, sources: int, factors: tuple[int, ...]) -> Table:
    """Builds a table on the host from `rows` of a count of elements, a counter and the addresses.

    The table has each row's first block, in order, for a binary search. Then come the rows, each
    with one more cell after its count: the count again if it is aligned, and else 0. The `factors`
    of a mean are last.
    """
    given = torch.frombuffer(bytearray(rows), dtype=torch.int64).view(-1, sources + 3)
    counts, addresses = given[:, :1], given[:, 2:]
    are_aligned = (addresses % _ALIGNMENT == 0).all(1, keepdim=True)
    body = torch.cat([counts, counts * are_aligned, given[:, 1:]], 1)
    blocks = (given[:, 0] + (BLOCK - 1)) // BLOCK
    ends = blocks.cumsum(0)
    cells = torch.cat([ends - blocks, body.view(-1), given.new_tensor(factors)])
    return Table(cells, len(given), ends[-1:].tolist()[0])


def uploaded(gpu: int, rows: bytes, sources: int, factors: tuple[int, ...]) -> Table:
    """The table on the GPU, for a launch on its current stream. The upload does not wait."""
    return _uploaded(gpu, torch.cuda.current_stream(gpu).stream_id, rows, sources, factors)


# A table is found by all the addresses in it, as they were read for this call, so none is stale.
# It serves only the stream that allocated and filled it. So a launch follows the upload, and torch
# gives the memory of a dropped table only to work that is queued behind its last launch.
@functools.lru_cache(maxsize=64)
def _uploaded(gpu: int, stream: int, rows: bytes, sources: int, factors: tuple[int, ...]) -> Table:
    table = laid_out(rows, sources, factors)
    # torch's allocator holds pinned memory back until the transfer has read it.
    with torch.cuda.device(gpu):
        cells = table.cells.pin_memory().to(torch.device("cuda", gpu), non_blocking=True)
    return table._replace(cells=cells)


def forget() -> None:
    _uploaded.cache_clear()
