"""The kinds that torch copies with a loss. These tests notice when torch's private parts change."""

import copy
import importlib
import io

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize, prune

import fastclone
from fastclone import _kinds  # noqa: F401
from fastclone._graph.kind import kind_of, registered
from fastclone._internals import handles
from tests.support import jit
from tests.support.cases import Net, X
from tests.support.cases.modules import Forwarding
from tests.support.clones import checked_clone, holding, independent_clone, storage

NAMED = {f"{kind.__name__}-{of}": (of, kind) for of, kind in registered if isinstance(of, str)}


def named(name):
    module, _, attribute = name.rpartition(".")
    return vars(
        pytest.importorskip(module) if "numpy" in name else importlib.import_module(module)
    )[attribute]


@pytest.mark.parametrize("name", handles._HANDLES)
def test_each_handle_exists(name):
    assert isinstance(named(name), type)


@pytest.mark.parametrize(("name", "kind"), NAMED.values(), ids=NAMED)
def test_each_kind_is_found_for_the_class_that_it_names(name, kind):
    assert isinstance(kind_of(named(name)), kind)


def in_place(net, **options):
    net.compile(**options)
    return net


def forward_only(net, **options):
    net.forward = torch.compile(net.forward, **options)
    return net


def child_only(net, **options):
    net.a = torch.compile(net.a, **options)
    return net


def closure(net, **options):
    first, second = net.a, net.b
    net.forward = torch.compile(lambda x: second(first(x)), **options)
    return net


def disabled(net, **options):
    net.a.forward = torch.compiler.disable(net.a.forward)
    return torch.compile(net, **options)


def around_builtin(net, **options):
    return torch.compile(nn.Sequential(net.a, net.b), fullgraph=True, **options)


@pytest.mark.parametrize(
    "form", [torch.compile, in_place, forward_only, child_only, closure, disabled, around_builtin]
)
def test_compiled_forms_run_compiled_with_no_recompilation(form):
    torch.compiler.reset()
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    source = form(Net(), backend=backend)
    with torch.no_grad():
        source(X)
        compiled, per_call = len(graphs), len(runs)
        made = independent_clone(source)
        runs.clear()
        independent_clone(made)
        runs.clear()
        made(X)
    assert len(graphs) == compiled > 0 and len(runs) == per_call


@pytest.mark.parametrize(
    "inner", [torch.fx.symbolic_trace, lambda n: parametrizations.weight_norm(n.a)]
)
def test_a_compiled_wrapper_keeps_its_hooks_and_stays_a_wrapper(inner):
    torch.compiler.reset()
    source = torch.compile(inner(Net()), backend="eager")
    source.register_forward_hook(lambda module, args, out: out + 1)
    made = independent_clone(source)
    assert type(made) is type(source) and made._orig_mod is not source._orig_mod


class Stateful(Net):
    def __init__(self):
        super().__init__()
        self.b.weight = self.a.weight
        self.calls = nn.Buffer(torch.zeros(()))
        self.offsets = [torch.ones(4)]
        self.sizes = [1, 2]

    @torch.jit.export
    def bump(self):
        self.calls += 1
        self.offsets[0] += 1
        self.sizes.append(3)

    def forward(self, x):
        return self.b(self.a(x)) + self.offsets[0]


def reloaded(module):
    file = io.BytesIO()
    jit.save(module, file)
    file.seek(0)
    return jit.load(file)


SCRIPTED = {
    "scripted": lambda: jit.script(Stateful()),
    "loaded": lambda: reloaded(jit.script(Stateful())),
    "traced": lambda: jit.trace(Net(), X),
    "traced and loaded": lambda: reloaded(jit.trace(Net(), X)),
    "in a container": lambda: nn.Sequential(jit.script(Net()), jit.trace(Net(), X)),
    "sequential": lambda: jit.script(nn.Sequential(Net(), nn.BatchNorm1d(4)).eval()),
}


@pytest.mark.parametrize("build", SCRIPTED.values(), ids=SCRIPTED)
def test_torchscript(build):
    source = build()
    source(X)
    made = independent_clone(source)
    made(X).sum().backward()
    assert type(made) is type(source)
    assert all(p.grad is not None for p in made.parameters())
    assert all(p.grad is None for p in source.parameters())
    cast = checked_clone(source, dtype=torch.float64, requires_grad=False)
    assert cast(X.double()).dtype == torch.float64
    assert not any(p.requires_grad for p in cast.parameters())


@pytest.mark.parametrize("name", ["scripted", "loaded"])
def test_torchscript_state_is_the_copys_own(name):
    source = SCRIPTED[name]()
    made = checked_clone(source)
    made.bump()
    made.eval()
    assert (source.calls, source.sizes, source.offsets[0][0], source.training) == (
        0,
        [1, 2],
        1,
        True,
    )
    assert (made.calls, made.sizes, made.offsets[0][0]) == (1, [1, 2, 3], 2)
    assert made.a.weight is made.b.weight
    assert torch.equal(reloaded(made)(X), made(X))


def test_torchscript_keeps_ties_to_the_outside_and_stored_methods():
    net = Net()
    scripted = jit.script(net)
    source = holding(net=net, scripted=scripted, method=scripted.forward)
    made = independent_clone(source, lambda m: m.method(X))
    assert made.net.a.weight is made.scripted.a.weight


def test_frozen_torchscript():
    source = jit.freeze(jit.script(Net().eval()))
    assert torch.equal(checked_clone(source)(X), source(X))


class Constant(Net):
    def forward(self, x):
        return super().forward(x) + torch.ones(4)


GRAPHS = {
    "fx": lambda: torch.fx.symbolic_trace(Constant()),
    "export": lambda: torch.export.export(Constant(), (X,)).module(),
    "unflattened": lambda: torch.export.unflatten(torch.export.export(Net(), (X,))),
    "nested": lambda: nn.Sequential(torch.fx.symbolic_trace(Net())),
}


@pytest.mark.parametrize("build", GRAPHS.values(), ids=GRAPHS)
def test_graph_modules(build):
    source = build()
    source.note = ["kept"]
    source.register_forward_hook(lambda module, args, out: out * 2)
    made = independent_clone(source)
    assert made.note == ["kept"] and made.note is not source.note
    assert list(made.state_dict()) == list(source.state_dict())


def test_an_exported_program():
    source = torch.export.export(Net(), (X,))
    made, expected = checked_clone(source), source.module()(X)
    assert torch.equal(made.module()(X), expected)
    made.state_dict["b.bias"].data += 1
    assert torch.equal(source.module()(X), expected)


def test_editing_the_copys_graph_leaves_the_source():
    source = torch.fx.symbolic_trace(Net())
    for node in source.graph.nodes:
        node.meta["tags"] = []
    made, expected = checked_clone(source), source(X)
    node = next(node for node in made.graph.nodes if node.target is torch.tanh)
    node.target = torch.relu
    node.meta["tags"].append("edited")
    made.recompile()
    source.recompile()
    assert made.graph.owning_module is made
    assert torch.equal(source(X), expected) and not torch.equal(made(X), expected)
    assert not any(node.meta["tags"] for node in source.graph.nodes)


IMAGE = torch.linspace(-1, 1, 32).reshape(1, 2, 4, 4)


def conv_net():
    return nn.Sequential(nn.Conv2d(2, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))


def eager(qat, convert):
    model = quantization.QuantWrapper(conv_net()).train(qat)
    default = quantization.get_default_qat_qconfig if qat else quantization.get_default_qconfig
    model.qconfig = default(torch.backends.quantized.engine)
    model = (quantization.prepare_qat if qat else quantization.prepare)(model)
    model(IMAGE)
    return quantization.convert(model.eval()) if convert else model


def ao_fx(convert):
    from torch.ao.quantization import quantize_fx

    mapping = quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)
    model = quantize_fx.prepare_fx(conv_net().eval(), mapping, (IMAGE,))
    model(IMAGE)
    return quantize_fx.convert_fx(model) if convert else model


QUANTIZED = {
    "observed": lambda: eager(False, False),
    "static": lambda: eager(False, True),
    "qat": lambda: eager(True, False),
    "qat converted": lambda: eager(True, True),
    "dynamic": lambda: quantization.quantize_dynamic(conv_net()),
    "dynamic half": lambda: quantization.quantize_dynamic(conv_net(), dtype=torch.float16),
    "fx observed": lambda: ao_fx(False),
    "fx converted": lambda: ao_fx(True),
    "scripted": lambda: jit.script(eager(False, True)),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized(name):
    source = QUANTIZED[name]()
    for module in source.modules() if name != "scripted" else ():
        module.note = "kept"
    made = checked_clone(source)
    assert torch.equal(made(IMAGE), source(IMAGE))
    expected = copy.deepcopy(source.state_dict())
    made(IMAGE * 9)
    for value in made.state_dict().values():
        for tensor in value if isinstance(value, tuple) else (value,):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.data += 1
    for key, value in source.state_dict().items():
        if isinstance(value, (tuple, torch.Tensor)):
            torch.testing.assert_close(value, expected[key], rtol=0, atol=0)
    assert name == "scripted" or all(module.note == "kept" for module in made.modules())


def test_an_observed_fx_copy_can_be_converted():
    from torch.ao.quantization.quantize_fx import convert_fx

    source = ao_fx(False)
    assert torch.equal(convert_fx(checked_clone(source))(IMAGE), convert_fx(source)(IMAGE))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.LSTMCell])
def test_dynamically_quantized_recurrent_layers(layer):
    source = quantization.quantize_dynamic(nn.Sequential(layer(4, 3)))
    x = X if layer is nn.LSTMCell else X[None]
    assert torch.equal(checked_clone(source)(x)[0], source(x)[0])


def test_packed_weights_keep_their_type():
    source = quantization.quantize_dynamic(Net())
    assert torch.equal(checked_clone(source, dtype=torch.float16)(X), source(X))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def stacked(layer, name):
    parametrizations.weight_norm(layer, name)
    return parametrize.register_parametrization(layer, name, Doubled())


DERIVED = {
    "stacked": stacked,
    "orthogonal": parametrizations.orthogonal,
    "spectral": lambda layer, name: parametrizations.spectral_norm(layer, name).eval(),
    "old weight norm": nn.utils.weight_norm,
    "old spectral": lambda layer, name: nn.utils.spectral_norm(layer, name).eval(),
    "pruned": lambda layer, name: prune.l1_unstructured(layer, name, 2),
}


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
@pytest.mark.parametrize(
    ("layer", "name"), [(nn.Linear, "weight"), (nn.LSTM, "weight_hh_l0"), (nn.GRU, "weight_ih_l0")]
)
def test_derived_weights(derive, layer, name):
    source = derive(layer(4, 4), name)
    source(X)
    made = independent_clone(source, lambda model: model(X)[0])
    made(X)[0].sum().backward()
    assert all(p.grad is not None for p in made.parameters())
    assert all(p.grad is None for p in source.parameters())


def test_parametrizations_are_cached_added_and_removed_for_each_copy_alone():
    source = stacked(nn.Linear(4, 4), "weight")
    first, second = fastclone.clones(source, 2)
    first.parametrizations.weight.original0.data += 1
    with parametrize.cached():
        assert first.weight is first.weight and second.weight is not source.weight
        assert not torch.equal(first.weight, second.weight)
    parametrize.register_parametrization(second, "bias", Doubled())
    parametrize.remove_parametrizations(first, "weight")
    assert type(first) is nn.Linear and isinstance(source.bias, nn.Parameter)
    assert torch.equal(second.weight, source.weight)


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_lazy_modules(dtype):
    source = nn.Sequential(nn.LazyConv2d(2, 1), nn.LazyBatchNorm2d(), nn.LazyLinear(3))
    made = checked_clone(source, dtype=dtype)
    assert made(IMAGE.to(dtype)).dtype == (dtype or torch.float32)
    assert type(made[0]) is nn.Conv2d and not made[0]._forward_pre_hooks
    assert all(layer.has_uninitialized_params() for layer in source)
    assert source(IMAGE).shape == (1, 2, 4, 3)


@pytest.mark.parametrize("activation", [nn.GELU, nn.PReLU])
@pytest.mark.parametrize("parametrized", [False, True])
def test_a_decoder_layer_keeps_its_activation(activation, parametrized):
    source = nn.TransformerDecoderLayer(4, 2, 8, activation=activation()).eval()
    if parametrized:
        parametrizations.weight_norm(source.linear1)
    assert isinstance(independent_clone(source, lambda m: m(X, X)).activation, activation)


@pytest.mark.parametrize("inner", [torch.fx.symbolic_trace, jit.script, lambda net: net])
def test_a_wrapper_that_forwards_attributes(inner):
    assert type(independent_clone(Forwarding(inner(Net())))) is Forwarding


def test_generators_and_storages():
    tensor = torch.arange(4.0)
    source = [torch.Generator().manual_seed(3), tensor, tensor.untyped_storage()]
    generator, new, its_storage = checked_clone(source)
    assert its_storage._cdata == storage(new) != storage(tensor)
    assert torch.equal(generator.get_state(), source[0].get_state())
    moved = fastclone.clone(source[0], device="meta")
    assert torch.equal(moved.get_state(), source[0].get_state())
