"""Models that each have a fast path of their own."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

X = torch.linspace(-1, 1, 64).view(2, 32)


def layers(count=3):
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(count)))


def on_meta():
    model = layers().to("meta")
    model[2].weight = model[0].weight
    model.register_buffer("table", torch.empty(3, 4, device="meta").t())
    return model


def torchao_int8(count=3):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model := layers(count), quantization.Int8WeightOnlyConfig())
    return model


def per_channel():
    config = {nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
    return torch.ao.quantization.quantize_dynamic(layers(), config)


UNUSUAL = {
    "meta": on_meta,
    "parametrized": lambda: nn.Sequential(*map(parametrizations.weight_norm, layers())),
    "quantized": lambda: torch.ao.quantization.quantize_dynamic(layers()),
    "per_channel": per_channel,
    "half": lambda: torch.ao.quantization.quantize_dynamic(layers(), dtype=torch.float16),
    "scripted": lambda: torch.jit.script(layers()),
    "torchao": torchao_int8,
}
