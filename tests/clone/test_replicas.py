"""`clones` and `shared_clone`."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fastclone
from tests.support import jit
from tests.support.cases import Net, X
from tests.support.cases.common import nudge
from tests.support.clones import storage


def tangled():
    net = Net()
    net.b.weight = nn.Parameter(net.a.weight.detach().t())
    net.log = log = []
    net.register_forward_hook(lambda module, args, out: log.append(1) or out + net.a.bias)
    return net


def pruned():
    return prune.l1_unstructured(nn.Linear(4, 4), "weight", 2)


MODELS = {
    "plain": Net,
    "tangled": tangled,
    "pruned": pruned,
    "parametrized": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "scripted": lambda: jit.script(Net()),
    "fx": lambda: torch.fx.symbolic_trace(Net()),
    "gru": lambda: nn.GRU(4, 4),
}
each_model = pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)


@each_model
def test_clones_are_independent_of_the_source_and_each_other(build):
    source = build()
    stack = fastclone.clones(source, 3)
    assert type(stack) is nn.ModuleList and len(stack) == 3
    for one, other in itertools.combinations([source, *stack], 2):
        assert fastclone.audit(one, other).findings == []
    nudge(stack[1])
    assert [torch.equal(layer(X)[0], source(X)[0]) for layer in stack] == [True, False, True]


def test_clones_take_one_native_call_and_the_options(native_calls):
    source = nn.TransformerEncoderLayer(4, 2, 8)
    with native_calls(1):
        stack = fastclone.clones(source, 5, share="norm1", drop="*.bias_k", requires_grad=True)
    assert all(layer.norm1 is source.norm1 for layer in stack)
    assert len({storage(layer.linear1.weight) for layer in stack}) == 5
    assert fastclone.clones(source, 2, dtype=torch.float16)[1].norm2.bias.dtype == torch.float16
    assert len(fastclone.clones(source, 0)) == 0


@pytest.mark.parametrize(
    ("call", "error", "name"),
    [
        (lambda: fastclone.clones(Net(), -1), ValueError, "^n "),
        (lambda: fastclone.clones(Net(), 2.0), TypeError, "^n "),
        (lambda: fastclone.clones([Net()], 2), TypeError, "module"),
        (lambda: fastclone.clones(Net(), 0, drop="c"), ValueError, "drop"),
        (lambda: fastclone.clones(Net(), 1, dtyp=None), TypeError, "dtyp"),
        (lambda: fastclone.shared_clone(X), TypeError, "module"),
        (lambda: fastclone.shared_clone(Net(), buffers=1), TypeError, "buffers"),
        (lambda: fastclone.shared_clone(nn.LazyLinear(1), grads=False), ValueError, "lazy"),
    ],
)
def test_bad_arguments(call, error, name):
    with pytest.raises(error, match=name):
        call()


@each_model
@pytest.mark.parametrize("grads", [True, False])
def test_a_replica_follows_the_sources_weights(build, grads):
    source = build()
    replica = fastclone.shared_clone(source, grads=grads)
    nudge(source)
    assert torch.equal(replica(X)[0], source(X)[0])
    assert set(map(id, replica.modules())).isdisjoint(map(id, source.modules()))
    replica(X)[0].sum().backward()
    for old, new in zip(source.parameters(), replica.parameters(), strict=True):
        assert (new is old) == (old.grad is not None) == grads and new.grad is not None
    assert fastclone.audit(source, replica, share=source.parameters()).findings == []


@pytest.mark.parametrize("buffers", [True, False])
@pytest.mark.parametrize("wrap", [jit.script, lambda module: module])
def test_buffers(buffers, wrap):
    source = wrap(nn.Sequential(nn.BatchNorm1d(4)))
    fastclone.shared_clone(source, buffers=buffers)(X)
    assert source.state_dict()["0.num_batches_tracked"] == buffers


def test_unrolled_steps_give_the_rolled_gradients():
    class Step(nn.RNNCell):
        def forward(self, x, hidden):
            self.output = super().forward(x, hidden)
            return self.output

    def gradients(steps):
        cell.zero_grad()
        hidden = None
        for step, x in zip(steps, X, strict=True):
            hidden = step(x, hidden)
        hidden.sum().backward()
        return [p.grad for p in cell.parameters()]

    cell = Step(4, 3)
    rolled = gradients([cell] * 3)
    steps = [fastclone.shared_clone(cell) for _ in X]
    assert all(map(torch.equal, rolled, gradients(steps)))
    assert not torch.equal(steps[0].output, steps[1].output)


def test_a_module_that_manages_its_own_steps_is_reused():
    source = nn.Sequential(nn.Linear(4, 4), nn.LSTM(4, 4))
    replica = fastclone.shared_clone(source, grads=False, share=nn.RNNBase)
    assert replica[1] is source[1] and replica[0].weight is not source[0].weight


def test_a_stored_view_of_a_weight_follows_it_too():
    net = Net()
    net.transposed = net.a.weight.detach().t()
    replica = fastclone.shared_clone(net)
    nudge(net)
    assert torch.equal(replica.transposed, net.a.weight.t())
