"""Compares fastclone with `copy.deepcopy`, whatever that does in this Python and torch."""

import contextlib
import copy

import pytest

import fastclone
from tests.support import oracle


def with_memo(x):
    return fastclone.deepcopy(x, {})


def patched(x, memo=None):
    with fastclone.patch():
        return copy.deepcopy(x, memo)


# The walker defers its memo only when it is given none, and a patch also reaches inside hooks.
COPIERS = (fastclone.deepcopy, with_memo, patched)


def assert_same(source, expected, actual):
    found = oracle.differences(source, expected, actual)
    assert not found, "\n".join(found[:10])


def same_copy(source, around=contextlib.nullcontext, copiers=COPIERS):
    """Asserts that every way in gives the standard library's copy. Returns the first's."""
    with around():
        expected = copy.deepcopy(source)
        copies = [copier(source) for copier in copiers]
    for actual in copies:
        assert_same(source, expected, actual)
    return copies[0]


def same_error(source, around=contextlib.nullcontext, copiers=COPIERS):
    """Asserts that every way in raises what the standard library raises."""
    errors = []
    for copier in (copy.deepcopy, *copiers):
        with pytest.raises(BaseException) as caught, around():
            copier(source)
        errors.append(caught.value)
    assert [type(error) for error in errors[1:]] == [type(errors[0])] * len(copiers), errors


def same_outcome(source, around=contextlib.nullcontext, copiers=COPIERS):
    """For sources that only some versions of torch or Python can copy."""
    try:
        with around():
            copy.deepcopy(source)
    except Exception:
        same_error(source, around, copiers)
    else:
        same_copy(source, around, copiers)


def same_result(scenario):
    """Runs `scenario(deepcopy)` afresh for each copier, and compares the plain values returned."""
    expected = scenario(copy.deepcopy)
    assert scenario(fastclone.deepcopy) == expected
    assert scenario(patched) == expected
    return expected


def each(table):
    """Parametrizes a test's `build` over a table of named builders."""
    return pytest.mark.parametrize("build", table.values(), ids=table.keys())


def having(obj, **attributes):
    for name, value in attributes.items():
        setattr(obj, name, value)
    return obj


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def method(self):
        return self


class Hook:
    """Its copy is whatever `action(memo)` returns."""

    def __init__(self, action):
        self.action = action

    def __deepcopy__(self, memo):
        return self.action(memo)
