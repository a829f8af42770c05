"""Kinds of model that every in-place call must serve. Each call gives one with new values."""

import pytest
import torch
from torch import nn

from tests.support import cases, jit
from tests.support.updates import Counted, Holder, param, tied


def normed():
    """With no forward pass, which is slow where the tests' processes compete for cores."""
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2))
    for tensor in model[1].state_dict().values():
        tensor.copy_(1 + torch.rand(tensor.shape) * (1 if tensor.is_floating_point() else 99))
    return model


def slices(count=3, dtype=torch.float32):
    flat = torch.randn(2 * count, dtype=dtype)
    return Holder(
        flat=flat, **{f"w{n}": nn.Parameter(part) for n, part in enumerate(flat.split(2))}
    )


def columns(count=3):
    return Holder(**{f"w{n}": nn.Parameter(c) for n, c in enumerate(torch.randn(4, count).t())})


def transposed_tie():
    weight = param(3, 4)
    return Holder(encoder=weight, decoder=nn.Parameter(weight.data.t()))


def odd_buffers():
    return Holder(
        w=param(3),
        mask=torch.full((3, 3), -torch.inf).triu(1),
        positions=torch.arange(4).expand(2, 4),
        flags=torch.arange(5) % 2 > 0,
        flag=torch.rand(()) > 0.5,
        empty=torch.zeros(0, 3),
        scalar=torch.randn(()),
    )


def renamed():
    def rename(module, state, prefix, metadata):
        state[f"{prefix}gamma"] = state.pop(f"{prefix}weight")

    layer = nn.Linear(2, 2)
    layer.register_state_dict_post_hook(rename)
    return layer


def some_layout():
    layer = nn.Conv2d(2, 3, 2)
    return layer.to(memory_format=torch.channels_last) if torch.rand(()) > 0.5 else layer


KINDS = {
    "normed": normed,
    "tied": tied,
    "bfloat16": lambda: normed().bfloat16(),
    "tied_float16": lambda: tied().half(),
    "float64": lambda: normed().double(),
    "complex": lambda: nn.Linear(2, 3, dtype=torch.complex64),
    "channels_last": lambda: nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last),
    "some_layout": some_layout,
    "slices": slices,
    "bfloat16_slices": lambda: slices(dtype=torch.bfloat16),
    "columns": columns,
    "transposed_tie": transposed_tie,
    "odd_buffers": odd_buffers,
    "sparse": lambda: Holder(w=param(2), links=torch.randn(3, 3).relu().to_sparse()),
    "extra_state": lambda: Counted(float(torch.rand(()))),
    "renamed": renamed,
    "lstm": lambda: nn.LSTM(2, 3),
    "scripted": lambda: jit.script(normed()),
    "stateless": nn.ReLU,
    "transformers": cases.tiny_lm,
}
each_kind = pytest.mark.parametrize(
    "make",
    [
        pytest.param(make, id=name, marks=[pytest.mark.slow] * (name == "transformers"))
        for name, make in KINDS.items()
    ],
)


def state(side):
    """A dense copy of what a module saves, or of a state dict."""
    saved = side.state_dict() if isinstance(side, nn.Module) else side
    return {
        key: value.detach().to_dense().clone() if torch.is_tensor(value) else list(value)
        for key, value in saved.items()
    }


def mean(states, weights):
    """Worked out in float64, and rounded once."""
    result = dict(states[0])
    for key, first in result.items():
        if torch.is_tensor(first) and (first.is_floating_point() or first.is_complex()):
            wide = torch.promote_types(first.dtype, torch.float64)
            stack = torch.stack([state[key].to(wide) for state in states])
            total = sum(w * t for w, t in zip(weights, stack, strict=True)) / sum(weights)
            result[key] = first.where((stack == first).all(0), total.to(first.dtype))
    return result
