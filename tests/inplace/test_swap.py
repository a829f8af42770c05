"""What is particular to `swap`."""

import pytest
import torch
from torch import nn

from fastclone import CloneError, Snapshot, clone, frozen, swap
from tests.inplace.models import each_kind, normed, state
from tests.support.updates import (
    Counted,
    Holder,
    assert_same,
    param,
    peak_bytes,
    refused,
    tensors,
    tied,
    values,
)
from tests.write.test_outside_state import QUANTIZED, calibrated, prepared

pytestmark = pytest.mark.filterwarnings("ignore", "error:fastclone")

FORMS = {
    "modules": lambda a, b: (a, b),
    "into_dict": lambda a, b: (a.state_dict(), b),
    "from_dict": lambda a, b: (a, b.state_dict()),
    "dicts": lambda a, b: (a.state_dict(), b.state_dict()),
}


@each_kind
@pytest.mark.parametrize("form", ["modules", "into_dict", "dicts"])
def test_values_are_exchanged_and_come_back(make, form, either_path):
    a, b = FORMS[form](make(), make())
    before = [state(a), state(b)]
    with swap(a, b):
        assert_same([state(b), state(a)], before)
    assert_same([state(a), state(b)], before)


def test_it_acts_at_once_and_keeps_addresses(native_calls):
    a, b = normed(), normed()
    before, addresses = values(b), [t.data_ptr() for t in tensors(a).values()]
    with native_calls(1):
        swap(nn.DataParallel(a), b)
    assert_same(a, before)
    assert [t.data_ptr() for t in tensors(a).values()] == addresses


def test_it_swaps_back_after_an_exception_and_with_generators():
    a, b = normed(), normed()
    before = values(a)
    with pytest.raises(KeyError), swap(a.parameters(), b.parameters()):
        assert_same(b[0].weight, before["0.weight"])
        raise KeyError
    assert_same(a, before)


@pytest.mark.parametrize("side", [0, 1])
def test_autograd_sees_both_writes(side):
    sides = nn.Linear(2, 2), nn.Linear(2, 2)
    pending = sides[side].weight.square().sum()
    swap(*sides)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        pending.backward()


@pytest.mark.parametrize("order", [1, -1])
def test_a_tie_on_one_side_only(order):
    model = tied()
    untied = state(tied())
    before = [state(model), state(untied)]
    swap(*[model, untied][::order])
    assert_same([untied, state(model)], before)
    untied["head.weight"] += 1
    with refused(model, "tied"):
        swap(*[model, untied][::order])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        (lambda: Holder(w=param(2), b=torch.ones(2).half()), "b: .*never rounds"),
        (lambda: Holder(w=param(2), b=torch.ones(3)), "b: shape"),
        (lambda: Holder(w=param(2)), "b: (missing|not in)"),
        (lambda: Holder(w=param(2), b=torch.ones(1).expand(2)), "b: expanded"),
        (lambda: Holder(w=param(2), b=torch.ones(2, device="meta")), "b: .*meta"),
        (lambda: Holder(w=param(2), b=torch.inference_mode()(torch.ones)(2)), "b: .*inference"),
        (lambda: {"w": torch.ones(2), "b": 1}, "b: .*not a tensor"),
    ],
)
def test_a_mismatch_leaves_both_alone(other, complaint, order):
    model, other = Holder(w=param(2), b=torch.randn(2)), other()
    weight = other["w"] if isinstance(other, dict) else other.w
    before = weight.detach().clone()
    with refused(model, complaint):
        swap(*[model, other][::order])
    assert_same(weight, before)


def test_a_snapshot_cannot_be_swapped():
    with pytest.raises(TypeError, match="b cannot be a Snapshot"):
        swap(normed(), Snapshot(normed()))


def test_what_is_skipped_or_shared_stays():
    a = normed()
    a[0].requires_grad_(False)
    b = clone(a, share="1")
    for parameter in (b[0].weight, b[3].weight):
        nn.init.normal_(parameter)
    before, other = values(a), values(b)
    with swap(a, b, skip=frozen):
        assert_same(a, before | {"3.weight": other["3.weight"]})
        a.requires_grad_(True)
    assert_same(a, before), assert_same(b, other)


def test_caches_of_different_lengths_stay():
    a, b = sides = [nn.Linear(2, 2) for _ in range(2)]
    for side, length in zip(sides, (2, 5), strict=True):
        side.register_buffer("table", torch.arange(length), persistent=False)
        side.length = length
    with swap(a, b):
        assert [(len(side.table), side.length) for side in sides] == [(2, 2), (5, 5)]
    assert [(len(side.table), side.length) for side in sides] == [(2, 2), (5, 5)]


@pytest.mark.parametrize("form", ["modules", "into_dict", "from_dict"])
@pytest.mark.parametrize("length", [2, 3])
def test_extra_state_that_is_a_tensor(form, length):
    a, b = Counted(), Counted()
    a.history, b.history = torch.zeros(2), torch.ones(length)
    a, b = FORMS[form](a, b)
    before = [state(a), state(b)]
    swap(a, b)
    assert_same([state(b), state(a)], before)


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize("form", [lambda m: m, lambda m: clone(m.state_dict())])
def test_packed_weights(kind, form):
    make, x = QUANTIZED[kind]
    a, b = make(), make()
    before = a(x), b(x)
    with swap(a, form(b)):
        assert_same(a(x), before[1])
    assert_same((a(x), b(x)), before)


def test_observers_are_resized_in_a_module_but_not_in_a_state_dict():
    a, b = prepared(training=True), calibrated(prepared(training=True))
    before = [state(a), state(b)]
    with swap(a, b):
        assert_same([state(b), state(a)], before)
    with pytest.raises(CloneError, match="scale"):
        swap(a, b.state_dict())
    assert_same([state(a), state(b)], before)


@pytest.mark.parametrize("kind", ["alike", "transposed", "tied", "flat"])
def test_no_temporary_is_near_the_size_of_the_model(kind, either_path):
    a, b = sides = [Holder(w=param(2048, 2048)) for _ in range(2)]
    for side in sides:
        if kind == "tied":
            side.other = nn.Parameter(side.w.data.t())
        elif kind == "flat":
            side.register_buffer("flat", side.w.data.view(-1))
    if kind == "transposed":
        b.w.data = b.w.data.t()
    expected = b.w.detach().clone()
    assert peak_bytes(lambda: swap(a, b)) < a.w.nbytes / 3
    assert torch.equal(a.w, expected)
