"""Restores a module: its weights, its children, its attributes, and then its training mode."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from .. import _graph, _native
from .._graph import ABSENT, is_a, modules
from .._graph.kind import kind_of
from .._internals import loading, torch_nn, wrappers
from .._write.by_position import Positions
from .._write.checks import shape_complaint
from .._write.listing import refuse_if_hidden
from .._write.roles import Role, managers_of, native_rules, role_of_class
from .objects import enter_tensor, pair_attributes
from .pending import fits
from .walk import Scope, Walk

# The attributes that stay as they are, or that are restored by steps of their own.
_NOT_ATTRIBUTES = frozenset({*torch_nn.MODULE_FIELDS, torch_nn.COMPILED_CALL})


def _has_own_train(cls: type) -> bool:
    return getattr(cls, "train", None) is not nn.Module.train


def _role_in_restore(cls: type) -> int:
    role = role_of_class(cls)
    is_simple = not role & (Role.UNUSUAL | Role.MANAGES) and _graph.is_ordinary_module(cls)
    return role if is_simple and not (_has_own_train(cls) or kind_of(cls).restore) else Role.UNUSUAL


def enter_module(walk: Walk, live: nn.Module, saved: nn.Module, scope: Scope) -> None:
    if not scope.owns_tensors:
        walk.writes_weights = True
    if scope.is_group:
        walk.plan.roots += (live, saved)
        # FSDP2 would otherwise show the temporaries that it has gathered.
        for manager in managers_of(live):
            modules.before_write(manager)
        if loading.takes_over_loading(live):
            scope = _note_loader(walk, live, saved, scope)
    scope = Scope(has_loader=scope.has_loader)
    if not _pair_by_position(walk, live, saved, scope):
        _pair_by_name(walk, live, saved, scope)


def _pair_by_position(walk: Walk, live: nn.Module, saved: nn.Module, scope: Scope) -> bool:
    """The native shortcut for two modules that are alike. Returns False if it does not apply."""
    if (core := _native.load()) is None:
        return False
    rules = native_rules(_role_in_restore)
    found = Positions(*core.pair_by_position(live, saved, rules, Role.LOADS, 0, _NOT_ATTRIBUTES))
    targets, sources = (found.parameters[side] + found.buffers[side] for side in (0, 1))
    if not found.modules[0] or (not found.all_ordinary and modules.may_refuse_any(targets)):
        return False
    parts = found.modules[0] + targets, found.modules[1] + sources
    # Linking takes a third of the time. With no ties and nothing left to pair, no link would be
    # read, so it is skipped.
    is_all = walk.is_at_its_root() and not (found.others or found.caching[0] or found.differing[0])
    if not (is_all and all(map(core.are_distinct, parts))) and not core.link_all(
        walk.links, walk.taken, *parts
    ):
        return False
    walk.write(targets, sources, found.all_ordinary)
    if found.with_gradients:
        walk.plan.later(_clear_gradients, found.with_gradients)
    # Each of these steps goes through all of a module's parts, and finds most of them linked
    # already.
    for ours, theirs in zip(*found.caching, strict=True):
        walk.others.append((_pair_buffers, ours, theirs, scope))
    for ours, theirs in zip(*found.differing, strict=True):
        step = _pair_attributes if is_a(ours, nn.Module) else enter_tensor
        walk.others.append((step, ours, theirs, scope))
    for names, ours, theirs in found.others:
        if walk.counterpart(ours, theirs, scope) is not ours:
            holders = [functools.reduce(_child, names[:-1], root) for root in (live, saved)]
            _pair_children(walk, holders[0], holders[1], scope)
    return True


def _child(module: Any, name: str) -> Any:
    return modules.registries(module)[2][name]


def _clear_gradients(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.grad = None


def _pair_by_name(walk: Walk, live: nn.Module, saved: nn.Module, scope: Scope) -> None:
    cls = type(live)
    refuse_if_hidden("", live)
    modules.before_write(live)
    if role_of_class(cls) & Role.LOADS or loading.instance_loads(live):
        scope = _note_loader(walk, live, saved, scope)
    _pair_registry(walk, live, saved, 0, scope)
    _pair_buffers(walk, live, saved, scope)
    _pair_children(walk, live, saved, scope)
    walk.others.append((_pair_attributes, live, saved, scope))
    if restore := kind_of(cls).restore:
        walk.others.append((restore, live, saved, scope))
    if _has_own_train(cls):
        walk.with_modes.append(live)


def _note_loader(walk: Walk, live: nn.Module, saved: nn.Module, scope: Scope) -> Scope:
    if not scope.has_loader:
        walk.loaders.append((live, saved))
    return scope._replace(has_loader=True)


def _pair_children(walk: Walk, live: Any, saved: Any, scope: Scope) -> None:
    _pair_registry(walk, live, saved, 2, scope)


def _pair_buffers(walk: Walk, live: Any, saved: Any, scope: Scope) -> None:
    _pair_registry(walk, live, saved, 1, scope)
    ours, theirs = (vars(side).get(torch_nn.NON_PERSISTENT) for side in (live, saved))
    if ours != theirs and type(ours) is type(theirs) is set:
        walk.pair_items(ours, theirs, scope)


def _pair_registry(walk: Walk, live: Any, saved: Any, which: int, scope: Scope) -> None:
    """Pairs one registry. Weights must match by name and shape, but caches may come and go."""
    table = modules.registries(live)[which]
    ours, theirs = dict(table.items()), dict(modules.registries(saved)[which].items())
    if not (ours or theirs):
        return
    dropped = walk.dropped_places.get(id(saved), ())
    unsaved = {*loading.non_persistent(live), *loading.non_persistent(saved)}
    if which == 1:
        # A buffer may be None until it gets its first value.
        unsaved.update(n for side in (ours, theirs) for n, buffer in side.items() if buffer is None)
        scope = scope._replace(convert=functools.partial(_cast_buffer, live, saved, ours))

    def must_fit(name: str) -> bool:
        return name not in unsaved and not (scope.has_loader and which == 1)

    def pair(held: Any, old: Any, scope: Scope, name: str) -> Any:
        is_free = is_a(held, Tensor) and id(held) not in walk.taken and id(old) not in walk.links
        if is_free and is_a(old, Tensor) and held is not old:
            refuse_if_hidden(name, held)
            if fits(held, old) or must_fit(name):
                return walk.pair_block(held, old, Scope())
        wanted = walk.counterpart(held, old, scope, name)
        if wanted is not held and must_fit(name) and (what := _mismatch(held, old)):
            walk.complain(saved, name, what)
        return wanted

    for name in ours.keys() - theirs.keys():
        if name not in dropped and must_fit(name) and (what := _mismatch(ours[name], None)):
            walk.complain(saved, name, what)
    # TorchScript's registries are fixed, so there is nothing to refill.
    walk.pair_entries(
        table if is_a(table, dict) else ours.copy(), saved, ours, theirs, scope, (), pair
    )


def _mismatch(live: Any, saved: Any) -> str | None:
    """Why `saved` cannot just replace `live`, whose weights an optimizer may hold.

    None if it can.
    """
    has_weights = [
        is_a(side, Tensor) or (is_a(side, nn.Module) and next(side.parameters(), None) is not None)
        for side in (live, saved)
    ]
    if not any(has_weights):
        return None
    if live is None or live is ABSENT:
        return "not in the target"
    if saved is None:
        return "missing from the snapshot"
    if is_a(live, Tensor):
        return None if live.shape == saved.shape else shape_complaint([live.shape], [saved.shape])
    live, saved = wrappers.unwrap(live), wrappers.unwrap(saved)
    return None if _graph.is_like(live, saved) else other_class(live, saved)


def other_class(live: Any, saved: Any) -> str:
    what = f"{type(live).__qualname__} in the target, {type(saved).__qualname__} in the snapshot"
    if is_a(saved, (tuple, list)):
        return (
            f"{what}. Pass the whole group that the snapshot was taken of, or restore one member "
            "with Snapshot(snapshot.clone()[position]).restore(member)"
        )
    if is_a(live, (tuple, list)):
        return f"{what}. Pass only the member that the snapshot was taken of"
    if is_a(live, nn.Module) and is_a(saved, nn.Module):
        return f"{what}. For the weights alone, use copy_into(target, snapshot)"
    return f"{what}. Pass what the snapshot was taken of, in its order, or let drop= select it"


def _cast_buffer(live: Any, saved: Any, buffers: dict[str, Any], name: str, new: Tensor) -> Tensor:
    """Moves and casts a new buffer to match a target that was moved or cast since the snapshot."""
    weight, old_weight = (next(side.parameters(), None) for side in (live, saved))
    like = buffers[name] if buffers.get(name) is not None else weight
    is_cast = weight is not None and old_weight is not None and old_weight.dtype == new.dtype
    device = new.device if like is None or like.is_meta else like.device
    return new.to(device, weight.dtype if is_cast and weight is not None else None)


def _pair_attributes(walk: Walk, live: Any, saved: Any, scope: Scope) -> None:
    kept = _NOT_ATTRIBUTES | kind_of(type(live)).staying_fields
    if _has_gained_hooks(live, saved):
        # Hooks added since the snapshot stay, and may need the attributes that were added with
        # them.
        kept |= vars(live).keys() - vars(saved).keys()
    if hidden_parts := kind_of(type(live)).hidden_parts:
        (ours, machinery), (theirs, _) = hidden_parts(live), hidden_parts(saved)
        kept |= machinery
        registered = {name for table in modules.registries(live) for name, _ in table.items()}
        dropped = walk.dropped_places.get(id(saved), ())
        for name in (ours.keys() & theirs.keys()) - registered - {"training", *dropped}:
            # What C++ holds is read as a copy, which must be handed back once it is restored.
            put = functools.partial(kind_of(type(live)).set_hidden_part, live, name)
            walk.assign(put, ABSENT, walk.counterpart(ours[name], theirs[name], scope, name))
    pair_attributes(walk, live, saved, scope, kept)
    if is_a(live, _graph.CONTAINERS):
        walk.pair_items(live, saved, scope)


def _has_gained_hooks(live: Any, saved: Any) -> bool:
    """Whether `live` has gained hooks, or a `forward` of its own such as accelerate gives it."""
    before = dict(modules.hook_tables(saved))
    gained = (len(table) > len(before.get(name, ())) for name, table in modules.hook_tables(live))
    return ("forward" in vars(live) and "forward" not in vars(saved)) or any(gained)


def keep_modes(with_modes: list[nn.Module], saved_for: dict[int, Any]) -> None:
    """Calls `train` to adapt attributes that were restored from a snapshot in the other mode."""
    modes: dict[int, tuple[nn.Module, bool]] = {}
    for module in with_modes:
        if id(module) not in modes and module.training != saved_for[id(module)].training:
            modes.update((id(part), (part, part.training)) for part in module.modules())
    for part, mode in modes.values():
        part.training = getattr(saved_for.get(id(part)), "training", mode)
    for part, mode in modes.values():
        if part.training != mode:
            part.train(mode)
