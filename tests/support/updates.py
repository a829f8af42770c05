"""Models and checks for the in-place calls and for snapshots."""

import contextlib

import pytest
import torch
from torch import nn

import fastclone


class Holder(nn.Module):
    """Holds Parameters as parameters, modules as children and other tensors as buffers."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            if isinstance(part, (nn.Parameter, nn.Module)):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)


class Counted(nn.Linear):
    """Has extra state, and keeps the very object that it is given."""

    def __init__(self, *history):
        super().__init__(2, 2)
        self.history = list(history)

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


def param(*shape, **options):
    return nn.Parameter(torch.randn(shape, **options))


def normed():
    """Has parameters, float buffers and an integer buffer, none of them at its default."""
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2))
    for _ in range(int(torch.randint(1, 9, ()))):
        model(torch.randn(5, 4))
    for parameter in model[1].parameters():
        nn.init.normal_(parameter)
    return model


def tied():
    model = Holder(embed=nn.Embedding(5, 3), head=nn.Linear(3, 5))
    model.head.weight = model.embed.weight
    return model


def tensors(model):
    return {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def values(model):
    return {name: tensor.detach().clone() for name, tensor in tensors(model).items()}


def assert_same(actual, expected):
    sides = [values(side) if isinstance(side, nn.Module) else side for side in (actual, expected)]
    torch.testing.assert_close(*sides, rtol=0, atol=0, equal_nan=True)


def assert_rounded(actual, exact):
    """Each 16-bit value is the exact one, or one of its two neighbours in that type."""
    nearest = exact.to(actual.dtype)
    beyond = torch.where(exact > nearest, torch.inf, -torch.inf).to(actual.dtype)
    other = nearest.where(exact == nearest, nearest.nextafter(beyond))
    assert_same(actual, other.where(actual == other, nearest))


def blend(old, new, decay):
    wide = torch.complex128 if old.is_complex() else torch.float64
    return (decay * old.to(wide) + (1 - decay) * new.to(old.dtype).to(wide)).to(old.dtype).detach()


@contextlib.contextmanager
def refused(target, match):
    """The block raises a CloneError, and leaves the target as it was."""
    before = values(target)
    versions = [tensor._version for tensor in tensors(target).values()]
    with pytest.raises(fastclone.CloneError, match=match) as caught:
        yield caught
    assert_same(target, before)
    assert [tensor._version for tensor in tensors(target).values()] == versions


def train(model, optimizer, steps=1, scheduler=None):
    def closure():
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        batch = torch.randn(8, 4)
        loss = optimizer.step(closure)
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            scheduler.step(loss.item())
        elif scheduler is not None:
            scheduler.step()


def peak_bytes(call):
    """The most CPU memory that torch's allocator held at once for `call`."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return int(torch.tensor([0] + [nbytes for _, nbytes in changes]).cumsum(0).max())
