"""Types, layouts and sizes, for copies and averages alike."""

import itertools

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from fastclone import clone, copy_into, ema_update
from tests.support.updates import Holder, assert_rounded, assert_same, blend, refused

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
SHAPE = (2, 3, 4, 5)
LAYOUTS = {
    "contiguous": lambda: torch.randn(SHAPE),
    "transposed": lambda: torch.randn(SHAPE[::-1]).permute(3, 2, 1, 0),
    "channels_last": lambda: torch.randn(SHAPE).contiguous(memory_format=torch.channels_last),
    "strided": lambda: torch.randn(2, 3, 4, 10)[..., ::2],
    "offset": lambda: torch.randn(123)[3:].view(SHAPE),
    "negated": lambda: torch.randn(SHAPE, dtype=torch.cfloat).conj().imag,
}


def write(target, source, decay, **options):
    sides = Holder(t=target), Holder(t=source)
    if decay:
        return ema_update(*sides, decay=decay, buffers="average", **options).t
    return copy_into(*sides, **options).t


def check(target, source, decay):
    expected = blend(target, source, decay) if decay else source.to(target.dtype, copy=True)
    strides, kept, old = target.stride(), source.clone(), target.clone()
    assert write(target, source, decay) is target and target.stride() == strides
    assert_same(source, kept)
    if decay and target.itemsize == 2:
        assert_rounded(target, old.float().lerp(source.float(), 1 - decay))
    else:
        (torch.testing.assert_close if decay else assert_same)(target, expected)


@pytest.mark.parametrize("decay", [0, 0.25, 0.75])
def test_mixed_floating_types(decay, either_path):
    for ours, theirs in itertools.product(FLOATS, [*FLOATS, torch.int32]):
        check(torch.rand(1001).add(1).to(ours), torch.rand(1001).add(2).to(theirs), decay)


def test_other_types_are_converted_as_by_torch(either_path):
    types = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float32]
    for ours, theirs in itertools.product([*types, torch.complex64], types):
        check(torch.zeros(70, dtype=ours), torch.rand(70).mul(9).to(theirs), 0)
    check(torch.zeros(3, dtype=torch.int64), torch.tensor([2**62 + 1, -1, 0]), 0)


@pytest.mark.parametrize(("decay", "expected"), [(0, 4), (0.5, 3)])
def test_eight_bit_floats(decay, expected, either_path):
    target = torch.full((5,), 2.0).to(torch.float8_e4m3fn)
    assert write(target, torch.full((5,), 4.0), decay).float().tolist() == [expected] * 5


@pytest.mark.parametrize("decay", [0, 0.75])
def test_every_pair_of_layouts(decay, either_path):
    for ours, theirs in itertools.product(LAYOUTS.values(), repeat=2):
        check(ours(), theirs(), decay)
    for ours in LAYOUTS.values():
        check(ours(), torch.randn(5).expand(SHAPE), decay)


@pytest.mark.parametrize("decay", [0, 0.75])
def test_complex_empty_and_scalar_tensors(decay, either_path):
    def number():
        return torch.randn(7, dtype=torch.cfloat)

    for ours, theirs in itertools.product([number, lambda: number().conj()], repeat=2):
        check(ours(), theirs(), decay)
    check(number(), torch.randn(7), decay)
    check(torch.zeros(0, 3), torch.zeros(0, 3), decay)
    check(torch.tensor(1.0), torch.tensor(5.0), decay)


@pytest.mark.parametrize("decay", [0, 0.75])
def test_gaps_between_elements_are_untouched(decay, either_path):
    whole = torch.zeros(4, 6)
    check(whole[1:, ::2], torch.ones(3, 3), decay)
    assert whole.count_nonzero() == 9


@pytest.mark.parametrize("decay", [0, 0.75])
@pytest.mark.parametrize("spelled_out", [False, True])
def test_a_buffer_expanded_alike_is_written_once(decay, spelled_out, either_path):
    source = torch.randn(4).expand(3, 4)
    check(torch.randn(4).expand(3, 4), source.contiguous() if spelled_out else source, decay)


@pytest.mark.parametrize("decay", [0, 0.75])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors(decay, layout):
    old, new = torch.eye(3), torch.eye(3).flip(0) * 5
    target, source = old.to_sparse(layout=layout), new.to_sparse(layout=layout)
    write(target, source, decay)
    assert_same(source.to_dense(), new)
    source.values().zero_()
    torch.testing.assert_close(target.to_dense(), blend(old, new, decay))


def test_a_sparse_average_does_not_grow():
    target, source = torch.eye(3).to_sparse(), (2 * torch.eye(3).flip(0)).to_sparse()
    for _ in range(8):
        write(target, source, 0.5)
    assert target._nnz() == 5


class Tagged(nn.Parameter):
    pass


class Plain(torch.Tensor):
    pass


@pytest.mark.parametrize("decay", [0, 0.75])
@pytest.mark.parametrize("dress", [Tagged, lambda t: t.as_subclass(Plain)])
def test_subclasses(decay, dress):
    old, new = torch.randn(2, 5)
    target = dress(old.clone())
    assert write(target, dress(new.clone()), decay) is target
    torch.testing.assert_close(target.as_subclass(torch.Tensor), blend(old, new, decay))


@pytest.mark.parametrize("decay", [0, 0.75])
def test_wrapper_subclasses(decay):
    old, new = torch.randn(2, 2, 5)
    target = write(*(TwoTensor(a.clone(), b.clone()) for a, b in (old, new)), decay)
    torch.testing.assert_close(torch.stack([target.a, target.b]), blend(old, new, decay))


def test_a_subclass_that_cannot_be_written_is_found_first():
    class Sealed(TwoTensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.copy_.default:
                raise NotImplementedError("sealed")
            return super().__torch_dispatch__(func, types, args, kwargs)

    target = Holder(first=torch.zeros(2), t=Sealed(torch.zeros(2), torch.zeros(2)))
    source = Holder(first=torch.ones(2), t=torch.ones(2))
    with refused(Holder(first=target.first), "t: cannot be written .sealed"):
        copy_into(target, source)


@pytest.mark.parametrize("decay", [0, 0.75])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.float32, torch.bfloat16)],
)
def test_large_odd_misaligned_tensors(decay, ours, theirs):
    lengths = [(17 << 20) // ours.itemsize + 3, 1, 65_537, 1023, 300_001]
    gaps = [1, 3, 5, 7, 9]
    whole = torch.ones(sum(lengths) + sum(gaps) + 1, dtype=ours)
    expected, at, target, source = whole.clone(), 0, Holder(), Holder()
    for number, (length, gap) in enumerate(zip(lengths, gaps, strict=True)):
        at += gap
        new = torch.arange(length + 2, dtype=torch.int32).bitwise_and_(63).to(theirs)[2:]
        target.register_buffer(f"t{number}", whole[at : at + length])
        source.register_buffer(f"t{number}", new)
        expected[at : at + length].lerp_(new.to(ours), 1 - decay)
        at += length
    ema_update(target, source, decay=decay, buffers="average")
    assert torch.equal(whole, expected)


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("decay", [0.25, 0.75])
def test_a_large_average_has_the_bits_of_small_ones(dtype, decay):
    target, source = torch.randn(2, (17 << 20) // dtype.itemsize + 77).to(dtype)
    target[::1001], source[::777] = torch.inf, -torch.inf
    parts = zip(target.chunk(8), source.chunk(8), strict=True)
    expected = torch.cat([write(old.clone(), new, decay) for old, new in parts])
    made = write(target.clone(), source.clone(), decay)
    torch.testing.assert_close(made, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("with_nans", [False, True])
def test_a_large_cast_to_bfloat16_has_torchs_bits(with_nans):
    """Every bfloat16, with the lower halves on either side of each rounding decision."""
    upper = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)[:, None] << 16
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    values = (upper | lower).flatten().view(torch.float32)
    source = (values if with_nans else values[~values.isnan()]).repeat(24)
    expected = source.bfloat16().view(torch.int16)
    written = write(torch.zeros_like(source, dtype=torch.bfloat16), source, 0)
    cloned = clone(Holder(t=source), dtype=torch.bfloat16).t
    assert torch.equal(written.view(torch.int16), expected)
    assert torch.equal(cloned.view(torch.int16), expected)


def test_a_large_transposed_average_is_done_in_pieces(either_path):
    check(torch.randn(700, 501).t(), torch.randn(501, 700), 0.75)
    check(torch.randn(2, 300_001), torch.randn(300_001, 2).t(), 0.75)
