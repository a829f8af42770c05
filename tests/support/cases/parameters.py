"""What a Parameter carries besides its values."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from .common import Net, X, check_default, ptr


def case_parametrized():
    """A parametrize-based weight_norm layer copies and is independent."""
    return parametrizations.weight_norm(nn.Linear(4, 2))


def case_parametrized_then_removed():
    """Removing the parametrization from the copy leaves the source usable."""
    return parametrizations.weight_norm(nn.Linear(4, 2))


def check_parametrized_then_removed(src, dup):
    parametrize.remove_parametrizations(dup, "weight")
    assert hasattr(src, "weight"), "removal on the copy deleted the SOURCE's weight attribute"


def case_parameter_attributes():
    """Python attributes set on a Parameter survive."""
    net = Net()
    net.a.weight.lr_scale = 0.5
    return net


def check_parameter_attributes(src, dup):
    assert getattr(dup.a.weight, "lr_scale", None) == 0.5, "Parameter attribute dropped"


def case_parameter_grads():
    """Parameter gradients can be carried over, into new memory."""
    net = Net()
    net(X).sum().backward()
    return net


def check_parameter_grads(src, dup):
    old, new = src.a.weight.grad, dup.a.weight.grad
    assert new is not None, "Parameter.grad dropped"
    assert torch.equal(old, new) and ptr(old) != ptr(new)


def case_parameter_grad_hook():
    """A gradient hook on a Parameter still applies in the copy."""
    net = Net()
    net.a.weight.register_hook(torch.zeros_like)
    return net


def check_parameter_grad_hook(src, dup):
    dup(X).sum().backward()
    assert not dup.a.weight.grad.any(), "gradient hook dropped"


def case_tied_by_identity():
    """One Parameter used in two places stays one Parameter."""
    net = Net()
    net.b.weight = net.a.weight
    return net


def check_tied_by_identity(src, dup):
    assert dup.a.weight is dup.b.weight, "tie broken"
    check_default(src, dup)


def case_tied_by_storage():
    """Two Parameters viewing one storage still view one (new) storage."""
    net = Net()
    net.b.weight = nn.Parameter(net.a.weight.detach().t())
    return net


def check_tied_by_storage(src, dup):
    assert ptr(dup.a.weight) == ptr(dup.b.weight) != ptr(src.a.weight), "weights came untied"


def case_lstm():
    """The LSTM's internal weight list refers to the copy's parameters."""
    return nn.LSTM(4, 2)


def check_lstm(src, dup):
    assert dup._flat_weights[0] is dup.weight_ih_l0
    check_default(src, dup, lambda m: m(X)[0])


class ScaledParameter(nn.Parameter):
    def __new__(cls, data, requires_grad=False, scale=1.0):
        self = torch.Tensor._make_subclass(cls, data, requires_grad)
        self.scale = scale
        return self


def case_parameter_subclass_state():
    """A Parameter subclass keeps its quantisation-style metadata."""
    holder = nn.Module()
    holder.codes = ScaledParameter(torch.tensor([3, -2], dtype=torch.int8), scale=0.125)
    return holder


def check_parameter_subclass_state(src, dup):
    assert dup.codes.scale == 0.125, f"scale reset from 0.125 to {dup.codes.scale}"


def case_shared_memory():
    """The copy never aliases the source's shared memory."""
    return Net().share_memory()


def check_shared_memory(src, dup):
    check_default(src, dup)
    assert not dup.a.weight.is_shared(), "the copy is in shared memory"


def case_inference_mode():
    """Copied inside torch.inference_mode(), the copy can be trained later."""
    return Net()


def check_inference_mode(src, dup):
    dup(X).sum().backward()
    torch.optim.SGD(dup.parameters(), lr=0.1).step()
