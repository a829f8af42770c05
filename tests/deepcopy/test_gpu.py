"""Copies of CUDA tensors."""

import pytest
import torch
from torch import nn

import fastclone
from tests.support.parity import same_copy

pytestmark = pytest.mark.gpu


def model():
    net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Linear(2100, 2100).half()).cuda()
    net.register_buffer("window", torch.randn(8, 8, device="cuda")[1::2])
    net.strided = nn.Parameter(torch.randn(8, 8, device="cuda")[:, ::2])
    return net


def test_devices_may_be_mixed(native_calls):
    source = [model(), nn.LSTM(4, 4).cuda(), nn.Linear(2, 2), torch.ones(3).pin_memory()]
    with native_calls(1):
        same_copy(source, copiers=[fastclone.deepcopy])


@pytest.mark.real_gpu("side streams")
def test_the_copy_is_ordered_on_the_current_stream():
    source, stream = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        result = fastclone.deepcopy(source.fill_(1))
    stream.synchronize()
    assert result.eq(1).all()


def test_nothing_synchronises():
    source = model()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = fastclone.deepcopy(source)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(result.strided, source.strided)
