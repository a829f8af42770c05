"""Values and layouts on the accelerator path. Most of these run on CPU tensors too."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastclone
from fastclone import Snapshot, clone, copy_into, ema_update
from tests.gpu import kit
from tests.support.oracle import differences

DTYPES = [
    getattr(torch, name)
    for name in (
        *("uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
    )
]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COPIERS = {
    "deepcopy": fastclone.deepcopy,
    "clone": clone,
    "snapshot": lambda x: Snapshot(x).clone(),
}


def test_deepcopy_cannot_be_told_from_the_standard_one(device, native_calls):
    model = kit.mixed(device)
    with native_calls(1):
        twin = fastclone.deepcopy(model)
    assert differences(model, copy.deepcopy(model), twin) == []


def test_deepcopy_of_a_model_in_training(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 4, device=device)).square().sum().backward()
    optimizer.step()
    run = model, optimizer
    assert differences(run, copy.deepcopy(run), fastclone.deepcopy(run)) == []


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_has_storages_of_its_own(device, copier):
    model = kit.mixed(device)
    twin = COPIERS[copier](model)
    kit.assert_holds(twin, kit.values(model))
    assert kit.devices(twin) == {device}
    assert fastclone.audit(model, twin).ok
    assert twin[0].weight.stride() == model[0].weight.stride()
    assert len({p.untyped_storage().data_ptr() for p in twin.parameters()}) == len(
        list(model.parameters())
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_bit_pattern_survives(device, dtype):
    """Packed weights hide in floating tensors, and a trip through float32 changes their NaNs."""
    patterns = torch.arange(-(1 << 15), 1 << 15, device=device).short()
    source, target = nn.Module(), nn.Module()
    for name in ("a", "b"):
        source.register_buffer(name, patterns.clone().view(dtype))
        target.register_buffer(name, torch.zeros_like(patterns).view(dtype))
    for twin in (fastclone.deepcopy(source), clone(source), copy_into(target, source)):
        assert all(torch.equal(buffer.view(torch.int16), patterns) for buffer in twin.buffers())


@pytest.mark.parametrize("copier", COPIERS)
def test_a_storage_with_views_of_two_types(device, copier):
    integers = torch.arange(-64, 0, device=device).short()
    views = COPIERS[copier]([integers.view(torch.bfloat16)[:8], integers])
    assert torch.equal(views[1], integers)
    assert views[0].data_ptr() == views[1].data_ptr() != integers.data_ptr()


def test_tensors_on_both_sides_of_the_size_that_gets_its_own_launch(device):
    sources = [torch.randn(count, device=device) for count in (5, (4 << 20) - 1, 4 << 20, 65537)]
    assert all(map(torch.equal, clone(sources), sources))


@pytest.mark.parametrize("old", FLOATS, ids=str)
@pytest.mark.parametrize("new", FLOATS, ids=str)
def test_casts_round_as_torch_does(device, old, new):
    # Exact in float32, so it does not matter whether a cast from float64 rounds once or twice.
    sources = [torch.randn(count, device=device).to(old) for count in (3, 1000)]
    assert_close(clone(sources, dtype=new), [s.to(new) for s in sources], rtol=0, atol=0)


@pytest.mark.parametrize("elsewhere", ["cpu", "meta"])
@pytest.mark.parametrize("copier", COPIERS)
def test_a_model_split_over_devices_stays_split(device, elsewhere, copier):
    model = nn.Sequential(*(nn.Linear(4, 4, device=d) for d in (device, elsewhere, device)))
    assert differences(model, copy.deepcopy(model), COPIERS[copier](model)) == []


def test_the_structure_alone(device):
    model = kit.mixed(device)
    twin = clone(model, device="meta")
    assert kit.devices(twin) == {torch.device("meta")}
    kit.assert_holds(copy_into(twin.to_empty(device=device), model), kit.values(model))


def test_copy_into_keeps_addresses(device):
    target, source = kit.mixed(device), kit.mixed(device)
    addresses = [parameter.data_ptr() for parameter in target.parameters()]
    copy_into(target, source)
    kit.assert_holds(target, kit.values(source))
    assert [parameter.data_ptr() for parameter in target.parameters()] == addresses


@pytest.mark.parametrize("source_device", ["cpu", None])
def test_ema_update(device, source_device):
    target, source = kit.mixed(device), kit.mixed(source_device or device)
    expected = kit.values(source)
    for name, old in target.named_parameters(remove_duplicate=False):
        expected[name] = torch.lerp(old.detach().cpu(), expected[name], 0.25)
    ema_update(target, source, decay=0.75)
    assert_close(kit.values(target), expected)


def test_ema_update_of_more_than_one_bucket_keeps_a_mask(device):
    target, source = kit.large(device, layers=2), kit.large(device, layers=2)
    with torch.no_grad():
        expected = [
            t.lerp(s, 0.5) for t, s in zip(target.parameters(), source.parameters(), strict=True)
        ]
        for weight in (target[1].weight, source[1].weight, expected[1]):
            weight[-1, -1] = -torch.inf
    ema_update(target, source, decay=0.5)
    assert_close(list(target.parameters()), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("copier", COPIERS)
def test_a_model_split_over_two_gpus(second_gpu, copier):
    model = nn.Sequential(kit.mixed("cuda:0"), kit.mixed(second_gpu))
    twin = COPIERS[copier](model)
    assert [kit.devices(part) for part in twin] == [kit.devices(part) for part in model]
    kit.assert_holds(twin, kit.values(model))
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_from_one_gpu_to_another(second_gpu):
    model, other = kit.mixed("cuda:0"), kit.mixed("cuda:0")
    twin = clone(model, device=second_gpu)
    assert kit.devices(twin) == {second_gpu}
    kit.assert_holds(twin, kit.values(model))
    kit.assert_holds(copy_into(twin, other), kit.values(other))


def storages_of(module):
    return {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}


@pytest.mark.real_gpu("cuDNN")
@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("copier", ["clone", "snapshot"])
def test_packed_rnn_weights_stay_packed(device, copier):
    rnn = nn.LSTM(8, 8, num_layers=2, bidirectional=True).to(device)
    if device.type == "cpu":
        # As cuDNN leaves them: views of one buffer.
        nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(rnn.parameters()), rnn.parameters()
        )
    assert len(storages_of(rnn)) == 1
    twin, x = COPIERS[copier](rnn), torch.randn(3, 2, 8, device=device)
    assert len(storages_of(twin) - storages_of(rnn)) == len(storages_of(twin)) == 1
    assert_close(twin(x), rnn(x))


@pytest.mark.gpu
@pytest.mark.real_gpu("cuDNN")
@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("start", ["cpu", "cuda"])
def test_rnn_weights_are_packed_after_a_move_or_a_cast(start):
    rnn = nn.LSTM(8, 8, num_layers=2).to(start)
    twin = clone(rnn, device="cuda", dtype=torch.float64)
    x = torch.randn(3, 2, 8, dtype=torch.float64)
    assert len(storages_of(twin)) == 1
    assert_close(twin(x.cuda())[0].cpu(), rnn.cpu().double()(x)[0])
