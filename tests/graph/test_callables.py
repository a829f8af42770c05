"""Closures, weak references and other callables, and the globals that no copy can cut."""

import copy
import functools
import sys
import types
import weakref

import pytest
import torch
from torch import nn

import fastclone
from tests.support.cases import Net, X
from tests.support.clones import checked_clone, holding, independent_clone, kinds


def recursive(net):
    def run(x, depth=2):
        return run(net.a(x), depth - 1) if depth else x

    return run


def mutual(net):
    def even(x, n=3):
        return odd(x, n - 1) if n else x

    def odd(x, n):
        return even(net.a(x), n - 1) if n else x

    return even


def over(held, use):
    return lambda x: use(held, x)


def with_attribute(net):
    def run(x):
        return run.layer(x)

    run.layer = net.a
    return run


def call(function, x):
    return function(x)


CALLABLES = {
    "recursive": recursive,
    "mutual": mutual,
    "attribute": with_attribute,
    "default": lambda net: lambda x, layer=net.a: layer(x),
    "keyword default": lambda net: lambda x, *, layer=net.a: layer(x),
    "method": lambda net: over(net.a.forward, call),
    "partial": lambda net: over(functools.partial(nn.functional.linear, weight=net.a.weight), call),
    "partial of closure": lambda net: functools.partial(call, lambda x: net.a(x)),
    "tuple": lambda net: over(((net.a, 1),), lambda held, x: held[0][0](x)),
    "builtin method": lambda net: net.a.bias.add,
    "builtin in closure": lambda net: over(net.a.bias.add, call),
    "data": lambda net: over(net.a.weight.data.t(), lambda weight, x: x @ weight),
    "weak": lambda net: over(weakref.ref(net.a), lambda ref, x: ref()(x)),
    "weak method": lambda net: over(weakref.WeakMethod(net.a.forward), lambda ref, x: ref()(x)),
    "proxy": lambda net: over(weakref.proxy(net.a), call),
    "bound closure": lambda net: types.MethodType(lambda self, x: self.b(net.a(x)), net),
    "decorated": lambda net: torch.no_grad()(net.a.forward),
    "autocast": lambda net: torch.autocast("cpu", enabled=False)(net.a.forward),
    "cached": lambda net: over(functools.lru_cache(lambda: net.a), lambda get, x: get()(x)),
    "vmap": lambda net: torch.vmap(net.a),
    "registry": lambda net: over(net.a._parameters, lambda table, x: x + table["bias"]),
    "vars": lambda net: over(vars(net), lambda own, x: own["_modules"]["a"](x)),
}


@pytest.mark.parametrize("first", [True, False], ids=["met first", "met last"])
@pytest.mark.parametrize("make", CALLABLES.values(), ids=CALLABLES)
def test_a_stored_callable_runs_the_copy(make, first):
    net, source = Net(), nn.Module()
    run = make(net)
    source.net = net
    (net.a if first else source).run = run
    independent_clone(source, lambda m: (m.net.a if first else m).run(X))


def test_outside_objects_and_unrelated_functions_stay_shared():
    net, log, calls = Net(), [], 0

    def hook(module, args, out):
        nonlocal calls
        calls += 1
        log.append(net)

    net.register_forward_hook(hook)
    net.unrelated, net.record = lambda: log, log.append
    made = checked_clone(net)
    made(X)
    assert log == [made] and calls == 1
    assert made.unrelated is net.unrelated and made.record.__self__ is log


@pytest.mark.parametrize("initial", [[], [0]])
def test_a_log_inside_the_source_is_copied(initial):
    net = Net()
    net.log = log = list(initial)
    net.a.register_forward_hook(lambda module, args, out: log.append(1))
    net.record = log.append
    made = checked_clone(net)
    made(X)
    made.record(2)
    assert made.log == [*initial, 1, 2] and log == initial


def test_functions_that_share_a_variable_still_do():
    net = Net()
    current = net.a

    def switch():
        nonlocal current
        current = net.b

    net.switch, net.get = switch, lambda: current
    made = checked_clone(net)
    made.switch()
    assert made.get() is made.b and net.get() is net.a
    assert made.switch.__qualname__ == switch.__qualname__


def test_weak_references_and_containers():
    net, outside = Net(), Net()
    net.a.owner, net.outside, net.dead = weakref.ref(net), weakref.ref(outside), weakref.ref(Net())
    net.values = weakref.WeakValueDictionary(a=net.a, outside=outside)
    net.keys = weakref.WeakKeyDictionary({net.a: [1]})
    net.members = weakref.WeakSet([net.b])
    net.by_tensor = torch.utils.weak.WeakIdKeyDictionary({net.a.weight: 1})
    made = checked_clone(net)
    assert made.a.owner() is made and made.outside() is outside and made.dead() is None
    assert dict(made.values) == {"a": made.a, "outside": outside}
    assert dict(made.keys) == {made.a: [1]} and list(made.members) == [made.b]
    assert made.by_tensor[made.a.weight] == 1


def test_a_method_of_a_dropped_module_is_dropped():
    net = Net()
    net.run = net.b.forward
    assert checked_clone(net, drop="b").run is None


NOTEBOOK = {
    "model": "model.run = lambda: model.a.weight",
    "layer": "layer = model.a\nmodel.register_forward_hook(lambda m, i, o: layer(o))",
    "acts": "model.acts = acts = {}\nmodel.register_forward_hook(lambda m, i, o: acts.update(a=o))",
    "nets": "nets = {'x': model}\nmodel.run = lambda: nets['x'].a",
    "data": "data = model.a.weight.data\nmodel.run = lambda: data",
    "state": "state = model.state_dict()\nmodel.run = lambda: state['a.bias']",
    "box": "class box: net = model\nmodel.run = lambda: getattr(box, 'net')",
    "helper": "def helper(): return model.a\nmodel.run = lambda: helper()",
    "instance": "class Hook:\n def __call__(self): return model.a\nmodel.run = Hook()",
    "method": "class Hook:\n def run(self): return model.a\nmodel.run = Hook().run",
    "class method": "class box:\n net = model\n @classmethod\n def get(cls): return cls.net\n"
    "model.run = lambda: box.get().a",
    "constructor": "class Penalty:\n def __init__(self): self.a = model.a\n"
    "model.run = lambda: Penalty()",
    "function": "import torch\nclass Scale(torch.autograd.Function):\n @staticmethod\n"
    " def forward(_, x): return model.a(x)\nmodel.run = lambda x: Scale.apply(x)",
    "decorated": "import torch\n@torch.no_grad()\ndef helper(): return model.a\n"
    "model.run = lambda: helper()",
    "other method": "class Hook:\n def get(self): return model.a\n"
    " def __call__(self): return self.get()\nmodel.run = Hook()",
    "globals": "model.run = lambda: globals()['model']",
    "local": "import threading\nbox = threading.local()\nbox.net = model\n"
    "model.run = lambda: box.net",
    "context": "import contextvars\nbox = contextvars.ContextVar('')\nbox.set(model)\n"
    "model.run = lambda: box.get()",
    "cached": "import functools\nqueue = [model]\nbox = functools.cache(lambda: queue.pop())\n"
    "box()\nmodel.run = lambda: box()",
    "partial": "import functools\nmodel.run = functools.partial(lambda x: model.a(x), 1)",
}


@pytest.mark.parametrize("name", NOTEBOOK)
def test_a_global_is_refused_and_audit_finds_it(name):
    scope = {"__name__": "__main__", "model": Net()}
    exec(NOTEBOOK[name], scope)
    named = name if name in ("layer", "acts", "nets", "data", "state") else "model"
    named = "box" if "box" in scope else named
    source = scope["model"]
    calls = (fastclone.clone, fastclone.Snapshot, lambda m: fastclone.clones(m, 2))
    for call in (*calls, lambda m: fastclone.EMA(m, decay=0.5)):
        with pytest.raises(
            fastclone.CloneError, match=f"the global '{named}'.*drop=.*share="
        ) as caught:
            call(source)
    found = kinds(fastclone.audit(source, copy.deepcopy(source)))
    assert ("reference", caught.value.path) in found
    fastclone.clone(source, drop=caught.value.path)(X)
    checked_clone(source, share=caught.value.path)(X)


def test_a_model_that_a_hook_imports_is_refused(monkeypatch):
    def hook(module, args, out):
        from app_state import model

        return out * model.a.bias

    monkeypatch.setitem(sys.modules, "app_state", state := types.ModuleType("app_state"))
    state.model = Net()
    state.model.register_forward_hook(hook)
    with pytest.raises(fastclone.CloneError, match="the import 'app_state'"):
        fastclone.clone(state.model)


def test_a_hook_that_removes_itself_leaves_the_source_its_own():
    def once(module, args, out):
        handle.remove()

    source = Net()
    handle = source.a.register_forward_hook(once)
    made = checked_clone(source)
    made(X)
    assert source.a._forward_hooks and not made.a._forward_hooks
    handles = [source.b.register_forward_hook(lambda *_: handles.pop().remove())]
    with pytest.raises(fastclone.CloneError, match="'handles'"):
        fastclone.clone(source)


def test_a_post_accumulate_hook_that_only_reads_the_optimizer_is_kept():
    def clip(parameter):
        parameter.grad.clamp_(max=optimizer.param_groups[0]["lr"])

    source = Net()
    optimizer = torch.optim.SGD(source.parameters(), 0.125)
    source.b.bias.register_post_accumulate_grad_hook(clip)
    made = checked_clone(source)
    made(X).sum().backward()
    assert made.b.bias.grad.max() == 0.125


def test_many_refused_hooks_get_a_short_error_and_one_way_out():
    layers = [nn.Linear(4, 4) for _ in range(50)]
    source = nn.Sequential(*layers)
    for layer in layers:
        layer.register_forward_hook(lambda module, args, out: out + layers[0].bias)
    with pytest.raises(fastclone.CloneError, match=r"drop=error\.paths") as caught:
        fastclone.clone(source)
    assert len(str(caught.value)) < 500
    assert not any(m._forward_hooks for m in fastclone.clone(source, drop=caught.value.paths))
    with pytest.raises(fastclone.CloneError) as caught:
        fastclone.shared_clone(source)
    assert "drop=" not in str(caught.value)


def test_a_global_log_and_an_intended_global_are_kept():
    scope = {"__name__": "__main__", "model": Net(), "log": []}
    exec("model.register_forward_hook(lambda m, i, o: log.append(m))", scope)
    exec("model.run = lambda: model.a", scope)
    source = scope["model"]
    source(X)
    assert checked_clone(source, drop="run").run is None
    assert checked_clone(source, share="run").run is source.run


def test_only_the_name_that_getattr_is_given_counts_as_an_attribute():
    net = Net()
    run = types.SimpleNamespace(model=net, log=print)
    net.report = lambda layer: run.log("model", getattr(layer, "name", None))
    assert checked_clone(net).report is net.report


@pytest.mark.parametrize(
    "body",
    [
        "return getattr(run, 'model', None)",
        "return getattr(run, 'ema' if key else 'model')",
        "return getattr(run, key or 'model')",
        "return getattr(key or run, 'model')",
        "return getattr(run.pick('ema'), 'model')",
        "name = 'model'; return getattr(run, name)",
    ],
)
def test_a_name_that_reaches_getattr_in_any_way_is_refused(body):
    net = Net()
    scope = {"run": types.SimpleNamespace(model=net, ema=None, pick=lambda _: scope["run"])}
    exec(f"def fetch(key=None): {body}", scope)
    net.fetch = scope["fetch"]
    with pytest.raises(fastclone.CloneError, match="'fetch'"):
        fastclone.clone(net)


def test_a_closure_over_an_outside_list_of_layers_is_refused():
    net = Net()
    layers = [net.a, net.b]
    net.run = lambda x: layers[0](x)
    with pytest.raises(fastclone.CloneError, match=r"'run'.*'layers'"):
        fastclone.clone(net)
    assert kinds(fastclone.audit(net, copy.deepcopy(net))) == {("reference", "run")}


def with_hidden_state():
    net, hidden, calls = Net(), 0, 0

    def step(x):
        nonlocal hidden
        hidden = net.a(x + hidden)
        return hidden

    def count():
        nonlocal calls
        calls += 1

    net.step, net.count, net.calls = step, count, lambda: calls
    return net


def test_a_variable_that_the_sources_callables_assign_and_read_is_its_state():
    source = with_hidden_state()
    source.step(X)
    for made in (checked_clone(source), *fastclone.clones(source, 2)):
        made.count()
        output = made.step(X)
        output.sum().backward()
        assert (made.calls(), source.calls()) == (1, 0) and source.a.weight.grad is None
    assert torch.equal(source.step(X), output)


def test_a_variable_that_they_only_add_to_is_a_log():
    calls, total, last = 0, 0.0, None

    def note(x):
        nonlocal calls, total, last
        calls += 1
        total = total + x
        last = x

    fastclone.clone(holding(note=note)).note(2.0)
    assert (calls, total, last) == (1, 2.0, 2.0)


def test_a_counter_that_is_read_is_state_whoever_else_can_see_it():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    source = holding(count=count)
    assert fastclone.clone(source).count() == source.count() == calls == 1


def test_a_captured_activation_is_detached():
    net = Net()
    net.run = over(net.a(X), torch.add)
    assert kinds(fastclone.audit(net, copy.deepcopy(net))) == {("reference", "run")}
    output = checked_clone(net).run(X)
    assert torch.equal(output, net.run(X)) and not output.requires_grad


def test_a_closure_over_an_operators_named_results():
    net = Net()
    top = net.a.weight.max(0)
    net.top = lambda: top
    made = checked_clone(net).top()
    assert type(made) is type(top) and torch.equal(made.values, top.values)
    assert not made.values.requires_grad


def test_a_cache_keeps_its_attributes():
    net = Net()

    @functools.lru_cache(3)
    def layer(depth):
        return layer(depth - 1) if depth else net.a

    layer.tag, layer.other, layer.itself = 1, net.b, layer
    net.layer = layer
    made = checked_clone(net)
    assert made.layer(2) is made.a and made.layer.cache_info()[2:] == (3, 3)
    assert (made.layer.tag, made.layer.other, made.layer.itself) == (1, made.b, made.layer)
