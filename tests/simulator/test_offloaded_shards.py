"""FSDP2 with CPU offload uploads its pinned shards in each forward pass, and does not wait."""

import pytest
import torch
from torch import nn

from fastclone import EMA, Snapshot, average, copy_into, ema_update, swap
from tests.simulator.test_fastclone_costs import counted
from tests.support.distributed import fake_group, scoped_group

pytestmark = pytest.mark.simulated


@pytest.fixture
def sharded(monkeypatch):
    """Makes models whose weights all have one value."""
    with scoped_group():
        group = fake_group()
        from torch.distributed import device_mesh, fsdp
        from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_param_group

        # The simulator has one stream for each device, and cannot resize a storage.
        monkeypatch.setattr(torch.cuda, "Stream", lambda **_: torch.cuda.current_stream())
        monkeypatch.setattr(torch.cuda, "Event", lambda: torch.Event("cuda"))
        for module in (_fsdp_param, _fsdp_param_group):
            for name in {"alloc_storage", "free_storage"} & vars(module).keys():
                monkeypatch.setattr(module, name, lambda tensor: None)
        mesh = device_mesh.DeviceMesh.from_group(group, "cuda")

        def make(value, offloads=True):
            model = nn.Sequential(nn.Linear(4, 4, bias=False))
            nn.init.constant_(model[0].weight, value)
            policy = fsdp.CPUOffloadPolicy() if offloads else fsdp.OffloadPolicy()
            options = {"offload_policy": policy, "reshard_after_forward": True}
            return fsdp.fully_shard(model, mesh=mesh, **options)

        yield make


def with_a_loader(target, source):
    target[0].register_load_state_dict_post_hook(lambda module, keys: None)
    copy_into(target[0], source[0])


WRITES = {
    "copy_into": copy_into,
    "ema_update": lambda target, source: ema_update(target, source, decay=0),
    "swap": swap,
    "swap, as the source": lambda target, source: swap(source, target),
    "average": lambda target, source: average([source, source], into=target),
    "restore": lambda target, source: Snapshot(source).restore(target),
    "EMA.applied": lambda target, source: EMA(source, decay=0.5).applied(target),
    "a layer": lambda target, source: copy_into(target[0], source[0]),
    "a layer with a loader": with_a_loader,
    "parameters": lambda target, source: copy_into(target.parameters(), source.parameters()),
    "a state dict": lambda target, source: copy_into(target.state_dict(), source),
}


@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_a_write_waits_for_the_upload_of_a_shard(sharded, write):
    target, source, x = sharded(1), sharded(2), torch.ones(4, device="cuda")
    before = target(x)
    block = WRITES[write](target, source)
    if write == "EMA.applied":
        with block:
            after = target(x)
    else:
        after = target(x)
    # The simulator raises at this wait if a shard has changed during its upload.
    torch.cuda.synchronize()
    assert (before.tolist(), after.tolist()) == ([4] * 4, [8] * 4)


@torch.no_grad()
def test_shards_on_the_device_take_no_wait(sharded):
    target, source = sharded(1, offloads=False), sharded(2, offloads=False)
    target(torch.ones(4, device="cuda"))
    assert counted(copy_into, target, source).waits == 0
