"""A loop's copies reuse each other's pages, and nothing else changes."""

import ctypes
import gc
import io
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fastclone
from fastclone import EMA, Snapshot, average, clone, clones, deepcopy, empty_cache
from tests.support.snapshots import on_linux
from tests.support.updates import Holder

resource = pytest.importorskip("resource")
pytestmark = [pytest.mark.native, on_linux]

MIB = 1 << 20
PR_SET_THP_DISABLE = 41


@pytest.fixture(autouse=True)
def nothing_kept(monkeypatch):
    if fastclone.info().huge_pages == "unavailable":
        pytest.skip("nothing is mapped on this system")
    monkeypatch.setenv("FASTCLONE_KEEP_SECONDS", "600")
    gc.collect()
    empty_cache()
    yield
    empty_cache()


@pytest.fixture
def base_pages():
    """A fault is then one page."""
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0
    yield
    prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0)


def network(mib=12, value=None):
    """Its tensors end within pages, and each is large enough to be mapped."""
    counts = [count for _ in range(mib // 2) for count in (513_001, 5003, 6101)]
    return nn.ParameterList(torch.full((n,), value or random.random()) for n in counts)


def nbytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def holds(model, value):
    return all(parameter.min() == parameter.max() == value for parameter in model.parameters())


def kept():
    return fastclone.info().cached_bytes


def memory(field):
    with open("/proc/self/smaps_rollup") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith(field))


def faulted_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()


def loop(call, turns=4, frees_first=False):
    """The bytes that each turn has faulted in."""
    faulted, last = [], None
    for _ in range(turns):
        if frees_first:
            last = None
        before = faulted_bytes()
        last = call()
        faulted.append(faulted_bytes() - before)
    del last
    return faulted


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def eager_snapshot(model):
    """With no file to be had, a snapshot is kept in ordinary memory."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        return Snapshot(model, share_memory=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def applying(model):
    ema = EMA(model, decay=0.9)

    def apply():
        with ema.applied(model):
            pass

    return apply


# Each takes a model, and gives a call that allocates about half of its size or more.
CALLS = {
    "deepcopy": lambda model: lambda: deepcopy(model),
    "state dict": lambda model: lambda: deepcopy(model.state_dict()),
    "clone": lambda model: lambda: clone(model),
    "cast": lambda model: lambda: clone(model, dtype=torch.bfloat16),
    "clones": lambda model: lambda: clones(model, 2),
    "Snapshot": lambda model: lambda: Snapshot(model),
    "eager Snapshot.clone": lambda model: eager_snapshot(model).clone,
    "average": lambda model: lambda: average([model, model]),
    "average of a generator": lambda model: lambda: average(iter([model, model])),
    "EMA.applied": applying,
}


@pytest.mark.parametrize("frees_first", [False, True], ids=["replaced", "freed first"])
@pytest.mark.parametrize("call", CALLS)
def test_a_loop_reuses_pages(base_pages, call, frees_first):
    model = network()
    faulted = loop(CALLS[call](model), 6, frees_first)
    assert min(faulted[:2]) >= 0.45 * nbytes(model)
    assert max(faulted[2 if frees_first else 3 :]) < MIB


class Hooked(nn.Sequential):
    def __getstate__(self):
        return dict(vars(self))


@pytest.mark.parametrize("copier", [deepcopy, clone])
def test_a_copy_in_several_batches_reuses_them_all(base_pages, copier):
    model = nn.Sequential(*(Hooked(network(mib)) for mib in (6, 6, 14)), network(8))
    assert max(loop(lambda: copier(model), 6)[4:]) < MIB
    assert kept() < 1.1 * nbytes(model)


def test_a_loop_over_one_large_model_and_two_small_ones_reuses_pages(base_pages):
    models = network(36), network(6), network(6)
    assert max(loop(lambda: [deepcopy(model) for model in models], 8)[5:]) < 14 * MIB


def test_a_single_copy_goes_back_at_once():
    twin = deepcopy(network(32))
    before = memory("Rss")
    del twin
    assert before - memory("Rss") > 30 * MIB
    assert kept() == 0


def test_copies_that_never_died_are_no_loop():
    model = network()
    twins = [deepcopy(model) for _ in range(4)]
    del twins
    assert kept() == 0


def test_one_copy_s_worth_is_kept_and_the_kernel_may_take_it():
    model = network()
    loop(lambda: deepcopy(model))
    twins = [deepcopy(model) for _ in range(4)]
    assert kept() == 0
    before = memory("Rss")
    del twins
    assert nbytes(model) <= kept() < 1.001 * nbytes(model)
    assert before - memory("Rss") > 2.9 * nbytes(model)
    assert memory("LazyFree") > 0.9 * nbytes(model)
    before = memory("Rss")
    empty_cache()
    assert kept() == 0 and before - memory("Rss") > 0.9 * nbytes(model)


def test_pages_around_a_survivor_are_offered_to_the_kernel_once_the_loop_rests():
    model = network(value=1.0)
    loop(lambda: deepcopy(model))
    survivor = deepcopy(model)[4]
    wait_until(lambda: memory("LazyFree") > 0.9 * nbytes(model))
    assert survivor.eq(1).all()


def test_a_survivor_is_never_written_over():
    order, survivors, reused = random.Random(0), [], 0
    for turn in range(1, 25):
        model, before = network(order.choice([10, 12, 12, 14]), float(turn)), kept()
        tensors = deepcopy(list(model))
        reused += before > 0
        assert holds(nn.ParameterList(tensors), turn)
        order.shuffle(tensors)
        survivors += [(turn, tensors.pop().detach()[1:]) for _ in range(order.randrange(3))]
        while tensors:
            tensors.pop()
        if survivors and order.random() < 0.5:
            survivors.pop(order.randrange(len(survivors)))
    empty_cache()
    assert reused > 15 and len(survivors) > 5
    assert all(tensor.eq(turn).all() for turn, tensor in survivors)


def test_a_loop_that_keeps_a_part_of_each_copy_reuses_the_rest(base_pages):
    model, biases = network(32), []
    faulted = loop(lambda: biases.append(deepcopy(model)[1 + 3 * len(biases)]), 8)
    assert max(faulted[2:]) < nbytes(model) / 4


def test_changing_sizes_do_not_pile_up():
    flat = torch.ones(12 * MIB)
    before, sizes = memory("Rss"), [*range(5, 48, 2), *range(48, 5, -3), *[6, 40, 9, 30] * 3]
    for at, mib in enumerate(sizes):
        clone([torch.from_dlpack(part) for part in flat[: mib * MIB // 4].chunk(at % 5 + 1)])
        assert kept() <= (max(sizes[max(0, at - 3) : at + 1]) + 0.01) * MIB
        assert memory("Rss") - before < kept() + 12 * MIB


def test_a_loop_does_not_suffer_for_ever_from_the_pages_of_another(base_pages):
    def slabs(*sizes):
        return [torch.ones(int(mib * MIB / 4)) for mib in sizes]

    old, new = slabs(*[3] * 8), slabs(1, 2, 9, 4, 9, 4, 9)
    for frees_first in (False, True):
        loop(lambda: deepcopy(old), 5)
        assert max(loop(lambda: deepcopy(new), 10, frees_first)[6:]) < MIB


def test_the_timer_gives_pages_back(monkeypatch):
    model = network(32)
    loop(lambda: deepcopy(model))
    twin = deepcopy(model)
    held = memory("Rss")
    del twin
    assert kept() > 0
    monkeypatch.setenv("FASTCLONE_KEEP_SECONDS", "0.3")
    deepcopy(model)
    wait_until(lambda: kept() == 0)
    assert held - memory("Rss") > 30 * MIB
    # The loop is forgotten too.
    deepcopy(model)
    assert kept() == 0


def test_zero_seconds_keeps_nothing(monkeypatch, base_pages):
    model = network()
    loop(lambda: deepcopy(model))
    monkeypatch.setenv("FASTCLONE_KEEP_SECONDS", "0")
    assert min(loop(lambda: deepcopy(model), 5)[1:]) >= nbytes(model)
    assert kept() == 0


@pytest.mark.parametrize("value", ["soon", "-1", "10s", "nan"])
@pytest.mark.parametrize("call", ["deepcopy", "clone", "average", "EMA.applied"])
def test_a_bad_number_of_seconds(monkeypatch, call, value):
    run = CALLS[call](network(6))
    monkeypatch.setenv("FASTCLONE_KEEP_SECONDS", value)
    with pytest.raises(ValueError, match=f"FASTCLONE_KEEP_SECONDS must be .* not '{value}'"):
        run()


def with_gaps():
    grid, flat = torch.ones(1001, 1203), torch.ones(900_001)
    return Holder(
        strided=torch.ones(1001, 1203)[::2, 1::3],
        expanded=torch.ones(9001, 1).expand(9001, 7),
        channels_last=torch.ones(33, 5, 17, 19).to(memory_format=torch.channels_last),
        left=grid[:, :7],
        right=grid[5:, -9:],
        head=flat[3:5000],
        tail=flat[-5000:-7],
        wide=nn.Parameter(torch.ones(2_500_003)),
    )


@pytest.mark.parametrize(
    "call",
    ["deepcopy", "cast", "clones", "eager Snapshot.clone", "average", "average of a generator"],
)
def test_an_earlier_copy_never_shows(call):
    secret, run = torch.full((40 * MIB,), 0xA5, dtype=torch.uint8), CALLS[call](with_gaps())
    loop(lambda: deepcopy(secret))
    before, result, saved = kept(), run(), io.BytesIO()
    assert kept() < before - 4 * MIB
    torch.save(result, saved)
    assert b"\xa5" * 8 not in saved.getvalue()


def test_threads_never_get_each_other_s_pages():
    def work(value):
        model, last = network(6 + 2 * value, float(value)), None
        for turn in range(15):
            last, previous = deepcopy(model), last
            assert holds(last, value) and (previous is None or holds(previous, value))
            if value == 1 and turn % 5 == 0:
                empty_cache()
        return True

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, (1, 2, 3)))
    assert kept() <= 12 * MIB
