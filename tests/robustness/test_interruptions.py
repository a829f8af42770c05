"""Copies that are interrupted, disturbed or run side by side."""

import collections
import copy
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fastclone

pytestmark = pytest.mark.filterwarnings("error:fastclone")

copiers = pytest.mark.parametrize(
    "copier",
    [
        fastclone.deepcopy,
        fastclone.clone,
        lambda x: fastclone.clones(x, 2)[1],
        lambda x: fastclone.Snapshot(x).clone(),
    ],
    ids=["deepcopy", "clone", "clones", "snapshot"],
)


class Act:
    """Runs `action` when it is copied."""

    def __init__(self, action):
        self.action = action

    def __deepcopy__(self, memo):
        self.action(memo)
        return self


def network():
    return nn.Sequential(nn.Linear(1100, 1000), nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))


def same_state(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


@pytest.fixture(params=[True, False], ids=["collecting", "not collecting"])
def collecting(request):
    (gc.enable if request.param else gc.disable)()
    yield request.param
    gc.enable()


@copiers
@pytest.mark.parametrize("error", [LookupError, KeyboardInterrupt])
def test_a_raising_hook_leaves_nothing_behind(copier, error, collecting):
    source, made = network(), []
    reference = copy.deepcopy(source)

    def interrupt(memo):
        made.append(weakref.ref(memo[id(source[0].weight)]))
        raise error

    source[1].trap = Act(interrupt)
    watched = [source, source[0], source[0].weight, source[0]._forward_hooks, source[2].weight]
    counts = list(map(sys.getrefcount, watched))
    try:
        copier(source)
    except error:
        pass
    else:
        pytest.fail("the hook's exception was swallowed")
    assert gc.isenabled() == collecting
    gc.collect()
    assert [reference() for reference in made] == [None]
    assert list(map(sys.getrefcount, watched)) == counts
    assert same_state(source, reference)


@copiers
def test_a_hook_sees_the_collector_as_it_was_and_may_change_it(copier, collecting):
    seen = []

    def toggle(memo):
        seen.append(gc.isenabled())
        (gc.disable if collecting else gc.enable)()

    source = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    source[0].trap = Act(toggle)
    copier(source)
    assert seen[0] == collecting
    assert gc.isenabled() != collecting


def outcome(copier, build, disturb):
    container = build(Act(lambda memo: disturb(container)))
    try:
        return len(copier(container))
    except RuntimeError as error:
        return str(error)


def fill(make):
    return lambda act: make({"act": act, **{str(i): [torch.ones(2)] for i in range(50)}})


def grow(container):
    container.update(dict.fromkeys(range(500)))


def swap_key(container):
    container["new"] = container.pop("act")


@pytest.mark.parametrize("copier", [fastclone.deepcopy, fastclone.clone])
@pytest.mark.parametrize(
    ("build", "disturb"),
    [
        *(
            (fill(kind), how)
            for kind in (dict, collections.OrderedDict)
            for how in (grow, swap_key)
        ),
        *((fill(kind), kind.clear) for kind in (dict, collections.OrderedDict)),
        (lambda act: [act, *([i] for i in range(50))], list.clear),
        (lambda act: [[0], act, [1]], lambda items: items.extend([[2]] * 500)),
        (lambda act: {act, *range(50)}, set.clear),
    ],
)
def test_a_container_changed_mid_walk(copier, build, disturb):
    assert outcome(copier, build, disturb) == outcome(copy.deepcopy, build, disturb)


@pytest.mark.parametrize("copier", [fastclone.deepcopy, fastclone.clone])
def test_a_module_emptied_mid_walk_is_copied_as_it_was(copier):
    layer = nn.Linear(3, 3)
    layer.trap = Act(lambda memo: vars(layer).clear())
    layer.late = [torch.arange(3)]
    weight = layer.weight.detach().clone()
    copied = copier(layer)
    assert torch.equal(copied.weight, weight)
    assert copied.late[0].tolist() == [0, 1, 2]


def test_eight_threads_at_once(collecting):
    source, start = network(), threading.Barrier(8)
    snapshot = fastclone.Snapshot(source)
    makers = [lambda: fastclone.deepcopy(source), lambda: fastclone.clone(source), snapshot.clone]

    def work(number):
        start.wait()
        for turn in range(6):
            made = makers[(number + turn) % 3]()
            assert same_state(made, source)
            made[0].weight.detach().fill_(number)
            fastclone.copy_into(made, source)
            fastclone.ema_update(made, source, decay=0.5)
            assert same_state(made, source)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert gc.isenabled() == collecting
    assert same_state(snapshot.clone(), source)
