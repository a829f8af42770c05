"""The run beneath both callbacks, with the model on a device. The frameworks need a real one."""

import pytest
import torch
from torch import nn

from fastclone._callbacks.run import Run
from tests.callbacks.by_hand import DECAY, assert_near, assert_same, average, weights

pytestmark = pytest.mark.gpu


def on_cpu(model):
    return {name: value.cpu() for name, value in weights(model).items()}


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}])
def test_a_run_goes_on_though_its_model_moves_between_devices(options):
    model, run, history = nn.Linear(3, 3), Run(DECAY, options), []
    for device in ("cuda", "cpu", "cuda"):
        run.attach(model)
        if history:
            assert_same(on_cpu(model), history[-1])
        model.to(device)
        run.start(len(history), None)
        assert run.ema.module.weight.device.type == options.get("device", device)
        for _ in range(2):
            model.load_state_dict({name: torch.randn(p.shape) for name, p in on_cpu(model).items()})
            history.append(on_cpu(model))
            run.advance(len(history), None)
        with run.lent(model):
            assert_near(on_cpu(model), average(history))
        assert_same(on_cpu(model), history[-1])
        run.finish()
        # As Lightning does after each fit.
        assert_near(model.cpu(), average(history))
