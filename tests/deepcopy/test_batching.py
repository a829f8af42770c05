"""Which sources take one native call, with no tensor left to torch's own copier."""

import collections
import dataclasses
import sys
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fastclone
from tests.support.cases import Net, X
from tests.support.parity import Hook, Plain, each, having, same_copy

pytestmark = pytest.mark.native


def copied_by_torch(source):
    """How many tensors reach torch's `__deepcopy__`. Replacing that would turn batching off."""
    hooks = {torch.Tensor.__deepcopy__.__code__, nn.Parameter.__deepcopy__.__code__}
    calls, previous = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code in hooks))
    try:
        fastclone.deepcopy(source)
    finally:
        sys.setprofile(previous)
    return sum(calls)


def stepped(net):
    optimizer = torch.optim.AdamW(net.parameters())
    net(X).sum().backward()
    optimizer.step()
    return optimizer


def lightning_root():
    root = pytest.importorskip("lightning").LightningModule()
    return having(root, encoder=Net(), head=nn.LSTM(2, 2))


def tensors():
    return [torch.randn(3) for _ in range(4)]


@dataclasses.dataclass
class Record:
    values: list


class Trimmed(nn.Module):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "cache"}


ONE_CALL = {
    "one tensor": lambda: torch.randn(2),
    "convolutions": lambda: nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Softmax(1)),
    "transformer": lambda: nn.Transformer(4, 2, 2, 2, 4, batch_first=True),
    "model with gradients": lambda: [net := Net(), stepped(net) and None],
    "optimizer": lambda: stepped(Net()),
    "optimizer state dict": lambda: stepped(Net()).state_dict(),
    "state dict": lambda: nn.Sequential(Net(), nn.BatchNorm1d(2)).state_dict(),
    "recurrent layers": lambda: nn.ModuleList([nn.LSTM(2, 2, 2), nn.GRU(2, 2), Net()]),
    "parametrized layers": lambda: nn.Sequential(
        parametrizations.weight_norm(nn.Linear(2, 2)), parametrizations.orthogonal(nn.Linear(2, 2))
    ),
    "lightning root": lightning_root,
    "list": tensors,
    "nested containers": lambda: {"a": (tensors(), set(tensors())), "b": Record(tensors())},
    "deque": lambda: collections.deque(tensors()),
    "defaultdict": lambda: [collections.defaultdict(list, a=tensors()), tensors()],
    "namespace": lambda: [types.SimpleNamespace(a=tensors()), tensors()],
    "namedtuple": lambda: collections.namedtuple("Pair", "a b")(tensors(), tensors()),
    "bound method": lambda: Net().forward,
    "buffer with attributes": lambda: having(nn.Buffer(torch.ones(1)), more=tensors()),
    "hooked root": lambda: having(Trimmed(), net=Net()),
}


@each(ONE_CALL)
def test_one_call(build, either_path, native_calls):
    source = build()
    with native_calls(1):
        assert copied_by_torch(source) == 0
    same_copy(source, copiers=[fastclone.deepcopy])


def test_a_hooked_object_takes_one_more(native_calls):
    net = Net()
    source = [net, stepped(net), having(Trimmed(), net=Net())]
    with native_calls(3):
        assert copied_by_torch(source) == 0


def test_what_is_not_batched_does_not_hold_back_the_rest(native_calls):
    source = [Net(), torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.cfloat).conj(), Net()]
    with native_calls(1):
        assert copied_by_torch(source) == 2


NO_CALL = {
    "no tensors": lambda: nn.Sequential(nn.ReLU(), nn.Flatten()),
    "dropped by __getstate__": lambda: having(Trimmed(), cache=tensors()),
    "dropped by __deepcopy__": lambda: having(Hook(lambda memo: None), cache=tensors()),
    "dropped by an instance's hook": lambda: Plain(cache=tensors(), __deepcopy__=lambda memo: 0),
}


@each(NO_CALL)
def test_tensors_that_the_copy_leaves_out_are_never_copied(build, native_calls):
    source = build()
    with native_calls(0):
        assert copied_by_torch(source) == 0


def test_what_the_memo_holds_is_never_copied(native_calls):
    net = Net()
    with native_calls(0):
        fastclone.deepcopy(net, {id(net.a): net.a, **{id(p): p for p in net.b.parameters()}})
