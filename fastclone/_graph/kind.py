"""`Kind`: what is unusual about a class. The kinds themselves are in `_kinds/`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from .._internals import classes

# A dotted name, which is not imported, or a test of a class.
Match = str | Callable[[type], bool]
# Why something is refused, and what to do instead.
Advice = tuple[str, str]


class Kind:
    """The general rules. A subclass names its classes, and defines only what differs for them.

    `class Lock(Kind, of=["_thread.LockType"])` serves subclasses of that class too. Where several
    kinds fit, each member comes from the kind of the nearest base that defines it. A member that is
    None here leaves the work to the general rule.
    """

    def __init_subclass__(cls, of: Iterable[Match] = ()) -> None:
        if "copy" in vars(cls) and "yields_to" not in vars(cls):
            cls.yields_to = Kind.yields_to
        if of:
            registered.extend((match, cls) for match in of)
            kind_of.cache_clear()

    # What it holds.

    # By name, the parts that are not in its `__dict__`, and the attributes that only lead to them.
    hidden_parts: Callable[[Any], tuple[dict[str, Any], frozenset[str]]] | None = None
    # A module's parameters, buffers and submodules, if they are not in the usual three dicts.
    registries: Callable[[Any], tuple[Any, Any, Any]] | None = None
    # Attributes that only serve torch's own code, so that `*` in a selector passes over them.
    private_fields: ClassVar[frozenset[str]] = frozenset()
    # Whether calling a method may change any tensor that it holds, as an optimizer's `step` does.
    steps_tensors = False
    # Set if it can be neither copied nor written. A tensor is refused by an attribute that it has.
    refusal: Advice | None = None
    refused_attributes: ClassVar[Mapping[str, Advice]] = types.MappingProxyType({})

    def set_hidden_part(self, obj: Any, name: str, value: Any) -> None:
        raise NotImplementedError

    def hook_tables(self, obj: Any) -> list[tuple[str, Any]]:
        """The object's non-empty hook dicts, as (attribute name, dict) pairs."""
        return []

    def real_parameters(self, module: Any) -> dict[int, Any]:
        """By the `id` of each temporary that it holds for now, the parameter behind that."""
        return {}

    # How `clone` copies it. The functions are given the Cloner first.

    copy: Callable[[Any, Any], Any] | None = None
    # `copy` is not used for a class in which someone other than torch has defined one of these.
    yields_to: ClassVar[tuple[str, ...]] = ("__deepcopy__",)
    # Whether all of its attributes are copied, unless a subclass has a hook that chooses.
    copies_every_attribute = False

    # Takes the place of `copy` in the shortcut for plain objects. By default `deepcopy` does.
    copy_plain: Callable[[Any, Any], Any] | None = None

    def parts_if_plain(self, obj: Any, hidden: dict[int, dict[str, Any]]) -> list[Any] | None:
        """Its parts, if the shortcut gets it right. It enters any `hidden_parts` that it reads."""
        return None

    def copy_wrapper(self, cloner: Any, x: Any) -> Any:
        """Copies the data of a tensor that has no storage of its own."""
        raise NotImplementedError

    def fixed_tensors(self, obj: Any) -> Iterable[tuple[Any, bool]]:
        """The tensors in it that keep their type, each with whether it keeps its device too."""
        return ()

    # How an in-place call writes into it.

    # Gives this process's parts of a target and its source. Raises a Refusal if they differ.
    shards: Callable[[Any, Any], tuple[Any, Any]] | None = None
    before_write: Callable[[Any], None] | None = None
    # Gives the dicts in it that a loader may edit, and the other parts that a loader may change.
    changed_by_loader: Callable[[Any], tuple[list[Any], list[Any]]] | None = None

    # Lists and flags that say what has been done to a module's weights, and go back with those.
    weight_records: ClassVar[tuple[str, ...]] = ()

    def unsaved_state(self, module: Any) -> Iterable[str]:
        """The names of weights that its state dict leaves out, so that no write can bring them."""
        return ()

    def managers_above(self, module: Any) -> list[Any]:
        """The modules around it that have a `before_write` for its parameters."""
        return []

    def write_item(self, plan: Any, path: str, target: Any, source: Any) -> bool:
        """Adds a `copy_into` to the plan. False leaves that to the target's `load_state_dict`."""
        return False

    # How a snapshot restores it.

    # Given the Walk, a live object, the snapshot's and a Scope, adds the restore to the plan.
    restore: Callable[[Any, Any, Any, Any], None] | None = None
    # For state that is not in its attributes: gives a copy of it, and a function that sets it.
    inner_state: Callable[[Any], tuple[Any, Callable[[Any, Any], object]]] | None = None
    # For an object that `clone` shares: gives the part that a snapshot keeps a copy of, if any.
    global_state: Callable[[Any], Any] | None = None
    # True for machinery such as a lock, which a restore leaves as it is and where it is.
    stays = False
    # The attributes of a module that are such machinery.
    staying_fields: ClassVar[frozenset[str]] = frozenset()


registered: list[tuple[Match, type[Kind]]] = []


@classes.per_class
def kind_of(cls: type) -> Kind:
    found = (
        kind
        for base in classes.bases_of(cls)
        for match, kind in registered
        if (classes.loaded_class(match) is base if isinstance(match, str) else match(base))
    )
    kinds: tuple[Any, ...] = tuple(dict.fromkeys(found))
    return _combined(kinds)


@functools.cache
def _combined(kinds: tuple[Any, ...]) -> Kind:
    combined: Kind = type("Combined", (*kinds, Kind), {})()
    return combined


def copier_of(cls: type) -> Callable[[Any, Any], Any] | None:
    """Its kind's `copy`, unless the class has a hook of its own that takes precedence."""
    kind = kind_of(cls)
    return None if kind.copy and classes.has_foreign_hook(cls, *kind.yields_to) else kind.copy
