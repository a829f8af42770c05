"""The judge notices each kind of wrong copy, or the other tests would prove nothing."""

import copy

import pytest
import torch
from torch import nn

from tests.support import oracle
from tests.support.cases import Net
from tests.support.parity import Plain


def source_model():
    net = Net()
    net.b.bias = net.a.bias
    net.register_buffer("table", torch.arange(8.0))
    net.register_buffer("window", net.table[2:4])
    net.groups = {Plain(size=1)}
    return net


FAULTS = {
    "value": lambda s, c: c.a.weight.data[0].add_(1),
    "shared tensor": lambda s, c: setattr(c.a, "weight", s.a.weight),
    "shared memory": lambda s, c: setattr(c.a.weight, "data", s.a.weight.data),
    "shared container": lambda s, c: setattr(c, "_forward_hooks", s._forward_hooks),
    "merged containers": lambda s, c: setattr(c, "_forward_hooks", c.a._forward_hooks),
    "broken tie": lambda s, c: setattr(c.b, "bias", nn.Parameter(c.a.bias.detach().clone())),
    "broken view": lambda s, c: setattr(c, "window", c.table.clone()[2:4].detach()),
    "strides": lambda s, c: setattr(c.a.weight, "data", c.a.weight.data.t().contiguous().t()),
    "requires_grad": lambda s, c: c.a.weight.requires_grad_(False),
    "gradient": lambda s, c: setattr(c.a.weight, "grad", torch.zeros(4, 4)),
    "missing attribute": lambda s, c: delattr(c.a, "in_features"),
    "order": lambda s, c: c._modules.update(a=c._modules.pop("a")),
    "class": lambda s, c: setattr(c.a, "__class__", nn.Identity),
    "set member": lambda s, c: setattr(next(iter(c.groups)), "size", 2),
}


def test_two_standard_copies_are_alike():
    source = source_model()
    assert oracle.differences(source, copy.deepcopy(source), copy.deepcopy(source)) == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_reported(fault):
    source = source_model()
    expected, actual = copy.deepcopy(source), copy.deepcopy(source)
    FAULTS[fault](source, actual)
    assert oracle.differences(source, expected, actual)
