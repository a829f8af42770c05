"""Locks, handles, refusals, and other classes' own copy hooks."""

import asyncio
import contextlib
import copy
import logging
import multiprocessing
import pickle
import queue
import socket
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import fastclone
from tests.support import jit
from tests.support.cases import Net, X
from tests.support.clones import checked_clone, holding, independent_clone, kinds, storage


@pytest.mark.parametrize(
    "make",
    [threading.Lock, threading.RLock, threading.Condition, multiprocessing.Lock],
)
def test_a_held_lock_comes_out_new_and_unlocked(make):
    lock, acquired = make(), []
    with lock:
        first, second = checked_clone([lock, lock])
        thread = threading.Thread(target=lambda: acquired.append(first.acquire(False)))
        thread.start()
        thread.join()
    assert first is second and type(first) is type(lock) and acquired == [True]


def test_what_is_built_on_locks():
    lock = threading.Lock()
    source = [lock, threading.Condition(lock), queue.Queue(), threading.Event(), asyncio.Lock()]
    source[2].put(1)
    new_lock, condition, items, event, async_lock = checked_clone(source)
    with condition:
        assert new_lock.locked() and not lock.locked()
    event.set()
    assert items.get_nowait() == 1 and source[2].qsize() == 1 and not source[3].is_set()
    assert async_lock is not source[4] and not async_lock.locked()


def double(x):
    return 2 * x


def test_handles_are_shared(tmp_path):
    with (tmp_path / "log").open("w") as file:
        source = [
            torch,
            file,
            jit.script(double),
            torch.Stream("cpu"),
            logging.getLogger("x"),
        ]
        source += [torch.ops.aten.add, torch.ops.aten.add.Tensor]
        assert all(a is b for a, b in zip(source, checked_clone(source), strict=True))


@pytest.mark.parametrize(
    "make", [lambda: (i for i in ()), socket.socket, threading.local, lambda: memoryview(b"")]
)
def test_what_cannot_be_copied_is_named_with_ways_out_that_work(make):
    net, culprit = Net(), make()
    net.b.extras = {"items": [0, culprit]}
    with pytest.raises(fastclone.CloneError, match=type(culprit).__name__) as caught:
        fastclone.clone(net)
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, RuntimeError) and error.path == "b.extras.items.1"
    assert f"share={error.path!r}" in str(error) and f"drop={error.path!r}" in str(error)
    assert checked_clone(net, share=error.path).b.extras["items"][1] is culprit
    assert checked_clone(net, drop=error.path).b.extras["items"] == [0, None]
    getattr(culprit, "close", int)()


@pytest.mark.parametrize("on_tensor", [False, True])
def test_the_ways_out_work_for_what_a_hook_holds(on_tensor):
    class Probe:
        def __init__(self):
            self.rows = (i for i in ())

        def hook(self, *arguments):
            rows.append(self.rows)

    net, probe, rows = Net(), Probe(), []
    (net.a.weight.register_hook if on_tensor else net.a.register_forward_hook)(probe.hook)
    with pytest.raises(fastclone.CloneError) as caught:
        fastclone.clone(net)
    path = caught.value.path
    owner = path.removesuffix(".rows")
    hook = owner.removesuffix(".__self__")
    for options in ({"share": path}, {"drop": path}, {"drop": owner}, {"drop": hook}):
        fastclone.clone(net, **options)(X).sum().backward()
    assert rows == [probe.rows, None]
    for pattern in ("a._forward_hooks", "a._forward_hooks.*"):
        with pytest.raises(ValueError, match="matches nothing"):
            fastclone.clone(net, drop=pattern)


class Whole(Net):
    def __deepcopy__(self, memo):
        new = memo[id(self)] = object.__new__(type(self))
        new.__dict__ = copy.deepcopy(self.__dict__, memo)
        return new


class ByItem(Net):
    def __deepcopy__(self, memo=None):
        memo = memo or {}
        new = memo[id(self)] = object.__new__(type(self))
        vars(new).update({k: copy.deepcopy(v, memo) for k, v in vars(self).items()})
        return new


class ByTemporary(Net):
    def __deepcopy__(self, memo):
        new = memo[id(self)] = object.__new__(type(self))
        new.__setstate__(copy.deepcopy(dict(vars(self)), memo))
        return new


class ByFastclone(Net):
    def __deepcopy__(self, memo):
        new = memo[id(self)] = object.__new__(type(self))
        new.__setstate__(fastclone.deepcopy(dict(vars(self)), memo))
        return new


class ByState(Net):
    def __getstate__(self):
        return {"packed": dict(vars(self))}

    def __setstate__(self, state):
        vars(self).update(state["packed"])


class NoMemo(Net):
    def __deepcopy__(self, memo):
        new = object.__new__(type(self))
        vars(new).update(copy.deepcopy(vars(self)))
        return new


class ByPickle(Net):
    def __deepcopy__(self, memo):
        return pickle.loads(pickle.dumps(self))


@pytest.mark.parametrize("context", [contextlib.nullcontext, fastclone.patch])
@pytest.mark.parametrize("cls", [Whole, ByItem, ByTemporary, ByFastclone, ByState])
def test_rules_and_options_reach_through_a_hook_that_uses_the_memo(cls, context):
    source = cls()
    source.lock, source.hidden, source.a.weight.note = threading.Lock(), source.a(X), 1
    with context():
        assert independent_clone(source).a.weight.note == 1
        assert checked_clone(source, dtype=torch.float64).hidden.dtype == torch.float64
        made = checked_clone(source, share="a.weight", drop="b")
    assert made.a.weight is source.a.weight and made.b is None


def test_many_hooks_leave_no_stale_entry_in_the_memo():
    class Memos:
        def __deepcopy__(self, memo):
            assert not any(key in memo for key in seen)
            copy.deepcopy([[]], memo)
            seen.append(id(memo))
            memos.append(memo)
            return self

    seen, memos = [], []
    fastclone.clone([Memos(), Memos()])
    assert len(seen) == 2


@pytest.mark.parametrize("cls", [NoMemo, ByPickle])
def test_a_hook_that_ignores_the_memo(cls):
    source = nn.Sequential(cls())
    independent_clone(source)
    made = checked_clone(source, dtype=torch.float64, requires_grad=False)
    assert made(X.double()).dtype == torch.float64 and not made[0].a.weight.requires_grad
    assert all(p.is_meta for p in checked_clone(source, device="meta").parameters())
    assert all(p.is_shared() for p in checked_clone(source, share_memory=True).parameters())
    with pytest.raises(fastclone.CloneError, match="ignores the memo") as caught:
        fastclone.clone(source, share="0.a.weight")
    assert caught.value.path == "0.a.weight"


def test_views_that_such_a_hook_kept_tied_stay_tied_through_a_cast():
    source = NoMemo()
    source.flat = torch.arange(4.0)
    source.tail = source.flat[2:]
    made = checked_clone(source, dtype=torch.float64)
    assert made.tail.dtype == torch.float64 and storage(made.tail) == storage(made.flat)


def test_a_hook_that_returns_its_object_leaves_the_source_as_it_is():
    class Singleton(Net):
        def __deepcopy__(self, memo):
            return self

    source = holding(only=Singleton())
    assert fastclone.clone(source).only is source.only
    made = fastclone.clone(source, dtype=torch.float64, requires_grad=False)
    assert made.only.a.weight.dtype == torch.float64 and not made.only.a.weight.requires_grad
    assert source.only.a.weight.dtype == torch.float32 and source.only.a.weight.requires_grad
    with pytest.raises(fastclone.CloneError, match="drop"):
        fastclone.clone(source, drop="only.a.in_features")
    assert source.only.a.in_features == 4


def test_what_getstate_drops_is_not_copied_and_what_setstate_makes_is_cast():
    class Cached(Net):
        def __getstate__(self):
            return {**vars(self), "stream": None}

        def __setstate__(self, state):
            vars(self).update(state, twice=state["_modules"]["a"].bias.detach().float() * 2)

    source = Cached()
    source.stream = (i for i in ())
    made = checked_clone(source, dtype=torch.float64)
    assert made.stream is None and torch.equal(made.twice, source.a.bias.double() * 2)


@pytest.mark.parametrize("hook", ["__deepcopy__", "__getstate__", "__setstate__", "__reduce_ex__"])
def test_a_hooks_exception_keeps_its_type(hook):
    def fail(*args):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        fastclone.clone(holding(part=type("Failing", (Net,), {hook: fail})()))
    assert "'part'" in caught.value.__notes__[0]


@pytest.mark.parametrize("hook", ["__reduce__", "__getstate__", "__setstate__"])
def test_a_hook_that_loads_a_state_dict_cannot_share_or_drop(hook):
    @torch.no_grad()
    def load(self, state):
        self.__init__()
        if "_modules" in state:
            state = nn.ModuleDict(state["_modules"]).state_dict()
        self.load_state_dict(state, strict=False)

    hooks = {
        "__reduce__": lambda self: (type(self), (), self.state_dict()),
        "__getstate__": lambda self: {k: v.clone() for k, v in self.state_dict().items()},
        "__setstate__": load,
    }
    source = type("Loading", (Net,), {"__setstate__": load, hook: hooks[hook]})()
    assert torch.equal(fastclone.clone(source)(X), source(X))
    for option in ("share", "drop"):
        with pytest.raises(fastclone.CloneError, match=f"cannot {option} 'a.bias'"):
            fastclone.clone(source, **{option: "a.bias"})
    for grads in (True, False):
        with pytest.raises(fastclone.CloneError, match=r"cannot share 'a\.weight'"):
            fastclone.shared_clone(source, grads=grads)


def test_the_order_of_a_set_is_not_taken_for_a_hooks_doing():
    source = holding(layers=nn.Sequential(*(ByState() for _ in range(8))))
    source.members = set(source.parameters())
    shared = [p for name, p in source.named_parameters() if name.endswith("weight")]
    assert len(checked_clone(source, share=shared).members & source.members) == len(shared)


class Retying(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 4))
        self.transposed = self.weight.t()

    def __getstate__(self):
        return {**vars(self), "transposed": None}

    def __setstate__(self, state):
        vars(self).update(state, transposed=state["_parameters"]["weight"].t())


@pytest.mark.parametrize("options", [{}, {"share_memory": True}, {"dtype": torch.float64}], ids=str)
def test_a_view_that_a_hook_makes_of_a_weight_stays_tied_and_trains_it(options):
    source = Retying()
    made = checked_clone(source, **options)
    made.transposed.sum().backward()
    assert storage(made.transposed) == storage(made.weight)
    assert made.weight.grad.all() and source.weight.grad is None


@pytest.mark.parametrize("grads", [True, False])
def test_such_a_view_does_not_stand_in_the_way_of_sharing(grads):
    source = Retying()
    replica = fastclone.shared_clone(source, grads=grads)
    replica.transposed.sum().backward()
    assert storage(replica.transposed) == storage(source.weight)
    assert replica.weight.grad.all() and (source.weight.grad is not None) == grads


def test_what_a_hook_computes_from_the_sources_weights_is_detached():
    class Deriving(Net):
        def __deepcopy__(self, memo):
            new = Net()
            new.twice = self.a.weight * 2
            new.row = new.twice[0]
            return new

    source = Deriving()
    made = fastclone.clone(source)
    assert torch.equal(made.twice, source.a.weight * 2) and storage(made.row) == storage(made.twice)
    assert not made.twice.requires_grad and not made.row.requires_grad


CHANGES = [{"dtype": torch.float16}, {"device": "meta"}, {"requires_grad": False}]
CHANGES += [{"share_memory": True}]


def traits(tensor):
    is_shared = type(tensor) is TwoTensor or tensor.is_shared()
    return tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_meta or is_shared


@pytest.mark.parametrize("options", CHANGES, ids=str)
def test_options_leave_alone_what_a_hook_attaches_from_outside(options):
    weight, module = nn.Parameter(torch.ones(2)), nn.Linear(2, 2)

    class Attaching(Net):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.weight, self.pair, self.module = weight, (weight, 1), module

    before = traits(weight)
    made = fastclone.clone(Attaching(), **options)
    assert traits(weight) == traits(module.weight) == before
    assert traits(made.module.weight) == traits(made.a.weight)
    assert fastclone.clone(Attaching()).module is module
    assert traits(made.weight) == traits(made.a.weight) and made.pair[0] is made.weight
    assert type(made.weight) is nn.Parameter


@pytest.mark.parametrize("options", CHANGES, ids=str)
def test_options_leave_alone_what_a_hook_finds_in_the_source(options):
    class Linking(Net):
        def __deepcopy__(self, memo):
            self.made_late = nn.Parameter(torch.ones(2))
            return holding(late=self.made_late, inner=copy.deepcopy(self.data, memo).table)

    source = Linking()
    source.data = types.SimpleNamespace(table=nn.Parameter(torch.ones(2)))
    before = traits(source.a.weight)
    fastclone.clone(source, share="data", **options)
    assert traits(source.made_late) == traits(source.data.table) == before


@pytest.mark.parametrize("options", CHANGES, ids=str)
def test_options_reach_all_that_a_hook_constructs(options):
    instances = []

    class Listed(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            weight = self.weight
            self.view, self.get = weight.t(), lambda: weight
            instances.append(self)

    class Constructed(nn.Module):
        def __init__(self):
            super().__init__()
            self.listed, self.scripted = Listed(), jit.script(nn.Linear(2, 2))
            self.wrapped = nn.Parameter(TwoTensor(torch.ones(2), torch.ones(2)))

        def __deepcopy__(self, memo):
            return Constructed()

    made, expected = fastclone.clone([Constructed(), torch.nn.Parameter(X.clone())], **options)
    assert made.listed.get() is made.listed.weight and isinstance(made.wrapped, nn.Parameter)
    assert traits(made.listed.weight) == traits(made.scripted.weight) == traits(expected)
    assert traits(made.wrapped)[:3] == traits(expected)[:3]
    assert (made.wrapped.a.dtype, made.wrapped.b.device) == traits(expected)[:2]


@pytest.mark.parametrize("cls", [Whole, ByItem, ByTemporary, ByFastclone, ByState])
def test_callables_are_rebound_through_a_hook_that_uses_the_memo(cls):
    source = cls()
    data = source.a.bias.data
    source.get, source.ref = lambda: (source.a, data), weakref.ref(source.b)
    source.add = source.a.bias.add
    made = checked_clone(source)
    assert made.get()[0] is made.a and storage(made.get()[1]) == storage(made.a.bias)
    assert made.ref() is made.b and made.add.__self__ is made.a.bias


@pytest.mark.parametrize("hold", [lambda f: f, lambda f: [f], lambda f: (f,)])
def test_a_closure_under_a_hook_that_ignores_the_memo_is_rebuilt(hold):
    source = NoMemo()
    source.unrelated = lambda: X
    checked_clone(source)
    weight = source.a.weight
    source.get = hold(lambda: weight)
    made = checked_clone(source)
    assert (made.get if callable(made.get) else made.get[0])() is made.a.weight


class OwnNamespace(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


def test_a_dict_whose_items_are_its_attributes_stays_one():
    source = holding(config=OwnNamespace(width=2, table=torch.ones(2)))
    made = checked_clone(source).config
    made.width, made["depth"] = 3, 4
    assert (made["width"], made.depth, source.config.width) == (3, 4, 2)
    assert made.table is made["table"] is not source.config.table
    assert kinds(fastclone.audit(source, fastclone.deepcopy(source))) == {("untied", "config")}


@pytest.mark.parametrize("base", [nn.Module, object, dict])
@pytest.mark.parametrize("signature", ["cls, size", "cls, *, size"])
def test_a_new_that_needs_an_argument_is_not_called(base, signature):
    calls, scope = [], {}
    exec(f"def __new__({signature}): calls.append(size); return base.__new__(cls)", locals(), scope)
    cls = type("Sized", (base,), {**scope, "__init__": lambda self, size: base.__init__(self)})
    source = cls(size=2)
    source.layer = nn.Linear(2, 2)
    made = checked_clone([source])[0]
    assert type(made) is cls and torch.equal(made.layer.bias, source.layer.bias) and calls == [2]
    with pytest.raises(TypeError) as caught:
        fastclone.deepcopy([source])
    assert "clone can copy this" in caught.value.__notes__[0]


def test_a_modules_factory_is_not_called():
    class Factory(nn.Module):
        def __new__(cls, kind=None):
            return super().__new__(cls) if kind else nn.ReLU()

        def __init__(self, kind):
            super().__init__()

    assert type(checked_clone(Factory("own"))) is Factory
