"""`Snapshot.state_dict`."""

import io

import pytest
import torch
from torch import nn

from fastclone import Snapshot
from tests.inplace.models import KINDS, each_kind, normed, state
from tests.support.snapshots import large
from tests.support.updates import Counted, assert_same, values

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@each_kind
def test_it_is_what_the_module_saved_then(make):
    model = make()
    snapshot, expected = Snapshot(model), state(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    file = io.BytesIO()
    torch.save(snapshot.state_dict(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert list(loaded) == list(expected)
    assert_same(state(loaded), expected)


@pytest.mark.parametrize("kind", ["tied", "channels_last", "slices", "columns", "odd_buffers"])
@pytest.mark.parametrize("form", [nn.DataParallel, nn.Module.state_dict])
def test_safetensors_takes_it(kind, form):
    safetensors = pytest.importorskip("safetensors.torch")
    model = nn.Sequential(KINDS[kind](), large())
    saved = safetensors.save(Snapshot(form(model)).state_dict())
    assert_same(safetensors.load(saved), state(model))


@pytest.mark.parametrize("make", [normed, large])
@pytest.mark.parametrize("share", [None, "1"])
@pytest.mark.parametrize("form", [lambda m: m, nn.Module.state_dict], ids=["module", "dict"])
def test_writing_to_it_changes_nothing_else(make, share, form):
    model = make()
    snapshot, before = Snapshot(form(model), share=share and "1.*"), values(model)
    with torch.inference_mode():
        saved = snapshot.state_dict()
    for tensor in saved.values():
        tensor.fill_(7)
    assert_same(dict(snapshot.state_dict()), before)
    assert_same(model, before)


def doubling(module, *_, **__):
    module.weight.data.mul_(2)


class Doubling(nn.Linear):
    def state_dict(self, *args, **options):
        doubling(self)
        return super().state_dict(*args, **options)


@pytest.mark.parametrize("way", ["hook", "pre_hook", "class", "instance"])
def test_a_saver_that_changes_its_module_leaves_the_snapshot_alone(way):
    layer = (Doubling if way == "class" else nn.Linear)(2, 2)
    if way == "hook":
        layer.register_state_dict_post_hook(doubling)
    elif way == "pre_hook":
        layer.register_state_dict_pre_hook(doubling)
    elif way == "instance":
        save = nn.Module._save_to_state_dict
        layer._save_to_state_dict = lambda *args: doubling(layer) or save(layer, *args)
    snapshot = Snapshot(nn.Sequential(nn.Sequential(layer)))
    assert torch.equal(snapshot.state_dict()["0.0.weight"], layer.weight * 2)
    assert torch.equal(snapshot.clone()[0][0].weight, layer.weight)


def test_extra_state_is_a_copy():
    snapshot = Snapshot(Counted(1))
    snapshot.state_dict()["_extra_state"].append(2)
    assert snapshot.state_dict()["_extra_state"] == [1]


def test_a_group_or_a_closed_snapshot_has_none():
    with Snapshot((normed(), 1)) as snapshot, pytest.raises(TypeError, match="of a tuple"):
        snapshot.state_dict()
    with pytest.raises(ValueError, match="closed"):
        snapshot.state_dict()
