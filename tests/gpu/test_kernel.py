"""The public calls reach the Triton kernel. On the simulator, Triton's interpreter runs it."""

import contextlib
import signal
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastclone
from fastclone import EMA, average, clone, copy_into, ema_update, swap
from fastclone._write.kernel import launch, status, tables
from tests import simulator
from tests.gpu import kit
from tests.gpu.kit import halved, model

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernel")]


def on_cpu(*models):
    return [clone(net, device="cpu") for net in models]


def versions(net):
    return [tensor._version for tensor in net.state_dict(keep_vars=True).values() if tensor.numel()]


@contextlib.contextmanager
def writing_all_of(*models):
    before = [versions(net) for net in models]
    with kit.no_synchronisation():
        yield
    for net, old in zip(models, before, strict=True):
        assert all(now > then for now, then in zip(versions(net), old, strict=True))


@pytest.mark.usefixtures("either_lister")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ema_update(jobs, dtype):
    target, source = model(dtype), model(dtype)
    expected, new = on_cpu(target, source)
    with writing_all_of(target):
        ema_update(target, source, decay=0.9)
    assert sorted(jobs) == ["copy", "copy", "lerp"]
    ema_update(expected, new, decay=0.9)
    assert_close(
        kit.values(target), kit.values(expected), rtol=2 * torch.finfo(dtype).eps, atol=1e-7
    )
    kit.assert_holds(source, kit.values(new))


@pytest.mark.native
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_each_update_has_the_cpus_bits(dtype):
    target, source = model(dtype), model(dtype)
    expected, new = on_cpu(target, source)
    for decay in (0.99, 0.99, 0.3):
        ema_update(target, source, decay=decay, buffers="average")
        ema_update(expected, new, decay=decay, buffers="average")
        kit.assert_holds(target, kit.values(expected))


@pytest.mark.usefixtures("either_lister")
def test_a_16_bit_average_moves_by_less_than_its_unit(jobs):
    target = torch.ones(tables.BLOCK, dtype=torch.bfloat16, device="cuda")
    source = torch.full_like(target, 1.04, dtype=torch.float32)
    for _ in range(20):
        ema_update(target, source, decay=0.98)
    assert jobs == ["lerp"] * 20
    assert target.float().mean().item() == pytest.approx(1.04 - 0.04 * 0.98**20, abs=1e-3)
    # With the same noise each time, most elements would never move.
    assert (target > 1).float().mean() > 0.7


@pytest.mark.usefixtures("either_lister")
def test_a_decay_of_one_changes_nothing_and_zero_copies(jobs):
    target, source = torch.randn(9, device="cuda"), torch.full((9,), torch.nan, device="cuda")
    old = target.clone()
    assert torch.equal(ema_update(target, source, decay=1), old) and not jobs
    assert torch.equal(ema_update(source, target, decay=0), old) and jobs == ["copy"]


@pytest.mark.usefixtures("either_lister")
def test_swap(jobs):
    a, b = model(), model()
    old_a, old_b = kit.values(a), kit.values(b)
    with writing_all_of(a, b):
        block = swap(a, b)
    assert jobs == ["swap", "swap"]
    with block:
        kit.assert_holds(a, old_b)
        kit.assert_holds(b, old_a)
    kit.assert_holds(a, old_a)
    kit.assert_holds(b, old_b)


@pytest.mark.parametrize("weights", [[1, 2, 3], [2, 0, 1], [3, -1, 2]], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_average(jobs, either_lister, dtype, weights):
    sources = [model(dtype) for _ in weights]
    expected = average(on_cpu(*sources), weights=weights)
    one_by_one = average(iter(sources), weights=weights)
    assert "lerp" in jobs
    assert_close(one_by_one, expected, check_device=False)
    jobs.clear()
    with writing_all_of(sources[0]) if either_lister == "native" else contextlib.nullcontext():
        fresh = average(sources, weights=weights)
        average(sources, weights=weights, into=sources[0])
    assert jobs == ["mean", "mean"] if either_lister == "native" else "lerp" in jobs
    assert_close(fresh, one_by_one, rtol=0, atol=0)
    assert_close(sources[0].state_dict(), one_by_one, rtol=0, atol=0)


@pytest.mark.usefixtures("either_lister")
def test_an_ema_updates_and_is_applied(jobs):
    first, net = model(torch.bfloat16), model(torch.bfloat16)
    ema, expected = EMA(net, decay=0.9), EMA(on_cpu(net)[0], decay=0.9)
    for source in (first, net):
        jobs.clear()
        with writing_all_of(ema.module):
            ema.update(source)
        expected.update(on_cpu(source)[0])
    assert jobs.count("lerp") == 1
    assert_close(kit.values(ema), kit.values(expected))
    own = kit.values(net)
    jobs.clear()
    with ema.applied(net):
        assert set(jobs) == {"copy"}
        kit.assert_holds(net, kit.values(clone(ema.module, dtype=torch.bfloat16)))
    kit.assert_holds(net, own)


@pytest.mark.usefixtures("either_lister")
def test_a_resumed_16_bit_ema_repeats_bit_for_bit(jobs):
    first, net = model(torch.bfloat16), model(torch.bfloat16)
    ema, resumed = (EMA(net, decay=0.99, dtype=torch.bfloat16) for _ in range(2))
    ema.update(first)
    ema.update(net)
    resumed.load_state_dict(ema.state_dict())
    ema.update(net)
    resumed.update(net)
    assert jobs.count("lerp") == 3
    kit.assert_holds(resumed, kit.values(ema))


def unusual(kind, device):
    values = torch.randn(6, 6, dtype=torch.complex64 if kind == "complex" else None).to(device)
    return {"gaps": values[:, ::2], "transposed": values.t()}.get(kind, values)


@pytest.mark.usefixtures("either_lister")
@pytest.mark.parametrize("call", [swap, lambda a, b: ema_update(a, b, decay=0.75)])
@pytest.mark.parametrize(
    ("kinds", "device"),
    [
        (("gaps", "gaps"), "cuda"),
        (("transposed", "plain"), "cuda"),
        (("complex", "complex"), "cuda"),
        (("plain", "plain"), "cpu"),
    ],
    ids=str,
)
def test_what_it_cannot_take_goes_to_torchs_operators(jobs, call, kinds, device):
    a = [unusual(kinds[0], "cuda"), torch.randn(5, dtype=torch.float64, device="cuda")]
    b = [unusual(kinds[1], device), torch.randn(5, dtype=torch.float64, device="cuda")]
    expected = [[tensor.to("cpu", copy=True) for tensor in side] for side in (a, b)]
    with mock.patch.object(tables, "laid_out", wraps=tables.laid_out) as laid_out:
        call(a, b)
    call(*expected)
    assert len(jobs) == 1 and len(laid_out.call_args.args[0]) == 4 * 8
    assert_close([a, b], expected, check_device=False)


@pytest.mark.usefixtures("either_lister")
def test_overlapping_targets_are_written_once(jobs):
    ours, theirs = torch.zeros(20, device="cuda"), torch.ones(20, device="cuda")
    ema_update(*([t[1:], t[3:9], t[1:]] for t in (ours, theirs)), decay=0.5)
    assert ours.tolist() == [0] + [0.5] * 19 and jobs == ["lerp"]


@pytest.mark.usefixtures("either_lister")
def test_a_lazy_clone_leaves_its_origin_alone(jobs):
    origin = torch.zeros(5, device="cuda")
    lazy = torch._lazy_clone(origin)
    ema_update(lazy, torch.ones(5, device="cuda"), decay=0.5)
    assert (origin.tolist(), lazy.tolist(), jobs) == ([0] * 5, [0.5] * 5, ["lerp"])


@pytest.mark.native
def test_a_default_device_and_autocast_change_nothing(jobs, checking):
    with torch.device("cuda"), torch.autocast("cpu"):
        halved()
    assert jobs[-1] == "lerp" and fastclone.info().triton


def test_plain_copies_never_need_it(jobs):
    net = model()
    copy_into(fastclone.deepcopy(net), net)
    fastclone.Snapshot(net).restore(net)
    assert not jobs and not status._checked


@pytest.mark.usefixtures("either_lister")
def test_each_gpu_gets_its_own_launch(jobs, second_gpu):
    targets = [torch.zeros(5, device=device) for device in (second_gpu, "cuda")]
    ema_update(targets, [torch.ones_like(target) for target in targets], decay=0.5)
    assert [target.tolist() for target in targets] == [[0.5] * 5] * 2
    assert jobs == ["lerp", "lerp"] and torch.cuda.current_device() == 0


def test_an_interrupt_waits_for_the_last_launch(monkeypatch):
    a, b, run = model(), model(), launch.run
    old_a, old_b = kit.values(a), kit.values(b)
    monkeypatch.setattr(
        launch, "run", lambda *args: (run(*args), signal.raise_signal(signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):
        swap(a, b)
    kit.assert_holds(a, old_a)
    with pytest.raises(KeyboardInterrupt):
        ema_update(a, b, decay=0)
    kit.assert_holds(a, old_b)


def uploads():
    return tables._uploaded.cache_info().misses


@pytest.mark.usefixtures("either_lister")
def test_a_table_serves_again_only_while_its_addresses_do():
    target, source = (nn.Linear(3, 3, device="cuda").requires_grad_(False) for _ in range(2))
    for decay in (0.5, 0.9):
        ema_update(target, source, decay=decay)
    assert uploads() == 1
    abandoned = target.bias.data.fill_(7)
    target.bias.data = torch.zeros(3, device="cuda")
    ema_update(target, source, decay=0.5)
    assert abandoned.tolist() == [7] * 3 and torch.equal(target.bias, source.bias / 2)
    fastclone.empty_cache()
    assert tables._uploaded.cache_info().currsize == 0


def test_a_table_serves_only_its_own_stream(monkeypatch):
    target, source = torch.zeros(5, device="cuda"), torch.ones(5, device="cuda")
    ema_update(target, source, decay=0.5)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda gpu: mock.Mock(stream_id=-1))
    ema_update(target, source, decay=0.5)
    assert uploads() == 2


@pytest.mark.real_gpu("side streams")
def test_a_dropped_table_outlives_its_launch():
    target, source = torch.zeros(5, device="cuda"), torch.ones(5, device="cuda")
    ema_update(target, source, decay=0.5)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        kit.keep_busy()
        ema_update(target, source, decay=0.5)
    fastclone.empty_cache()
    litter = [torch.zeros(64, device="cuda", dtype=torch.int64) for _ in range(64)]
    torch.cuda.synchronize()
    assert target.tolist() == [0.75] * 5 and not any(map(torch.any, litter))


@pytest.mark.simulated
@pytest.mark.native
@pytest.mark.parametrize(
    ("dtype", "call", "floor"),
    [
        (torch.float32, lambda nets, ema: ema_update(*nets[:2], decay=0.9), 3),
        (torch.bfloat16, lambda nets, ema: ema_update(*nets[:2], decay=0.9), 3),
        (torch.bfloat16, lambda nets, ema: ema.update(nets[0]), 5),
        (torch.bfloat16, lambda nets, ema: swap(*nets[:2]), 4),
        (torch.bfloat16, lambda nets, ema: average(nets, into=nets[0]), 6),
    ],
)
def test_one_launch_at_the_floor_with_no_scratch_and_no_wait(kernel, dtype, call, floor):
    nets = [nn.Sequential(nn.Linear(70, 70), nn.Linear(70, 3)).to("cuda", dtype) for _ in range(5)]
    ema = EMA(nets[0], decay=0.9)
    ema.update(nets[0])
    call(nets, ema)
    fastclone.empty_cache()
    # The first call uploads its table, and the second finds it there.
    for allocations in (1, 0):
        kernel.memory.bytes_moved = 0
        with simulator.counting() as counts:
            call(nets, ema)
        assert kernel.memory.bytes_moved == floor * kit.nbytes(nets[0])
        assert (counts.launches, counts.allocations) == (1 + allocations, allocations)
        assert counts.waits == 0 and counts.peak_bytes < 1024


@pytest.mark.simulated
@pytest.mark.usefixtures("either_lister")
@pytest.mark.parametrize("pinned", [False, True])
def test_no_memory_for_the_last_table_changes_nothing(pinned):
    a, b = model(), model()
    before = kit.values(a)
    ema_update(clone(a), b, decay=0.5)
    with pytest.raises(torch.OutOfMemoryError), simulator.failing_allocation(1, pinned=pinned):
        ema_update(a, b, decay=0.5)
    kit.assert_holds(a, before)
    assert fastclone.info().triton
