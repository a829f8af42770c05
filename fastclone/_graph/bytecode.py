"""What a function does with its variables, read from its bytecode.

This is what tells a hook that only logs, as `trainer.log.append(x)` does, from one that uses the
model that the trainer holds.
"""

from __future__ import annotations

import dis
import enum
import functools
import types
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_VARIABLE_LOADS = (*_GLOBAL_LOADS, "LOAD_DEREF", "LOAD_FAST", "STORE_FAST_LOAD_FAST")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_PUSHES_OR_CALLS = ("LOAD_", "PUSH_NULL", "PRECALL", "CALL", "KW_NAMES")
# These look at the top of the stack, and at nothing that it holds.
_TESTS = ("POP_JUMP", "TO_BOOL", "UNARY_NOT", "IS_OP", "CONTAINS_OP", "STORE_ATTR", "DELETE_ATTR")

# The key of a subscript that is computed.
ANY_KEY: Any = object()


class Item(NamedTuple):
    """A step to an item: `x[key]`, `x.get(key)` or `x.setdefault(key)`."""

    method: str
    key: Any = ANY_KEY


class End(enum.Enum):
    """What becomes of the value at the end of a chain of steps."""

    # It is tested or assigned into, so nothing inside it is read.
    TOUCHED = enum.auto()
    # It is called, or passed to a call, and the result is thrown away.
    REPORTED = enum.auto()
    RETURNED = enum.auto()
    USED = enum.auto()


class Use(NamedTuple):
    # Attribute names and Items: `self.log[0].append(x)` has three.
    steps: tuple[str | Item, ...]
    end: End


class Code(NamedTuple):
    """What a function and the functions nested in it do."""

    uses: dict[str, frozenset[Use]]
    globals: frozenset[str]
    # The uses of values that have no variable, such as the results of calls.
    other_uses: frozenset[Use]
    returns_a_value: bool
    # The `nonlocal` variables that it assigns, and those that it reads for anything but that.
    assigned: frozenset[str]
    read: frozenset[str]


@functools.lru_cache(maxsize=4096)
def read(code: types.CodeType) -> Code:
    reader = _Reader(code)
    uses = defaultdict(set, {name: set(reader.uses_of(name)) for name in reader.chains})
    global_names, other_uses = reader.globals, reader.other_uses()
    assigned, was_read = reader.nonlocals()
    if "getattr" in global_names:
        names = (text for text in code.co_consts if type(text) is str and text.isidentifier())
        other_uses.update(Use((name,), End.USED) for name in names)
    for nested in (constant for constant in code.co_consts if type(constant) is types.CodeType):
        inner = read(nested)
        for name, own in inner.uses.items():
            is_ours = name in inner.globals or name in nested.co_freevars
            (uses[name] if is_ours else other_uses).update(own)
        global_names |= inner.globals
        other_uses |= inner.other_uses
        assigned |= inner.assigned
        was_read |= inner.read
    return Code(
        {name: frozenset(own) for name, own in uses.items()},
        frozenset(global_names),
        frozenset(other_uses),
        reader.returns_a_value(),
        frozenset(assigned.intersection(code.co_freevars)),
        frozenset(was_read.intersection(code.co_freevars)),
    )


class _Chain(NamedTuple):
    use: Use
    # The local variable that the value is then stored in, whose uses are its uses too.
    alias: str | None = None


def _builds_nothing(step: dis.Instruction) -> bool:
    """Whether it pushes an empty container."""
    return step.opname.startswith("BUILD_") and step.arg == 0


class _Reader:
    def __init__(self, code: types.CodeType) -> None:
        everything = list(dis.get_instructions(code))
        self._steps = [step for step in everything if step.opname not in ("EXTENDED_ARG", "NOP")]
        # By offset, the position of the first instruction from there on that does anything.
        self._positions: dict[int, int] = {}
        position = 0
        for step in everything:
            self._positions[step.offset] = position
            position += step.opname not in ("EXTENDED_ARG", "NOP")
        self._in_a_chain: set[int] = set()
        self.globals = {s.argval for s in self._steps if s.opname in _GLOBAL_LOADS}
        self.chains: dict[str, set[_Chain]] = defaultdict(set)
        for at, step in enumerate(self._steps):
            if step.opname.startswith(_VARIABLE_LOADS):
                # Since 3.13, one instruction may name two variables.
                names = step.argval if type(step.argval) is tuple else (step.argval,)
                loaded = names[1:] if step.opname.startswith("STORE") else names
                for above, name in enumerate(reversed(loaded)):
                    self.chains[name].add(self._follow(at + 1, above))

    def uses_of(self, name: str, through: tuple[str, ...] = ()) -> Iterator[Use]:
        for use, alias in self.chains.get(name, ()):
            # Variables that are assigned to each other in many ways would multiply the uses.
            if alias is None or alias in (name, *through) or len(through) > 1:
                yield use
            else:
                yield Use(use.steps, End.TOUCHED)
                later = self.uses_of(alias, (name, *through))
                yield from (Use(use.steps + more.steps, more.end) for more in later)

    def other_uses(self) -> set[Use]:
        starts = (at for at, step in enumerate(self._steps) if step.opname in _ATTRIBUTE_LOADS)
        return {self._follow(at, 0).use for at in starts if at not in self._in_a_chain}

    def returns_a_value(self) -> bool:
        for last, step in zip(self._steps, self._steps[1:], strict=False):
            is_none = (last.opname, last.argval) == ("LOAD_CONST", None) and not step.is_jump_target
            if step.opname in ("RETURN_VALUE", "YIELD_VALUE") and not is_none:
                return True
        return any(s.opname == "RETURN_CONST" and s.argval is not None for s in self._steps)

    def nonlocals(self) -> tuple[set[str], set[str]]:
        """Those that are assigned, and those that a statement reads without assigning them."""
        assigned, was_read, in_statement = set(), set[str](), set()
        for step in self._steps:
            if step.opname == "LOAD_DEREF":
                in_statement.add(step.argval)
            elif step.opname == "STORE_DEREF":
                assigned.add(step.argval)
                in_statement.discard(step.argval)
            if step.opname.startswith(("STORE_", "POP_", "RETURN_", "YIELD_")):
                was_read |= in_statement
                in_statement.clear()
        return assigned, was_read | in_statement

    def _follow(self, at: int, above: int) -> _Chain:
        """Follows a value on the stack, with `above` others over it, to where it is used up."""
        steps: list[str | Item] = []
        while at < len(self._steps):
            step, last = self._steps[at], self._steps[at - 1]
            name, at = step.opname, at + 1
            if above == 0 and name in _ATTRIBUTE_LOADS:
                self._in_a_chain.add(at - 1)
                steps.append(step.argval)
            elif above == 0 and (name, step.arg) in (("COPY", 1), ("DUP_TOP", None)):
                # An augmented assignment, such as `self.calls += 1`.
                continue
            elif self._only_touches(at - 1, above):
                return _Chain(Use(tuple(steps), End.TOUCHED))
            elif above == 0 and name.startswith("STORE_FAST"):
                alias = step.argval[0] if type(step.argval) is tuple else step.argval
                return _Chain(Use(tuple(steps), End.USED), alias)
            elif above == 0 and name == "RETURN_VALUE":
                return _Chain(Use(tuple(steps), End.RETURNED))
            elif "JUMP" in name or name == "FOR_ITER":
                # Either branch leaves the stack as deep, so one is enough.
                jumps = name in ("JUMP_FORWARD", "FOR_ITER")
                above += dis.stack_effect(step.opcode, step.arg, jump=jumps)
                at = self._positions[step.argval] if jumps else at
                if above < 0 or name in ("JUMP_BACKWARD", "JUMP_ABSOLUTE"):
                    break
                continue
            elif above == 0 and not (name.startswith(_PUSHES_OR_CALLS) or _builds_nothing(step)):
                break
            above += dis.stack_effect(step.opcode, step.arg)
            if above > 0 or name in (*_ATTRIBUTE_LOADS, "PRECALL", "KW_NAMES"):
                continue
            # Since 3.14 a subscript is one of the binary operators.
            is_subscript = name == "BINARY_SUBSCR" or (name, step.argrepr) == ("BINARY_OP", "[]")
            if above == 0 and is_subscript:
                is_constant = last.opname in _CONSTANT_LOADS and type(last.argval) in (int, str)
                is_constant &= not step.is_jump_target
                steps.append(Item("__getitem__", last.argval if is_constant else ANY_KEY))
            elif not name.startswith("CALL"):
                break
            elif above == 0 and steps and steps[-1] in ("get", "setdefault"):
                steps[-1] = Item(str(steps[-1]))
            else:
                is_dropped = self._steps[at].opname == "POP_TOP"
                return _Chain(Use(tuple(steps), End.REPORTED if is_dropped else End.USED))
        return _Chain(Use(tuple(steps), End.USED))

    def _only_touches(self, at: int, above: int) -> bool:
        step = self._steps[at]
        if above == 1:
            is_added_to = step.argrepr == "+=" or step.opname == "INPLACE_ADD"
            return is_added_to or step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "IS_OP")
        if above == 0 and step.opname.startswith(("PRECALL", "CALL")) and step.arg == 1:
            before = (self._steps[n] for n in range(at - 1, -1, -1))
            calls = (s for s in before if s.opname not in _ATTRIBUTE_LOADS)
            next(calls)
            callee = next((s for s in calls if s.opname != "PUSH_NULL"), step)
            return (callee.opname, callee.argval) == ("LOAD_GLOBAL", "len")
        return above == 0 and step.opname.startswith(_TESTS)
