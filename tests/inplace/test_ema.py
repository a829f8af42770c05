"""What is particular to `ema_update`."""

import warnings

import pytest
import torch
from torch import nn

from fastclone import ema_update
from tests.support.updates import (
    Counted,
    Holder,
    assert_same,
    blend,
    normed,
    param,
    peak_bytes,
    refused,
    values,
)

INF = torch.inf


def average(old, new, decay):
    sides = (Holder(w=nn.Parameter(side.clone())) for side in (old, new))
    return ema_update(*sides, decay=decay).w.detach()


@pytest.mark.parametrize("buffers", ["copy", "average", "keep"])
@pytest.mark.parametrize("decay", [0, 0.3, 0.9, 1])
def test_what_happens_to_buffers(buffers, decay, given, either_path):
    target, source = normed(), normed()
    old, new = values(target), values(source)
    expected = {name: blend(old[name], new[name], decay) for name in old}
    for name, buffer in target.named_buffers():
        if buffers != "average" or not buffer.is_floating_point():
            expected[name] = (old if buffers == "keep" else new)[name]
    assert ema_update(target, given(source), decay=decay, buffers=buffers) is target
    torch.testing.assert_close(values(target), expected)
    assert_same(source, new)


def test_kept_buffers_need_not_match_and_extra_state_is_kept_too(given):
    target = Holder(layer=Counted(1), a=torch.zeros(2), b=torch.zeros(1))
    source = Holder(layer=Counted(2), a=torch.ones(3))
    ema_update(target, given(source), decay=0, buffers="keep")
    assert_same(target.layer, source.layer)
    assert target.layer.history == [1] and target.a._version == 0
    assert ema_update(target.layer, given(source.layer), decay=0.5).history == [2]


def test_zero_is_an_exact_copy_and_one_changes_nothing(either_path):
    old, new = torch.tensor([torch.nan, INF, 1e30, 1]), torch.tensor([1, -INF, 1e-30, torch.nan])
    assert_same(average(old, new, 0), new)
    assert_same(average(old, new, 1), old)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_equal_values_stay_unchanged(dtype, either_path):
    limits = torch.finfo(dtype)
    same = torch.tensor([-INF, INF, limits.min, limits.max, limits.tiny, 0], dtype=dtype)
    same = torch.cat([same, torch.randn(500, dtype=dtype)])
    for decay in (1e-9, 0.1, 0.5, 0.9, 0.999, 1 - 1e-12):
        assert_same(average(same, same, decay), same)


def test_infinities_and_nan_follow_the_formula(either_path):
    old = torch.tensor([INF, 1, INF, torch.nan, 1, -3e38])
    new = torch.tensor([1, -INF, -INF, 1, torch.nan, 3e38])
    for decay in (0.25, 0.75):
        torch.testing.assert_close(average(old, new, decay), blend(old, new, decay), equal_nan=True)


def test_a_float32_average_of_a_bfloat16_model_moves(either_path):
    source = nn.Linear(4, 4, dtype=torch.bfloat16)
    target = nn.Linear(4, 4)
    expected = blend(target.weight, source.weight, 0.9999**20)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(20):
            ema_update(target, source, decay=0.9999)
    torch.testing.assert_close(target.weight, expected, atol=1e-6, rtol=0)


def test_a_parameter_with_no_mean_must_be_equal_or_skipped(given):
    def coded(*codes):
        return Holder(codes=nn.Parameter(torch.tensor(codes, dtype=torch.int8), False), w=param(2))

    target = coded(1, 2)
    with refused(target, "codes: .*skip="):
        ema_update(target, given(coded(3, 4)), decay=0.5)
    with refused(target, "codes: .*skip="):
        ema_update(target.state_dict(), given(coded(3, 4)), decay=0.5)
    for source, skip in ((coded(1, 2), None), (coded(3, 4), "codes")):
        expected = blend(target.w, source.w, 0.5)
        ema_update(target, given(source), decay=0.5, skip=skip)
        torch.testing.assert_close((target.codes.tolist(), target.w), ([1, 2], expected))
    assert ema_update(target, given(coded(3, 4)), decay=0).codes.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        *(({"decay": decay}, ValueError) for decay in (-0.1, 1.1, torch.nan, INF)),
        *(({"decay": decay}, TypeError) for decay in ("0.5", None, True, torch.ones(2))),
        ({"decay": 0.5, "buffers": "mean"}, ValueError),
    ],
)
def test_bad_arguments(options, error):
    target = normed()
    before = values(target)
    with pytest.raises(error, match=list(options)[-1]):
        ema_update(target, normed(), **options)
    assert_same(target, before)


def test_decay_may_be_a_tensor():
    assert average(torch.zeros(1), torch.ones(1), torch.tensor(0.75)) == 0.25


@pytest.mark.parametrize("kind", ["alike", "bfloat16", "transposed", "tied"])
def test_no_temporary_is_near_the_size_of_the_model(kind, either_path):
    target, source = Holder(w=param(2048, 2048)), Holder(w=param(2048, 2048))
    if kind == "bfloat16":
        source.bfloat16()
    elif kind == "transposed":
        source.w.data = source.w.data.t()
    elif kind == "tied":
        for side in (target, source):
            side.other = nn.Parameter(side.w.data.t())
    assert peak_bytes(lambda: ema_update(target, source, decay=0.5)) < target.w.nbytes / 3


@pytest.mark.parametrize("decay", [1e-9, 1e-3, 0.5, 1 - 1e-9])
def test_an_infinity_on_either_side_stays_one_at_any_decay(decay):
    infinite, finite = torch.full((3,), -torch.inf), torch.ones(3)
    for target, source in ((infinite.clone(), finite), (finite.clone(), infinite)):
        ema_update([target], [source], decay=decay)
        assert torch.equal(target, infinite)
