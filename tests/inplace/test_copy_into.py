"""What `copy_into` writes, what it leaves as it is, and what it refuses."""

import pytest
import torch
from torch import nn

import fastclone
from fastclone import CloneError, copy_into, ema_update
from tests.support.updates import Holder, assert_same, normed, param, refused, tensors, values

WRITERS = pytest.mark.parametrize(
    "write", [copy_into, lambda t, s: ema_update(t, s, decay=0.5)], ids=["copy", "ema"]
)


def test_values_arrive_in_the_same_tensors(given, either_path):
    target, source = normed().eval(), normed()
    target[0].requires_grad_(False)
    target[3].weight.grad = grad = torch.ones(2, 6)
    before, expected = tensors(target), values(source)
    addresses = [tensor.data_ptr() for tensor in before.values()]
    generator = torch.get_rng_state()
    assert copy_into(target, given(source)) is target
    assert_same(target, expected)
    assert_same(source, expected)
    assert all(tensor is before[name] for name, tensor in tensors(target).items())
    assert [tensor.data_ptr() for tensor in before.values()] == addresses
    assert not target.training and not target[0].weight.requires_grad
    assert target[3].weight.grad is grad and target[3].weight.is_leaf
    assert torch.equal(torch.get_rng_state(), generator)


@WRITERS
def test_one_native_call(write, given, native_calls):
    target, source = normed(), given(normed())
    with native_calls(1):
        write(target, source)


def test_names_decide_and_not_order_or_class():
    source = Holder(a=param(2), b=param(2), x=nn.Linear(2, 2), y=nn.Linear(2, 2))
    target = nn.Module()
    target.y, target.x, target.b = nn.Linear(2, 2), nn.Linear(2, 2), param(2)
    target.register_buffer("a", torch.zeros(2))
    assert_same(copy_into(target, source), source)


def test_non_persistent_buffers_come_from_a_module_and_may_be_missing_from_a_state_dict():
    target, source = Holder(w=param(2)), Holder(w=param(2))
    for side in (target, source):
        side.register_buffer("cache", torch.randn(3), persistent=False)
    cache = target.cache.clone()
    assert_same(copy_into(target, source.state_dict()), {"w": source.w, "cache": cache})
    assert_same(copy_into(target, source), source)
    assert_same(copy_into(target, {"w": source.w, "cache": cache}).cache, cache)
    assert_same(copy_into(target, Holder(w=param(2))).cache, cache)


def test_a_number_may_come_in_a_box_as_for_torch(given):
    assert copy_into(Holder(w=torch.zeros(())), given(Holder(w=torch.ones(1)))).w.tolist() == 1


@pytest.mark.parametrize("shape", ["repeated", "cyclic"])
def test_modules_met_more_than_once(shape):
    def make():
        layer = nn.Linear(2, 2)
        model = Holder(a=layer, b=Holder(again=layer))
        if shape == "cyclic":
            model.b.parent = model
        return model

    for options in ({}, {"skip": ()}):
        target, source = make(), make()
        expected = (target.a.weight + source.a.weight) / 2
        ema_update(target, source, decay=0.5, **options)
        torch.testing.assert_close(target.a.weight, expected)


@WRITERS
def test_autograd_sees_the_write(write, given, either_path):
    target, source = normed(), normed()
    loss, source_loss = (side(torch.randn(3, 4)).sum() for side in (target, source))
    write(target, given(source))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    source_loss.backward()


@WRITERS
def test_an_open_autocast_block_uses_the_new_values(write, given):
    target, source, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(2, 4)
    with torch.autocast("cpu"):
        old = target(x)
        new = write(target, given(source))(x)
    with torch.autocast("cpu"):
        assert torch.equal(new, target(x)) and not torch.equal(new, old)


def test_inference_tensors(given):
    with torch.inference_mode():
        made_there = nn.Linear(2, 2)
    ordinary = nn.Linear(2, 2)
    with pytest.raises(CloneError, match="inference_mode"):
        copy_into(made_there, given(ordinary))
    with torch.inference_mode():
        assert_same(copy_into(made_there, given(ordinary)), ordinary)
        other = copy_into(ordinary, given(nn.Linear(2, 2)))
    assert_same(copy_into(other, given(made_there)), made_there)
    ordinary(torch.randn(1, 2)).sum().backward()


@WRITERS
def test_every_mismatch_is_listed_and_nothing_is_written(write, given):
    target = Holder(
        good=param(2), shape=param(2, 3), lost=param(1), wide=torch.zeros(1).expand(3), z=param(2)
    )
    source = Holder(
        good=param(2), shape=param(3, 2), extra=param(1), wide=torch.randn(3), z=param(1)
    )
    with refused(target, r"\(2, 3\) in the target, but \(3, 2\)") as caught:
        write(target, given(source))
    listed = [line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:]]
    assert sorted(listed) == ["extra", "lost", "shape", "wide", "z"]
    assert caught.value.path == listed[0]


def test_unknown_keys_are_listed_in_their_order():
    with pytest.raises(CloneError, match=r"(?s)" + ".*".join(f"k{n}:" for n in range(9))):
        copy_into(Holder(), {f"k{n}": torch.zeros(1) for n in range(9)})


@WRITERS
@pytest.mark.parametrize(
    ("ours", "theirs", "complaint"),
    [
        (lambda: torch.zeros(3), lambda: torch.ones(1), "shape"),
        (lambda: torch.zeros(()), lambda: torch.ones(1, 1), "shape"),
        (lambda: torch.zeros(0, 2), lambda: torch.ones(0, 3), "shape"),
        (lambda: torch.zeros(3), lambda: None, "missing"),
        (lambda: None, lambda: torch.ones(3), "not in the target"),
        (lambda: torch.zeros(3), lambda: torch.ones(3, device="meta"), "meta"),
        (lambda: torch.zeros(3), lambda: torch.ones(3) * 1j, "complex64 does not fit"),
        (lambda: torch.zeros(4).unfold(0, 2, 1), lambda: torch.ones(3, 2), "overlap"),
        (lambda: torch.zeros(3), lambda: torch.ones(3).to_sparse(), "cannot be written"),
    ],
)
def test_a_late_misfit_leaves_earlier_tensors_alone(write, given, ours, theirs, complaint):
    target = Holder(w=param(2), last=ours())
    with refused(target, f"last: .*{complaint}"):
        write(target, given(Holder(w=param(2), last=theirs())))


@pytest.mark.parametrize("side", ["target", "source"])
@pytest.mark.parametrize("left", [0, 8])
def test_a_freed_storage(side, left):
    sides = {"target": nn.Linear(4, 4), "source": nn.Linear(4, 4)}
    sides[side].bias.untyped_storage().resize_(left)
    weight = sides["target"].weight.clone()
    with pytest.raises(CloneError, match=f"bias: .*freed.*{side}"):
        copy_into(sides["target"], sides["source"])
    assert torch.equal(sides["target"].weight, weight)


def test_meta_and_lazy_targets(given):
    with pytest.raises(CloneError, match="meta device in the target"):
        copy_into(nn.Linear(2, 2, device="meta"), given(nn.Linear(2, 2)))
    source = nn.Linear(2, 2)
    assert_same(copy_into(nn.LazyLinear(2), given(source)), source)
    assert copy_into(nn.Linear(2, 2, device="meta"), nn.Linear(2, 2, device="meta")).bias.is_meta
    assert copy_into(nn.LazyLinear(2), nn.LazyLinear(2)).has_uninitialized_params()


def test_batch_norm_of_another_size_is_not_resized(given):
    target = nn.BatchNorm1d(3)
    with refused(target, r"(?s)running_mean: shape.*running_var: shape"):
        copy_into(target, given(nn.BatchNorm1d(4)))


def test_bad_arguments():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="target"):
        copy_into("model", model)
    for source in ([1.0], None, {0: model.weight}, fastclone.Snapshot([1])):
        with pytest.raises(TypeError, match="source"):
            copy_into(model, source)
    with refused(model, "weight: the source has a list"):
        copy_into(model, {"weight": [1.0], "bias": torch.ones(2)})


def test_a_dispatch_mode_sees_the_writes():
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    target, source = nn.Linear(2, 2), nn.Linear(2, 2)
    with Watcher():
        copy_into(target, source)
    assert seen.count(torch.ops.aten.copy_.default) == 2
    assert_same(target, source)
