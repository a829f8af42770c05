"""The promise as a whole: the hard cases, parity with deepcopy, and what a call leaves behind."""

import copy
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fastclone
from tests.support import cases, jit
from tests.support.cases import Net, X
from tests.support.clones import checked_clone, holding, no_collector
from tests.support.oracle import differences

OPTIONS = {"parameter_grads": {"grads": True}, "python_generator": {"drop": "b.pending"}}
LOCAL_CASES = [name for name in cases.CASES if not name.startswith("fsdp")]


@pytest.mark.parametrize("name", LOCAL_CASES)
def test_hard_case(name):
    with cases.built(name) as source:
        made = cases.copy_of(name, source, lambda x: checked_clone(x, **OPTIONS.get(name, {})))
        cases.check(name, source, made)


def cyclic():
    net = Net()
    net.a.parent = [net]
    net.table = {"both": (net.a, net.b), net.b: {1, 2}}
    return net


def hooked():
    net = Net()
    net.handle = net.register_forward_hook(lambda module, args, out: out)
    net.method = net.a.forward
    return net


def with_gradient():
    tensor = torch.ones(3, requires_grad=True)
    tensor.sum().backward()
    tensor.note = ["kept"]
    return tensor


def flat_buffers():
    flat = torch.arange(12.0)
    return holding(flat=nn.Buffer(flat), head=flat[:4], bits=flat.view(torch.int32))


class Hooked(Net):
    def __deepcopy__(self, memo):
        new = memo[id(self)] = object.__new__(type(self))
        vars(new).update(copy.deepcopy(vars(self), memo))
        return new


ORDINARY = {
    "mlp": Net,
    "conv": lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)).to(
        memory_format=torch.channels_last
    ),
    "transformer": lambda: nn.Transformer(8, 2, 1, 1, 8, batch_first=True),
    "lstm": lambda: nn.LSTM(3, 2, 2, bidirectional=True),
    "frozen": lambda: Net().half().requires_grad_(False),
    "state dict": lambda: nn.BatchNorm1d(2).state_dict(),
    "cyclic": cyclic,
    "hooked": hooked,
    "own hook": Hooked,
    "gradient": with_gradient,
    "flat": flat_buffers,
    "expanded": lambda: torch.arange(3).expand(2, 3),
    "empty": lambda: [torch.empty(0, 3), nn.Parameter(torch.empty(0)), torch.tensor(1)],
    "meta": lambda: Net().to("meta"),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "plain": lambda: {"a": [1, (2.0, "x")], "b": {frozenset({1})}, "c": bytearray(b"x")},
}


@pytest.mark.parametrize("build", ORDINARY.values(), ids=ORDINARY)
def test_equals_deepcopy_and_leaves_the_source(build):
    source = build()
    before = copy.deepcopy(source)
    assert differences(source, before, checked_clone(source)) == []
    fastclone.clone(source, dtype=torch.float64, requires_grad=False, grads=True)
    assert differences(source, before, copy.deepcopy(source)) == []


@pytest.mark.slow
def test_equals_deepcopy_on_every_module_that_torch_tests():
    # Importing torch's test library forbids setting its backends' flags outside a `with` block.
    with torch.backends.__allow_nonbracketed_mutation():
        module_db = pytest.importorskip("torch.testing._internal.common_modules").module_db
    assert len(module_db) > 50
    for info in module_db:
        *_, sample = info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=False, training=True
        )
        source = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        assert differences(source, copy.deepcopy(source), checked_clone(source)) == [], info.name


def pruned():
    net = Net()
    prune.l1_unstructured(net.a, "weight", 2)
    return net


def with_closure():
    net = Net()
    layer = net.a
    net.run = lambda x: layer(x)
    return net


def tied():
    net = Net()
    net.b.weight = nn.Parameter(net.a.weight.detach().t())
    return net


FREED = {
    "plain": Net,
    "own hook": Hooked,
    "pruned": pruned,
    "closure": with_closure,
    "tied": tied,
    "lstm": lambda: nn.LSTM(2, 2),
    "parametrized": lambda: parametrizations.weight_norm(nn.Linear(2, 2)),
    "scripted": lambda: jit.script(Net()),
}


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float64}], ids=["same", "cast"])
@pytest.mark.parametrize("build", FREED.values(), ids=FREED)
def test_a_dropped_copy_is_freed_without_a_collection(build, options):
    source = build()
    with no_collector():
        made = fastclone.clone(source, **options)
        alive = [weakref.ref(parameter.untyped_storage()) for parameter in made.parameters()]
        assert all(ref() is not None for ref in alive)
        del made
        assert all(ref() is None for ref in alive)


@pytest.mark.parametrize("build", [Net, Hooked, with_closure])
def test_the_copy_does_not_keep_its_source(build):
    source = build()
    with no_collector():
        made, alive = fastclone.clone(source), weakref.ref(source.a.weight)
        del source
        assert alive() is None and made(X).shape == X.shape


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
    ],
)
@pytest.mark.parametrize("build", [Net, Hooked, tied, pruned, FREED["scripted"]])
def test_the_callers_mode_does_not_reach_the_copy(build, mode):
    source = build()
    with mode():
        made = fastclone.clone(source)
    made(X).sum().backward()
    assert torch.equal(made(X), source(X))
    assert all(p.grad is not None and not p.is_inference() for p in made.parameters())


def test_a_model_made_under_inference_mode_gives_a_trainable_copy():
    with torch.inference_mode():
        source = tied()
    made = checked_clone(source)
    made(X).sum().backward()
    torch.optim.SGD(made.parameters(), 0.1).step()
    assert not torch.equal(made.a.weight, source.a.weight)


def test_a_pending_backward_pass_survives_and_no_constructor_runs(monkeypatch):
    source = tied()
    loss = source(X).sum()
    monkeypatch.setattr(nn.Module, "__init__", None)
    made = checked_clone(source)
    loss.backward()
    assert source.a.weight.grad is not None and made.a.weight.grad is None


@pytest.mark.parametrize("build", [Net, tied, pruned, with_closure, FREED["lstm"]])
def test_one_native_call(build, native_calls):
    source = build()
    with native_calls(1):
        fastclone.clone(source, dtype=torch.bfloat16)


@pytest.mark.slow
def test_no_library_is_imported():
    code = (
        "import sys, torch, fastclone; m = torch.nn.Linear(2, 2);"
        "fastclone.audit(m, fastclone.clone(m, drop='bias')); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"transformers", "peft", "accelerate", "lightning", "torchao", "torch._dynamo"}
    assert "fastclone" in loaded and heavy.isdisjoint(loaded)
