"""What a callback is held to: the weights of a run without it, averaged in plain torch."""

import torch
from torch.testing import assert_close

DECAY = 0.75


def weights(model):
    """Its whole state, gathered if it is sharded, and under the names that it has uncompiled."""
    return {
        key.replace("_orig_mod.", ""): getattr(value, "full_tensor", value.detach)().clone()
        for key, value in model.state_dict().items()
    }


def average(history, every=1, decay=DECAY, buffers=False):
    """Of the weights after each step."""
    result = {}
    for count, state in list(enumerate(history))[::every]:
        kept = decay(count) if callable(decay) else decay
        for name, value in state.items():
            value = value.float() if value.is_floating_point() else value
            is_averaged = count and value.is_floating_point() and (buffers or "running" not in name)
            result[name] = kept * result[name] + (1 - kept) * value if is_averaged else value
    return result


def warm_up(count):
    return min(0.9, (1 + count) / (3 + count))


def _states(*sides):
    return [weights(side) if isinstance(side, torch.nn.Module) else dict(side) for side in sides]


def assert_near(actual, expected):
    """`expected` is rounded to the types of `actual`."""
    actual, expected = _states(actual, expected)
    assert_close(actual, {name: value.to(actual[name].dtype) for name, value in expected.items()})


def assert_same(actual, expected):
    assert_close(*_states(actual, expected), rtol=0, atol=0, equal_nan=True)


def mark_as_zero3(model):
    """As DeepSpeed marks the parameters that it has partitioned."""
    for number, parameter in enumerate(model.parameters()):
        parameter.ds_id = number
