"""A caller's memo, nesting with the standard library, and the walker's shortcuts past the memo."""

import collections
import collections.abc
import copy
import gc
import itertools
import weakref

import pytest
import torch
from torch import nn

import fastclone
from tests.support.cases import Net
from tests.support.parity import (
    Hook,
    Plain,
    assert_same,
    each,
    having,
    patched,
    same_copy,
    same_result,
)


def model():
    net = Net()
    net.register_buffer("table", torch.arange(6.0))
    net.register_buffer("window", net.table[2:])
    net.config = Plain(sizes=[1, 2], pair=([], 1), atoms=(1, 2), tags={"a"})
    return net


def parts(net):
    found = [vars(net), vars(net.config), *vars(net.config).values(), *net.parameters()]
    for module in net.modules():
        found += [module, *vars(module).values()]
    for buffer in net.buffers():
        found += [buffer, buffer.untyped_storage()]
    return found


def entries(memo, objects):
    """What a memo says of these objects, leaving out those that only a copier made."""
    return [[memo.get(id(obj), "absent") for obj in objects], dict(memo.get("torch", {}))]


class Memo(dict):
    pass


@pytest.mark.parametrize("make_memo", [dict, Memo, collections.OrderedDict, collections.UserDict])
def test_a_callers_memo_is_filled_alike(make_memo):
    source, results = model(), []
    for deepcopy in (copy.deepcopy, fastclone.deepcopy):
        memo = make_memo()
        result = deepcopy(source, memo)
        kept = set(map(id, memo[id(memo)]))
        results.append(
            [result, entries(memo, parts(source)), [id(p) in kept for p in parts(source)]]
        )
    assert_same(source, *results)


@pytest.mark.parametrize("where", ["first", "middle", "last"])
def test_a_hook_finds_the_same_memo(where):
    source = model()
    objects = parts(source)

    def report(memo):
        assert type(memo) is dict
        return entries(memo, objects)

    hook = Hook(report)
    if where == "middle":
        source.a.hook = hook
    same_copy({"first": [hook, source], "middle": source, "last": [source, hook]}[where])


def test_every_hook_gets_the_callers_own_memo():
    memo = {}
    hooks = [Hook(lambda seen: seen is memo), having(nn.ReLU(), h=Hook(lambda seen: seen is memo))]
    first, layer = fastclone.deepcopy(hooks, memo)
    assert first is layer.h is True


SEEDS = {
    "parameter": lambda net: net.a.weight,
    "buffer": lambda net: net.table,
    "submodule": lambda net: net.a,
    "root": lambda net: net,
    "empty hook table": lambda net: net.a._forward_hooks,
    "parameter table": lambda net: net.a._parameters,
    "module __dict__": lambda net: vars(net.a),
    "object __dict__": lambda net: vars(net.config),
    "tensor __dict__": lambda net: vars(net.table),
    "storage": lambda net: net.table.untyped_storage(),
    "tuple of atoms": lambda net: net.config.atoms,
}


@each(SEEDS)
@pytest.mark.parametrize("by_hook", [False, True])
def test_a_seeded_entry_wins(build, by_hook):
    net = model()
    kept = build(net)
    seed = {id(kept): kept}
    source = [Hook(lambda memo: memo.update(seed)), net] if by_hook else net
    copies = [
        deepcopy(source, None if by_hook else dict(seed))
        for deepcopy in (copy.deepcopy, fastclone.deepcopy, patched)
    ]
    assert_same(source, copies[0], copies[1])
    assert_same(source, copies[0], copies[2])


def test_a_seeded_none_wins():
    source = model()
    result = fastclone.deepcopy(source, {id(source.a.weight): None, id(source.config): None})
    assert result.a.weight is result.config is None


def test_a_seeded_storage_is_viewed():
    source, storage = model(), torch.zeros(6).untyped_storage()
    result = fastclone.deepcopy(source, {"torch": {source.table.untyped_storage()._cdata: storage}})
    assert result.table.data_ptr() == storage.data_ptr() == result.window.data_ptr() - 8


@pytest.mark.parametrize(
    "atom", [1234.5, "text", None, len, Plain, collections.abc.Sized, torch.half]
)
def test_a_seeded_atom(atom):
    source = [atom, {"k": atom}, (atom,), having(nn.ReLU(), a=atom), Plain(a=atom).__dict__]
    expected = copy.deepcopy(source, {id(atom): "seed"})
    assert_same(source, expected, fastclone.deepcopy(source, {id(atom): "seed"}))


@pytest.mark.parametrize("base", [Plain, nn.Identity])
def test_a_seeded_class_becomes_the_class_of_the_copy(base):
    other = type("Other", (base,), {})
    same_result(lambda deepcopy: type(deepcopy([base()], {id(base): other})[0]))


@pytest.mark.parametrize("build", [Plain, nn.Module, list, dict, collections.OrderedDict])
@pytest.mark.parametrize("forgets", [False, True])
def test_a_hook_that_overrides_its_parents_entry_for_a_while(build, forgets):
    """Children keep the original parent this way. Later references must find its copy again."""

    def scenario(deepcopy):
        parent = build()

        def override(memo):
            memo[id(parent)] = parent
            if forgets:
                del memo[id(parent)]

        if isinstance(parent, list):
            parent.append(Hook(override))
        else:
            (parent if isinstance(parent, dict) else vars(parent))["child"] = Hook(override)
        first, second = deepcopy([parent, parent])
        return first is second, second is parent

    assert same_result(scenario) == (True, False)


def test_a_hook_that_empties_the_memo():
    net = model()
    same_copy([net, Hook(dict.clear), net, net.table])


def test_the_memo_keeps_its_sources_alive():
    memo, source = {}, model()
    watched = [weakref.ref(x) for x in (source, source.a.weight, source.a._forward_hooks)]
    fastclone.deepcopy(source, memo)
    del source
    gc.collect()
    assert all(ref() is not None for ref in watched)


def test_short_lived_states_do_not_reuse_an_id():
    class Fresh(Plain):
        def __getstate__(self):
            return {"values": [self.n], "tensor": torch.full((2,), self.n)}

    result = same_copy([Fresh(n=n) for n in range(50)])
    assert [item.tensor[0].item() for item in result] == list(range(50))


@pytest.mark.parametrize(
    "order", list(itertools.product([copy.deepcopy, fastclone.deepcopy], repeat=3))
)
def test_calls_of_both_share_one_memo(order):
    net, memo = model(), {}
    source = [net.window, net.a, net]
    actual = [deepcopy(part, memo) for deepcopy, part in zip(order, source, strict=True)]
    assert_same(source, copy.deepcopy(source), actual)


class Nesting(nn.Module):
    inner_deepcopy = staticmethod(copy.deepcopy)

    def __deepcopy__(self, memo):
        result = memo[id(self)] = object.__new__(type(self))
        vars(result).update(self.inner_deepcopy(vars(self), memo))
        return result


@pytest.mark.parametrize("outer", [copy.deepcopy, fastclone.deepcopy, patched])
@pytest.mark.parametrize("inner", [copy.deepcopy, fastclone.deepcopy])
def test_calls_of_both_nest(outer, inner, monkeypatch):
    before, after = model(), model()
    hooked = having(Nesting(), early=before.a, late=after.b, views=[before.table[1:], after.window])
    source = nn.Sequential(before, hooked, after)
    hooked.root = [source]
    expected = copy.deepcopy(source)
    monkeypatch.setattr(Nesting, "inner_deepcopy", staticmethod(inner))
    assert_same(source, expected, outer(source))


def test_a_hook_that_calls_a_tensors_hook_directly():
    net = model()
    direct = Hook(lambda memo: [t.__deepcopy__(memo) for t in (net.a.weight, net.window)])
    same_copy([direct, net])
    same_copy([net, direct])


def test_a_hook_that_ignores_the_memo():
    net = model()
    same_copy([net, Hook(lambda memo: fastclone.deepcopy(net)), net])


def test_a_memo_that_a_hook_keeps_works_afterwards():
    net, kept = model(), []
    _, result = fastclone.deepcopy([Hook(kept.append), net])
    assert copy.deepcopy(net.a._forward_hooks, kept[0]) is result.a._forward_hooks


def test_a_memo_left_by_a_failed_call_holds_no_unfinished_tensor():
    net, memo = model(), {}
    with pytest.raises(ZeroDivisionError):
        fastclone.deepcopy([net.a, Hook(lambda memo: 1 / 0), net.b], memo)
    assert torch.equal(memo[id(net.a.weight)], net.a.weight)
    assert id(net.b.weight) not in memo


# The walker does not look up a container that only one module refers to. None of these ways of
# meeting one again may show that, so they hold no reference that the scenario does not need.


def twins():
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)
    second.__dict__ = vars(first)
    return [first, second]


def shallow_twins():
    layer = nn.Linear(1, 1)
    return [layer, copy.copy(layer)]


def borrowed_by_an_object():
    layer = nn.Linear(1, 1)
    return [layer, having(Plain(), __dict__=vars(layer))]


def under_two_names():
    layer = nn.Linear(1, 1)
    return [having(layer, alias=layer._forward_hooks)]


def found_by_weak_reference():
    layer = nn.Linear(1, 1)
    ref = weakref.ref(layer._forward_hooks)
    return [layer, Hook(lambda memo: copy.deepcopy(ref(), memo))]


def found_by_getstate():
    layer = nn.Linear(1, 1)

    class Spy:
        def __getstate__(self):
            return {"hooks": layer._forward_hooks, "buffers": layer._buffers}

    return [layer, Spy()]


def with_a_handle():
    layer = nn.Linear(1, 1)
    return [layer, layer.register_forward_hook(print, with_kwargs=True)]


def with_a_handle_whose_hook_is_gone():
    layer, handle = with_a_handle()
    handle.remove()
    return [layer, handle]


MET_AGAIN = {
    "two modules with one __dict__": twins,
    "a shallow copy": shallow_twins,
    "an object with a module's __dict__": borrowed_by_an_object,
    "a module beside its __dict__": lambda: [layer := nn.Linear(1, 1), vars(layer)],
    "an object beside its __dict__": lambda: [obj := Plain(a=[]), vars(obj)],
    "an empty object beside its __dict__": lambda: [obj := Plain(), vars(obj)],
    "a module beside its tables": lambda: [m := nn.ReLU(), m._buffers, m._forward_hooks],
    "a table under two names": under_two_names,
    "a list that holds itself": lambda: [m := having(nn.ReLU(), x=[]), m.x.append(m.x)],
    "a weak reference": found_by_weak_reference,
    "another object's state": found_by_getstate,
    "a handle": with_a_handle,
    "a handle to an empty table": with_a_handle_whose_hook_is_gone,
}


@each(MET_AGAIN)
@pytest.mark.parametrize("step", [1, -1], ids=["forwards", "backwards"])
def test_a_container_that_is_met_again(build, step):
    source = build()[::step]
    actual = fastclone.deepcopy(source)
    assert_same(source, copy.deepcopy(source), actual)
