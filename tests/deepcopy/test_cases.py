"""The hard cases: `deepcopy` gives what the standard library gives, faults included."""

import copy
import functools

import pytest

import fastclone
from tests.support import cases
from tests.support.parity import assert_same, patched

pytestmark = pytest.mark.filterwarnings("ignore")


def attempt(name, source, copier):
    try:
        return cases.copy_of(name, source, copier)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("name", cases.CASES)
def test_the_copy_is_the_same(name):
    with cases.built(name) as source:
        copy_with = functools.partial(attempt, name, source)
        expected = copy_with(copy.deepcopy)
        for copier in (fastclone.deepcopy, patched):
            assert_same(source, expected, copy_with(copier))


@pytest.mark.parametrize("name", cases.CASES)
def test_the_copy_behaves_the_same(name):
    assert cases.run(name, fastclone.deepcopy)[0] == cases.run(name, copy.deepcopy)[0]
