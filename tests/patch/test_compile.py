"""Copies made in and around compiled code."""

import copy

import pytest
import torch

import fastclone
from tests.support.cases import Net, X
from tests.support.parity import Plain, assert_same

pytestmark = pytest.mark.filterwarnings("ignore")

SOURCES = {
    "data": lambda: {"scale": [2.0]},
    "object": lambda: Plain(scale=[2.0]),
    "tensor": lambda: torch.ones(4),
    "module": Net,
}


def run_compiled(deepcopy, source, **options):
    """The result and how many operators were compiled, or the type of the error."""
    sizes = []

    def backend(graph, inputs):
        sizes.extend(node for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    def function(x):
        y = x.sin()
        return deepcopy(source), y.cos()

    torch.compiler.reset()
    try:
        return torch.compile(function, backend=backend, **options)(X), len(sizes)
    except torch._dynamo.exc.TorchDynamoException as error:
        return type(error), None


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_patched_copy_compiles_as_the_standard_one(kind, fullgraph):
    source = SOURCES[kind]()
    expected, _ = run_compiled(copy.deepcopy, source, fullgraph=fullgraph)
    with fastclone.patch():
        actual, _ = run_compiled(copy.deepcopy, source, fullgraph=fullgraph)
    assert_same(source, expected, actual)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("kind", SOURCES)
def test_fastclone_deepcopy_in_compiled_code(kind, fullgraph):
    source = SOURCES[kind]()
    expected, _ = run_compiled(copy.deepcopy, source, fullgraph=fullgraph)
    assert_same(source, expected, run_compiled(fastclone.deepcopy, source, fullgraph=fullgraph)[0])


def test_the_copier_itself_is_never_compiled():
    with fastclone.patch():
        _, operators = run_compiled(copy.deepcopy, Net())
    assert operators == 2


def test_a_model_trains_compiled_while_patched():
    net = Net()
    fastclone.patch()
    torch.compiler.reset()
    twin = copy.deepcopy(net)
    torch.compile(twin, backend="aot_eager", fullgraph=True)(X).sum().backward()
    net(X).sum().backward()
    torch.testing.assert_close(twin.a.weight.grad, net.a.weight.grad)


def test_switching_the_patch_under_a_compiled_function():
    settings = {"scale": [2.0]}
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x * copy.deepcopy(settings)["scale"][0], backend="eager")
    for switch in (fastclone.unpatch, fastclone.patch, fastclone.unpatch):
        switch()
        assert torch.equal(compiled(X), 2 * X)


@pytest.mark.slow
def test_an_exported_program_is_copied_while_patched():
    net = Net()
    fastclone.patch()
    program = copy.deepcopy(torch.export.export(net, (X,)))
    assert torch.equal(program.module()(X), net(X))
