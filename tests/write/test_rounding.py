"""A 16-bit average is rounded stochastically, and so moves as a float32 one does."""

import pytest
import torch
from torch import nn

from fastclone import EMA, clone, ema_update
from tests.support.updates import Holder, assert_rounded, assert_same

each_type = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
pytestmark = pytest.mark.filterwarnings("error", "ignore:Sparse", "ignore:ComplexHalf")


def filled(value, dtype, count=20_000):
    return Holder(w=nn.Parameter(torch.full((count,), value, dtype=dtype)))


def mean_of(model):
    return float(model.w.detach().to_dense().double().mean())


@each_type
@pytest.mark.parametrize("source_type", [None, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("decay", [0.98, 0.9999])
@pytest.mark.parametrize("scale", [1, -300, 3e-5])
def test_it_moves_as_far_as_an_exact_one(dtype, source_type, decay, scale, either_path):
    target, source = filled(scale, dtype), filled(1.04 * scale, source_type or dtype)
    start, goal = mean_of(target), mean_of(source)
    for _ in range(50):
        ema_update(target, source, decay=decay)
    moved = (mean_of(target) - start) / (goal - start)
    # The standard error of the mean of a count of rare steps, each of one unit.
    unit = torch.finfo(dtype).eps * max(abs(scale), torch.finfo(dtype).tiny) / abs(goal - start)
    expected = 1 - decay**50
    assert moved == pytest.approx(
        expected, abs=5 * (unit * (expected + 50 * unit * (decay < 0.99)) / 20_000) ** 0.5
    )
    assert moved > 0


FORMS = {
    "module": lambda model: model,
    "state dict": lambda model: model.state_dict(),
    "data": lambda model: [parameter.data for parameter in model.parameters()],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_element_arrives_whatever_stands_for_the_target(form):
    target, source = filled(1, torch.bfloat16, 500), filled(1.04, torch.bfloat16, 500)
    for _ in range(900):
        ema_update(FORMS[form](target), source, decay=0.98)
    assert_same(target, source)


@pytest.mark.parametrize(
    "dress",
    [
        lambda t: t.view(100, -1).t(),
        lambda t: t.repeat(2)[::2],
        torch.Tensor.to_sparse,
        lambda t: t.view(100, -1).to_sparse_csr(),
        lambda t: t.to(torch.float8_e4m3fn),
    ],
    ids=["transposed", "gaps", "sparse", "compressed", "float8"],
)
def test_other_layouts_and_types_move_too(dress):
    target = dress(torch.ones(20_000, dtype=torch.bfloat16))
    source = dress(torch.full((20_000,), 1.25, dtype=torch.bfloat16))
    source = source.contiguous() if source.layout == torch.strided else source
    for _ in range(20):
        ema_update(target, source, decay=0.995)
    assert float(target.to_dense().double().mean()) == pytest.approx(
        1.25 - 0.25 * 0.995**20, abs=2e-3
    )


def test_a_layer_with_a_loader_moves_too():
    target, source = filled(1, torch.bfloat16, 200), filled(1.04, torch.bfloat16, 200)
    target.register_load_state_dict_post_hook(lambda *_: None)
    for _ in range(250):
        ema_update(target, source, decay=0.92)
    assert_same(target, source)


@each_type
def test_each_value_goes_to_one_of_its_neighbours(dtype, either_path):
    old = torch.arange(1 << 16).short().view(dtype)
    old = old[old.isfinite() & (old.abs() < 1e30)]
    new = old.float().roll(3) * 1.001
    assert_rounded(ema_update(old.clone(), new, decay=0.75), old.float().lerp(new, 0.25))


def test_neighbours_and_tensors_have_noise_of_their_own():
    targets = [torch.ones(20_000, dtype=torch.bfloat16) for _ in range(2)]
    ema_update(targets, [torch.full((20_000,), 1 + 2**-7)] * 2, decay=0.5)
    a, b = (target.float() for target in targets)
    rows = torch.stack([a, b, *(a.roll(shift) for shift in (1, 2, 64, 1024))])
    assert rows.corrcoef()[0, 1:].abs().max() < 0.04


@each_type
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_bits_depend_on_neither_threads_nor_generators_nor_other_targets(dtype, is_transposed):
    start, source = torch.randn(1500, 1501).to(dtype), torch.randn(1500, 1501)
    source = source.t().contiguous().t() if is_transposed else source
    results, threads = [], torch.get_num_threads()
    for count in (1, 3):
        torch.set_num_threads(count)
        torch.manual_seed(count)
        generator, target = torch.get_rng_state(), start.clone()
        for _ in range(2):
            ema_update(target, source, decay=0.99)
            ema_update([start[:count].clone()], [source[:count]], decay=0.5)
        results.append(target)
        assert torch.equal(torch.get_rng_state(), generator)
    torch.set_num_threads(threads)
    assert_same(*results)


def test_a_module_and_its_state_dict_give_the_same_bits():
    def make():
        return nn.Sequential(nn.Sequential(nn.Linear(9, 9)), nn.Linear(9, 9)).bfloat16()

    target, source = make(), make()
    results = (ema_update(clone(target), form, decay=0.9) for form in (source, source.state_dict()))
    assert_same(*results)


def test_an_ema_whose_parent_was_cast_moves_and_resumes_bit_for_bit():
    def run_of(model):
        return Holder(model=model, ema=EMA(model, decay=0.98)).bfloat16()

    def steps(run, count):
        for _ in range(count):
            run.ema.update(run.model)

    run = run_of(filled(1, torch.float32))
    steps(run, 1)
    nn.init.constant_(run.model.w, 1.04)
    steps(run, 20)
    resumed = run_of(filled(0, torch.float32))
    resumed.load_state_dict(run.state_dict())
    steps(run, 30), steps(resumed, 30)
    assert_same(resumed, run)
    goal = mean_of(run.model)
    assert mean_of(run.ema.module) == pytest.approx(goal - (goal - 1) * 0.98**50, abs=5e-4)
