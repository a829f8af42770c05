"""What a function does with its variables, read from its bytecode.

This is what tells a hook that only logs, as `trainer.log.append(x)` does, from one that uses the
model that the trainer holds.
"""

from __future__ import annotations

import dis
import enum
import functools
import itertools
import sys
import types
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_VARIABLE_LOADS = (*_GLOBAL_LOADS, "LOAD_DEREF", "LOAD_FAST", "STORE_FAST_LOAD_FAST")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_PUSHES_OR_CALLS = ("LOAD_", "PUSH_NULL", "PRECALL", "CALL", "KW_NAMES")
# Instructions that test the value on top of the stack, and read nothing inside it.
_TESTS = ("POP_JUMP", "TO_BOOL", "UNARY_NOT", "IS_OP")
_TESTING_BUILTINS = ("len", "bool", "type", "isinstance", "hasattr", "callable")
# How far below its own place a called value leaves the result. Arguments lie further down.
_CALLEE_DEPTH = -1 if (3, 11) <= sys.version_info < (3, 13) else 0

# Stands for the key of a subscript that is computed at run time.
ANY_KEY: Any = object()
# Stands for the name of an attribute that is computed at run time.
ANY_NAME = "*"


class Item(NamedTuple):
    """A step to an item: `x[key]`, `x.get(key)`, `x.setdefault(key)` or `key in x`."""

    method: str
    key: Any = ANY_KEY


class End(enum.Enum):
    """What becomes of the value at the end of a chain of steps."""

    # The value is tested, so nothing inside it is read.
    TESTED = enum.auto()
    # An attribute or an item of the value is assigned, or the value is the left side of `+=`.
    ASSIGNED = enum.auto()
    # The value is called, or passed to a call, and the result is thrown away.
    REPORTED = enum.auto()
    RETURNED = enum.auto()
    USED = enum.auto()


class Use(NamedTuple):
    # Attribute names and Items: `self.log[0].append(x)` has three.
    steps: tuple[str | Item, ...]
    end: End
    # Whether the value is called. `end` then says what becomes of the result.
    is_called: bool = False


class Code(NamedTuple):
    """What a function and the functions nested in it do."""

    uses: dict[str, frozenset[Use]]
    globals: frozenset[str]
    # The uses of values that have no variable, such as the results of calls.
    other_uses: frozenset[Use]
    returns_a_value: bool
    # Whether the code returns anything but None or the result of a call that is among its uses.
    returns_its_own: bool
    # Whether the code names one of torch's in-place operators, or passes `out=` or `inplace=`.
    works_in_place: bool
    imports: frozenset[str]
    # The `nonlocal` variables that the code assigns, and those that it reads other than to update
    # them.
    assigned: frozenset[str]
    read: frozenset[str]


@functools.lru_cache(maxsize=4096)
def read(code: types.CodeType) -> Code:
    reader = _Reader(code)
    uses = defaultdict(set, {name: set(reader.uses_of(name)) for name in reader.chains})
    global_names, other_uses = reader.globals, reader.other_uses()
    assigned, was_read = reader.nonlocals()
    returns_its_own, imports = reader.returns_a_value(reader.returned_calls), reader.imports
    works_in_place = _works_in_place(code)
    texts = [text for text in code.co_consts if type(text) is str and text.isidentifier()]
    if not {"getattr", "attrgetter"}.isdisjoint(code.co_names):
        other_uses.update(Use((text,), End.USED) for text in texts)
    if "globals" in global_names:
        global_names.update(texts)
        uses.update((text, {Use((), End.USED)}) for text in texts)
    for nested in (constant for constant in code.co_consts if type(constant) is types.CodeType):
        inner = read(nested)
        for name, own in inner.uses.items():
            is_ours = name in inner.globals or name in nested.co_freevars
            (uses[name] if is_ours else other_uses).update(own)
        global_names |= inner.globals
        other_uses |= inner.other_uses
        assigned |= inner.assigned
        was_read |= inner.read
        imports |= inner.imports
        works_in_place |= inner.works_in_place
        # A nested function may be registered as a hook. A comprehension's value stays here.
        returns_its_own |= inner.returns_its_own and not nested.co_name.endswith(("comp>", "expr>"))
    return Code(
        {name: frozenset(own) for name, own in uses.items()},
        frozenset(global_names),
        frozenset(other_uses),
        reader.returns_a_value(()),
        returns_its_own,
        works_in_place,
        frozenset(imports),
        frozenset(assigned.intersection(code.co_freevars)),
        frozenset(was_read.intersection(code.co_freevars)),
    )


def _works_in_place(code: types.CodeType) -> bool:
    keywords = {name for names in code.co_consts if type(names) is tuple for name in names}
    operators = (name for name in code.co_names if name.endswith("_") and name[-2:] != "__")
    return any(operators) or not keywords.isdisjoint(("out", "inplace"))


class _Chain(NamedTuple):
    use: Use
    # The local variable that the value is then stored in, whose uses are its uses too.
    alias: str | None = None


def _builds_nothing(step: dis.Instruction) -> bool:
    """Whether the instruction pushes an empty container."""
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
        self.imports = {s.argval for s in self._steps if s.opname == "IMPORT_NAME"}
        # The position of each `return` that gives back the result of calling a variable's chain.
        self.returned_calls: set[int] = set()
        self.chains: dict[str, set[_Chain]] = defaultdict(set)
        for at, step in enumerate(self._steps):
            if step.opname.startswith(_VARIABLE_LOADS):
                # Since 3.13, one instruction may name two variables.
                names = step.argval if type(step.argval) is tuple else (step.argval,)
                loaded = names[1:] if step.opname.startswith("STORE") else names
                for above, name in enumerate(reversed(loaded)):
                    # Since 3.13, this is how a cell is handed to a nested function.
                    if "FAST" in step.opname and name in (*code.co_cellvars, *code.co_freevars):
                        continue
                    builtin = self._builtin_before(at) if above == len(loaded) - 1 else ""
                    self.chains[name].add(self._follow(at + 1, above, builtin))

    def uses_of(self, name: str, through: tuple[str, ...] = ()) -> Iterator[Use]:
        for use, alias in self.chains.get(name, ()):
            # Variables that are assigned to each other in many ways would multiply the uses.
            if alias is None or alias in (name, *through) or len(through) > 1:
                yield use
            else:
                yield Use(use.steps, End.TESTED)
                later = self.uses_of(alias, (name, *through))
                yield from (more._replace(steps=use.steps + more.steps) for more in later)

    def other_uses(self) -> set[Use]:
        starts = (at for at, step in enumerate(self._steps) if step.opname in _ATTRIBUTE_LOADS)
        uses = {self._follow(at, 0).use for at in starts if at not in self._in_a_chain}
        imported = (step.argval for step in self._steps if step.opname == "IMPORT_FROM")
        return uses | {Use((name,), End.USED) for name in imported}

    def returns_a_value(self, except_at: Container[int]) -> bool:
        for at, (last, step) in enumerate(itertools.pairwise(self._steps), 1):
            is_none = (last.opname, last.argval) == ("LOAD_CONST", None) or at in except_at
            if step.opname in ("RETURN_VALUE", "YIELD_VALUE") and (
                step.is_jump_target or not is_none
            ):
                return True
        return any(s.opname == "RETURN_CONST" and s.argval is not None for s in self._steps)

    def nonlocals(self) -> tuple[set[str], set[str]]:
        """The `nonlocal` variables that are assigned, and those read other than to update them."""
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

    def _builtin_before(self, at: int) -> str:
        """The global loaded just before `at`, which may be a builtin that takes the value."""
        before = self._steps[at - 1]
        return before.argval if before.opname == "LOAD_GLOBAL" else ""

    def _follow(self, at: int, above: int, builtin: str = "") -> _Chain:
        """Follows a value on the stack, with `above` others over it, to where it is used up."""
        steps: list[str | Item] = []
        # The instructions that have pushed the values above the followed one.
        pushed: list[dis.Instruction] = []
        while at < len(self._steps):
            step, last = self._steps[at], self._steps[at - 1]
            name, at = step.opname, at + 1
            if above == 0 and name in _ATTRIBUTE_LOADS:
                self._in_a_chain.add(at - 1)
                steps.append(step.argval)
                pushed.clear()
            elif above == 0 and (name, step.arg) in (("COPY", 1), ("DUP_TOP", None)):
                # An augmented assignment, such as `self.calls += 1`.
                continue
            elif above == 0 and name == "CONTAINS_OP":
                return _Chain(Use((*steps, Item("__contains__")), End.TESTED))
            elif end := _end_without_reading(step, above):
                return _Chain(Use(tuple(steps), end))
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
                pushed += [step] if above > 0 and name != "PRECALL" else []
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
            elif above >= _CALLEE_DEPTH:
                return _Chain(Use(tuple(steps), self._end_of_result(at), is_called=True))
            elif builtin in ("getattr", "vars"):
                steps.append("__dict__" if builtin == "vars" else _name_given(pushed))
                above, builtin = 0, ""
            elif builtin in (*_TESTING_BUILTINS, "setattr"):
                end = End.ASSIGNED if builtin == "setattr" else End.TESTED
                return _Chain(Use(tuple(steps), end))
            else:
                is_dropped = self._steps[at].opname == "POP_TOP"
                return _Chain(Use(tuple(steps), End.REPORTED if is_dropped else End.USED))
            pushed.clear()
        return _Chain(Use(tuple(steps), End.USED))

    def _end_of_result(self, at: int) -> End:
        if self._steps[at].opname == "RETURN_VALUE":
            self.returned_calls.add(at)
            return End.RETURNED
        return End.REPORTED if self._steps[at].opname == "POP_TOP" else End.USED


def _name_given(arguments: list[dis.Instruction]) -> str:
    """The name in a call of `getattr`, from the instructions after its first argument."""
    is_constant = arguments and all(step.opname.startswith("LOAD_") for step in arguments)
    name = arguments[0].argval if is_constant and arguments[0].opname == "LOAD_CONST" else None
    return name if type(name) is str else ANY_NAME


def _end_without_reading(step: dis.Instruction, above: int) -> End | None:
    name = step.opname
    is_augmented = name.startswith("INPLACE_") or (name == "BINARY_OP" and "=" in step.argrepr)
    if above == 1 and (is_augmented or name in ("STORE_SUBSCR", "DELETE_SUBSCR")):
        return End.ASSIGNED
    if above == 0 and name in ("STORE_ATTR", "DELETE_ATTR"):
        return End.ASSIGNED
    is_test = name.startswith(_TESTS) if above == 0 else (above, name) == (1, "IS_OP")
    return End.TESTED if is_test else None
