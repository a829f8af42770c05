"""A one-rank process group on torch's fake backend, which opens no socket."""

import contextlib

import pytest
import torch.distributed as dist


@contextlib.contextmanager
def scoped_group():
    """Destroys a default group that the block starts, so that no other test finds it."""
    existed = _has_group()
    try:
        yield
    finally:
        if _has_group() and not existed:
            dist.destroy_process_group()


def fake_group():
    """The default group, started if need be. Call it inside `scoped_group`."""
    if not dist.is_available():
        pytest.skip("needs torch.distributed")
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    if not dist.is_initialized():
        dist.init_process_group("fake", rank=0, world_size=1, store=fake.FakeStore())
    return dist.group.WORLD


def fake_mesh():
    group = fake_group()
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(group, "cpu")


def _has_group():
    return dist.is_available() and dist.is_initialized()
