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

    # What an instance holds.

    # Gives the parts that are not in the `__dict__`, by name, and the attributes that only lead to
    # those parts.
    hidden_parts: Callable[[Any], tuple[dict[str, Any], frozenset[str]]] | None = None
    # A module's parameters, buffers and submodules, if they are not in the usual three dicts.
    registries: Callable[[Any], tuple[Any, Any, Any]] | None = None
    # Attributes that only serve torch's own code, so that `*` in a selector passes over them.
    private_fields: ClassVar[frozenset[str]] = frozenset()
    # Whether calling a method may change any tensor that the object holds, as an optimizer's `step`
    # does.
    steps_tensors = False
    # Set if an instance can be neither copied nor written. A tensor is refused if it has one of the
    # `refused_attributes`.
    refusal: Advice | None = None
    refused_attributes: ClassVar[Mapping[str, Advice]] = types.MappingProxyType({})

    def set_hidden_part(self, obj: Any, name: str, value: Any) -> None:
        raise NotImplementedError

    def hook_tables(self, obj: Any) -> list[tuple[str, Any]]:
        """The object's non-empty hook dicts, as (attribute name, dict) pairs."""
        return []

    def real_parameters(self, module: Any) -> dict[int, Any]:
        """By the `id` of each temporary that the module holds now, the parameter behind it."""
        return {}

    # How `clone` copies an instance. Each function takes the Cloner first.

    copy: Callable[[Any, Any], Any] | None = None
    # `copy` is not used for a class in which someone other than torch has defined one of these
    # hooks.
    yields_to: ClassVar[tuple[str, ...]] = ("__deepcopy__",)
    # Whether all of an instance's attributes are copied, unless a subclass has a hook that chooses.
    copies_every_attribute = False

    # Takes the place of `copy` in the shortcut for plain objects. By default `deepcopy` does.
    copy_plain: Callable[[Any, Any], Any] | None = None

    def parts_if_plain(self, obj: Any, hidden: dict[int, dict[str, Any]]) -> list[Any] | None:
        """The object's parts, or None if the shortcut for plain objects would copy it wrongly.

        Any `hidden_parts` that are read on the way go into `hidden`, by their holder's `id`.
        """
        return None

    def copy_wrapper(self, cloner: Any, x: Any) -> Any:
        """Copies the data of a tensor that has no storage of its own."""
        raise NotImplementedError

    def fixed_tensors(self, obj: Any) -> Iterable[tuple[Any, bool]]:
        """The tensors in `obj` that keep their dtype, each with whether it keeps its device too."""
        return ()

    # How an in-place call writes into an instance.

    # Gives this process's parts of a target and its source. Raises a Refusal if they differ.
    shards: Callable[[Any, Any], tuple[Any, Any]] | None = None
    before_write: Callable[[Any], None] | None = None
    # Gives the object's dicts that a loader may edit, and the other parts that a loader may change.
    changed_by_loader: Callable[[Any], tuple[list[Any], list[Any]]] | None = None

    # Attributes that record what was done to a module's weights, and are put back with the weights.
    weight_records: ClassVar[tuple[str, ...]] = ()

    def unsaved_state(self, module: Any) -> Iterable[str]:
        """The names of weights that the state dict leaves out, so that no write can copy them."""
        return ()

    def managers_above(self, module: Any) -> list[Any]:
        """The modules above `module` that have a `before_write` for its parameters."""
        return []

    def write_item(self, plan: Any, path: str, target: Any, source: Any) -> bool:
        """Adds a `copy_into` to the plan. False leaves that to the target's `load_state_dict`."""
        return False

    # How a snapshot restores an instance.

    # Given the Walk, a live object, the snapshot's and a Scope, adds the restore to the plan.
    restore: Callable[[Any, Any, Any, Any], None] | None = None
    # For state that is not in attributes: gives a copy of the state, and a function that sets it.
    inner_state: Callable[[Any], tuple[Any, Callable[[Any, Any], object]]] | None = None
    # For an object that `clone` shares: gives the part that a snapshot keeps a copy of, if any.
    global_state: Callable[[Any], Any] | None = None
    # True for machinery such as a lock, which a restore leaves as it is and where it is.
    stays = False
    # The names of a module's attributes that a restore leaves alone.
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
    """The `copy` of the class's kind, unless the class has a copy hook that takes precedence."""
    kind = kind_of(cls)
    return None if kind.copy and classes.has_foreign_hook(cls, *kind.yields_to) else kind.copy
