"""What an adapter can teach fastclone about a kind of object.

Each operation is a table of functions by class, as with `functools.singledispatch`. An adapter
registers for those in which its kind is unusual, and the general rules do the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from .._internals import classes

_Function = TypeVar("_Function", bound=Callable[..., Any])
# A dotted name, which is not imported, or a test of a class.
_Match = str | Callable[[type], bool]


class Operation(Generic[_Function]):
    def __init__(self, yields_to: tuple[str, ...] = ()) -> None:
        self._yields_to = yields_to
        self.entries: list[tuple[_Match, _Function, tuple[str, ...]]] = []
        self._nearest = classes.per_class(self._search)

    def register(
        self, *matches: _Match, yields_to: tuple[str, ...] | None = None
    ) -> Callable[[_Function], _Function]:
        """It serves subclasses too, unless they override a hook that it `yields_to`."""

        def add(function: _Function) -> _Function:
            hooks = self._yields_to if yields_to is None else yields_to
            self.entries += ((match, function, hooks) for match in matches)
            self._nearest = classes.per_class(self._search)
            return function

        return add

    def find(self, cls: type) -> _Function | None:
        """The function for the nearest base that has one."""
        function, hooks = self._nearest(cls)
        return None if hooks and classes.has_foreign_hook(cls, *hooks) else function

    def of(self, obj: object) -> _Function:
        """For an operation that every object of its kind has."""
        function = self.find(type(obj))
        assert function is not None
        return function

    def _search(self, cls: type) -> tuple[_Function | None, tuple[str, ...]]:
        for base in classes.bases_of(cls):
            for match, function, hooks in self.entries:
                if classes.loaded_class(match) is base if isinstance(match, str) else match(base):
                    return function, hooks
        return None, ()


class Mark(Operation[Callable[[], None]]):
    """A set of classes."""

    def add(self, *matches: _Match) -> None:
        self.register(*matches)(lambda: None)


# What it holds.

# By name, the parts that are not in its `__dict__`; and the attributes that only lead to those.
hidden_parts = Operation[Callable[[Any], tuple[dict[str, Any], frozenset[str]]]]()
set_hidden_part = Operation[Callable[[Any, str, Any], None]]()
# A module's parameters, buffers and submodules, each a mapping by name.
registries = Operation[Callable[[Any], tuple[Any, Any, Any]]]()
# Those that are not empty, each with the name of its attribute.
hook_tables = Operation[Callable[[Any], list[tuple[str, Any]]]]()
# By the `id` of each temporary that a module holds for now, the parameter that it stands for.
real_parameters = Operation[Callable[[Any], dict[int, Any]]]()
# Why a module cannot be copied or written, and the way out. Likewise for a tensor, by an attribute.
refusal = Operation[Callable[[Any], tuple[str, str]]]()
refused_attributes: dict[str, tuple[str, str]] = {}

# How `clone` copies it. The first three are given the Cloner first.

copy = Operation[Callable[[Any, Any], Any]](yields_to=("__deepcopy__",))
# The data of a tensor that has no storage of its own.
copy_wrapper = Operation[Callable[[Any, Any], Any]]()
# A tensor's table of post-accumulate hooks.
copy_step_hooks = Operation[Callable[[Any, Any, Any], Any]]()
# As a module is: with every attribute, unless a subclass has a hook that chooses.
copied_whole: list[type] = []
# The tensors in it that keep their type, and whether each keeps its device too.
fixed_tensors = Operation[Callable[[Any], Iterable[tuple[Any, bool]]]]()

# How an in-place call writes into it.

# The names of a module's weights that its state dict leaves out, so that no write could bring them.
unsaved_state = Operation[Callable[[Any], Iterable[str]]]()
# Given a target and its source, what this process writes of them. Raises a Refusal if they differ.
shards = Operation[Callable[[Any, Any], tuple[Any, Any]]]()
before_write = Operation[Callable[[Any], None]]()
# Each gives the modules above a given one that have a say in its parameters.
managers: list[Callable[[Any], list[Any]]] = []
# Given a Plan, a path, the object and a Source, adds the copy. False leaves that to its own loader.
write_item = Operation[Callable[[Any, str, Any, Any], bool]]()
# The dicts in it that a loader may edit, and the other parts that it may change.
changed_by_loader = Operation[Callable[[Any], tuple[list[Any], list[Any]]]]()

# How a snapshot restores it.

# Given a Restore, a live object, the snapshot's and a Scope, adds the restore.
restore = Operation[Callable[[Any, Any, Any, Any], None]]()
# For state that is not in its attributes: a copy of it, and a function that sets it on an object.
inner_state = Operation[Callable[[Any], tuple[Any, Callable[[Any, Any], object]]]]()
# Machinery, which a restore leaves as it is and where it is.
stays = Mark()
# For an object that `clone` shares, the part of it that a snapshot is to keep a copy of, if any.
global_state = Operation[Callable[[Any], Any]]()
