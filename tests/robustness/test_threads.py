"""Threads that share a source, a class or a memo. Without the GIL, these run truly at once."""

import collections
import contextlib
import copy
import os
import subprocess
import sys
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import fastclone

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
# With the GIL, threads can meet at far fewer points.
ROUNDS = 300 if FREE_THREADED else 10

pytestmark = pytest.mark.usefixtures("frequent_switches")


def together(*jobs):
    start = threading.Barrier(len(jobs), timeout=60)
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(lambda job: (start.wait(), job())[1], jobs))


@contextlib.contextmanager
def meanwhile(action):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            action()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
    future.result()


@pytest.mark.native
@pytest.mark.skipif(not FREE_THREADED, reason="needs a free-threaded Python")
def test_the_gil_stays_off():
    script = """if True:
        import sys, torch, fastclone
        model = torch.nn.Linear(2, 2)
        fastclone.ema_update(fastclone.clone(model), fastclone.deepcopy(model), decay=0.5)
        fastclone.Snapshot(model).restore(fastclone.average(fastclone.clones(model, 2)))
        fastclone.audit(model, fastclone.Snapshot(model).clone())
        with fastclone.patch():
            fastclone.EMA(model, decay=0.5)
        print(fastclone.info().native, sys._is_gil_enabled())
    """
    # That variable would keep it off whatever the module declares.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHON_GIL"}
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", script], cwd=root, env=environment)
    assert output == b"True False\n"


@pytest.mark.parametrize("kind", [list, dict])
def test_a_container_that_another_thread_refills(kind):
    def fill():
        parts = [[str(number), [number]] for number in range(1000, 3000)]
        if kind is list:
            source[:] = parts
        else:
            source.update(enumerate(parts))

    source = kind()
    fill()
    expected = copy.deepcopy(source)
    with meanwhile(fill):
        for _ in range(ROUNDS):
            assert fastclone.deepcopy(source) == expected


@pytest.mark.parametrize("copier", [fastclone.deepcopy, fastclone.clone])
def test_parts_that_another_thread_replaces_are_copied_whole(copier):
    def part():
        return [[str(number)] * 3 for number in range(1000, 1010)]

    source = nn.Sequential(nn.Linear(2, 2))
    source.items, source.table = [part()], {"part": part()}
    source.ordered, source.part = collections.OrderedDict(part=part()), part()

    def replace():
        source.items[:] = [part() for _ in range(40)]
        del source.items[1:]
        source.table["part"] = source.ordered["part"] = source.part = part()
        source[0].weight.__dict__ = {"part": part()}

    with meanwhile(replace):
        for _ in range(ROUNDS):
            made = copier(source)
            parts = [*made.items, made.table["part"], made.ordered["part"], made.part]
            assert parts == [part()] * len(parts)


def test_updates_from_layers_that_another_thread_replaces():
    def block():
        layer = nn.Linear(2, 2, bias=False)
        layer.weight = nn.Parameter(torch.ones(2, 2))
        return nn.Sequential(layer)

    source = nn.Sequential(block(), block())
    with meanwhile(lambda: setattr(source, "0", block())):
        for turn in range(ROUNDS):
            target = fastclone.clone(source, share="1.*")
            target[0][0].weight.detach().zero_()
            fastclone.copy_into(target, source, skip="1.*" if turn % 2 else None)
            assert target[0][0].weight.tolist() == [[1, 1], [1, 1]]


def test_classes_made_and_changed_while_others_are_looked_up():
    class Shared(nn.Module):
        pass

    def work(name):
        source = Shared()
        setattr(source, name, [name])
        for number in range(ROUNDS):
            # Enough, in all, to overflow the table of answers.
            source.fresh = [type("Fresh", (), {})() for _ in range(5)]
            if number % 10 == 0:
                Shared.changed = number
            made = fastclone.deepcopy(source)
            assert vars(made).keys() == vars(source).keys() and getattr(made, name) == [name]
            assert list(map(type, made.fresh)) == list(map(type, source.fresh))

    together(*(lambda name=name: work(name) for name in "abcd"))


class Yielding:
    def __deepcopy__(self, memo):
        time.sleep(0.001)
        return Yielding()


class Delegating:
    """Copies each of its parts on a thread of its own."""

    def __init__(self, parts):
        self.parts = parts

    def __deepcopy__(self, memo):
        return Delegating(together(*(lambda p=p: copy.deepcopy(p, memo) for p in self.parts)))


@pytest.mark.parametrize("copier", [fastclone.deepcopy, fastclone.clone])
def test_a_hook_that_hands_its_memo_to_threads(copier):
    def stack(number):
        layers = [nn.Linear(2, 2) for _ in range(5)]
        for layer in layers:
            layer.pause, layer.tag = Yielding(), [number]
        return nn.Sequential(*layers)

    stacks = list(map(stack, range(5)))
    source = Delegating([*stacks[:3], Delegating(stacks[3:])])
    for _ in range(ROUNDS // 10):
        *outer, inner = copier(source).parts
        for old, new in zip(stacks, outer + inner.parts, strict=True):
            for a, b in zip(old, new, strict=True):
                assert a.tag == b.tag and a.tag is not b.tag
                assert torch.equal(a.weight, b.weight) and a.weight is not b.weight


def test_threads_that_clone_one_closure_each_get_its_variable():
    def counting():
        calls = 0

        def count():
            nonlocal calls
            calls += 1
            return calls

        return count

    source = nn.Linear(2, 2)
    source.count = counting()
    # Few, since each may search the whole heap.
    counts = together(*[lambda: [fastclone.clone(source).count() for _ in range(5)]] * 4)
    assert counts == [[1] * 5] * 4
