"""How deep a source may nest, and that going deeper is an error, not a crash."""

import collections
import copy
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import fastclone
from fastclone._protocol.copier import Copier
from tests.support.clones import calls_of
from tests.support.parity import Plain, assert_same, each, patched


class Items(list):
    pass


def in_items(x):
    return Items([x])


class Stateful(Plain):
    def __getstate__(self):
        return dict(vars(self))


class Hooked(Plain):
    def __deepcopy__(self, memo):
        return Hooked(inner=copy.deepcopy(self.inner, memo))


def in_hook(x):
    return Hooked(inner=x)


Link = collections.namedtuple("Link", "inner")

WRAPPERS = {
    "list": lambda x: [x],
    "tuple": lambda x: (x,),
    "dict": lambda x: {"inner": x},
    "ordered dict": lambda x: collections.OrderedDict(inner=x),
    "object": lambda x: Plain(inner=x),
    "method": lambda x: Plain(inner=x).method,
    "object with __getstate__": lambda x: Stateful(inner=x),
    "module": nn.Sequential,
    "list subclass": in_items,
    "namedtuple": Link,
    "deque": lambda x: collections.deque([x]),
    "hook, then list": lambda x: in_hook([x]),
    "hook, then list subclass": lambda x: in_hook(in_items(x)),
    "hook": in_hook,
}

# Hooks that recurse, and the general path alone, take as many frames a level as the standard
# library does, and getting in takes a few more.
ALLOWANCE = 2


def nest(wrap, depth):
    obj = nn.Linear(1, 1)
    for _ in range(depth):
        obj = wrap(obj)
    return obj


def deepest(wrap, copier):
    """How deep `copier` goes from here."""
    low, high = 0, 3 * sys.getrecursionlimit()
    while high - low > 1:
        middle = (low + high) // 2
        try:
            copier(nest(wrap, middle))
            low = middle
        except RecursionError:
            high = middle
    return low


@each(WRAPPERS)
def test_as_deep_as_the_standard_library(build):
    standard = deepest(build, copy.deepcopy)
    with fastclone.patch():
        assert deepest(build, copy.deepcopy) >= standard - ALLOWANCE
    assert deepest(build, fastclone.deepcopy) >= standard - ALLOWANCE
    source = nest(build, standard - ALLOWANCE - 1)
    expected = copy.deepcopy(source)
    assert_same(source, expected, fastclone.deepcopy(source))
    assert_same(source, expected, patched(source))


@pytest.mark.native
@each({name: wrap for name, wrap in WRAPPERS.items() if "hook" not in name})
def test_deeper_where_no_hook_recurses(build):
    standard = deepest(build, copy.deepcopy)
    source = nest(build, standard + standard // 10)
    assert type(fastclone.deepcopy(source)) is type(patched(source)) is type(source)


@each(WRAPPERS)
@pytest.mark.parametrize("copier", [fastclone.deepcopy, patched])
def test_too_deep_is_a_recursion_error(build, copier):
    with pytest.raises(RecursionError):
        copier(nest(build, 3 * sys.getrecursionlimit()))


def test_a_raised_limit_does_not_overflow_a_small_stack():
    # A process of its own: a failed `torch.compile` leaves a frame hook behind, under which every
    # Python call takes C stack.
    script = f"import {__name__} as tests; tests.copy_deeply_on_a_small_stack()"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def copy_deeply_on_a_small_stack():
    source = nest(lambda x: [Plain(inner=x)], 5000 if sys.version_info >= (3, 11) else 100)
    results = []
    threading.stack_size(512 << 10)
    sys.setrecursionlimit(50_000)
    thread = threading.Thread(target=lambda: results.append(fastclone.deepcopy(source)))
    thread.start()
    thread.join()
    (result,) = results
    while isinstance(source, list):
        assert result is not source
        source, result = source[0].inner, result[0].inner
    assert torch.equal(result.weight, source.weight)


@pytest.mark.native
@pytest.mark.parametrize("copier", [fastclone.clone, lambda x: fastclone.Snapshot(x).clone()])
def test_clone_takes_a_thousand_levels_in_one_native_walk(copier):
    source, made = nest(nn.Sequential, 1000), []
    assert not calls_of(Copier.copy_unknown, lambda: made.append(copier(source)))
    (result,) = made
    while isinstance(source, nn.Sequential):
        source, result = source[0], result[0]
    assert result is not source and torch.equal(result.weight, source.weight)


@pytest.mark.parametrize("wrap", [nn.Sequential, in_hook, lambda x: Stateful(inner=x)])
def test_too_deep_for_clone_is_a_short_error_that_says_so(wrap):
    with pytest.raises(fastclone.CloneError, match="nested too deeply") as caught:
        fastclone.clone(nest(wrap, 20_000))
    assert isinstance(caught.value, RecursionError) and len(str(caught.value)) < 200
