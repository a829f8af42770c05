"""Kinds of module with a way of copying of their own."""

import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from .. import jit
from .common import Net, X, check_lm, check_same_output, expect, tiny_lm


def case_torchscript():
    """The copy's parameters are leaves; its backward pass leaves the source alone."""
    return jit.script(Net())


def check_torchscript(src, dup):
    dup(X).sum().backward()
    expect(
        (dup.a.weight.is_leaf, "copied parameters are not leaves"),
        (src.a.weight.grad is None, "copy's gradients land in the source"),
    )


def case_fx_graph_module():
    """A GraphModule keeps its extra attributes and forward hooks."""
    traced = torch.fx.symbolic_trace(Net())
    traced.stage = "calibrated"
    traced.register_forward_hook(lambda _m, _i, out: out + 1)
    return traced


def check_fx_graph_module(src, dup):
    expect(
        (hasattr(dup, "stage"), "attribute dropped"),
        (torch.equal(src(X), dup(X)), "forward hook dropped, so outputs differ"),
    )


def case_lazy_linear():
    """The copy initialises on its own first call; the source stays lazy."""
    return nn.LazyLinear(2)


def check_lazy_linear(src, dup):
    dup(X)
    assert src.has_uninitialized_params()


def case_lazy_batchnorm():
    """Uninitialised buffers copy just as uninitialised parameters do."""
    return nn.LazyBatchNorm1d()


check_lazy_batchnorm = check_lazy_linear


def case_meta_device():
    """A model on the meta device copies and stays there."""
    with torch.device("meta"):
        return Net()


def check_meta_device(src, dup):
    assert dup.a.weight.is_meta and dup.a.weight is not src.a.weight


def case_dynamic_quantized():
    """A dynamically quantised model gives the same output."""
    return torch.ao.quantization.quantize_dynamic(Net(), {nn.Linear})


check_dynamic_quantized = check_same_output


def case_torchao_int8():
    """torchao tensor-subclass weights copy with the same output."""
    pytest.importorskip("torchao")
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    net = Net()
    quantize_(net, Int8WeightOnlyConfig())
    return net


check_torchao_int8 = check_same_output


class Forwarding(nn.Module):
    """Passes unknown attribute names on to the wrapped module, as adapter wrappers do."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("inner"), name)

    def forward(self, x):
        return self.inner(x) + 1


def case_getattr_wrapper():
    """The copy is the wrapper, even though the inner module defines __deepcopy__."""
    return Forwarding(parametrizations.weight_norm(nn.Linear(4, 2)))


def case_peft_lora():
    """Adapter config and tied embeddings survive; the copy is independent."""
    pytest.importorskip("peft")
    from peft import LoraConfig, get_peft_model

    return get_peft_model(tiny_lm(), LoraConfig(r=3, target_modules=["v_proj"]))


def check_peft_lora(src, dup):
    assert dup.peft_config["default"].r == 3
    assert dup.get_input_embeddings().weight is dup.get_output_embeddings().weight
    check_lm(src, dup)


def case_model_optimizer_scheduler():
    """Copied together, the new optimizer updates the new model only."""
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    return types.SimpleNamespace(net=net, optimizer=optimizer, scheduler=scheduler)


def check_model_optimizer_scheduler(src, dup):
    before = src.net.a.weight.clone()
    dup.net(X).sum().backward()
    dup.optimizer.step()
    assert dup.scheduler.optimizer is dup.optimizer
    assert torch.equal(src.net.a.weight, before) and not torch.equal(dup.net.a.weight, before)
