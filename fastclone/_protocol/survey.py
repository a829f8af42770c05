"""The survey of csrc/python/survey.h in Python, for where there is no native module.

It goes by the same categories, and `fastclone/_C.pyi` describes its methods.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from .._internals import classes, stdlib
from .categories import Category

_SKIPPED = frozenset({"atom", "constant"})
_SEQUENCES = frozenset({"list", "tuple", "named tuple", "set"})
_INSTANCES = frozenset({"ordered dict", "object", "module"})
_BUILTIN = frozenset({*_SKIPPED, "list", "tuple", "dict"})


def _category_of(classify: Callable[[type], Category], cls: type) -> Category:
    category = classify(cls)
    is_registered = cls in stdlib.COPIERS or cls in stdlib.REDUCERS
    return "opaque" if is_registered and category not in _BUILTIN else category


class RawSurvey:
    def __init__(self, classify: Callable[[type], Category]) -> None:
        self._categories = classes.Answers(functools.partial(_category_of, classify))
        # The values keep the objects alive, so that no `id` is reused.
        self._seen: dict[int, Any] = {}
        self._holder: int | None = None
        # By a part's `id`, the `id`s of its holders.
        self._holders: dict[int, list[int]] = defaultdict(list)

    def note_holder(self, holder: object) -> None:
        self._holder = id(holder)

    def leading_to(self, ids: list[int]) -> list[int]:
        found = set(ids)
        for key in (ids := list(found)):
            ids += (latest := set(self._holders[key]) - found)
            found |= latest
        return ids

    def scan(
        self, root: list[Any], memo: Container[int] | None, list_objects: bool
    ) -> tuple[list[Tensor], list[Any], list[Any]]:
        categories, seen, ends = self._categories, self._seen, memo or ()
        tensors, stops, objects = list[Tensor](), list[Any](), list[Any]()
        pending: list[tuple[int | None, Any]] = [(self._holder, root)]
        for holder, parts in pending:
            for obj in parts:
                if (category := categories[type(obj)]) in _SKIPPED:
                    continue
                if list_objects:
                    objects.append(obj)
                if holder:
                    self._holders[id(obj)].append(holder)
                if category == "ordered dict" and not (obj or obj.__dict__):
                    continue
                if (key := id(obj)) in seen or key in ends:
                    continue
                seen[key] = obj
                if category == "dict":
                    pending += [(holder and key, [*obj.values(), *obj])] if obj else ()
                elif category in _SEQUENCES:
                    pending += [(holder and key, list(obj))] if obj else ()
                elif category in ("tensor", "parameter"):
                    tensors.append(obj)
                    pending += [(holder and key, [obj.__dict__])] if obj.__dict__ else ()
                elif category in _INSTANCES and has_no_own_hooks(own := obj.__dict__):
                    items = (
                        [*dict.values(obj), *dict.keys(obj)] if category == "ordered dict" else ()
                    )
                    pending.append((holder and key, [own, *items]))
                else:
                    stops.append(obj)
        return tensors, stops, objects


def has_no_own_hooks(attributes: dict[Any, Any]) -> bool:
    """Whether an instance's attributes have no dunder name, which could be a copy hook."""
    try:
        names = "/".join(attributes)
    except TypeError:
        return False
    is_exact = type(attributes) is dict
    return is_exact and ("__" not in names or not any(n[:2] == n[-2:] == "__" for n in attributes))
