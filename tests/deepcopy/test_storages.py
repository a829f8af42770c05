"""A copy's storages behave as any other, though large ones share a mapping."""

import contextlib
import copy
import gc
import io
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import fastclone
from tests.support.parity import Hook, assert_same, same_result
from tests.support.snapshots import maps_memory

MIB = 1 << 20


@pytest.fixture(params=[8, 600], ids=["small", "mapped"])
def source(request):
    width = request.param
    layers = [nn.Linear(width, width) for _ in range(4)]
    return nn.Sequential(*layers, nn.BatchNorm1d(width))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_each_tensor_has_an_aligned_storage_of_its_own(source, either_path):
    tensors = list(fastclone.deepcopy(source).state_dict().values())
    assert len({t.untyped_storage()._cdata for t in tensors}) == len(tensors)
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in tensors)
    assert all(t.data_ptr() % 64 == 0 for t in tensors)


def lazily_cloned_and_written(tensor):
    twin = torch._lazy_clone(tensor)
    tensor.add_(1)
    return twin


OPERATIONS = {
    "grow": lambda t: t.resize_(2 * t.numel())[t.numel() // 2 :].fill_(1),
    "free and refill": lambda t: [
        s := t.untyped_storage(),
        s.resize_(0),
        s.resize_(t.nbytes),
        t.zero_(),
    ],
    "share": lambda t: t.share_memory_(),
    "clone lazily": lazily_cloned_and_written,
    "write through DLPack": lambda t: torch.from_dlpack(t).zero_(),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_operation_on_one_storage_leaves_its_neighbours(source, operation):
    results = []
    for deepcopy in (copy.deepcopy, fastclone.deepcopy):
        state = deepcopy(source.state_dict())
        OPERATIONS[operation](state["1.weight"])
        results.append(state)
    assert_same(source, *results)


def test_writing_one_weight_does_not_spoil_anothers_backward_pass(source):
    result = fastclone.deepcopy(source)
    loss = result[1](torch.ones(result[1].in_features, requires_grad=True)).sum()
    with torch.no_grad():
        result[0].weight.zero_()
    loss.backward()
    assert result[1].weight.grad.eq(1).all()


def train(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    inputs = torch.randn(4, model[0].in_features, generator=torch.Generator().manual_seed(1))
    for _ in range(2):
        model(inputs).pow(3).sum().backward()
        optimizer.step()
    return model


def test_training_a_copy_leaves_the_source_bit_for_bit(source, either_path):
    before = copy.deepcopy(source)
    trained = train(fastclone.deepcopy(source))
    assert_same(None, before, source)
    assert_same(source, train(copy.deepcopy(source)), trained)
    assert not torch.equal(trained[0].weight, source[0].weight)


def test_a_copy_outlives_its_source_and_its_siblings():
    source = [torch.full((MIB // 2 + 3,), float(i)) for i in range(5)]
    watched, kept = weakref.ref(source[2]), fastclone.deepcopy(source)[2]
    del source
    assert watched() is None
    assert kept.eq(2).all()


@pytest.mark.parametrize("hook", [None, Hook(lambda memo: None)], ids=["plain", "hooked"])
def test_a_copy_dies_without_the_collector(source, hook):
    gc.disable()
    try:
        watched = weakref.ref(fastclone.deepcopy([source, hook])[0][0].weight)
        assert watched() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("fails", [False, True])
def test_no_reference_to_the_source_is_leaked(fails):
    layer = nn.BatchNorm1d(2)
    source = [layer, ([],), {layer}, Hook(lambda memo: 1 / (not fails)), torch.ones(1)]
    watched = [*source, type(layer), layer.weight, layer.running_var, layer._forward_hooks]

    def counts():
        for _ in range(5):
            with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
                fastclone.deepcopy(source)
        gc.collect()
        return [sys.getrefcount(obj) for obj in watched], layer.weight._use_count()

    assert counts() == counts()


@pytest.mark.native
@maps_memory
def test_memory_goes_back_as_storages_die():
    process = pytest.importorskip("psutil").Process()
    source = [torch.ones(2 * MIB) for _ in range(16)]
    gc.collect()
    fastclone.empty_cache()
    result = fastclone.deepcopy(source)
    full = process.memory_info().rss
    del result[::2]
    half = process.memory_info().rss
    del result[1:]
    assert full - half > 60 * MIB
    assert half - process.memory_info().rss > 52 * MIB
    assert torch.equal(result[0], source[1])


def test_the_profiler_sees_the_memory(source):
    def scenario(deepcopy):
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            result = deepcopy(source)
        sizes = [event.nbytes() for event in profile.kineto_results.events()]
        return sum(sizes), len(result)

    assert same_result(scenario)[0] > 0


def test_saving_one_tensor_saves_no_other(source):
    def scenario(deepcopy):
        torch.save(deepcopy(source)[1].weight, file := io.BytesIO())
        return file.tell()

    same_result(scenario)


LOADER = """
import sys, torch
model = torch.load(sys.argv[1], weights_only=False)
assert "fastclone" not in sys.modules
torch.save(model.state_dict(), sys.argv[1])
"""


@pytest.mark.slow
def test_a_saved_copy_loads_without_fastclone(tmp_path):
    source = nn.Sequential(nn.Linear(1100, 1000), nn.BatchNorm1d(2).half(), nn.LSTM(2, 2))
    torch.save(fastclone.deepcopy(source), path := tmp_path / "model.pt")
    subprocess.run([sys.executable, "-c", LOADER, path], check=True, cwd=tmp_path, timeout=120)
    assert_equal(torch.load(path), source.state_dict())


def test_a_safetensors_round_trip(source, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_model(fastclone.deepcopy(source), path := str(tmp_path / "m.safetensors"))
    assert_equal(safetensors.load_file(path), dict(source.state_dict()))
    target = train(fastclone.deepcopy(source))
    safetensors.load_model(target, path)
    assert_equal(target.state_dict(), source.state_dict())


@pytest.mark.slow
def test_accelerate_finds_no_false_ties(source):
    utils = pytest.importorskip("accelerate.utils")
    result = fastclone.deepcopy(source)
    assert not utils.find_tied_parameters(result)
    kept = utils.clean_state_dict_for_safetensors(result.state_dict())
    assert list(kept) == list(source.state_dict())


def test_every_byte_of_a_batch_that_is_too_large_for_the_cache():
    # Such a batch has a loop of its own, which divides a tensor into lanes and leaves a remainder.
    edges = (4096, 16 << 10, 256 << 10, 2 * MIB)
    sizes = [edge + extra for edge in edges for extra in (-1, 0, 1, 63, 64, 255, 256, 257)]
    sizes += [1, (64 << 10) + 193, 17 * MIB + 3]
    sources = [torch.randint(1, 256, (size,), dtype=torch.uint8) for size in sizes]
    sources += [nn.Parameter(source[3:], requires_grad=False) for source in sources]
    assert sum(sizes) > 16 * MIB
    assert all(map(torch.equal, fastclone.deepcopy(sources), sources))
