"""An `EMA` whose model changes: layers are frozen, renamed or pointed at other memory."""

import pytest
import torch
from torch import nn

from fastclone import EMA, frozen


def test_skip_frozen_keeps_an_average_that_a_layer_has_once_had():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False))
    ema = EMA(model, decay=0.5, skip=frozen)
    for value in (4, 8):
        for layer in model:
            nn.init.constant_(layer.bias, value)
        ema.update(model)
        model.requires_grad_(False)
    with ema.applied(model):
        assert [layer.bias.item() for layer in model] == [6, 8]


def _rename_the_last_layer(model, ema):
    model.head = model[1]
    delattr(model, "1")


def _point_at_the_average(model, ema):
    for ours, theirs in zip(model.parameters(), ema.parameters(), strict=True):
        ours.data = theirs.data


@pytest.mark.parametrize("skip", [None, "0.bias"])
@pytest.mark.parametrize("change", [_rename_the_last_layer, _point_at_the_average])
def test_applied_undoes_a_change_that_keeps_every_tensor(change, skip):
    model, other = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    ema = EMA(other, decay=0.5, skip=skip)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with ema.applied(model):
        change(model, ema)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(ema.module.state_dict(), other.state_dict(), rtol=0, atol=0)
