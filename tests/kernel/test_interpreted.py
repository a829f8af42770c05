"""The Triton kernel, under Triton's interpreter, gives the bits of the CPU's kernels."""

import itertools
from array import array

import pytest
import torch
from torch import bfloat16, float16, float32, float64

import fastclone
from fastclone._write.kernel import Lerp, Mean, launch, tables
from fastclone._write.kernel.tables import BLOCK
from fastclone._write.operation import Operation, Verb
from fastclone._write.writes import Writes
from tests.support.triton_kernel import interpreting

pytestmark = pytest.mark.native

FLOATS = [float16, bfloat16, float32, float64]
PAIRS = list(itertools.product(FLOATS, repeat=2))
# Elements, and how many of them lie between an aligned address and the first.
SHAPES = [(0, 0), (1, 0), (BLOCK, 0), (0, 1), (BLOCK + 1, 0), (BLOCK + 3, 1), (37, 3), (0, 0)]
GUARD, GUARD_BYTE = 64, 0xA5


@pytest.fixture(autouse=True)
def memory():
    with interpreting() as memory:
        yield memory


class Side:
    """Tensors with guard bytes around each."""

    def __init__(self, dtype, seed, shapes=SHAPES):
        generator = torch.Generator().manual_seed(seed)
        self.buffers, self.tensors = [], []
        for count, offset in shapes:
            start = GUARD + offset * dtype.itemsize
            end = start + count * dtype.itemsize
            self.buffers.append(torch.full((end + GUARD,), GUARD_BYTE, dtype=torch.uint8))
            self.tensors.append(self.buffers[-1][start:end].view(dtype))
            self.tensors[-1].copy_(any_values(dtype, count, generator))

    def assert_same(self, other):
        """Bit for bit, but for which NaN it is."""
        for ours, theirs in zip(self.tensors, other.tensors, strict=True):
            if ours.dtype in FLOATS:
                assert torch.equal(ours.isnan(), theirs.isnan())
                ours[ours.isnan()] = theirs[theirs.isnan()] = 0
        assert all(map(torch.equal, self.buffers, other.buffers))


def any_values(dtype, count, generator):
    """A third each of ordinary numbers, special ones, and any bits at all."""
    bits = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    if dtype not in FLOATS:
        return (bits % 2 if dtype == torch.bool else bits).view(dtype)
    limits = torch.finfo(dtype)
    special = [
        torch.inf,
        -torch.inf,
        torch.nan,
        0,
        -0.0,
        1,
        limits.max,
        limits.min,
        limits.tiny / 4,
    ]
    choice = torch.randint(3 * len(special), (count,), generator=generator)
    values = torch.tensor(special, dtype=dtype)[choice // 3]
    values = values.where(choice % 3 > 0, torch.randn(count, generator=generator).to(dtype))
    return values.where(choice % 3 < 2, bits.view(dtype)) if count else values


def laid_out(job, rows, to, source, numbers):
    factors, arguments = launch.arguments_for(numbers, launch._math_type(job, to, source))
    table = tables.laid_out(array("q", itertools.chain(*rows)).tobytes(), arguments[0], factors)
    return table, arguments, launch.constants(job, to, source)


def run(job, target, sources, numbers=Lerp()):  # noqa: B008
    rows = [
        (tensors[0].numel(), launch.scramble(at), *(tensor.data_ptr() for tensor in tensors))
        for at, tensors in enumerate(zip(*(s.tensors for s in (target, *sources)), strict=True))
    ]
    launch.run(*laid_out(job, rows, target.tensors[0].dtype, sources[0].tensors[0].dtype, numbers))


def assert_lerps_as_the_cpu(to, source, weight, step, shapes=SHAPES):
    ours, theirs, new = Side(to, 0, shapes), Side(to, 0, shapes), Side(source, 1, shapes)
    run("lerp", ours, [new], Lerp(weight, step))
    operation = Operation(Verb.LERP, weight, step=step)
    Writes(theirs.tensors, new.tensors, len(shapes), operation).run()
    ours.assert_same(theirs)
    new.assert_same(Side(source, 1, shapes))


@pytest.mark.parametrize(("to", "source"), PAIRS, ids=str)
def test_lerp_of_each_pair_of_types(to, source):
    assert_lerps_as_the_cpu(to, source, 0.1, step=7)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("weight", [1e-60, 1e-3, 0.5, 0.75, 1 - 1e-12])
def test_lerp_with_any_weight(dtype, weight):
    assert_lerps_as_the_cpu(dtype, dtype, weight, step=1 << 40, shapes=[(BLOCK, 0)])


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
def test_every_16_bit_value_stays_where_the_source_is_equal(dtype):
    ours, same = (Side(dtype, 0, [(1 << 16, 0)]) for _ in range(2))
    for side in (ours, same):
        side.tensors[0].copy_(torch.arange(1 << 16).short().view(dtype))
    run("lerp", ours, [same], Lerp(0.3, 5))
    torch.testing.assert_close(ours.tensors, same.tensors, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.float8_e4m3fn, bfloat16, float32, torch.int64], ids=str
)
@pytest.mark.parametrize("job", ["swap", "copy"])
def test_a_swap_and_a_copy_move_every_bit(job, dtype):
    a, b = Side(dtype, 0), Side(dtype, 1)
    run(job, a, [b])
    assert all(map(torch.equal, a.buffers, Side(dtype, 1).buffers))
    assert all(map(torch.equal, b.buffers, Side(dtype, int(job == "copy")).buffers))


@pytest.mark.parametrize(("to", "source"), [p for p in PAIRS if p[0] != p[1]], ids=str)
def test_a_cast_is_torchs(to, source):
    ours, theirs, new = Side(to, 0), Side(to, 0), Side(source, 1)
    run("copy", ours, [new])
    fastclone.copy_into(theirs.tensors, new.tensors)
    ours.assert_same(theirs)


MEANS = {
    "one": ([1], Mean([1], 1, (1, 0))),
    "four": ([1, 1, 2, 4], Mean([1, 0.5, 0.5, 0.5], 4, (1, 0))),
    "negative": ([4, 4, -1, -3], Mean([1, 0.5, 1, 0.75], 2, (2, -1))),
}


@pytest.mark.parametrize(
    ("name", "to", "source"),
    [
        *((name, dtype, dtype) for name in MEANS for dtype in FLOATS),
        ("four", float32, bfloat16),
        ("four", bfloat16, float64),
        ("four", float64, float16),
    ],
    ids=str,
)
def test_mean(name, to, source):
    weights, numbers = MEANS[name]
    ours, theirs = Side(to, 0), Side(to, 0)
    sources = [Side(source, n + 1) for n in range(len(weights))]
    run("mean", ours, sources, numbers)
    into, *states = ({str(n): t for n, t in enumerate(s.tensors)} for s in (theirs, *sources))
    fastclone.average(states, weights=weights, into=into)
    ours.assert_same(theirs)


def test_one_unaligned_source_is_enough_to_need_narrow_loads(memory):
    target, *sources = (Side(float32, n, [(BLOCK, n == 2)]) for n in range(3))
    run("mean", target, sources, Mean([1, 0.5], 2, (1, 0)))
    assert memory.bytes_moved == 3 * target.tensors[0].nbytes


def test_each_of_many_rows_is_found():
    assert_lerps_as_the_cpu(float32, float32, 0.5, 0, [(n % 5, n % 2) for n in range(27)])


def test_a_large_table_takes_several_launches(monkeypatch):
    monkeypatch.setattr(launch, "_MOST_BLOCKS", 2)
    assert_lerps_as_the_cpu(bfloat16, bfloat16, 0.1, step=0)


@pytest.mark.parametrize("skipped", [1 << 31, (1 << 32) - BLOCK, 1 << 44])
def test_elements_beyond_32_bits(skipped):
    """Only the end of a huge tensor has memory, and only its programs and the next row's run."""
    shapes = [(2 * BLOCK + 5, 0), (9, 0)]
    ours, theirs, new = (
        Side(bfloat16, 0, shapes),
        Side(bfloat16, 0, shapes),
        Side(float32, 1, shapes),
    )
    rows = [
        (
            old.numel() + before,
            (launch.scramble(at) - before) % (1 << 32),
            *(tensor.data_ptr() - before * tensor.itemsize for tensor in (old, fresh)),
        )
        for at, (old, fresh, before) in enumerate(
            zip(ours.tensors, new.tensors, (skipped, 0), strict=True)
        )
    ]
    table, arguments, constants = laid_out("lerp", rows, bfloat16, float32, Lerp(0.1, 2))
    first = skipped // BLOCK
    assert table.blocks == first + 4
    launch.program().write[(4,)](table.cells, table.rows, first, *arguments, **constants)
    Writes(theirs.tensors, new.tensors, 2, Operation(Verb.LERP, 0.1, step=2)).run()
    ours.assert_same(theirs)
