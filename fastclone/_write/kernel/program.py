"""The Triton source. csrc/cpu/loops.h and rounding.h have the same arithmetic for the CPU.

Each program writes one block of one tensor. `tables.laid_out` describes the table that it reads.
Only types are compiled in, so no size, address, weight or count of sources compiles it anew.
"""

import triton
import triton.language as tl


@triton.jit
def _find_row(table: tl.tensor, rows: tl.tensor, block: tl.tensor) -> tl.tensor:
    """The last row whose first block is not after `block`."""
    low = rows * 0
    high = rows
    while high - low > 1:
        middle = (low + high) // 2
        is_after = tl.load(table + middle) > block
        low = tl.where(is_after, low, middle)
        high = tl.where(is_after, middle, high)
    return low


@triton.jit
def _elements(
    address: tl.tensor,
    start: tl.tensor,
    TYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """Pointers to a block of the tensor whose address lies at `address`."""
    # bfloat16 is handled as bits, which needs no support from the GPU.
    if TYPE == tl.bfloat16:
        first = tl.load(address).to(tl.pointer_type(tl.uint16))
    else:
        first = tl.load(address).to(tl.pointer_type(TYPE))
    if WIDE:
        first = tl.multiple_of(first, 16)
    return first + start + tl.arange(0, BLOCK)


@triton.jit
def _read(pointers: tl.tensor, mask: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    values = tl.load(pointers, mask)
    if values.dtype == tl.uint16:
        values = (values.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(MATH)


@triton.jit
def _number(bits: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """Numbers arrive as their bits, since Triton would round a float argument to float32."""
    if MATH == tl.float64:
        number = bits.to(tl.int64).to(tl.float64, bitcast=True)
    else:
        number = bits.to(tl.int32).to(tl.float32, bitcast=True)
    return number


@triton.jit
def _lerp(old: tl.tensor, new: tl.tensor, weight: tl.tensor, decay: tl.tensor) -> tl.tensor:
    """torch's own lerp, which keeps equal values, except that infinities do not become NaN."""
    gap = new - old
    is_near_old = weight < 0.5
    stride = tl.where(is_near_old, weight, weight - 1)
    moved = tl.fma(stride, gap, tl.where(is_near_old, old, new))
    return tl.where(tl.abs(gap) < float("inf"), moved, decay * old + weight * new)


@triton.jit
def _noise(counters: tl.tensor) -> tl.tensor:
    """Sixteen random bits for each counter."""
    bits = counters * 0x9E3779B1
    return ((bits ^ (bits >> 16)) * 0x85EBCA6B) >> 16


@triton.jit
def _round_stochastically(values: tl.tensor, noise: tl.tensor, TO: tl.constexpr) -> tl.tensor:
    """Adds noise to the bits that are cut off, so a value that fits stays as it is."""
    bits = values.to(tl.uint32, bitcast=True)
    if TO == tl.bfloat16:
        result = (tl.where(values == values, bits + noise, bits) >> 16).to(tl.uint16)
    else:
        # Denormals have the spacing of the least normal numbers, and so are rounded among those.
        size = tl.abs(values)
        is_denormal = size < 2.0**-14
        shifted = tl.where(is_denormal, size + 2.0**-14, size).to(tl.uint32, bitcast=True)
        rounded = ((shifted + (noise >> 3)) >> 13).to(tl.int32)
        rounded -= tl.where(is_denormal, 113 << 10, 112 << 10)
        magnitude = tl.where(values == values, tl.minimum(rounded, 0x7C00), 0x7E00)
        sign = ((bits >> 16) & 0x8000).to(tl.int32)
        result = (magnitude | sign).to(tl.int16).to(tl.float16, bitcast=True)
    return result


@triton.jit
def _round_to_nearest(values: tl.tensor, TO: tl.constexpr) -> tl.tensor:
    """As `Tensor.to` does, which takes float64 to 16 bits by way of float32."""
    if TO == tl.float64:
        result = values.to(tl.float64)
    elif TO == tl.bfloat16:
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        result = tl.where(values == values, nearest, 0x7FC0).to(tl.uint16)
    else:
        result = values.to(tl.float32).to(TO)
    return result


@triton.jit
def _running_mean(
    addresses: tl.tensor,
    factors: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    FROM: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """The running mean of the sources from `begin` up to `end`."""
    mean = _read(_elements(addresses + begin, start, FROM, BLOCK, WIDE), mask, MATH)
    source = begin + 1
    while source < end:
        new = _read(_elements(addresses + source, start, FROM, BLOCK, WIDE), mask, MATH)
        weight = _number(tl.load(factors + 2 * source), MATH)
        mean = _lerp(mean, new, weight, _number(tl.load(factors + 2 * source + 1), MATH))
        source += 1
    return mean


@triton.jit
def _write_block(
    row: tl.tensor,
    factors: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    sources: tl.tensor,
    positives: tl.tensor,
    seed: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    JOB: tl.constexpr,
    TO: tl.constexpr,
    FROM: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    target = _elements(row + 3, start, TO, BLOCK, WIDE)
    addresses = row + 4
    if JOB == "mean":
        mean = _running_mean(
            addresses, factors, positives * 0, positives, start, mask, FROM, MATH, BLOCK, WIDE
        )
        if positives < sources:
            other = _running_mean(
                addresses, factors, positives, sources, start, mask, FROM, MATH, BLOCK, WIDE
            )
            mixed = mean * _number(x, MATH) + other * _number(y, MATH)
            mean = tl.where(mean == other, mean, mixed)
        result = _round_to_nearest(mean, TO)
    else:
        source = _elements(addresses, start, FROM, BLOCK, WIDE)
        if JOB == "lerp":
            old, new = _read(target, mask, MATH), _read(source, mask, MATH)
            result = _lerp(old, new, _number(x, MATH), _number(y, MATH))
            if TO != MATH:
                first = (tl.load(row + 2) + seed + start).to(tl.uint32)
                noise = _noise(first + tl.arange(0, BLOCK).to(tl.uint32))
                result = _round_stochastically(result, noise, TO)
        elif TO != FROM:
            result = _round_to_nearest(_read(source, mask, MATH), TO)
        else:
            result = tl.load(source, mask)
            if JOB == "swap":
                tl.store(source, tl.load(target, mask), mask)
    tl.store(target, result, mask)


@triton.jit(do_not_specialize=["rows", "first_block", "sources", "positives", "seed", "x", "y"])
def write(
    table: tl.tensor,
    rows: tl.int32,
    first_block: tl.int64,
    sources: tl.int32,
    positives: tl.int32,
    seed: tl.int64,
    x: tl.int64,
    y: tl.int64,
    JOB: tl.constexpr,
    TO: tl.constexpr,
    FROM: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`x` and `y` are a lerp's weight and decay, or a mean's total positive and negative weight."""
    block = first_block.to(tl.int64) + tl.program_id(0)
    index = _find_row(table, rows, block)
    width = sources.to(tl.int64) + 4
    row = table + rows + index * width
    factors = table + rows + rows * width
    start = (block - tl.load(table + index)) * BLOCK
    # Loads are 128 bits wide only where there is no mask and every address is known to be aligned.
    if start + BLOCK <= tl.load(row + 1):
        _write_block(
            row, factors, start, None, sources, positives, seed, x, y,
            JOB, TO, FROM, MATH, BLOCK, True,
        )  # fmt: skip
    else:
        # Each element has an address of its own here, so a whole block would take many registers.
        PART: tl.constexpr = BLOCK // 4
        end = tl.minimum(tl.load(row), start + BLOCK)
        while start < end:
            mask = tl.arange(0, PART) < (end - start).to(tl.int32)
            _write_block(
                row, factors, start, mask, sources, positives, seed, x, y,
                JOB, TO, FROM, MATH, PART, False,
            )  # fmt: skip
            start += PART
