"""The values that averages and swaps give on a GPU, beside the CPU's."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastclone import EMA, average, clone, ema_update, swap
from tests.gpu import kit

pytestmark = pytest.mark.gpu

INF, NAN = torch.inf, torch.nan
NARROW = [torch.float16, torch.bfloat16]
FLOATS = [*NARROW, torch.float32, torch.float64]
DECAYS = [1e-9, 0.1, 0.4999, 0.5, 0.5001, 0.75, 0.9, 0.999, 0.99999, 1 - 1e-12]
# Where the target and the source are.
PLACES = [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")]


def averaged(old, new, decay, places=PLACES[0]):
    return ema_update(old.to(places[0], copy=True), new.to(places[1]), decay=decay).cpu()


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def any_bits(dtype, count=1 << 16):
    """For 16 bits, every pattern."""
    if dtype.itemsize == 2:
        return torch.arange(count).short().view(dtype)
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def any_values(dtype):
    """The infinities and the limits too. In 32 bits and more, nothing that halving would round."""
    limits, values = torch.finfo(dtype), any_bits(dtype)
    if dtype not in NARROW:
        values = values[values.abs() >= 2 * limits.tiny]
    return torch.cat([values, torch.tensor([-INF, INF, limits.min, limits.max, 0], dtype=dtype)])


@pytest.mark.parametrize("places", PLACES, ids="-".join)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_equal_values_stay_unchanged(dtype, places):
    values = any_values(dtype)
    for decay in DECAYS:
        assert_equal(averaged(values, values.clone(), decay, places), values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_equal_denormals_stay_unchanged_or_within_a_unit_at_one_half(dtype):
    integer = torch.int32 if dtype == torch.float32 else torch.int64
    units = torch.arange(4096, dtype=integer)
    for decay in DECAYS:
        after = averaged(units.view(dtype), units.view(dtype), decay).view(integer)
        assert (after - units).abs().max() <= (decay == 0.5)


@pytest.mark.parametrize("places", PLACES, ids="-".join)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_zero_is_an_exact_copy_and_one_changes_nothing(dtype, places):
    old, new = any_bits(dtype).flip(0), any_bits(dtype)
    for decay, expected in ((0, new), (1, old)):
        assert_equal(
            averaged(old, new, decay, places).view(torch.uint8), expected.view(torch.uint8)
        )


@pytest.mark.parametrize("source_type", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_gpu_agrees_with_the_cpu(dtype, source_type):
    """Within two units in the last place of the larger operand. An average on the host is exact."""
    old, new = torch.randn(300_001).to(dtype), torch.randn(300_001).to(source_type or dtype)
    larger = torch.maximum(old.double().abs(), new.double().abs()).clamp(torch.finfo(dtype).tiny)
    for decay in DECAYS:
        expected = averaged(old, new, decay, ("cpu", "cpu"))
        assert_equal(averaged(old, new, decay, ("cpu", "cuda")), expected)
        error = (averaged(old, new, decay).double() - expected.double()).abs()
        assert (error <= 2 * torch.finfo(dtype).eps * larger).all()


@pytest.mark.parametrize("decay", [0.25, 0.5, 0.9])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_infinities_and_nan_follow_the_formula(dtype, decay):
    old = torch.tensor([1, 1, NAN, 1, NAN], dtype=dtype)
    new = torch.tensor([INF, -INF, 1, NAN, INF], dtype=dtype)
    assert_equal(averaged(old, new, decay), decay * old + (1 - decay) * new)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_an_infinity_in_the_target_follows_the_formula(dtype):
    old, new = (torch.tensor(x, dtype=dtype) for x in ([INF, -INF, INF], [0, 0, -INF]))
    assert_equal(averaged(old, new, 0.75), 0.75 * old + 0.25 * new)


@pytest.mark.parametrize("places", PLACES, ids="-".join)
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_a_16_bit_average_moves_as_a_float32_one_does(dtype, places):
    target = torch.ones(20_000, dtype=dtype, device=places[0])
    source = torch.full((20_000,), 1.04, device=places[1])
    for _ in range(30):
        ema_update(target, source, decay=0.995)
    assert float(target.float().mean()) == pytest.approx(1.04 - 0.04 * 0.995**30, abs=2e-4)


def test_a_float32_average_of_a_bfloat16_model_moves():
    model = nn.Linear(700, 700, device="cuda", dtype=torch.bfloat16)
    ema = EMA(model, decay=0.9999)
    ema.update(model)
    start = model.weight.detach().double()
    nn.init.ones_(model.weight)
    for _ in range(20):
        ema.update(model)
    assert_close(ema.module.weight.double(), 1 + (start - 1) * 0.9999**20, rtol=0, atol=1e-6)


@pytest.mark.parametrize("places", PLACES[:2], ids="-".join)
def test_a_swap_keeps_every_bit(places):
    """The last tensor fills the scratch buffer several times."""

    def side(device):
        tensors = [any_bits(dtype)[torch.randperm(1 << 16)] for dtype in FLOATS]
        tensors += [torch.randn(3, 4, 5, 6).to(memory_format=torch.channels_last)]
        tensors += [torch.rand(7) > 0.5, torch.randn(5, dtype=torch.cdouble), torch.randn(900_001)]
        return [tensor.to(device) for tensor in tensors]

    def bits(tensors):
        return [tensor.cpu().flatten().clone().view(torch.uint8) for tensor in tensors]

    a, b = map(side, places)
    before = bits(a), bits(b)
    with swap(a, b):
        assert_equal((bits(b), bits(a)), before)
    assert_equal((bits(a), bits(b)), before)


def test_a_swap_of_models_exchanges_a_tie_once():
    a, b = kit.mixed("cuda"), kit.mixed("cuda")
    expected = kit.values(b), kit.values(a)
    swap(a, b)
    assert_equal((kit.values(a), kit.values(b)), expected)


@pytest.mark.parametrize("given", [list, iter])
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_an_average_is_rounded_once(dtype, given):
    """These shares keep every sum exact in float32, and hardly any in 16 bits."""
    sources = [{"w": (torch.rand(600_001, device="cuda") + 1).to(dtype)} for _ in range(4)]
    weights = [1, 1, 2, 4]
    exact = sum(source["w"].float() * w for source, w in zip(sources, weights, strict=True)) / 8
    assert_equal(average(given(sources), weights=weights)["w"], exact.to(dtype))


@pytest.mark.parametrize("weights", [None, [3, 0, 7], [1, 1e-60, 1], [2, -0.5, 1]], ids=str)
def test_an_average_agrees_with_the_cpu_and_keeps_equal_values(weights):
    same = {f"same {dtype}": any_values(dtype) for dtype in FLOATS}
    sources = [
        {str(dtype): torch.randn(100_003).to(dtype) for dtype in FLOATS}
        | {"steps": torch.tensor(n), **clone(same)}
        for n in range(3)
    ]
    on_gpu = clone(sources, device="cuda")
    result = average(on_gpu, weights=weights, into=on_gpu[1])
    assert_equal({key: result[key] for key in same}, same)
    assert_close(result, average(sources, weights=weights), check_device=False, equal_nan=True)


@pytest.mark.parametrize("moved", [False, True])
def test_an_ema_never_waits(moved):
    model, seen = kit.mixed("cuda"), []
    ema = EMA(model, decay=lambda count: seen.append(count) or 0.5)
    for _ in range(2):
        if moved:
            ema.to("cuda")
        with kit.no_synchronisation():
            ema.update(model)
            ema.update(model)
            with ema.applied(model):
                pass
    assert (seen, ema.n_averaged.item(), ema.n_averaged.is_cuda) == ([1, 2, 3], 4, moved)


def test_a_moved_ema_resumes_from_a_checkpoint():
    model, seen = nn.Linear(2, 2, device="cuda"), []
    ema = EMA(model, decay=lambda count: seen.append(count) or 0.5).to("cuda")
    ema.load_state_dict(ema.state_dict() | {"n_averaged": torch.tensor(7)})
    ema.update(model)
    ema.update(model)
    assert seen == [7, 8]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_an_applied_ema_loses_no_bit(device):
    model, start = kit.mixed("cuda"), kit.mixed("cuda")
    ema = EMA(start, decay=0.75, device=device)
    ema.update(start)
    ema.update(model)
    own, mean = kit.values(model), kit.values(ema.module)
    assert_close(
        mean["4.weight"], start[4].weight.float().lerp(model[4].weight.float(), 0.25).cpu()
    )
    with ema.applied(model):
        kit.assert_holds(model, {name: mean[name].to(own[name].dtype) for name in own})
    kit.assert_holds(model, own)
    kit.assert_holds(ema.module, mean)
