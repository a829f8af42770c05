import pytest

import fastclone

_SOURCES = {
    "module": lambda module: module,
    "state_dict": lambda module: module.state_dict(),
    "snapshot": fastclone.Snapshot,
}


@pytest.fixture(params=_SOURCES)
def given(request):
    """Turns a module into each kind of source. Only modules can be paired by position."""
    return _SOURCES[request.param]
