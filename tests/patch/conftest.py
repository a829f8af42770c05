import pytest

import fastclone


@pytest.fixture(autouse=True)
def unpatched_afterwards():
    yield
    fastclone.unpatch()
