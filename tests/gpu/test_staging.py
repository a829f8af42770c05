"""Transfers between a GPU and the host, larger than the pinned buffer that they go through."""

import pytest
import torch
from torch import nn

from fastclone import EMA, Snapshot, average, clone, copy_into, ema_update
from tests.gpu import kit

pytestmark = pytest.mark.gpu


def uneven(device):
    """Tensors of every width straddle the ends of the buffer's halves."""
    model = kit.mixed(device)
    for dtype in (torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex128):
        values = torch.randint(200, (1_300_001 // dtype.itemsize,)).to(device, dtype)
        model.register_buffer(str(dtype).removeprefix("torch.") + "_values", values)
    model.append(nn.Conv2d(301, 151, 3).to(device, memory_format=torch.channels_last))
    return model


def on_host(pinned):
    """Pinned, pageable, or its parameters alone pinned."""
    model = clone(uneven("cpu"), pin_memory=pinned is True)
    for parameter in model.parameters() if pinned == "partly" else ():
        parameter.data = parameter.data.pin_memory()
    return model


# Each takes a model on the GPU and one on the host, and returns the first's values on the host.
DOWNLOADS = {
    "clone": lambda model, host: clone(model, device="cpu"),
    "snapshot": lambda model, host: Snapshot(model, device="cpu").clone(device="cpu"),
    "copy_into": lambda model, host: copy_into(host, model),
    "restore": lambda model, host: Snapshot(model).restore(host),
    "ema_update": lambda model, host: ema_update(host, model, decay=0),
    "average": lambda model, host: average([model, model], into=host),
}
UPLOADS = {
    "clone": lambda model, host: clone(host, device="cuda"),
    "copy_into": lambda model, host: copy_into(model, host),
    "restore": lambda model, host: Snapshot(host).restore(model),
}


@pytest.mark.parametrize("pinned", [False, True, "partly"])
@pytest.mark.parametrize("call", DOWNLOADS)
def test_a_download_has_arrived_on_return(call, pinned):
    model, host = uneven("cuda"), on_host(pinned)
    expected = kit.values(model)
    # Pinning new memory would wait for the stream, and hide a race.
    DOWNLOADS[call](uneven("cuda"), host)
    kit.keep_busy()
    kit.assert_holds(DOWNLOADS[call](model, host), expected)


@pytest.mark.parametrize("pinned", [False, True, "partly"])
@pytest.mark.parametrize("call", UPLOADS)
def test_the_source_of_an_upload_may_change_on_return(call, pinned):
    model, host = uneven("cuda"), on_host(pinned)
    expected = kit.values(host)
    UPLOADS[call](model, on_host(pinned))
    kit.keep_busy()
    result = UPLOADS[call](model, host)
    for tensor in host.state_dict().values():
        tensor.zero_()
    kit.assert_holds(result, expected)


@pytest.mark.parametrize("pinned", [False, True])
def test_an_average_on_the_host_is_the_cpu_s_own(pinned):
    model, host = uneven("cuda"), on_host(pinned)
    expected = ema_update(clone(host), clone(model, device="cpu"), decay=0.75)
    kit.keep_busy()
    kit.assert_holds(ema_update(host, model, decay=0.75), kit.values(expected))


@pytest.mark.parametrize(("start", "end"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_cast_on_the_way(start, end):
    model = uneven(start)
    expected = {n: t.half() if t.is_floating_point() else t for n, t in kit.values(model).items()}
    kit.assert_holds(clone(model, device=end, dtype=torch.half), expected)


def test_two_gpus_at_once(second_gpu):
    model = nn.Sequential(uneven("cuda:0"), uneven(second_gpu))
    expected = kit.values(model)
    for pinned in (False, True):
        kit.assert_holds(clone(model, device="cpu", pin_memory=pinned), expected)


def test_staging_takes_the_values_that_the_stream_has_reached():
    model = uneven("cuda").requires_grad_(False)
    # A tensor with gaps would need a temporary.
    del model.strided
    staging = clone(model.state_dict(), device="cpu", pin_memory=True)
    model[2].weight.fill_(3)
    expected = kit.values(model)
    kit.keep_busy()
    with kit.allocating_at_most(0), kit.no_synchronisation():
        copy_into(staging, model, non_blocking=True)
        model[2].weight.fill_(4)
    torch.cuda.synchronize()
    torch.testing.assert_close(staging, expected, rtol=0, atol=0)


def test_an_ema_on_the_host_takes_no_gpu_memory():
    model = kit.large("cuda", layers=4).bfloat16()
    expected = kit.values(model)
    with kit.allocating_at_most(0):
        ema = EMA(model, decay=0.5, device="cpu")
        for _ in range(2):
            ema.update(model)
        with ema.applied(model):
            pass
    kit.assert_holds(model, expected)
    kit.assert_holds(ema.module, {name: tensor.float() for name, tensor in expected.items()})


@pytest.mark.real_gpu("side streams")
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("call", DOWNLOADS)
def test_a_download_follows_a_side_stream(call, pinned):
    model, later, host = uneven("cuda"), uneven("cuda"), on_host(pinned)
    expected, side = kit.values(later), torch.cuda.Stream()
    with torch.cuda.stream(side):
        DOWNLOADS[call](model, host)
        kit.keep_busy()
        kit.assert_holds(DOWNLOADS[call](copy_into(model, later), host), expected)
