"""Modes and transforms that watch operators see what they would see under `copy.deepcopy`."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeCopyMode, FakeTensorMode
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import jit
from tests.support.parity import same_copy, same_result


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("mode", [Functions, Operators])
@pytest.mark.parametrize("default_device", [False, True])
def test_a_mode_sees_the_same_calls(mode, default_device):
    source = nn.BatchNorm1d(2)

    def scenario(deepcopy):
        with torch.device("cpu") if default_device else nullcontext(), mode() as watcher:
            deepcopy(source)
        return watcher.seen

    assert same_result(scenario)
    same_copy(source, mode)


def described(deepcopy, source):
    try:
        result = deepcopy(source)
    except Exception as error:
        return type(error)
    return type(result), result.shape, result.requires_grad, isinstance(result, nn.Parameter)


SOURCES = [torch.ones(2, 3), nn.Parameter(torch.ones(2, 3))]
either_class = pytest.mark.parametrize("source", SOURCES, ids=["tensor", "param"])


@either_class
@pytest.mark.parametrize("allow_real", [False, True])
def test_a_real_source_in_fake_mode(source, allow_real):
    def scenario(deepcopy):
        with FakeTensorMode(allow_non_fake_inputs=allow_real):
            return described(deepcopy, source)

    same_result(scenario)


@either_class
def test_fake_copy_mode(source):
    def scenario(deepcopy):
        with FakeCopyMode(FakeTensorMode()):
            return described(deepcopy, source)

    assert same_result(scenario)[0].__name__ == "FakeTensor"


@either_class
@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_fake_source(source):
    fake = FakeTensorMode().from_tensor(source)
    same_result(lambda copier: (described(copier, fake), copier(fake).fake_mode is fake.fake_mode))


@either_class
@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad, torch.func.functionalize])
def test_inside_a_transform(transform, source):
    def scenario(deepcopy):
        seen = []

        def function(x):
            seen.extend([described(deepcopy, x), described(deepcopy, source)])
            return x.sum()

        transform(function)(torch.ones(2))
        return seen

    same_result(scenario)


@pytest.mark.filterwarnings("ignore")
def test_a_dual_tensor():
    def scenario(deepcopy):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
            return forward_ad.unpack_dual(deepcopy(dual)).tangent is None

    same_result(scenario)


@pytest.mark.filterwarnings("ignore")
def test_the_tracer_records_the_same_graph():
    layer = nn.Linear(2, 2).requires_grad_(False)

    def scenario(deepcopy):
        traced = jit.trace(lambda x: deepcopy(layer)(x), torch.ones(2), check_trace=False)
        return [node.kind() for node in traced.graph.nodes()]

    assert "aten::linear" in same_result(scenario)
