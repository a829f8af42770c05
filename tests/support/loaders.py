"""Layers with savers and loaders of their own, in the shapes that libraries give them."""

import torch
from torch import nn


class Layer(nn.Linear):
    """It computes with whatever a dress has given it."""

    def __init__(self):
        super().__init__(3, 3)

    def forward(self, x):
        weight = getattr(self, "folded", self.weight)
        return nn.functional.linear(x, weight, self.bias) * getattr(self, "gain", 1)


def fold(layer, *_):
    layer.folded = 2 * layer.weight.detach()
    return layer


def with_post_hook(layer):
    layer.register_load_state_dict_post_hook(lambda module, _: fold(module) and None)
    return fold(layer)


class Folding(Layer):
    def __init__(self):
        super().__init__()
        fold(self)

    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.folded.copy_(2 * self.weight.detach())


class Gaining(Layer):
    def __init__(self):
        super().__init__()
        self.gain = 1 + torch.rand(3)

    def state_dict(self, *, destination=None, prefix="", keep_vars=False):
        state = super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        state[f"{prefix}gain"] = self.gain
        return state

    def _load_from_state_dict(self, state, prefix, *rest):
        self.gain = state.pop(f"{prefix}gain")
        super()._load_from_state_dict(state, prefix, *rest)


def _hooked(layer, save, load):
    layer.register_state_dict_post_hook(
        lambda module, state, prefix, _: save(module, state, prefix)
    )
    layer.register_load_state_dict_pre_hook(lambda m, state, prefix, *_: load(m, state, prefix))
    return layer


def with_added_key(layer):
    def save(module, state, prefix):
        state[f"{prefix}scale"] = module.gain

    def load(module, state, prefix):
        module.gain = state.pop(f"{prefix}scale")

    layer.gain = 1 + torch.rand(3)
    return _hooked(layer, save, load)


def with_omitted_key(layer):
    """Its buffer is the same in every instance, so it is not saved."""

    def save(module, state, prefix):
        del state[f"{prefix}constant"]

    def load(module, state, prefix):
        state[f"{prefix}constant"] = module.constant

    layer.register_buffer("constant", torch.ones(2))
    return _hooked(layer, save, load)


def with_fused_keys(layer):
    def save(module, state, prefix):
        parts = state.pop(f"{prefix}weight"), state.pop(f"{prefix}bias")[None]
        state[f"{prefix}both"] = torch.cat(parts)

    def load(module, state, prefix):
        both = state.pop(f"{prefix}both")
        state[f"{prefix}weight"], state[f"{prefix}bias"] = both[:-1], both[-1]

    return _hooked(layer, save, load)


def with_other_units(layer):
    def save(module, state, prefix):
        state[f"{prefix}weight"] = 4 * state[f"{prefix}weight"].t()

    def load(module, state, prefix):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].t() / 4

    return _hooked(layer, save, load)


DRESSES = {
    "post hook": lambda: with_post_hook(Layer()),
    "loader": Folding,
    "own state_dict": Gaining,
    "added": lambda: with_added_key(Layer()),
    "omitted": lambda: with_omitted_key(Layer()),
    "fused": lambda: with_fused_keys(Layer()),
    "fused and folded": lambda: with_post_hook(with_fused_keys(Layer())),
    "other units": lambda: with_other_units(Folding()),
}
