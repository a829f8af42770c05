"""What a step in a function's code would find, looked up without running any code.

`package` is the top-level package of the code that takes the step.
"""

from __future__ import annotations

import inspect
import threading
import types
from typing import Any

from .._internals import classes, handles, stdlib
from . import closures
from .bytecode import ANY_KEY, End, Item, Use
from .objects import attributes, is_a, is_value, registry_of, slots, values_of
from .walks import ABSENT


def items(container: Any, step: Item) -> list[Any]:
    if type(container) is types.MappingProxyType:
        container = closures.captures(container)[0][1]
    if is_a(container, dict):
        is_any = step.key is ANY_KEY
        return list(dict.values(container)) if is_any else [dict.get(container, step.key)]
    values = values_of(container)
    return values[step.key :][:1] if type(step.key) is int else values


def own_attribute(obj: Any, name: str) -> Any:
    own = stdlib.of_this_thread(obj) if is_a(obj, threading.local) else attributes(obj)
    if name == "__dict__":
        return own
    if name in own:
        return own[name]
    if (registry := registry_of(obj, name)) is not None:
        return own[registry][name]
    return next((value for slot, value in slots(obj) if slot.__name__ == name), ABSENT)


def definitions(cls: type, name: str) -> list[Any]:
    spaces = map(classes.namespace_of, classes.bases_of(cls)[:-1])
    return [space[name] for space in spaces if name in space]


def is_followed(holder: Any, package: str) -> bool:
    """Whether a class or an imported module is the program's own."""
    space = vars(holder)
    name = str(space.get("__module__") or space.get("__name__"))
    is_package = is_installed(str(space.get("__file__")))
    return not (classes.is_library(name) or (is_package and name.partition(".")[0] != package))


def static_member(holder: Any, name: str, package: str) -> list[Any]:
    if not is_followed(holder, package):
        return []
    found = definitions(holder, name) if is_a(holder, type) else [vars(holder).get(name)]
    return [bound(member, holder) for member in found]


def bound(member: Any, cls: Any) -> Any:
    """A static or a class method as looking it up on `cls` gives it. Any other member unchanged."""
    if is_a(member, classmethod):
        return types.MethodType(member.__func__, cls)
    return member.__func__ if is_a(member, staticmethod) else member


def names_of(obj: Any, package: str) -> set[str]:
    """The names of the attributes through which code may go on from an escaped object."""
    if is_a(obj, (type, types.ModuleType)):
        return set(vars(obj)) if is_followed(obj, package) else set()
    if handles.is_opaque(type(obj)):
        return set()
    own = (base for base in classes.bases_of(type(obj)) if not classes.is_library(base.__module__))
    return set(attributes(obj)).union(*map(classes.namespace_of, own))


def package_of(function: Any) -> str:
    return classes.defining_module(function).partition(".")[0]


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_foreign(function: types.FunctionType, package: str) -> bool:
    """Whether `function` belongs to an installed package other than `package`."""
    return is_installed(function.__code__.co_filename) and package_of(function) != package


def is_installed_helper(value: Any, caller: types.FunctionType) -> bool:
    """Whether `value` is an installed package's function, whose globals never lead to a model."""
    if type(value) is not types.FunctionType:
        return False
    # A decorator, such as `torch.no_grad()`, may wrap one of the program's own.
    function = inspect.unwrap(value, stop=lambda f: type(f) is not types.FunctionType)
    if type(function) is not types.FunctionType:
        function = value
    is_elsewhere = function.__globals__ is not caller.__globals__
    return is_elsewhere and is_installed(function.__code__.co_filename)


def reads_only_values(obj: Any, use: Use) -> bool:
    """Whether the use only tests the object, or reads a number, a flag or a text in it."""
    found = [obj]
    for step in use.steps:
        if isinstance(step, str):
            found = [own_attribute(holder, step) for holder in found]
        elif all(is_a(holder, (dict, list, tuple)) for holder in found):
            found = [item for holder in found for item in items(holder, step)]
        else:
            return False
    if use.end is End.ASSIGNED or any(value is ABSENT for value in found):
        return False
    return use.end is End.TESTED or (bool(use.steps) and all(map(is_value, found)))
