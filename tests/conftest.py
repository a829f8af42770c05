import contextlib
import os
import sys
import warnings

import pytest
import torch

# A suite that silently fell back to torch's operators would prove nothing about the core.
if not os.environ.get("FASTCLONE_DISABLE_NATIVE"):
    os.environ.setdefault("FASTCLONE_REQUIRE_NATIVE", "1")

import fastclone
from fastclone import _native
from tests import simulator

# The folders whose tests are mostly of `clone`.
CLONING = {"kinds", "audit", "clone", "graph", "pipeline", "select"}


def pytest_addoption(parser):
    parser.addoption("--simulate", action="store_true", help="run on the simulated GPU")


def pytest_configure(config):
    if config.getoption("simulate") and simulator.can_install():
        simulator.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("native") and _native.load() is None:
        pytest.skip("needs the native module")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, or --simulate and a CPU build of torch")
    if item.get_closest_marker("simulated") and not simulator.is_installed():
        pytest.skip("needs --simulate and a CPU build of torch")
    real_gpu = item.get_closest_marker("real_gpu")
    if real_gpu and item.get_closest_marker("gpu") and simulator.is_installed():
        pytest.skip(f"needs a real GPU: the simulator has no {real_gpu.args[0]}")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def native_calls():
    """`with native_calls(n):` asserts that the block makes n native calls, where there are any."""

    @contextlib.contextmanager
    def expect(count):
        core = _native.load()
        before = core and core.native_calls()
        yield
        assert core is None or core.native_calls() - before == count

    return expect


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture(params=["direct", "fused"])
def either_path(request):
    """Runs a test on the CPU kernels, then with CPU tensors sent down the accelerator path."""
    core = _native.load()
    if request.param == "direct":
        yield
    elif core is None:
        pytest.skip("needs the native module")
    else:
        core.force_fused(True)
        yield
        core.force_fused(False)


@pytest.fixture(autouse=True)
def only_our_warnings(request):
    """Much of what is cloned is deprecated in torch. An unexpected warning of ours fails."""
    with warnings.catch_warnings():
        if request.path.parent.name in CLONING:
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "fastclone")
        yield


@pytest.fixture(params=["module", "state_dict", "snapshot"])
def given(request):
    """Turns a module into each kind of source. Only modules can be paired by position."""
    forms = {"state_dict": lambda module: module.state_dict(), "snapshot": fastclone.Snapshot}
    return forms.get(request.param, lambda module: module)
