"""Python's copy protocol, on objects that have nothing to do with torch and some that do."""

import abc
import argparse
import array
import collections
import copy
import copyreg
import dataclasses
import datetime
import decimal
import enum
import functools
import gc
import pathlib
import random
import re
import sys
import threading
import types
import typing
import weakref

import pytest
import torch
from torch import nn

from tests.support.parity import (
    Hook,
    Plain,
    each,
    having,
    same_copy,
    same_error,
    same_outcome,
    same_result,
)


class Colour(enum.Enum):
    RED = (1, [])


class Slotted:
    __slots__ = ("__hidden", "empty", "full")

    def __init__(self):
        self.full, self.__hidden = [torch.ones(1)], [2]


class SlottedAndNot(Slotted):
    pass


@dataclasses.dataclass(frozen=True)
class Frozen:
    items: list


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSlots:
    items: list


class Box(typing.Generic[typing.AnyStr]):
    pass


Pair = collections.namedtuple("Pair", "left right")


def subclass(base=Plain, /, **namespace):
    return type(base)("Subclass", (base,), namespace)


class Typed(typing.NamedTuple):
    items: list
    count: int = 0


def pair_in_a_cycle():
    pair = Pair([], torch.ones(1))
    pair.left.append(pair)
    return pair


def rotated():
    ordered = collections.OrderedDict(a=torch.ones(1), b=[2], c=3)
    ordered.move_to_end("a")
    return ordered


def object_array():
    return pytest.importorskip("numpy").array([[1], Plain(a=[])], dtype=object)


VALUES = {
    "atoms": lambda: [None, ..., NotImplemented, 1, 2.5, 1j, True, b"b", "s", range(3), property()],
    "callables": lambda: [len, lambda: 0, Plain, abc.ABC, [].append, Plain.method.__code__],
    "weak reference": lambda: [target := Plain(), weakref.ref(target)],
    "weak proxy": lambda: [target := Plain(a=[]), Plain(proxy=weakref.proxy(target))],
    "weak dictionaries": lambda: [k := Plain(), weakref.WeakValueDictionary(a=k)],
    "torch constants": lambda: [torch.float16, torch.strided, torch.channels_last],
    "torch values": lambda: [torch.device("cpu"), torch.Size([1, 2]), torch.Generator()],
    "enum": lambda: [Colour.RED],
    "tuples": lambda: [(), (1, ("a", len)), (1, []), t := ([],), t],
    "methods": lambda: [owner := Plain(), owner.method, owner.method, Pair._make],
    "partial": lambda: functools.partial(print, [1], sep=torch.ones(1)),
    "sets": lambda: [set(), {1, "a"}, {Plain(a=1)}, frozenset(), frozenset({Plain(), (1, 2)})],
    "slice": lambda: slice([1], None, torch.ones(1)),
    "objects as keys": lambda: {(key := Plain(a=1)): key, (key, 1): [], Frozen((1,)): 2},
    "ordered dict": rotated,
    "ordered dict with attributes": lambda: having(rotated(), note=[torch.ones(1)]),
    "empty ordered dict with attributes": lambda: having(collections.OrderedDict(), note=[]),
    "defaultdict": lambda: collections.defaultdict(list, a=[torch.ones(1)]),
    "deque": lambda: collections.deque([torch.ones(1), []], maxlen=3),
    "other collections": lambda: [collections.Counter("aab"), collections.ChainMap({1: []})],
    "namedtuple": lambda: [Pair(torch.ones(1), []), Pair(1, 2), {Pair(1, "a"): 0}, Typed([1])],
    "namedtuple in a cycle": pair_in_a_cycle,
    "namedtuple subclasses": lambda: [
        having(subclass(Pair)([], 1), note=[]),
        subclass(Pair, __slots__=(), __getnewargs__=lambda self: (self.right, self.left))([], 1),
    ],
    "namespaces": lambda: [types.SimpleNamespace(a=[]), argparse.Namespace(b=torch.ones(1))],
    "dataclasses": lambda: [Frozen([1]), FrozenSlots([torch.ones(1)])],
    "slots": lambda: [Slotted(), having(SlottedAndNot(), extra=[])],
    "generic instance": lambda: having(Box[str](), content=torch.ones(1)),
    "builtin subclasses": lambda: [
        having(subclass(type(value))(value), note=[])
        for value in (
            [[1]],
            {"a": []},
            {1},
            ([],),
            "s",
            1,
            1.5,
            b"b",
            collections.OrderedDict(a=[]),
        )
    ],
    "bare objects": lambda: [object(), Plain()],
    "buffers": lambda: [bytearray(b"ab"), array.array("i", [1])],
    "library values": lambda: [
        datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        decimal.Decimal("1.5"),
        pathlib.PurePosixPath("a/b"),
        re.compile("a"),
        random.Random(1),
    ],
    "exception": lambda: having(ValueError("why", [1]), extra=[]),
    "half-used iterator": lambda: [iterator := iter([[1], [2]]), next(iterator)],
    "object array": object_array,
    "attribute with a non-string name": lambda: [obj := Plain(), vars(obj).update({1: []})],
    "dict subclass as __dict__": lambda: having(Plain(), __dict__=collections.OrderedDict(a=[])),
}


@each(VALUES)
def test_values(build):
    same_outcome(build())


def looped(container, insert):
    insert(container)
    return container


def through_a_tuple():
    outer = ([], 1)
    outer[0].append(outer)
    return outer


def from_its_own_dict():
    obj = Plain(before=[1])
    return vars(having(obj, me=obj, after=[2]))


CYCLES = {
    "list": lambda: looped([], lambda x: x.append(x)),
    "dict": lambda: looped({}, lambda x: x.update(me=x)),
    "ordered dict": lambda: looped(collections.OrderedDict(), lambda x: x.update(me=x)),
    "deque": lambda: looped(collections.deque(), lambda x: x.append(x)),
    "tuple": through_a_tuple,
    "set": lambda: looped(set(), lambda x: x.add(Plain(owner=x))),
    "key": lambda: looped({}, lambda x: x.update({Plain(owner=x): 1})),
    "object": lambda: looped(Plain(), lambda x: having(x, me=x, call=x.method, own=vars(x))),
    "entered through __dict__": from_its_own_dict,
    "module": lambda: looped(nn.Linear(1, 1), lambda x: having(x, me=[x], call=x.forward)),
    "tensor": lambda: looped(Plain(), lambda x: having(x, t=having(torch.ones(1), owner=x))),
}


@each(CYCLES)
def test_cycles(build):
    same_copy(build())


def store(self, state):
    vars(self)["received"] = state


def fail(error):
    raise error


def marked(cls, *args, **kwargs):
    return having(object.__new__(cls), made_with=[args, kwargs])


HOOKS = {
    "__deepcopy__": {"__deepcopy__": lambda self, memo: ["replaced"]},
    "__deepcopy__ returning self": {"__deepcopy__": lambda self, memo: self},
    "__deepcopy__ returning None": {"__deepcopy__": lambda self, memo: None},
    "static __deepcopy__": {"__deepcopy__": staticmethod(lambda memo: ["static"])},
    "__deepcopy__ before __reduce__": {
        "__deepcopy__": lambda self, memo: 1,
        "__reduce__": lambda self: (int, (2,)),
    },
    "__getstate__": {"__getstate__": lambda self: {"kept": self.payload}},
    "__getstate__ giving None": {"__getstate__": lambda self: None, "__setstate__": store},
    "__getstate__ giving False": {"__getstate__": lambda self: False, "__setstate__": store},
    "__getstate__ giving slots": {"__getstate__": lambda self: (None, {"slot": self.payload})},
    "__setstate__": {"__setstate__": store},
    "__reduce__": {"__reduce__": lambda self: (list, (self.payload,))},
    "__reduce__ giving a name": {"__reduce__": lambda self: "singleton"},
    "__reduce__ giving items": {"__reduce__": lambda self: (list, (), None, iter(self.payload))},
    "__reduce__ giving a generator": {
        "__reduce__": lambda self: (dict, (), None, None, ((0, x) for x in self.payload))
    },
    "__reduce__ giving too much": {"__reduce__": lambda self: (list, (), None, None, None, store)},
    "__reduce__ giving nonsense": {"__reduce__": lambda self: 3},
    "__reduce_ex__": {"__reduce_ex__": lambda self, protocol: (list, ([protocol],))},
    "__new__": {"__new__": marked},
    "__getnewargs__": {"__new__": marked, "__getnewargs__": lambda self: (self.payload,)},
    "__getnewargs_ex__": {"__new__": marked, "__getnewargs_ex__": lambda self: ((), {"k": [1]})},
    "__getattr__": {
        "__getattr__": lambda self, name: (
            (lambda memo: "forwarded") if name == "__deepcopy__" else fail(AttributeError(name))
        )
    },
    "__getattr__ raising KeyError": {"__getattr__": lambda self, name: {}[name]},
    "__getattribute__": {
        "__getattribute__": lambda self, name: (
            (lambda memo: 1) if name == "__deepcopy__" else object.__getattribute__(self, name)
        )
    },
    "__setattr__": {"__setattr__": lambda self, name, value: fail(AssertionError(name))},
    "property over an attribute": {"payload": property(lambda self: fail(AssertionError()))},
    "__class__": {"__class__": property(lambda self: dict)},
    **{
        f"{name} set to None": {name: None}
        for name in ["__deepcopy__", "__getstate__", "__setstate__", "__getnewargs__"]
    },
}


@pytest.mark.parametrize("base", [Plain, nn.Module])
@pytest.mark.parametrize("hook", HOOKS)
def test_hooks_on_the_class(hook, base):
    source = base()
    vars(source)["payload"] = [torch.ones(2)]
    source.__class__ = subclass(base, **HOOKS[hook])
    same_outcome([source, source])


INSTANCE_HOOKS = {
    "__deepcopy__": lambda memo: ["replaced"],
    "__reduce_ex__": lambda protocol: (list, ([protocol],)),
    "__reduce__": lambda: (list, ([1],)),
    "__getstate__": lambda: {"only": [1]},
    "__setstate__": lambda state: fail(AssertionError()),
}


@pytest.mark.parametrize("base", [Plain, nn.Identity, collections.OrderedDict])
@pytest.mark.parametrize("name", INSTANCE_HOOKS)
def test_hooks_on_the_instance(name, base):
    same_outcome(having(base(), payload=torch.ones(1), **{name: INSTANCE_HOOKS[name]}))


@pytest.mark.parametrize("base", [Plain, nn.Identity])
@pytest.mark.parametrize("hook", ["__deepcopy__", "__getstate__", "__setstate__", "__reduce__"])
def test_a_base_class_that_changes_between_calls(hook, base):
    parent = subclass(base)
    source = having(subclass(parent)(), payload=[torch.ones(1)], other=2)
    same_copy(source)
    setattr(parent, hook, HOOKS[hook][hook])
    same_copy(source)
    delattr(parent, hook)
    same_copy(source)


def test_a_class_that_changes_during_the_call():
    def scenario(deepcopy):
        cls = subclass()
        change = Hook(lambda memo: setattr(cls, "__deepcopy__", lambda self, memo: "late"))
        before, _, after = deepcopy([cls(), change, cls()])
        return type(before) is cls, after

    assert same_result(scenario) == (True, "late")


def test_new_bases_between_calls():
    source = subclass(subclass())(payload=[1])
    same_copy(source)
    type(source).__bases__ = (subclass(__deepcopy__=lambda self, memo: "rebased"),)
    assert same_copy(source) == "rebased"


def test_a_class_that_becomes_abstract():
    source = subclass(abc.ABC)()
    same_copy(source)
    type(source).__abstractmethods__ = frozenset({"run"})
    same_error(source)


def test_a_new_class_at_the_address_of_a_dead_one():
    for round_ in range(40):
        hooks = {"__deepcopy__": lambda self, memo: "hooked"} if round_ % 2 else {}
        same_copy(subclass(**hooks)())
        gc.collect(0)


@pytest.mark.parametrize("cls", [nn.Parameter, torch.Tensor, nn.Module])
def test_a_replaced_hook_on_one_of_torchs_classes(cls, monkeypatch):
    source = [nn.BatchNorm1d(2)]
    same_copy(source)
    monkeypatch.setattr(cls, "__deepcopy__", lambda self, memo: None, raising=False)
    same_copy(source)


def test_a_replaced_module_getstate(monkeypatch):
    source = nn.Linear(1, 1)
    same_copy(source)
    monkeypatch.setattr(nn.Module, "__getstate__", lambda self: {**vars(self), "extra": 1})
    assert same_copy(source).extra == 1


REGISTERED = {
    "object": Plain,
    "module": nn.Identity,
    "set": set,
    "ordered dict": collections.OrderedDict,
    "list": list,
    "tensor": lambda: torch.ones(1),
}


@each(REGISTERED)
def test_a_copyreg_entry_that_comes_and_goes(build):
    source = Plain(first=build()) if build is not Plain else [Plain()]
    same_copy(source)
    with pytest.MonkeyPatch.context() as scope:
        scope.setitem(copyreg.dispatch_table, type(build()), lambda x: (str, ("registered",)))
        same_copy(source)
    same_copy(source)


@pytest.mark.parametrize("build", [Plain, nn.Identity, set, threading.Lock, lambda: torch.ones(1)])
def test_an_entry_in_the_copy_modules_own_table(build, monkeypatch):
    source = [build()]
    monkeypatch.setitem(copy._deepcopy_dispatch, type(source[0]), lambda x, memo: "registered")
    assert same_copy(source) == ["registered"]


def test_a_metaclass_that_cannot_be_hashed():
    meta = type("Meta", (type,), {"__eq__": lambda a, b: a is b})
    same_error([meta("Odd", (), {})()])


REFUSED = {
    "lock": threading.Lock,
    "generator": lambda: (i for i in ()),
    "module": lambda: sys,
    "memoryview": lambda: memoryview(b""),
    "mapping proxy": lambda: types.MappingProxyType({}),
    "dict view": lambda: {}.keys(),
    "unhashable copy of a key": lambda: {Hook(lambda memo: []): 1},
    "unhashable copy of a member": lambda: {Hook(lambda memo: [])},
    "interrupt": lambda: Hook(lambda memo: fail(KeyboardInterrupt())),
    "StopIteration in a tuple": lambda: (Hook(lambda memo: next(iter(()))),),
    "StopIteration in a set": lambda: {Hook(lambda memo: next(iter(())))},
    "StopIteration in arguments": lambda: Pair(Hook(lambda memo: next(iter(()))), 1),
}


@each(REFUSED)
def test_refusals(build):
    same_error(having(nn.Linear(1, 1), extra=[build()]))
