"""CPython's own tests of `copy`, run from the installed interpreter."""

import copy
import types
import unittest

import pytest

import fastclone


def run_test_copy(replacement=copy):
    suite_module = pytest.importorskip("test.test_copy", reason="this Python ships no tests")
    result = unittest.TestResult()
    with pytest.MonkeyPatch.context() as scope:
        scope.setattr(suite_module, "copy", replacement)
        unittest.defaultTestLoader.loadTestsFromTestCase(suite_module.TestCopy).run(result)
    assert result.testsRun > 50
    assert result.wasSuccessful(), "\n".join(text for _, text in result.errors + result.failures)


def test_against_fastclone_deepcopy():
    run_test_copy(types.SimpleNamespace(**{**vars(copy), "deepcopy": fastclone.deepcopy}))


def test_while_patched():
    with fastclone.patch():
        run_test_copy()
