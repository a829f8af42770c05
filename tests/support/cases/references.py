"""Autograd history and callables that lead back to the source."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from .common import Net, X, check_default


def case_weight_norm():
    """Copies; the derived weight is recomputed from the copy's own g and v."""
    return nn.utils.weight_norm(nn.Linear(4, 2))


def case_pruned():
    """Copies; the mask is kept and applied to the copy's own weight_orig."""
    net = Net()
    prune.random_unstructured(net.b, "weight", amount=3)
    return net


def case_cached_activation():
    """Copies; the remembered activation keeps its value and has no path to the source."""
    net = Net()
    net.last_hidden = net.a(X)
    return net


def check_cached_activation(src, dup):
    assert torch.equal(src.last_hidden, dup.last_hidden)
    if dup.last_hidden.requires_grad:
        dup.last_hidden.sum().backward()
    assert src.a.weight.grad is None, "cached tensor still attached to the source's graph"
    check_default(src, dup)


def case_lambda_over_self():
    """The stored lambda reads the copy's parameters."""
    net = Net()
    net.penalty = lambda: net.a.weight.sum()
    return net


def check_lambda_over_self(src, dup):
    check_default(src, dup, lambda m: m.penalty())


def case_wrapped_forward():
    """The instance-level forward wrapper runs the copy's layers."""
    net = Net()
    inner = net.forward

    @functools.wraps(inner)
    def doubled(x):
        return 2 * inner(x)

    net.forward = doubled
    return net


def case_partial_with_module():
    """A partial holding the module directly is rebound to the copy."""
    net = Net()
    net.forward = functools.partial(Net.forward, net)
    return net


def case_compiled_forward():
    """A forward replaced by its compiled version runs the copy's weights."""
    net = Net()
    net.forward = torch.compile(net.forward, backend="eager")
    return net


def case_compiled_wrapper():
    """A torch.compile wrapper copies to an independent compiled wrapper."""
    return torch.compile(Net(), backend="eager")


def case_compiled_in_place():
    """After Module.compile() the copy is independent and is compiled too."""
    net = Net()
    net.compile(backend="eager")
    return net


def check_compiled_in_place(src, dup):
    check_default(src, dup)
    assert dup._compiled_call_impl is not None, "values right, but the copy is no longer compiled"


def case_accelerate_hook():
    """A module with an accelerate device hook runs its own weights."""
    pytest.importorskip("accelerate")
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    return add_hook_to_module(Net(), AlignDevicesHook(execution_device="cpu"))
