"""Turning the patch on and off."""

import copy
import inspect
import itertools
import pickle
import subprocess
import sys
import threading
import traceback
from copy import deepcopy as imported_earlier
from pathlib import Path

import pytest
from torch import nn

import fastclone

ORIGINAL = copy.deepcopy.__code__


def goes_through_fastclone(deepcopy=imported_earlier):
    """Only fastclone puts a note on an error."""
    with pytest.raises(TypeError) as caught:
        deepcopy([threading.Lock()])
    answer = hasattr(caught.value, "__notes__")
    assert fastclone.info().patched == answer
    return answer


def test_patch_and_unpatch_are_idempotent():
    assert not goes_through_fastclone()
    for switch, expected in [(fastclone.patch, True)] * 2 + [(fastclone.unpatch, False)] * 2:
        switch()
        assert goes_through_fastclone() == expected
    assert copy.deepcopy.__code__ is ORIGINAL


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("inside", [fastclone.patch, fastclone.unpatch, lambda: None])
def test_a_block_restores_the_previous_state_even_on_an_error(before, inside):
    if before:
        fastclone.patch()
    with pytest.raises(KeyError), fastclone.patch():
        assert goes_through_fastclone()
        inside()
        raise KeyError
    assert goes_through_fastclone() == before


def test_an_earlier_import_takes_one_native_call(native_calls):
    source = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with native_calls(1), fastclone.patch():
        imported_earlier(source)
    with native_calls(0):
        imported_earlier(source)


def test_the_function_looks_the_same():
    def looks():
        function = copy.deepcopy
        about = inspect.signature(function), inspect.getsource(function), function.__doc__
        return function, pickle.dumps(function), about

    before = looks()
    fastclone.patch()
    assert looks() == before


def test_a_traceback_quotes_a_fitting_line():
    with pytest.raises(TypeError) as caught, fastclone.patch():
        copy.deepcopy(threading.Lock())
    assert traceback.extract_tb(caught.tb)[1].line.startswith("def deepcopy(")


def test_arguments_may_be_named():
    source, memo = [[]], {}
    fastclone.patch()
    assert copy.deepcopy(x=source, memo=memo) is memo[id(source)]


def test_a_shallow_copy_stays_shallow():
    source = nn.Linear(1, 1)
    fastclone.patch()
    assert copy.copy(source).weight is source.weight


def test_a_hook_may_unpatch_in_the_middle_of_a_copy():
    class Switch:
        def __deepcopy__(self, memo):
            fastclone.unpatch()
            return copy.deepcopy(shared, memo)

    shared = nn.Linear(1, 1)
    fastclone.patch()
    first, second = copy.deepcopy([Switch(), shared])
    assert first is second is not shared


FRESH_PROCESS = """
import copy, functools, sys

original, code, names = copy.deepcopy, copy.deepcopy.__code__, set(vars(copy))

def wrap(function):
    return functools.wraps(function)(lambda *args: function(*args))

copy.deepcopy = wrap(original)  # As another library might have.
import torch
before = set(sys.modules)
import fastclone

assert original.__code__ is code and set(vars(copy)) == names, "importing patched"
with fastclone.patch():
    assert original.__code__ is not code
    assert copy.deepcopy(torch.nn.Linear(1, 2)).weight.shape == (2, 1)
assert original.__code__ is code
assert "torch._dynamo" not in set(sys.modules) - before
"""


@pytest.mark.slow
def test_a_fresh_process_in_which_the_name_was_rebound():
    root = Path(fastclone.__file__).parents[1]
    subprocess.run([sys.executable, "-c", FRESH_PROCESS], check=True, cwd=root, timeout=300)


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("order", sorted(set(itertools.permutations("aaabbb"))), ids="".join)
def test_overlapping_blocks_end_with_the_last(order, before):
    """Two threads each call `patch`, enter and leave, in every order."""

    def block():
        patching = fastclone.patch()
        yield False
        with patching:
            yield True
        yield False

    if before:
        fastclone.patch()
    blocks, inside = {name: block() for name in "ab"}, {}
    for name in order:
        inside[name] = next(blocks[name])
        assert goes_through_fastclone() or not any(inside.values())
    assert goes_through_fastclone() == before
