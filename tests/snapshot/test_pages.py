"""Copies share pages until they write, never see each other's writes, and give everything back."""

import contextlib
import ctypes
import errno
import gc
import os
import platform
import signal
import struct
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import fastclone
from fastclone import Snapshot, _native
from tests.support.snapshots import (
    held,
    image_descriptors,
    is_mapped,
    large,
    maps_memory,
    on_linux,
    private_bytes,
)
from tests.support.updates import assert_same, normed, values

resource = pytest.importorskip("resource")
pytestmark = on_linux

MCL_FUTURE = 2
FALLOCATE = 285
WRITES = {
    "in_place": lambda t: t.zero_(),
    "numpy": lambda t: t.numpy().fill(0),
    "dlpack": lambda t: torch.from_dlpack(t).zero_(),
    "resize": lambda t: t.resize_(2 * t.numel()).zero_(),
    "share_memory": lambda t: t.share_memory_().zero_(),
    "freed": lambda t: t.untyped_storage().resize_(0),
    "copy_into": lambda t: fastclone.copy_into(nn.ParameterList([t]), {"0": torch.zeros_like(t)}),
}


def sealed(x, **options):
    """A snapshot that its first clone has moved to a file, if it could."""
    snapshot = Snapshot(x, **options)
    snapshot.clone()
    return snapshot


@contextlib.contextmanager
def forked(work):
    """Runs `work` in a child, beside the block."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork")
        child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            torch.set_num_threads(1)
            work()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    try:
        yield
    finally:
        status = os.waitpid(child, 0)[1]
    assert status == 0


@pytest.mark.native
@maps_memory
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.half},
        {"requires_grad": False},
        {"grads": True},
        {"device": "cpu"},
        {"share_memory": True},
        {"share": "0"},
        {"drop": "0"},
    ],
    ids=str,
)
def test_a_copy_takes_only_the_pages_that_it_writes(options):
    source = large()
    source(torch.randn(2, 4)).sum().backward()
    snapshot = sealed(source, **options)
    gc.collect()
    before = private_bytes()
    copies = [snapshot.clone() for _ in range(5)]
    for model in copies:
        assert torch.equal(model[2].weight, source[2].weight.to(model[2].weight.dtype))
        assert all(map(is_mapped, (*model[2].parameters(), *model[1].buffers())))
    assert private_bytes() == before
    copies[0][2].weight.data[0, 0] = 1
    assert private_bytes() == before + resource.getpagesize()


@pytest.mark.native
@maps_memory
def test_ties_and_optimizer_state_are_mapped_too():
    flat = torch.randn(1 << 19)
    model = nn.ParameterList([flat[:1000], flat[500:]])
    optimizer = torch.optim.Adam(model.parameters())
    model[1].sum().backward()
    optimizer.step()
    model, optimizer = Snapshot((model, optimizer)).clone()
    assert is_mapped(model[0]) and is_mapped(optimizer.state[model[1]]["exp_avg"])
    assert model[1].data_ptr() - model[0].data_ptr() == 2000


def test_a_small_model_is_copied_eagerly(native_calls):
    before = held()
    snapshot = Snapshot(normed())
    with native_calls(1):
        model = snapshot.clone()
    assert held() == before and not is_mapped(model[0].weight)


@pytest.mark.parametrize("how", WRITES)
@pytest.mark.parametrize("writer", ["source", "copy"])
def test_no_write_shows_elsewhere(how, writer):
    if how == "numpy":
        pytest.importorskip("numpy")
    source = large()
    expected, snapshot = values(source), Snapshot(source)
    models = {"source": source, "copy": snapshot.clone(), "sibling": snapshot.clone()}
    written = models.pop(writer)
    WRITES[how](written[2].weight.detach())
    for model in (*models.values(), snapshot.clone(), snapshot.restore(large())):
        assert_same(model, expected)
    assert_same(written[2].bias, expected["2.bias"])


def test_a_view_taken_before_the_snapshot():
    source = large()
    view, expected = torch.from_dlpack(source[2].weight.detach()), values(source)
    snapshot = Snapshot(source)
    view.zero_()
    assert_same(snapshot.clone(), expected)


def test_a_written_tensor_survives_the_release_of_its_neighbours():
    parts = Snapshot([torch.zeros(n) for n in (300_001, 7, 300_001, 5000)]).clone()
    for part in parts:
        part.add_(1)
    del parts[2], parts[0], part
    assert all(part.eq(1).all() for part in parts)


def test_writes_do_not_cross_a_fork():
    snapshot = Snapshot(torch.ones(1 << 19))
    inherited, (wait, go) = snapshot.clone(), os.pipe()

    def child():
        nonlocal inherited
        os.read(wait, 1)
        assert inherited[0] == 1 and snapshot.clone()[:2].tolist() == [1, 1]
        inherited[1] = snapshot.clone()[1] = 3
        snapshot.close()
        inherited = None

    with forked(child):
        inherited[0] = 2
        os.write(go, b"!")
    os.close(wait), os.close(go)
    assert inherited[:2].tolist() == [2, 1] and snapshot.clone()[:2].tolist() == [1, 1]


@pytest.mark.native
@maps_memory
def test_descriptors_and_mappings_are_given_back():
    mappings, descriptors = held()
    snapshot = Snapshot(large())
    copies = [snapshot.clone() for _ in range(20)]
    assert held() == (mappings + 21, descriptors + 1)
    bias = copies[0][2].bias
    snapshot.close()
    del copies
    assert held() == (mappings + 1, descriptors)
    del bias
    Snapshot(large()).restore(large())
    assert held() == (mappings, descriptors)


@pytest.mark.native
@maps_memory
def test_only_a_clone_or_shared_memory_makes_the_file():
    before, source = held(), large()
    snapshot = Snapshot(source)
    assert_same(snapshot.restore(large()), source)
    assert_same(snapshot.state_dict(), source.state_dict())
    assert held() == before
    assert is_mapped(snapshot.clone()[2].weight)
    assert_same(snapshot.restore(large()), source)
    shared = Snapshot(source, share_memory=True)
    assert held()[1] == before[1] + 2
    assert_same(shared.clone(), source)


class Flattening(nn.ParameterList):
    def __setstate__(self, state):
        super().__setstate__(state)
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(self), self)


@pytest.mark.native
@maps_memory
def test_a_storage_that_a_hook_has_tied_is_in_the_file_once():
    before, source = set(image_descriptors()), Flattening(torch.randn(1 << 16) for _ in range(8))
    snapshot = sealed(source)
    (descriptor,) = set(image_descriptors()) - before
    assert os.fstat(descriptor).st_size < 2 * snapshot.nbytes
    assert_same(snapshot.clone(), source)


def test_a_first_clone_does_not_disturb_readers_on_other_threads():
    source, targets = large(), [large(), large()]
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            snapshot = Snapshot(source)
            jobs = [pool.submit(snapshot.restore, target) for target in targets]
            jobs += [pool.submit(snapshot.clone) for _ in range(2)]
            for job in jobs:
                assert_same(job.result(), source)


@pytest.mark.native
@maps_memory
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the number of the system call")
def test_a_file_that_the_system_has_no_pages_for_means_eager_copies():
    """Written through a mapping, such a file would raise SIGBUS."""

    def without_pages():
        source = large()
        assert is_mapped(Snapshot(source).clone()[2].weight)
        fail_system_call(FALLOCATE, errno.ENOSPC)
        model = Snapshot(source, share_memory=True).clone()
        assert not is_mapped(model[2].weight)
        assert_same(model, source)

    with forked(without_pages):
        pass


def fail_system_call(number, error):
    """For the rest of this process's life, by a seccomp filter."""
    load_number, jump_if_equal, give, fail, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, number)]
    steps += [(give, 0, 0, fail | error), (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    no_new_privileges, set_seccomp, as_filter, prctl = 38, 22, 2, ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, as_filter, program, 0, 0) == 0


@pytest.mark.native
@maps_memory
def test_memory_that_the_system_refuses_is_a_runtime_error():
    def short_of_memory():
        source = torch.empty(1 << 28)
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        with limited(resource.RLIMIT_AS, mapped + (64 << 20)), pytest.raises(RuntimeError):
            Snapshot(source)

    with forked(short_of_memory):
        pass


def test_a_failed_snapshot_holds_nothing():
    before, source = held(), large()
    source.stream = (n for n in range(3))
    with pytest.raises(fastclone.CloneError, match="stream"):
        Snapshot(source)
    assert held() == before


@contextlib.contextmanager
def limited(kind, value):
    old = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, old)


@pytest.mark.parametrize("kind", ["RLIMIT_NOFILE", "RLIMIT_FSIZE"])
def test_a_system_error_means_eager_copies(kind):
    source = large()
    Snapshot(source).clone()  # Whatever is imported on need, while files can still be opened.
    with limited(getattr(resource, kind), 0):
        snapshot = sealed(source)
    model = snapshot.clone()
    assert not is_mapped(model[2].weight)
    assert_same(model, source)


def numbered(number):
    """Over 1 MiB, in two tensors."""
    return nn.ParameterList(torch.full((size,), float(number)) for size in (1 << 18, 3))


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("options", [{}, {"share_memory": True}], ids=str)
def test_any_number_of_snapshots_leave_descriptors_for_others(options, tmp_path):
    target = numbered(-1)
    with limited(resource.RLIMIT_NOFILE, 256):
        before = open_descriptors()
        league = [sealed(numbered(number), **options) for number in range(300)]
        assert open_descriptors() <= before + 32
        torch.save(league[-1].clone().state_dict(), tmp_path / "last.pt")
        for number, snapshot in enumerate(league):
            assert_same(snapshot.clone(), numbered(number))
            assert_same(snapshot.restore(target), numbered(number))
    assert_same(torch.load(tmp_path / "last.pt"), numbered(299).state_dict())


@pytest.mark.native
@maps_memory
def test_a_snapshot_that_ends_makes_room_for_another_in_a_forked_child_too():
    def is_next_mapped():
        return is_mapped(Snapshot(numbered(0)).clone()[0])

    def make_room():
        assert held()[1] == 32 and not is_next_mapped()
        league[0].close()
        assert is_next_mapped()
        league.append(sealed(numbered(0)))
        assert not is_next_mapped()
        del league[1]
        assert is_next_mapped()

    gc.collect()
    with limited(resource.RLIMIT_NOFILE, 256):
        league = [sealed(numbered(number)) for number in range(40)]
        with forked(make_room):
            make_room()


def test_a_process_that_is_short_of_descriptors_keeps_its_last():
    with limited(resource.RLIMIT_NOFILE, 256), contextlib.ExitStack() as files:
        while open_descriptors() < 250:
            files.enter_context(open(os.devnull))
        league = [sealed(numbered(number)) for number in range(10)]
        assert open_descriptors() == 250
        assert_same(league[-1].clone(), numbered(9))


@pytest.mark.native
@maps_memory
def test_a_daemon_that_reuses_the_descriptor_gets_right_copies_and_keeps_its_file(tmp_path):
    (tmp_path / "other").write_bytes(bytes(2 << 20))
    before = set(image_descriptors())
    snapshot = sealed(numbered(7))
    (descriptor,) = set(image_descriptors()) - before

    def daemon():
        os.dup2(os.open(tmp_path / "other", os.O_RDONLY), descriptor)
        assert_same(snapshot.clone(), numbered(7))
        snapshot.close()
        assert os.read(descriptor, 1) == b"\0"

    with forked(daemon):
        assert is_mapped(snapshot.clone()[0])


@pytest.mark.native
@maps_memory
def test_locked_memory_costs_the_sharing_but_not_the_values():
    library = ctypes.CDLL(None)
    probe = ctypes.create_string_buffer(32 << 20)
    if library.mlock(probe, len(probe)) != 0:
        pytest.skip("may not lock that much memory")
    library.munlock(probe, len(probe))

    def locked():
        source = [torch.randn(1 << 19) for _ in range(3)]
        assert library.mlockall(MCL_FUTURE) == 0
        assert_same(fastclone.clone(source)[1], source[1])
        snapshot = sealed(source)
        before = private_bytes()
        copy = snapshot.clone()
        assert private_bytes() == before + snapshot.nbytes
        copy.pop(0).zero_()
        assert_same((copy, snapshot.clone()), (source[1:], source))

    gc.collect()
    with forked(locked):
        pass


@pytest.mark.native
@pytest.mark.parametrize("earlier_clones", [0, 1])
def test_a_shortage_of_mappings_means_eager_copies(earlier_clones, monkeypatch):
    source = large()
    snapshot = Snapshot(source)
    for _ in range(earlier_clones):
        snapshot.clone()
    monkeypatch.setattr(_native.load().SealedTensors, "map", lambda file, requests: None)
    model = snapshot.clone()
    assert not is_mapped(model[2].weight)
    model[2].weight.data.zero_()
    assert_same(snapshot.clone(), source)
