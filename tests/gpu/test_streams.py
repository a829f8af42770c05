"""Work goes to the current stream, in few launches, and the host does not wait for it."""

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import fastclone
from fastclone import Snapshot, average, clone, copy_into, ema_update, swap
from fastclone._write import operators
from tests.gpu import kit

# Each leaves the source's parameters in what it returns. Averaging in halves gets there too.
CALLS = {
    "deepcopy": lambda target, source: fastclone.deepcopy(source),
    "clone": lambda target, source: clone(source),
    "snapshot": lambda target, source: Snapshot(source).clone(),
    "restore": lambda target, source: Snapshot(source).restore(target),
    "copy_into": copy_into,
    "ema_update": lambda target, source: (ema_update(target, source, decay=0.5), target)[1],
    "swap": lambda target, source: (swap(target, clone(source)), target)[1],
    # A mask must be equal in all sources, and comparing it would wait.
    "average": lambda target, source: average([source, clone(source)], into=target, skip="mask"),
}
UPDATES = ["copy_into", "ema_update"]


@torch.no_grad()
def fill(model, value):
    for parameter in model.parameters():
        parameter.fill_(value)


def assert_filled(model, value):
    assert all(parameter.eq(value).all() for parameter in model.parameters())


def operators_run(call):
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        call()
    return [event.name for event in recording.events()]


@pytest.mark.parametrize("call", CALLS)
def test_no_value_is_read_back_to_the_host(device, call, monkeypatch):
    # With no native module a lerp looks at values on the CPU, which here stands in for a GPU.
    monkeypatch.setattr(operators, "_is_cpu", lambda tensor: False)
    target, source = kit.mixed(device), kit.mixed(device)
    assert "aten::item" in operators_run(source.mask.sum().item)
    names = operators_run(lambda: CALLS[call](target, source))
    assert not {"aten::item", "aten::equal", "aten::nonzero"} & set(names)


@pytest.mark.native
@pytest.mark.parametrize("either_path", ["fused"], indirect=True)
@pytest.mark.parametrize("call", ["deepcopy", "clone", *UPDATES])
@pytest.mark.usefixtures("without_kernel")
def test_the_number_of_calls_does_not_grow_with_the_model(device, call):
    def count(layers):
        target, source = (
            nn.Sequential(*(nn.BatchNorm1d(4, device=device) for _ in range(layers)))
            for _ in range(2)
        )
        names = operators_run(lambda: CALLS[call](target, source))
        # The CPU has no fused kernel. On a GPU, these would be the slow path.
        assert device.type == "cpu" or names.count("aten::copy_") < layers
        return names.count("aten::_foreach_copy_")

    assert 1 <= count(10) == count(40) <= 3


@pytest.mark.gpu
@pytest.mark.parametrize("call", CALLS)
def test_the_host_does_not_wait(call):
    target, source = kit.mixed("cuda"), kit.mixed("cuda")
    with kit.no_synchronisation():
        with pytest.raises(RuntimeError, match="synchroniz"):
            source.mask.sum().item()
        result = CALLS[call](target, source)
    assert torch.equal(result.strided, source.strided)


@pytest.mark.gpu
@pytest.mark.real_gpu("side streams")
@pytest.mark.parametrize("call", CALLS)
def test_work_follows_what_is_queued_on_a_side_stream(call):
    target, source = kit.mixed("cuda"), kit.mixed("cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        # Loading a kernel or growing the pool would wait for the stream, and hide a race.
        fill(CALLS[call](target, source), 0)
        kit.keep_busy()
        fill(source, 2)
        fill(target, 2 if call == "ema_update" else 0)
        result = CALLS[call](target, source)
        fill(source, 4)
    side.synchronize()
    assert_filled(result, 2)


@pytest.mark.gpu
@pytest.mark.real_gpu("graphs")
@pytest.mark.parametrize("call", UPDATES)
def test_an_update_is_captured_in_a_graph(call):
    target, source = kit.mixed("cuda"), kit.mixed("cuda")
    CALLS[call](target, source)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        CALLS[call](target, source)
    fill(target, 0)
    fill(source, 8)
    source[1].num_batches_tracked.fill_(5)
    for mean in (4, 6):
        graph.replay()
        assert_filled(target, mean if call == "ema_update" else 8)
    assert target[1].num_batches_tracked == 5


@pytest.mark.gpu
@pytest.mark.real_gpu("graphs")
def test_a_captured_forward_pass_sees_an_update():
    target, source = (nn.Linear(8, 8, device="cuda").requires_grad_(False) for _ in range(2))
    x = torch.randn(2, 8, device="cuda")
    expected = source(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = target(x)
    copy_into(target, source)
    graph.replay()
    assert_close(output, expected)
