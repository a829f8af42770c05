"""fastclone on a device whose addresses are handles, so that neighbours seem to overlap."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastclone
from fastclone import Snapshot, audit, clone, copy_into, ema_update
from tests import simulator
from tests.gpu import kit

pytestmark = pytest.mark.simulated


@pytest.fixture(autouse=True)
def mps_mode():
    with simulator.mps_mode():
        yield


def layers():
    return nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).to("mps")


def with_views():
    model = layers()
    model[1].weight = nn.Parameter(model[0].weight.detach().t())
    model.register_buffer("row", model[0].weight.detach()[3])
    return model


def storages(model):
    return {tensor.untyped_storage()._cdata for tensor in model.state_dict().values()}


def findings(source, copy):
    return {(finding.kind, finding.path) for finding in audit(source, copy).findings}


def test_audit_finds_no_tie_between_neighbours():
    assert findings(layers(), layers()) == set()


def test_audit_finds_shared_memory():
    source, copy = layers(), layers()
    copy[1].bias = nn.Parameter(source[0].weight.detach()[5])
    assert findings(source, copy) == {("shared", "1.bias")}


def test_audit_finds_views_that_came_apart():
    source, copy = with_views(), with_views()
    assert findings(source, copy) == set()
    copy.row = copy.row.clone()
    assert findings(source, copy) == {("untied", "row")}


@pytest.mark.parametrize("build", [layers, with_views])
def test_copy_into_writes_every_tensor(build):
    target, source = build(), build()
    expected = kit.values(source)
    kit.assert_holds(copy_into(target, source), expected)
    kit.assert_holds(source, expected)


@pytest.mark.parametrize("build", [layers, with_views])
def test_ema_update_averages_every_element_once(build):
    target, source = build(), build()
    old, new = kit.values(target), kit.values(source)
    ema_update(target, source, decay=0.75, buffers="average")
    assert_close(kit.values(target), {name: old[name].lerp(new[name], 0.25) for name in old})


@pytest.mark.parametrize("kept_on", [None, "cpu"])
@pytest.mark.parametrize("build", [layers, with_views])
def test_restore_writes_every_tensor(build, kept_on):
    model = build()
    expected, snapshot = kit.values(model), Snapshot(model, device=kept_on)
    for parameter in model.parameters():
        parameter.detach().zero_()
    kit.assert_holds(snapshot.restore(model), expected)


@pytest.mark.parametrize("copier", [fastclone.deepcopy, clone])
def test_neighbours_stay_apart(copier):
    model = layers()
    twin = copier(model)
    kit.assert_holds(twin, kit.values(model))
    assert len(storages(twin) - storages(model)) == 4


@pytest.mark.parametrize(
    "copier", [clone, lambda x: Snapshot(x).clone()], ids=["clone", "snapshot"]
)
def test_views_stay_tied(copier):
    model = with_views()
    expected, twin = kit.values(model), copier(model)
    kit.assert_holds(twin, expected)
    assert kit.devices(twin) == {torch.device("mps", 0)}
    assert len(storages(twin) - storages(model)) == 3
    twin.row.fill_(7)
    assert twin[0].weight[3].eq(7).all() and twin[1].weight[:, 3].eq(7).all()
    kit.assert_holds(model, expected)


def test_a_host_copy_is_complete_on_return():
    model = with_views()
    expected = kit.values(model)
    assert_close(dict(clone(model, device="cpu").state_dict()), expected, rtol=0, atol=0)


PINNING = {
    "clone": lambda model: clone(model, device="cpu", pin_memory=True),
    "clones": lambda model: fastclone.clones(model, 2, device="cpu", pin_memory=True)[1],
    "EMA": lambda model: fastclone.EMA(model, decay=0.5, device="cpu", pin_memory=True).module,
    "Snapshot": lambda model: Snapshot(model, pin_memory=True).clone(),
}


@pytest.mark.parametrize("device", ["cpu", "mps"])
@pytest.mark.parametrize("call", PINNING)
def test_pin_memory_is_refused_where_torch_cannot_pin(call, device):
    with pytest.raises(RuntimeError, match=r"cannot pin CPU memory for mps\. Leave out pin_memory"):
        PINNING[call](layers().to(device))


@pytest.mark.parametrize("call", PINNING)
def test_pin_memory_serves_where_torch_can_pin(call):
    model = with_views()
    with simulator.mps_mode(pins=True):
        twin = PINNING[call](model)
        assert {p.is_pinned() for p in twin.parameters()} == {call != "Snapshot"}
    kit.assert_holds(twin, kit.values(model))


def test_a_spelled_out_tie_fits_a_type_that_the_device_lacks():
    source = with_views()
    target = clone(source, device="cpu", dtype=torch.float64)
    for parameter in target.parameters():
        parameter.detach().zero_()
    state = {name: tensor.clone() for name, tensor in source.state_dict().items()}
    assert_close(kit.values(copy_into(target, state)), kit.values(source), check_dtype=False)
