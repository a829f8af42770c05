"""Every candidate loop gives torch's bits, and writes nothing beside its target."""

import itertools

import pytest
import torch

import fastclone
from fastclone import _native, average, clone, copy_into, ema_update, swap
from tests.support.updates import assert_rounded

pytestmark = pytest.mark.native

INF = torch.inf
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
MOST_CANDIDATES = 10
# Around a cache line, a run, and a run for each lane. Then the elements by which each side is off
# a cache line.
SIZES = [1, 7, 63, 64, 65, 255, 257, 511, 513, 1025, 4099]
SHIFTS = [(0, 0), (0, 1), (1, 0), (3, 5), (31, 2)]
PLACES = list(itertools.product(SIZES, SHIFTS))
STARTS = [0, *itertools.accumulate(size // 64 * 64 + 128 for size, _ in PLACES)]
COUNT = STARTS[-1]


@pytest.fixture(params=range(MOST_CANDIDATES))
def candidate(request):
    _native.load().force_loop(request.param)
    yield
    _native.load().force_loop(-1)


def pieces(flat, side):
    """Tensors with storages of their own, over parts of `flat` that have gaps between them."""
    spans = (
        (start + shifts[side], size) for start, (size, shifts) in zip(STARTS, PLACES, strict=False)
    )
    return [torch.from_dlpack(flat[first : first + size]) for first, size in spans]


def written(flat, side, values):
    result = flat.clone()
    parts = pieces(result, side)
    for part, value in zip(parts, values.split([len(part) for part in parts]), strict=True):
        part.copy_(value)
    return result


def joined(flat, side):
    return torch.cat(pieces(flat, side))


def any_bits(dtype, count=COUNT):
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def bits(tensor):
    return tensor.view(INTEGERS[tensor.itemsize])


def assert_same_bits(actual, expected):
    assert torch.equal(bits(actual), bits(expected))


def assert_same_numbers(actual, expected):
    """Which NaN comes out depends, in torch too, on where in a tensor it is."""
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same_bits(*(t.masked_fill(t.isnan(), 0) for t in (actual, expected)))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
def test_copy_and_swap(candidate, dtype):
    a, b = any_bits(dtype), any_bits(dtype)
    expected = written(a, 0, joined(b, 1)), written(b, 1, joined(a, 0))
    target = a.clone()
    copy_into(pieces(target, 0), pieces(b, 1))
    assert_same_bits(target, expected[0])
    swap(pieces(a, 0), pieces(b, 1))
    assert_same_bits(torch.cat([a, b]), torch.cat(expected))


def hard_to_round():
    """Every finite or infinite bfloat16, with a tie behind it, and each neighbour of one."""
    upper = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)[:, None] << 16
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    values = (upper | lower).flatten().view(torch.float32)
    return values[~values.isnan()]


def test_a_cast_rounds_as_torch_does(candidate):
    values = hard_to_round()
    assert_same_bits(clone(values, dtype=torch.bfloat16), values.bfloat16())


@pytest.mark.parametrize("has_nan", [False, True])
def test_a_cast_at_every_size_and_alignment(candidate, has_nan):
    values = hard_to_round()
    source, target = values[torch.randint(len(values), (COUNT,))], any_bits(torch.bfloat16)
    if has_nan:
        # Rounding would make an infinity of the first, and a zero of the second.
        bits(source)[::311], bits(source)[5::997] = 0x7F800001, -1
    expected = written(target, 0, torch.cat([part.bfloat16() for part in pieces(source, 1)]))
    copy_into(pieces(target, 0), pieces(source, 1))
    assert_same_bits(target, expected)


def torch_lerp(old, new, weight):
    """By torch's vector code alone, whose rounding its scalar tail need not share."""
    padded = (torch.cat([t, t.new_zeros(-len(t) % 256)]).split(4096) for t in (old, new))
    return torch.cat([a.lerp(b, weight) for a, b in zip(*padded, strict=True)])[: len(old)]


def unfused_lerp(old, new, weight):
    weight = old.new_tensor(weight)
    return old + weight * (new - old) if weight < 0.5 else new + (weight - 1) * (new - old)


@pytest.fixture(scope="module")
def lerp():
    """The portable loops have no fused multiply-add."""
    return unfused_lerp if "portable" in winner_of("average of float32") else torch_lerp


@pytest.mark.parametrize(
    ("dtype", "source_type"),
    [
        *zip(FLOATS, FLOATS, strict=True),
        (torch.float32, torch.bfloat16),
        *((t, torch.float32) for t in FLOATS[:2]),
    ],
    ids=str,
)
def test_ema_update(lerp, candidate, dtype, source_type):
    tiny = torch.finfo(dtype).tiny
    scales = torch.tensor([1, 1, 100, tiny, tiny / 4], dtype=torch.float64)
    for decay in (0.999, 0.5, 0.3):
        scale = scales[torch.randint(len(scales), (COUNT,))]
        old, new = ((torch.randn(COUNT) * scale).to(t) for t in (dtype, source_type))
        old[::13], old[::17], new[::19], new[::23], new[::101] = INF, -INF, INF, -INF, torch.nan
        wide = torch.promote_types(dtype, torch.float32)
        a, b = joined(old, 0).to(wide), joined(new, 1).to(wide)
        mean = lerp(a, b, 1 - decay).where((a + b).isfinite(), a + b)
        before = old.clone()
        ema_update(pieces(old, 0), pieces(new, 1), decay=decay)
        if dtype.itemsize == 2:
            assert_rounded(joined(old, 0), mean)
            mean = joined(old, 0)
        assert_same_numbers(old, written(before, 0, mean.to(dtype)))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_every_loop_rounds_with_the_same_noise(dtype):
    old, new, results = torch.randn(COUNT).to(dtype), torch.randn(COUNT), []
    for number in range(MOST_CANDIDATES):
        _native.load().force_loop(number)
        results.append(old.clone())
        ema_update(pieces(results[-1], 0), pieces(new, 1), decay=0.9)
    _native.load().force_loop(-1)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("source_type", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_average(lerp, dtype, source_type, native_calls):
    """It has one loop. With these shares, each source moves the mean half of the way."""
    sources = [torch.randn(COUNT, dtype=torch.float64).to(source_type) for _ in range(3)]
    sources[0][::13] = sources[1][::7] = -INF
    weights, target = [0.25, 0.25, 0.5], any_bits(dtype)
    total, *rest = (
        joined(s, 1).to(torch.promote_types(source_type, torch.float32)) for s in sources
    )
    for other in rest:
        total = lerp(total, other, 0.5).where((total + other).isfinite(), total + other)
    expected = written(target, 0, total.to(torch.promote_types(dtype, torch.float32)).to(dtype))

    def state(flat, side):
        return {str(n): part for n, part in enumerate(pieces(flat, side))}

    with native_calls(1):
        average([state(s, 1) for s in sources], weights=weights, into=state(target, 0))
    assert_same_numbers(target, expected)


def test_an_average_too_large_for_the_cache(lerp):
    sources = [{"w": torch.randn(4_300_003)} for _ in range(2)]
    assert_same_bits(average(sources)["w"], lerp(sources[0]["w"], sources[1]["w"], 0.5))


def fresh_clone(target, source):
    fastclone.empty_cache()
    return clone(source, dtype=target.dtype)


def swapped(target, source):
    swap(target, source.clone())
    return target


def half_way(target, source):
    return ema_update(target.copy_(source).mul_(3), source.neg(), decay=0.5)


# The target's type, the source's, and a call that returns the source's values.
JOBS = {
    "copy into fresh pages": (torch.float32, torch.float32, fresh_clone),
    "copy into used pages": (torch.float32, torch.float32, copy_into),
    "cast into fresh pages": (torch.bfloat16, torch.float32, fresh_clone),
    "cast into used pages": (torch.bfloat16, torch.float32, copy_into),
    "swap": (torch.float32, torch.float32, swapped),
    "average of bfloat16 in float32": (torch.float32, torch.bfloat16, half_way),
    "average of float32 in bfloat16": (torch.bfloat16, torch.float32, half_way),
    "average of float32 in float16": (torch.float16, torch.float32, half_way),
    **{f"average of {str(t).removeprefix('torch.')}": (t, t, half_way) for t in FLOATS},
}


def winner_of(job):
    """Runs the job, and checks its values, until there is one."""
    dtype, source_type, call = JOBS[job]
    source = torch.randint(40, (1 << 16,)).to(source_type).repeat(320 // dtype.itemsize)
    target, expected = torch.empty_like(source, dtype=dtype), source.to(dtype)
    # Each is 80 pieces, and a candidate takes 96.
    for _ in range(2 * MOST_CANDIDATES):
        assert torch.equal(call(target.zero_(), source), expected)
        winners = dict(line.split(": ") for line in fastclone.info().loops)
        if job in winners:
            break
    return winners[job]


@pytest.mark.parametrize("job", JOBS)
def test_timing_the_loops_ends_with_a_choice(job):
    if "fresh" in job and fastclone.info().huge_pages == "unavailable":
        pytest.skip("nothing is mapped on this system")
    winner = winner_of(job)
    assert winner.split(",")[0] in ("memcpy", "portable", "avx2", "avx512", "neon")
    assert f"{job}: {winner}" in str(fastclone.info())
