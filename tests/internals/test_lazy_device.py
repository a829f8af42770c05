"""torch's lazy back end, on which every address is 0, as on XLA."""

import pytest
import torch
from torch import nn

from fastclone import CloneError, Snapshot, audit, clone, copy_into, ema_update
from tests.support.updates import Holder, assert_same, blend, normed, values


@pytest.fixture(scope="module", autouse=True)
def backend():
    pytest.importorskip("torch._lazy.ts_backend").init()


def on_host(model):
    return {name: tensor.cpu() for name, tensor in values(model).items()}


@pytest.mark.parametrize("devices", [("lazy", "lazy"), ("lazy", "cpu"), ("cpu", "lazy")], ids=str)
@pytest.mark.parametrize("form", [lambda m: m, nn.Module.state_dict, Snapshot])
@pytest.mark.parametrize("decay", [0, 0.75])
def test_every_tensor_is_written(decay, form, devices):
    target, source = (normed().to(device) for device in devices)
    old, new = on_host(target), on_host(source)
    expected = new | {
        name: blend(old[name], new[name], decay) for name, _ in target.named_parameters()
    }
    ema_update(target, form(source), decay=decay)
    torch.testing.assert_close(on_host(target), expected)
    assert_same(on_host(source), new)


def test_a_run_is_rolled_back():
    model = nn.Linear(2, 2).to("lazy")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step():
        optimizer.zero_grad()
        model(torch.ones(2, device="lazy")).square().sum().backward()
        optimizer.step()
        return on_host(model)

    step()
    snapshot, expected = Snapshot((model, optimizer)), step()
    snapshot.restore((model, optimizer))
    assert_same(step(), expected)


VIEWS = {"same": lambda w: w, "alias": torch.detach, "part": lambda w: w.detach().t()[1:]}


def viewing(view):
    weight = nn.Parameter(torch.randn(3, 4).to("lazy"))
    return Holder(w=weight, view=view(weight))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_ties(view):
    target, source = viewing(view), viewing(view)
    expected = blend(target.w.cpu(), source.w.cpu(), 0.5)
    made = clone(ema_update(target, source, decay=0.5))
    torch.testing.assert_close(on_host(made), {"w": expected, "view": view(expected)})
    assert audit(target, made).ok
    made.w.detach().fill_(7)
    assert made.view.cpu().eq(7).all() and not target.view.cpu().eq(7).any()
    untied = Holder(w=source.w, view=source.view.detach() + 1)
    with pytest.raises(CloneError, match="new values differ"):
        copy_into(target, untied)


def test_views_that_cannot_be_placed_are_refused():
    source = Holder(**dict(zip("ab", torch.randn(4).to("lazy").chunk(2), strict=True)))
    with pytest.raises(CloneError, match="no telling") as caught:
        clone(source)
    setattr(source, caught.value.path, getattr(source, caught.value.path).clone())
    assert_same(on_host(clone(source)), on_host(source))


def test_audit_finds_the_true_ties_alone():
    source = normed().to("lazy")
    made = clone(source)
    assert audit(source, made).ok
    made[0].weight = nn.Parameter(source[0].weight.detach())
    assert [(f.kind, f.path) for f in audit(source, made).findings] == [("shared", "0.weight")]


def test_skip_and_a_missing_key_concern_one_tensor():
    target, source = normed().to("lazy"), normed().to("lazy")
    expected = on_host(source) | {"0.bias": target[0].bias.detach().cpu()}
    assert_same(on_host(copy_into(target, source, skip="0.bias")), expected)
    with pytest.raises(CloneError, match="bias: missing"):
        copy_into(target, {k: v for k, v in source.state_dict().items() if k != "0.bias"})


def test_tied_and_expanded_tensors_are_moved_there():
    weight = nn.Parameter(torch.randn(3, 4))
    source = Holder(w=weight, view=weight.detach().t(), wide=torch.arange(3).expand(2, 3))
    made = clone(source, device="lazy")
    assert_same(on_host(made), values(source))
    made.w.detach().fill_(7)
    assert made.view.cpu().eq(7).all()
    source = viewing(VIEWS["alias"])
    assert_same(on_host(Snapshot(source, device="cpu").clone()), on_host(source))


def test_either_name_of_a_tie_is_skipped():
    target, source = (Holder(tied=viewing(VIEWS["alias"]), other=nn.Linear(1, 1)) for _ in range(2))
    expected = on_host(target.tied)
    assert_same(on_host(copy_into(target, source, skip="tied.w").tied), expected)


def test_a_view_that_both_sides_share_is_left_alone():
    source = viewing(VIEWS["part"])
    target, expected = (
        Holder(w=nn.Parameter(source.w.detach()), view=source.view.detach()),
        on_host(source),
    )
    assert_same(on_host(ema_update(target, source, decay=0.5)), expected)
