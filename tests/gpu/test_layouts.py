"""Values where the two sides are laid out differently, and buffers end within a tensor."""

import pytest
import torch
from torch.testing import assert_close

from fastclone import average, clone, copy_into, ema_update, swap
from tests.gpu import kit
from tests.support.updates import assert_rounded

pytestmark = pytest.mark.gpu

SHAPES = {
    torch.float32: (37, 211, 5, 9),
    torch.bfloat16: (3, 1, 7, 5),
    torch.float16: (2, 301, 311, 3),
    torch.float64: (5, 4, 3, 2),
    torch.int64: (1, 6, 1, 7),
}
# The dimensions in memory order, and the step within the last.
LAYOUTS = {
    "contiguous": ((0, 1, 2, 3), 1),
    "channels_last": ((0, 2, 3, 1), 1),
    "reversed": ((3, 2, 1, 0), 1),
    "gaps": ((1, 0, 3, 2), 2),
}
PAIRS = [
    ("contiguous", "channels_last"),
    ("channels_last", "reversed"),
    ("reversed", "gaps"),
    ("gaps", "contiguous"),
]
each_pair = pytest.mark.parametrize("layouts", PAIRS, ids="-".join)


def state(layout, place, dtype=None):
    order, step = LAYOUTS[layout]
    where = {"pin_memory": True} if place == "pinned" else {"device": place}
    result = {}
    for own_type, shape in SHAPES.items():
        sizes = [shape[dim] for dim in order]
        memory = torch.empty(*sizes[:-1], step * sizes[-1], dtype=dtype or own_type, **where)
        memory.copy_(100 * torch.randn(memory.shape))
        result[str(own_type)] = memory[..., ::step].movedim((0, 1, 2, 3), order)
    return result


def values(tensors):
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}


def assert_holds(tensors, expected):
    assert_close(values(tensors), expected, rtol=0, atol=0)


@each_pair
@pytest.mark.parametrize("dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("host", ["cpu", "pinned"])
@pytest.mark.parametrize("is_upload", [False, True])
def test_a_copy_with_the_host(is_upload, host, non_blocking, dtype, layouts):
    places = ("cuda", host) if is_upload else (host, "cuda")
    target, source = state(layouts[0], places[0], dtype), state(layouts[1], places[1])
    expected = {name: tensor.to(dtype) for name, tensor in values(source).items()}
    kit.keep_busy()
    copy_into(target, source, non_blocking=non_blocking)
    if non_blocking:
        torch.cuda.synchronize()
    for tensor in source.values():
        tensor.zero_()
    assert_holds(target, expected)


@each_pair
@pytest.mark.parametrize("places", [("cpu", "cuda"), ("cuda", "cuda"), ("cuda", "pinned")], ids=str)
@pytest.mark.usefixtures("without_kernel")
def test_a_layout_changes_no_bit_of_a_moving_average(places, layouts):
    target, source = map(state, layouts, places)
    # Integers have no mean, and so must be equal.
    source["torch.int64"].copy_(target["torch.int64"])
    before = values(target)
    alike = [clone(values(side), device=side["torch.int64"].device) for side in (target, source)]
    expected = values(ema_update(*alike, decay=0.75))
    kit.keep_busy()
    ema_update(target, source, decay=0.75)
    for name in [name for name, tensor in target.items() if tensor.itemsize == 2]:
        # The noise of its rounding depends on where an element lies in memory.
        assert_rounded(
            target.pop(name).cpu(), before[name].float().lerp(source[name].cpu().float(), 0.25)
        )
        del expected[name]
    if layouts[0] == "gaps" and places[0] == "cuda":
        # That takes other operators.
        assert_close(values(target), expected)
    else:
        assert_holds(target, expected)


@each_pair
def test_a_swap(layouts):
    a, b = (state(layout, "cuda") for layout in layouts)
    before = values(a), values(b)
    swap(a, b)
    assert_holds(a, before[1])
    assert_holds(b, before[0])


@pytest.mark.parametrize("place", ["cpu", "pinned", "cuda"])
def test_a_copy_keeps_every_bit_of_a_nan(place):
    bits = torch.arange(1 << 16).short().view(256, 256)
    target = torch.empty_like(bits, pin_memory=place == "pinned")
    target = target.cuda() if place == "cuda" else target
    copy_into(target.view(torch.bfloat16).t(), bits.cuda().view(torch.bfloat16))
    assert torch.equal(target.cpu().t(), bits)


@pytest.mark.parametrize("weights", [[1, 3], [2, -0.5]], ids=str)
@pytest.mark.parametrize("given", [list, iter])
def test_an_average_into_the_host_is_the_cpu_s_own(given, weights):
    sources = [state(layout, "cuda") for layout in ("channels_last", "contiguous")]
    into = state("reversed", "cpu")
    for tensors in sources:
        tensors["torch.int64"].copy_(sources[0]["torch.int64"])
        tensors["tie"] = tensors["torch.float16"]
    into["tie"] = into["torch.float16"]
    expected = average(iter(clone(sources, device="cpu")), weights=weights)
    kit.keep_busy()
    with kit.allocating_at_most(0):
        average(given(sources), weights=weights, into=into)
    assert_holds(into, expected)


def test_an_average_is_summed_on_the_gpu_of_its_target(second_gpu):
    sources, into = [kit.large("cuda:0", 2) for _ in range(2)], kit.large(second_gpu, 2)
    expected = values(average(iter(sources)))
    with torch.cuda.device(0), kit.allocating_at_most(0):
        average(sources, into=into)
    kit.assert_holds(into, expected)
