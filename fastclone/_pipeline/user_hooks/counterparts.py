"""Pairs the modules and weights that a copy hook has built itself with the source's, by name.

The hook's objects then count as the copies, so that an optimizer, a tie or a back reference
elsewhere finds them.
"""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import Tensor, nn

from ... import _graph
from ..._graph import Pair, bytecode, closures, is_a, modules
from ..._internals import classes, forks, memory, torch_nn
from ..cloner import Cloner, Context, Replica
from ..index import everything_in
from .recopy import Replacements

_HOOK_FIELDS = sorted(name for name in torch_nn.MODULE_FIELDS if "_hook" in name)


class Counterparts:
    def __init__(
        self, context: Context, replica: Replica, cloner: Cloner, replacements: Replacements
    ) -> None:
        self._context, self._replica, self._cloner = context, replica, cloner
        self._replacements = replacements
        self._selected = {*context.selection.memo_entries(), *context.selection.aliased}
        # By `id`, the source's parts that have a counterpart.
        self._paired: set[int] = set()

    @forks.cached_property
    def _in_result(self) -> dict[int, Any]:
        return everything_in(
            [self._replica.result, *(new for _, new in self._replacements.values())]
        )

    @forks.cached_property
    def _buffers(self) -> set[int]:
        holders = (obj for obj in self._context.index.members.values() if is_a(obj, nn.Module))
        tables = (vars(module).get(torch_nn.BUFFERS, {}) for module in holders)
        return {id(buffer) for table in tables for _, buffer in table.items()}

    def pair(self, hooked: list[tuple[Any, Any]]) -> None:
        memo = self._cloner.memo
        vars(self).pop("_in_result", None)
        hooked = [pair for pair in hooked if not _has_used_the_memo(*pair, memo)]
        copies = set(map(id, memo.values())) if hooked else set()
        rebuilt, unlike = [], []
        for root, result in hooked:

            def is_hooks_own(old: Any, new: Any, root: Any = root) -> bool:
                is_known = new is old or id(new) in copies or id(old) in self._selected
                return old is root or not (is_known or id(new) in self._context.index.members)

            def enters(old: Any, new: Any) -> bool:
                return not is_a(old, (Tensor, set, frozenset)) and is_hooks_own(old, new)

            pairs = [
                pair
                for pair in _graph.walk_pairs(root, result, enters, _public_parts)
                if any(is_a(pair.old, cls) and is_a(pair.new, cls) for cls in (Tensor, nn.Module))
                if is_hooks_own(pair.old, pair.new)
            ]
            # A state hook leaves things out on purpose, unless it builds the weights anew.
            tables = (vars(p.old).get(torch_nn.PARAMETERS) for p in pairs if is_a(p.old, nn.Module))
            builds_anew = any(table and id(table) not in memo for table in tables)
            builds_anew &= any(torch_nn.is_parameter(pair.old) for pair in pairs)
            may_lose = builds_anew or self._cloner.find_hook(root) is not None
            for pair in pairs:
                old, new = pair.old, pair.new
                is_reshaped = may_lose and old is not root and _has_other_parameters(old, new)
                if is_reshaped or not _graph.is_like(old, new):
                    unlike += [pair] if may_lose and old is not root else []
                elif is_a(old, nn.Module):
                    self._pair_modules(old, new)
                    rebuilt += [(old, new)] if may_lose else []
                elif old is root:
                    self._tie_to_its_views(old, new)
                else:
                    self._pair_tensors(pair, may_lose)
        for pair in unlike:
            self._replace_unlike(pair)
        for old, new in rebuilt:
            if memo[id(old)] is new and (twin := _with_missing_parts(old, new, self._cloner)):
                self._replacements.add(new, twin)

    def _pair_modules(self, old: nn.Module, new: nn.Module) -> None:
        known = self._cloner.memo.get(id(old), new)
        if id(old) in self._paired:
            return self._replacements.add(new, known)
        self._paired.add(id(old))
        self._replacements.add(known, new)
        self._cloner.remember(old, new)

    def _replace_unlike(self, pair: Pair) -> None:
        """Replaces a parameter that came back as a tensor, or a layer changed since `__init__`."""
        old, new, holders = pair.old, pair.new, pair.holders
        if is_a(old, Tensor):
            is_lost = id(old) in self._cloner.memo and old.shape == new.shape
            is_lost = is_lost and torch_nn.is_parameter(old)
        else:
            is_lost = holders is not None and _graph.is_like(holders.old, holders.new)
        if is_lost:
            self._replacements.add(new, self._cloner.copy(old))

    def _tie_to_its_views(self, old: Tensor, new: Tensor) -> None:
        """Ties the copy that a tensor's own hook has made to the copies of that tensor's views."""
        stage, table = self._context.stage, self._replica.tensors
        if stage.has_views(old) and (old.shape, old.dtype) == (new.shape, new.dtype):
            with torch.no_grad():
                stage.prepare([old], [table])
            _write(tied := table[id(old)], new)
            _graph.attributes(tied).update(_graph.attributes(new))
            self._replacements.add(new, tied)

    def _pair_tensors(self, pair: Pair, may_lose: bool) -> None:
        cloner, stage, old, new = self._cloner, self._context.stage, pair.old, pair.new
        holder = pair.holders.old if pair.holders else None
        is_buffer = _graph.registry_of(holder, pair.name) == torch_nn.BUFFERS
        is_weight = torch_nn.is_parameter(old) or id(old) in self._buffers
        has_views = stage.has_views(old)
        if not (is_weight or has_views) or nn.parameter.is_lazy(old) or old.shape != new.shape:
            return
        # A rebuilt module has a new module's dtypes, devices and non-persistent buffers, whatever
        # state dict it has loaded.
        lost_values = may_lose and (
            (old.dtype, old.device) != (new.dtype, new.device)
            or (is_buffer and pair.name in vars(holder)[torch_nn.NON_PERSISTENT])
        )
        lost_more = may_lose and (
            id(old) in self._context.index.annotated or new.requires_grad > old.requires_grad
        )
        is_first, known = id(old) not in self._paired, cloner.memo.get(id(old))
        self._paired.add(id(old))
        is_held = known is not None and (may_lose or not is_first or id(known) in self._in_result)
        if not (is_held or has_views or lost_values or lost_more):
            return cloner.remember(old, new)
        # `clone`'s own copy has the ties, hooks and attributes, so it takes the hook's values.
        copy = cloner.copy(old)
        if is_first and is_weight and not lost_values:
            _write(copy, new)
        self._replacements.add(new, copy)


def _public_parts(obj: Any) -> list[_graph.Part]:
    return _graph.parts(obj, with_private=False)


def _has_other_parameters(old: Any, new: Any) -> bool:
    """Whether `old` has a parameter that `new` lacks, as a pruned layer has `weight_orig`."""
    ours, theirs = (_graph.attributes(obj).get(torch_nn.PARAMETERS) for obj in (old, new))
    return type(ours) is type(theirs) is dict and not ours.keys() <= theirs.keys()


def _has_used_the_memo(old: Any, new: Any, memo: dict[Any, Any]) -> bool:
    """A quick test for a module whose weights and children are all the memo's copies."""
    if not (is_a(old, nn.Module) and is_a(new, nn.Module)):
        return False
    ours, theirs = vars(old), vars(new)
    return all(
        type(ours.get(field)) is type(theirs.get(field)) is dict
        and memo.get(id(ours[field])) is theirs[field]
        and all(memo.get(id(old), old) is theirs[field].get(n) for n, old in ours[field].items())
        for field in torch_nn.REGISTRIES
    )


def _write(copy: Tensor, values: Tensor) -> None:
    is_writable = memory.is_dense(copy) and memory.is_strided(values) and not values.is_meta
    if is_writable and not copy.is_meta and not memory.is_freed(values):
        target, source = memory.as_plain(copy), memory.as_plain(values)
        # The values are nearly always equal, and a write would cost a snapshot its shared pages.
        if (target.dtype, target.device) != (source.dtype, source.device) or not torch.equal(
            target, source
        ):
            target.copy_(source)


def _with_missing_parts(old: Any, new: Any, cloner: Cloner) -> Any:
    """A shallow copy of the rebuilt module `new`, with what `old` gained after its constructor.

    None if nothing is missing. An attribute that the class's own code never reads does not count.
    """
    ours, theirs = vars(old), vars(new)
    if not (_graph.is_ordinary_module(type(new)) and theirs.keys() >= torch_nn.MODULE_FIELDS):
        return None
    added: dict[str, Any] = {"training": False} if new.training > old.training else {}
    if any(len(table) > len(theirs[name]) for name, table in modules.hook_tables(old)):
        added |= {name: cloner.copy(ours[name]) for name in _HOOK_FIELDS}
    present = _graph.named_parts(new)
    missing = {name: part for name, part, _ in _public_parts(old) if name not in present}
    needed = _names_read_by(type(old)) if missing else set()
    for name, part in missing.items():
        field = _graph.registry_of(old, name)
        is_torchs = field is not None and classes.is_torch(type(old).__module__)
        if not (name in needed or is_torchs or hasattr(type(old), name)):
            continue
        table = added if field is None else added.setdefault(field, dict(theirs[field]))
        table[name] = cloner.copy(part)
        if name in ours[torch_nn.NON_PERSISTENT]:
            added.setdefault(torch_nn.NON_PERSISTENT, set(theirs[torch_nn.NON_PERSISTENT])).add(
                name
            )
    if not added:
        return None
    twin = object.__new__(type(new))
    vars(twin).update(theirs | added)
    return twin


def _names_read_by(cls: type) -> set[Any]:
    """The attributes of `self` that the methods of `cls`, other than `__init__`, use."""
    spaces = (classes.namespace_of(base) for base in classes.bases_of(cls))
    members = [m for space in spaces for name, m in space.items() if name != "__init__"]
    members += [m.fget for m in members if type(m) is property]
    functions = [m for m in members + closures.reachable(members) if type(m) is types.FunctionType]
    codes = (f.__code__ for f in functions if classes.is_users(f) and f.__code__.co_argcount)
    uses = (use for code in codes for use in bytecode.read(code).uses.get(code.co_varnames[0], ()))
    return {use.steps[0] for use in uses if use.steps}
