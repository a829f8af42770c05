"""Things that cannot be pickled, and the distributed wrappers that hold them."""

import threading

import torch
from torch import nn

from ..distributed import fake_group, fake_mesh
from .common import Net, ptr


def case_lock():
    """Copies; the copy has a usable lock of its own."""
    net = Net()
    net.guard = threading.RLock()
    return net


def case_python_generator():
    """The generator can be shared or dropped on request; otherwise the error names its path."""
    net = Net()
    net.b.pending = net.a.parameters()
    return net


def case_torch_generator():
    """The copy has its own torch.Generator in the same state."""
    net = Net()
    net.rng = torch.Generator().manual_seed(7)
    return net


def check_torch_generator(src, dup):
    assert torch.equal(torch.rand(2, generator=src.rng), torch.rand(2, generator=dup.rng))


def case_process_group():
    """Copies; the process group is shared with the source."""
    return nn.SyncBatchNorm(4, process_group=fake_group()).eval()


def case_ddp():
    """A DDP wrapper on the default group copies and is independent."""
    fake_group()
    return nn.parallel.DistributedDataParallel(Net())


def case_fsdp1():
    """Gives a usable copy, or refuses with a message that says what to do."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    fake_group()
    return FullyShardedDataParallel(Net(), device_id=torch.device("cpu"))


def case_fsdp2():
    """Gives a usable copy, or refuses with a message that says what to do."""
    from torch.distributed.fsdp import fully_shard

    return fully_shard(Net(), mesh=fake_mesh())


def case_dtensor():
    """DTensor parameters keep their placement and get new local storage."""
    from torch.distributed.tensor import distribute_module

    return distribute_module(Net(), fake_mesh())


def check_dtensor(src, dup):
    old, new = src.a.weight, dup.a.weight
    assert isinstance(new, nn.Parameter) and old.placements == new.placements
    assert torch.equal(old.to_local(), new.to_local())
    assert ptr(old.to_local()) != ptr(new.to_local())
