"""What a function's code can name: globals, attributes, and the items of its variables."""

from __future__ import annotations

import dis
import functools
import itertools
import math
import types
from typing import Any, NamedTuple

from .._internals import classes
from . import closures
from .objects import is_a

_WRITING_METHODS = frozenset({"append", "appendleft", "add", "extend", "update", "clear"})
_ITEM_METHODS = frozenset({"get", "setdefault"})


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    # How many levels of items are read from each variable: none in `log.append(x)`, one in
    # `log[key].append(x)`, and all if it is used for more than adding to it.
    depths: dict[str, float]
    # The attributes that it assigns, and its strings, from which `setattr` may get a name.
    assigned: frozenset[str]
    # Whether it assigns any attribute or item, or adds to a container.
    writes: bool


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    global_names: set[str] = set()
    attributes: set[str] = set()
    uses: list[tuple[str, float]] = []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for position, step in enumerate(steps):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            attributes.add(step.argval)
        elif step.opname.startswith(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                global_names.add(step.argval)
                if step.argval == "getattr":
                    attributes.update(_names_for_getattr(code, steps[position + 1 :]))
            # Since 3.13, one instruction may load two variables.
            loaded = step.argval if type(step.argval) is tuple else (step.argval,)
            for above, name in enumerate(reversed(loaded)):
                uses.append((name, _depth_read(steps[position + 1 :], above)))
    assigned = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    writes = bool(assigned) or any(step.opname == "STORE_SUBSCR" for step in steps)
    writes |= "setattr" in global_names or not _WRITING_METHODS.isdisjoint(attributes)
    assigned.update(text for text in code.co_consts if type(text) is str and text.isidentifier())
    for inner in (names_in(c) for c in code.co_consts if is_a(c, types.CodeType)):
        global_names |= inner.globals
        attributes |= inner.attributes
        uses += inner.depths.items()
        assigned |= inner.assigned
        writes |= inner.writes
    # Sorted, so that the deepest use of each is the one that stays.
    depths = dict(sorted(uses))
    return Names(
        frozenset(global_names), frozenset(attributes), depths, frozenset(assigned), writes
    )


def _names_for_getattr(code: types.CodeType, following: list[dis.Instruction]) -> list[str]:
    """The literal in a plain `getattr(x.y, "name")`. Any other may be given any string at hand."""
    loads = list(itertools.takewhile(lambda step: step.opname.startswith("LOAD_"), following))
    arguments, call = [s for s in loads if s.opname != "LOAD_ATTR"], following[len(loads)]
    is_plain = "CALL" in call.opname and call.arg == len(arguments) > 1
    is_literal = is_plain and arguments[1].opname == "LOAD_CONST"
    constants = [arguments[1].argval] if is_literal else code.co_consts
    return [constant for constant in constants if type(constant) is str]


def _depth_read(following: list[dis.Instruction], above: int) -> float:
    """Follows a loaded value, with `above` others over it on the stack, to where it is used."""
    depth, gets_item = 0, False
    for step in following:
        name = step.opname
        if above == 1 and name == "STORE_SUBSCR":
            return depth
        # Since 3.14 a subscript is one of the binary operators.
        is_subscript = name == "BINARY_SUBSCR" or (name, step.argrepr) == ("BINARY_OP", "[]")
        if above == 0 and name in ("LOAD_ATTR", "LOAD_METHOD"):
            if step.argval in _WRITING_METHODS:
                return depth
            if not (gets_item := step.argval in _ITEM_METHODS):
                break
        elif (above == 0 and not name.startswith("LOAD_")) or "JUMP" in name:
            break
        above += dis.stack_effect(step.opcode, step.arg)
        if above == 0 and (is_subscript or (gets_item and name.startswith("CALL"))):
            depth, gets_item = depth + 1, False
        elif above <= 0:
            break
    return math.inf


def names_behind(members: list[Any]) -> list[Names]:
    """Of the user's functions among these, and behind any decorators."""
    functions = filter(classes.is_users, members + closures.reachable(members))
    return [names_in(function.__code__) for function in functions]


def methods_of(cls: type) -> list[Names]:
    """The code that this very class runs after its constructor."""
    return names_behind([m for name, m in classes.namespace_of(cls).items() if name != "__init__"])
