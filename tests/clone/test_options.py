"""The options of `clone`."""

import types

import pytest
import torch
from torch import nn

import fastclone
from tests.support.cases import Net, X
from tests.support.clones import checked_clone, holding, storage

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.mark.parametrize("new", FLOATS, ids=str)
@pytest.mark.parametrize("old", FLOATS, ids=str)
def test_casts_are_bit_for_bit(old, new):
    # Random bits hold subnormals, overflows and ties to round. The size is worth several threads.
    bits = torch.randint(0, 256, (600_003 * old.itemsize,), dtype=torch.uint8).view(old)
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 65520.0, 1 + 2**-8])
    source = [
        bits,
        special.to(old),
        torch.randn(33, 65).to(old).t(),
        torch.randn(9, 8).to(old)[:, ::2],
    ]
    for tensor, made in zip(source, fastclone.clone(source, dtype=new), strict=True):
        expected = tensor.to(new)
        # torch's own NaN payloads differ between its vector and scalar loops.
        numbers = ~expected.double().isnan()
        integer = getattr(torch, f"int{8 * new.itemsize}")
        assert made.dtype == new and torch.equal(made.double().isnan(), ~numbers)
        assert not ((made.view(integer) != expected.view(integer)) & numbers).any()


def test_dtype_reaches_floating_tensors_and_no_other(either_path):
    source = nn.BatchNorm1d(2)
    source.extras = [torch.ones(1), torch.ones(1, dtype=torch.complex64), torch.ones(1).bool()]
    made = checked_clone(source, dtype=torch.float64)
    assert made.weight.dtype == made.running_var.dtype == torch.float64
    assert [t.dtype for t in made.extras] == [torch.float64, torch.complex64, torch.bool]
    assert made.num_batches_tracked.dtype == torch.int64 and source.weight.dtype == torch.float32


@pytest.mark.parametrize(
    "copier", [fastclone.clone, lambda x, **o: fastclone.Snapshot(x, **o).clone()]
)
def test_dtype_narrows_only_what_to_would_and_what_goes_with_that(copier):
    model, alone = nn.BatchNorm1d(2), torch.ones(2, requires_grad=True)
    model.frequencies, model.halves = torch.rand(3), torch.rand(3).half()
    model.views = [model.weight.detach()[:1], model.running_mean[1:], model.bias[None]]
    optimizer = torch.optim.Adam([model.weight, alone])
    model.weight.grad, alone.grad = torch.ones(2), torch.ones(2)
    optimizer.step()
    scheduler = types.SimpleNamespace(alphas=torch.rand(5), wide=torch.rand(1).double())
    pipeline = types.SimpleNamespace(model=model, scheduler=scheduler)
    source = pipeline, optimizer, {"batch": [torch.ones(2)]}
    made, new_optimizer, batch = copier(source, dtype=torch.bfloat16, grads=True)
    new = made.model
    state = (new_optimizer.state[p] for p in new_optimizer.param_groups[0]["params"])
    narrowed = [new.weight, new.weight.grad, new.running_var, *new.views, batch["batch"][0]]
    narrowed += [*(own["exp_avg"] for own in state), *new_optimizer.state]
    assert {tensor.dtype for tensor in narrowed} == {torch.bfloat16}
    kept = new.frequencies, new.halves, made.scheduler.alphas, made.scheduler.wide
    expected = model.frequencies, model.halves, scheduler.alphas, scheduler.wide
    torch.testing.assert_close(kept, expected, rtol=0, atol=0)
    assert copier(scheduler, dtype=torch.bfloat16).alphas.dtype == torch.bfloat16


def test_a_shared_table_does_not_conflict_with_a_dtype_that_leaves_it():
    source = nn.Linear(2, 2)
    source.table = torch.ones(2)
    assert checked_clone(source, share="table", dtype=torch.float16).table is source.table
    with pytest.raises(ValueError, match="share conflicts with dtype"):
        fastclone.clone(source, share="table", dtype=torch.float64)


def test_meta_copies_the_structure_and_cannot_come_back():
    net = Net()
    net.b.weight, net.extra = net.a.weight, torch.eye(2)
    made = checked_clone(net, device="meta", dtype=torch.float16)
    assert made.extra.is_meta and made.a.weight is made.b.weight
    assert made(X.to("meta", torch.float16)).shape == X.shape
    with pytest.raises(fastclone.CloneError, match="no data"):
        fastclone.clone(made, device="cpu")


@pytest.mark.parametrize("wanted", [True, False])
def test_requires_grad_is_for_floating_and_complex_parameters(wanted):
    source = holding(
        real=nn.Parameter(torch.ones(1), not wanted),
        complex=nn.Parameter(torch.ones(1, dtype=torch.complex64), not wanted),
        codes=nn.Parameter(torch.ones(1, dtype=torch.int8), False),
        plain=torch.ones(1, requires_grad=not wanted),
    )
    made = checked_clone(source, requires_grad=wanted)
    assert [p.requires_grad for p in made.parameters()] == [wanted, wanted, False]
    assert made.plain.requires_grad == source.real.requires_grad == (not wanted)


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.float64}, {"requires_grad": False}], ids=str
)
@pytest.mark.parametrize("sparse", [False, True])
def test_grads(sparse, options):
    source = nn.Embedding(4, 2, sparse=sparse)
    source(torch.tensor([1, 1])).sum().backward()
    assert checked_clone(source, **options).weight.grad is None
    made = checked_clone(source, grads=True, **options).weight
    assert torch.equal(made.grad.to_dense(), source.weight.grad.to_dense().to(made.dtype))


def test_shared_memory_for_a_quantized_tensor():
    source = torch.quantize_per_tensor(X, 0.1, 0, torch.qint8)
    made = checked_clone(source, share_memory=True)
    assert made.is_shared() and not source.is_shared() and torch.equal(made, source)


def test_shared_memory():
    source = nn.Sequential(nn.BatchNorm1d(2), nn.LSTM(2, 2))
    made = checked_clone(source, share_memory=True, dtype=torch.float64)
    assert all(t.is_shared() for t in made.state_dict().values())
    assert not any(t.is_shared() for t in source.state_dict().values())
    assert torch.equal(made[1].weight_hh_l0, source[1].weight_hh_l0.double())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dtype": torch.int8}, ValueError),
        ({"dtype": "float16"}, TypeError),
        ({"device": "nowhere"}, ValueError),
        ({"device": 1.5}, TypeError),
        ({"requires_grad": 1}, TypeError),
        ({"grads": None}, TypeError),
        ({"share": 3}, TypeError),
        ({"drop": "c"}, ValueError),
        ({"share": nn.Linear(1, 1)}, ValueError),
        ({"pin_memory": True, "share_memory": True}, ValueError),
        ({"share_memory": True, "device": "meta"}, ValueError),
        ({"share": "a", "dtype": torch.float16}, ValueError),
        ({"share": "a.bias", "device": "meta"}, ValueError),
        ({"share": "a", "drop": "a.bias"}, ValueError),
        ({"share": "a", "drop": "a.in_features"}, ValueError),
    ],
    ids=str,
)
def test_a_bad_option_is_named_before_anything_is_copied(options, error, native_calls):
    net = Net()
    with native_calls(0), pytest.raises(error, match=next(iter(options))):
        fastclone.clone(net, **options)
    assert net.a.in_features == 4


def test_requires_grad_gives_a_shared_parameter_a_new_object():
    net = Net()
    net.a.bias.requires_grad = False
    made = checked_clone(net, share="a", requires_grad=False, dtype=torch.float32)
    assert made.a.bias is net.a.bias and storage(made.a.weight) == storage(net.a.weight)
    assert net.a.weight.requires_grad and not made.a.weight.requires_grad


def test_a_view_of_a_shared_weight_stays_tied_but_its_neighbour_is_copied():
    flat = torch.arange(8.0)
    first = flat[:4].view(2, 2)
    source = holding(a=nn.Parameter(first), tied=nn.Parameter(first.t()), b=nn.Parameter(flat[4:]))
    made = checked_clone(source, share="a")
    flat.zero_()
    assert made.tied is not source.tied and not made.tied.any() and made.b.all()


def test_options_reach_into_an_array_of_objects():
    source = holding(grid=pytest.importorskip("numpy").empty((1, 2), object))
    source.grid[0, 0], source.grid[0, 1] = nn.Linear(2, 2), nn.Linear(2, 2)
    assert checked_clone(source, dtype=torch.float64).grid[0, 0].weight.dtype == torch.float64
    assert checked_clone(source, share="grid.flat.1").grid[0, 1] is source.grid[0, 1]


def test_a_flat_buffer_follows_its_parameters_if_all_of_them_are_shared():
    flat = torch.ones(4)
    source = holding(a=nn.Parameter(flat[:2]), b=nn.Parameter(flat[2:]))
    source.register_buffer("flat", flat)
    for made in (checked_clone(source, share=["a", "b"]), fastclone.shared_clone(source)):
        assert made.flat is not flat and storage(made.flat) == storage(made.a)
    made = fastclone.clone(source, share="a")
    assert storage(made.flat) == storage(made.b) != storage(flat)


def test_sharing_a_container_shares_the_modules_and_tensors_in_it():
    source = holding(a=nn.Linear(2, 2), b=nn.Linear(2, 2), table=torch.ones(2))
    source.extra = {"layers": [source.a, nn.Linear(2, 2), source], "pair": (source.table, 1)}
    made = checked_clone(source, share="extra")
    assert made.extra is source.extra and made.a is source.a and made.table is source.table
    assert made.b is not source.b
    source.extra["layers"].pop()
    made = checked_clone(source, share="extra", requires_grad=False)
    first, second = made.extra["layers"]
    assert first is made.a and storage(second.bias) == storage(source.extra["layers"][1].bias)
    assert not second.bias.requires_grad and source.extra["layers"][1].bias.requires_grad
    with pytest.raises(ValueError, match=r"dtype: 'extra\.0\.weight'"):
        fastclone.clone(holding(extra=[nn.Linear(2, 2)]), share="extra", dtype=torch.float64)


def test_sharing_a_module_shares_its_tensors_but_not_what_it_refers_to():
    source = holding(sub=nn.Module(), sibling=nn.Linear(2, 2), table=torch.ones(2))
    source.sub.table, source.sub.peers = source.table, [source.sibling]
    made = checked_clone(source, share="sub")
    assert made.table is made.sub.table and made.sibling is not source.sibling
    with pytest.raises(ValueError, match="dtype: 'table'"):
        fastclone.clone(source, share="sub", dtype=torch.float64)


def test_shared_data_that_is_no_weight_is_left_unconverted():
    batch = torch.ones(4)
    source = holding(batches=[batch], half_of_it=batch[:2])
    made = fastclone.clone(source, share="batches", dtype=torch.float64)
    assert made.batches is source.batches and batch.dtype == torch.float32
    assert made.half_of_it.dtype == torch.float64


def test_share_and_drop_conflict_under_either_name_of_a_tie():
    part = holding(cache=[1])
    with pytest.raises(ValueError, match=r"conflict: both select 'b\.cache'"):
        fastclone.clone(holding(a=part, b=part), share="a", drop="b.cache")
