"""The simulated devices compute what the CPU does, and refuse what real ones refuse."""

import contextlib
import copy
import ctypes
import faulthandler
import io
import multiprocessing
import resource
import signal

import pytest
import torch
import torch._lazy.ts_backend
from torch import nn
from torch.testing import assert_close

from tests import simulator

pytestmark = pytest.mark.simulated
on_each_device = pytest.mark.parametrize("device", ["cuda:0", "cuda:1", "mps:0"])


def test_there_are_two_gpus():
    assert torch.cuda.is_available() and torch.accelerator.is_available()
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
    with torch.cuda.device(1):
        assert torch.empty(1, device="cuda").device.index == torch.cuda.current_device() == 1
    assert torch.empty(1, device="cuda").device.index == torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.empty(1, device="cuda:2")


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("device", "status"), [("cpu", 0), ("cuda", -signal.SIGSEGV), ("mps", -signal.SIGSEGV)]
)
def test_the_host_dies_of_reading_a_device_pointer(device, status):
    tensor = torch.ones(4, device=device)

    def read():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(tensor.data_ptr(), tensor.nbytes)

    child = multiprocessing.get_context("fork").Process(target=read)
    child.start()
    child.join()
    assert child.exitcode == status


@on_each_device
def test_memory_that_was_never_written_is_nan(device):
    assert torch.empty(5, device=device).isnan().all()


@on_each_device
def test_writes_reach_views_and_ties(device):
    def compute(device):
        x = torch.arange(12.0, device=device).view(3, 4)
        tie = torch.empty(0, device=device).set_(x.untyped_storage(), 2, (2, 2), (1, 4))
        x[1].mul_(x[2])
        x.t()[0] = x[:, 3]
        x[x > 60] = -1
        torch._foreach_add_([x[0], x[0], x[:, 1]], 0.5)
        torch._foreach_lerp_([x[1], x[1]], [x[2], x[2]], 0.25)
        z = torch.view_as_complex(x.view(6, 2))
        return x, tie, x.view(torch.int32), z.conj().clone(), z.conj().imag + 0, x.unfold(1, 2, 2)

    results = compute(device)
    assert {str(result.device) for result in results} == {device}
    assert_close(results, compute("cpu"), rtol=0, atol=0, check_device=False)


@on_each_device
def test_a_storage_grows_under_its_views(device):
    x = torch.arange(3.0, device=device)
    view = x[1:]
    x.resize_(100)[2] = 7
    assert view.tolist() == [1, 7]
    out = x.new_empty(0)
    assert torch.cat([view, view], out=out) is out and out.tolist() == [1, 7, 1, 7]
    assert out.set_(x.untyped_storage(), 0, (200,))[:3].tolist() == [0, 1, 7]
    assert view.untyped_storage().nbytes() == 800
    assert (out.set_().untyped_storage().nbytes(), out.device) == (0, x.device)


@on_each_device
def test_overlapping_writes_are_refused(device):
    x = torch.zeros(8, device=device)
    for write in (torch.Tensor.copy_, torch.Tensor.add_):
        with pytest.raises(RuntimeError, match="single memory location"):
            write(x[:4], x[1:5])


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    x, y = torch.ones(2, device="cuda"), torch.ones(2, device=other)
    for call in (lambda: x + y, lambda: y.add_(x), lambda: torch._foreach_add_([x], [y])):
        with pytest.raises(RuntimeError, match="same device"):
            call()
    assert (x + torch.tensor(2)).tolist() == [3, 3]


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_fused_adam_needs_its_step_on_the_same_gpu(other):
    tensors = [[torch.ones(2, device="cuda")] for _ in range(4)]
    numbers = {"lr": 1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0, "eps": 1}
    with pytest.raises(RuntimeError, match="same device"):
        steps = [torch.ones((), device=other)]
        torch._fused_adam_(*tensors, [], steps, **numbers, amsgrad=False, maximize=False)


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable=True")
@pytest.mark.parametrize(
    ("device", "option"),
    [("cuda", "foreach"), ("cuda:1", "fused"), ("cuda:1", "capturable"), ("mps", "amsgrad")],
)
def test_training_follows_the_cpu(device, option):
    def train(model, x, **options):
        # With a smaller eps, Adam would magnify the rounding in gradients that should be zero.
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-2, **options)
        for _ in range(2):
            optimizer.zero_grad()
            model(x).sin().sum().backward()
            optimizer.step()
        return model.state_dict()

    # A CPU build cannot choose an attention kernel for MPS.
    last = nn.Linear(4, 4) if device == "mps" else nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), last)
    x = torch.randn(5, 2, 6)
    with simulator.mps_mode() if device == "mps" else contextlib.nullcontext():
        result = train(copy.deepcopy(model).to(device), x.to(device), **{option: True})
    assert_close(result, train(model, x, amsgrad=option == "amsgrad"), check_device=False)


@pytest.mark.parametrize("step", [1, 2], ids=["fast", "slow"])
def test_autograd_sees_a_foreach_write(step):
    x = torch.ones(4, device="cuda")[::step]
    torch._foreach_mul_([x], 2)
    assert x._version == 1


def test_a_gpu_tensor_is_saved_and_loaded():
    file = io.BytesIO()
    torch.save(torch.arange(3, device="cuda:1"), file)
    file.seek(0)
    assert_close(torch.load(file), torch.arange(3, device="cuda:1"))


def test_mps_is_the_accelerator_in_its_mode():
    with simulator.mps_mode():
        assert torch.accelerator.current_accelerator(check_available=True).type == "mps"
        assert torch.accelerator.device_count() == 1
    assert torch.accelerator.current_accelerator().type == "cuda"


def test_an_mps_address_is_a_handle():
    a, b = torch.zeros(1000, device="mps"), torch.ones(1000, device="mps")
    assert a.data_ptr() < b.data_ptr() < a.data_ptr() + a.nbytes
    assert (a.sum(), b.sum()) == (0, 1000)


def test_mps_has_no_float64():
    x, doubles = torch.ones(2, device="mps"), torch.full((2,), 3, dtype=torch.float64)
    for call in (x.double, lambda: doubles.to("mps"), lambda: x.sum(dtype=torch.float64)):
        with pytest.raises(TypeError, match="float64"):
            call()
    assert x.copy_(doubles).to("cpu", torch.float64).tolist() == [3, 3]


def test_the_lazy_back_end_runs_beside_it():
    torch._lazy.ts_backend.init()
    x = torch.ones(2, device="cuda").cpu().to("lazy") + 1
    assert torch._C._data_address(x) == 0
    assert x.cpu().cuda().tolist() == [2, 2]
