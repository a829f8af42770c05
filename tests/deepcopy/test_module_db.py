"""Every module that torch's own tests construct."""

import pytest

import fastclone
from tests.support.module_db import samples
from tests.support.parity import same_copy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_every_module_in_every_configuration(either_path):
    for make, _ in samples():
        try:
            same_copy(make(), copiers=[fastclone.deepcopy])
        except AssertionError as error:
            pytest.fail(f"{make}: {error}")
