"""A model with each kind of tensor that the accelerator path sorts, and checks on its copies."""

import contextlib
import gc

import torch
from torch import nn
from torch.testing import assert_close

from fastclone import ema_update


def mixed(device):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last),
        nn.BatchNorm2d(8),
        nn.Linear(7, 7),
        nn.Linear(7, 7),
        nn.Linear(5, 3).bfloat16(),
        # More tensors than one launch takes.
        *(nn.LayerNorm(3) for _ in range(70)),
    ).to(device)
    model[3].weight = model[2].weight
    model.register_buffer("mask", torch.rand(9, device=device) > 0.5)
    model.register_buffer("phase", torch.randn(4, dtype=torch.complex64, device=device))
    model.register_buffer("nothing", torch.empty(0, 3, device=device))
    model.register_buffer("strided", torch.randn(6, 6, device=device)[::2, 1:4])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_()
        model[1].num_batches_tracked.random_(1, 1 << 40)
    return model


def large(device, layers=16):
    """4 MiB a layer."""
    return nn.Sequential(*(nn.Linear(1024, 1024, bias=False, device=device) for _ in range(layers)))


def nbytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def values(model):
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def assert_holds(model, expected):
    assert_close(values(model), expected, rtol=0, atol=0)


def devices(model):
    return {tensor.device for tensor in model.state_dict().values()}


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


@contextlib.contextmanager
def allocating_at_most(limit):
    before = allocated()
    torch.cuda.reset_peak_memory_stats()
    yield
    assert torch.cuda.max_memory_allocated() - before <= limit


def keep_busy():
    """Holds the current stream up, so that whatever fails to wait for it reads too early."""
    torch.cuda._sleep(200_000_000)


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def model(dtype=torch.float32, device="cuda"):
    """With whole blocks, tails, a tie, another layout, an empty tensor and a mask."""
    net = nn.Sequential(
        nn.Linear(70, 70), nn.Linear(70, 70), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
    ).to(device, dtype, memory_format=torch.channels_last)
    net[1].weight = net[0].weight
    net.nothing = nn.Parameter(torch.empty(0, 3, device=device, dtype=dtype))
    net.mask = nn.Parameter(torch.full((3, 3), -torch.inf, device=device, dtype=dtype).triu())
    net[3].running_mean.normal_()
    net[3].num_batches_tracked.random_(1, 1 << 40)
    return net


def halved():
    """Makes one small update, and checks its result."""
    target = ema_update(torch.zeros(5, device="cuda"), torch.ones(5, device="cuda"), decay=0.5)
    assert target.tolist() == [0.5] * 5
