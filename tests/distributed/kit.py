"""A small model, the ways to spread it over two ranks, and an unsharded reference to hold it to."""

import contextlib
import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import fastclone
from fastclone import _native

MOMENTS = ("fresh", "after_a_step", "after_evaluation", "before_backward")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 6), nn.Linear(6, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """Over two ranks, an odd width gives uneven shards, and the head leaves one rank none."""

    def __init__(self, width=5, tied=False):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width))
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.neck = nn.Linear(width, width)
        self.head = nn.Linear(width, 1 if width % 2 else 2)
        self.register_buffer("scale", torch.tensor(0.5))
        if tied:
            self.neck.weight = self.stem[1].weight

    def forward(self, x):
        x = self.neck(self.blocks(self.stem(x)))
        return (x if self.head is None else self.head(x)) * self.scale


@functools.cache
def mesh(shape=(2,), names=("all",)):
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


@functools.cache
def own_group():
    return dist.new_group([0, 1])


def shard(model, **options):
    options.setdefault("mesh", mesh())
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def split(model, over=None):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    for block in model.blocks:
        parallelize_module(block, over or mesh(), plan)
    return model


WRAPPERS = {"ddp": nn.parallel.DistributedDataParallel, "tp": split, "fsdp": shard}


def pair(wrap, **options):
    """A distributed model, and the same one whole."""
    reference = Net(**options)
    return wrap(copy.deepcopy(reference)), reference


def batch(seed=0):
    return torch.randn(4, 4, generator=torch.Generator().manual_seed(seed))


def loss(model, seed=0):
    """A data-parallel model sees its half of the batch, so a gradient left unreduced shows."""
    x = batch(seed).to(next(model.parameters()).dtype)
    if hasattr(model, "reducer") or hasattr(model, "unshard"):
        x = x.chunk(2)[dist.get_rank()]
    return model(x).float().square().mean()


def optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)


def train(model, stepper=None, steps=2):
    stepper = stepper or optimizer(model)
    for seed in range(steps):
        stepper.zero_grad()
        loss(model, seed).backward()
        stepper.step()


@torch.no_grad()
def evaluate(model):
    return model(batch(7).to(next(model.parameters()).dtype)) + 0


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()


def weights(model):
    state = getattr(model, "module", model).state_dict()
    return {name: whole(tensor) for name, tensor in state.items()}


def assert_alike(model, reference):
    assert_close(evaluate(model), evaluate(reference))
    assert_close(weights(model), weights(reference))


def assert_trains_alike(model, reference):
    """Leaves the reference as it was."""
    reference = copy.deepcopy(reference)
    train(model)
    train(reference)
    assert_alike(model, reference)


def assert_independent(source, twin, **options):
    report = fastclone.audit(source, twin, **options)
    assert report.ok, report


@contextlib.contextmanager
def on_this_rank(native_calls=None):
    """Asserts that the block starts no collective on any group, and counts its native calls."""
    groups = list(dist.distributed_c10d._world.pg_map)
    core = _native.load()
    collectives = [group._get_sequence_number_for_group() for group in groups]
    before = core and core.native_calls()
    yield
    assert [group._get_sequence_number_for_group() for group in groups] == collectives
    if core and native_calls is not None:
        assert (calls := core.native_calls() - before) == native_calls, f"{calls} native calls"


def check_copy_taken(moment, model, reference, take=fastclone.clone, native_calls=1):
    """The copy and its optimizer train as the reference does, and then so does the source."""
    stepper, reference_stepper = optimizer(model), optimizer(reference)
    if moment != "fresh":
        train(model, stepper)
        train(reference, reference_stepper)
    stepper.zero_grad()
    reference_stepper.zero_grad()
    if moment == "after_evaluation":
        evaluate(model)
    pending = loss(model) if moment == "before_backward" else None
    with on_this_rank(native_calls):
        twin, twin_stepper = take((model, stepper))
    assert type(twin) is type(model)
    assert_independent((model, stepper), (twin, twin_stepper))
    expected, expected_stepper = copy.deepcopy((reference, reference_stepper))
    train(twin, twin_stepper, steps=3)
    train(expected, expected_stepper, steps=3)
    assert_alike(twin, expected)

    (loss(model) if pending is None else pending).backward()
    stepper.step()
    train(reference, reference_stepper, steps=1)
    assert_alike(model, reference)
    assert_alike(twin, expected)
