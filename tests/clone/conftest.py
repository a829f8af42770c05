import warnings

import pytest


@pytest.fixture(autouse=True)
def only_our_warnings():
    """Much of what is copied here is deprecated in torch. An unexpected warning of ours fails."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "fastclone")
        yield
