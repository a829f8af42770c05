"""Plans the rollback of optimizers in place, with all that a wrapper around one keeps.

`load_state_dict` would not do. It replaces the groups and the state, which a wrapper shares with
the optimizer inside it and a captured step has the addresses of, and it leaves out whatever the
class forgot. So the live objects are paired with the snapshot's, and each is refilled.
"""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ... import _graph
from ..._graph import closures, interface, is_a, item_name, join
from ..._internals import classes, handles, memory, stdlib
from ..._restore.dropped import Filler
from ..._restore.plan import Plan, is_same_kind
from .fit import Stepped, like_states, mismatches
from .state import (
    counts_on_host,
    has_step,
    is_counter,
    is_hook_table,
    is_or_lists_optimizer,
    is_wrapper,
    rekeyed,
    steps_an_optimizer,
    suited,
)

_REFILLABLE = (dict, list, set, deque)
_CODE = tuple(cls for cls in closures.HOLDERS if cls not in (tuple, frozenset))


def is_restored_by_parts(obj: Any) -> bool:
    """An optimizer, or something else that steps one."""
    return isinstance(obj, Optimizer) or steps_an_optimizer(obj)


class _Refill(NamedTuple):
    path: str
    live: Any
    # What it will hold: the snapshot's objects, yet to be linked or copied.
    contents: Any
    # Live entries that stay.
    kept: dict[Any, Any]
    # The one that it is the state of, if any.
    parameter: Stepped | None


class Rollback:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._filler = Filler(plan.contents.dropped_places)
        # By the `id` of each of the snapshot's objects, the live one that is restored from it.
        self._links: dict[int, Any] = {}
        self._taken: set[int] = set()
        self._parameters: dict[int, Stepped] = {}
        # By `id`, the paths of the parameters that a wrapper keeps, such as float32 masters.
        self._kept_parameters: dict[int, str] = {}
        self._refills: list[_Refill] = []
        # The live states that already have the right tensors under the right keys.
        self._unchanged: list[dict[Any, Any]] = []
        # False inside something that steps an optimizer but has no groups, such as an agent.
        self._is_in_optimizer = True
        self._undecided: list[tuple[Any, Callable[[], None]]] = []

    def unless_added(self, saved: Any, otherwise: Callable[[], None]) -> None:
        self._undecided.append((saved, otherwise))

    def add(self, path: str, live: Any, saved: Any) -> None:
        if id(saved) in self._links:
            return
        self._link(live, saved)
        ours, theirs = _graph.attributes(live), _graph.attributes(saved)
        # First what tells which parameter is which.
        for name, value in theirs.items():
            if is_or_lists_optimizer(value):
                self._pair(join(path, name), ours.get(name), value)
        if "param_groups" in theirs and not self._pair_groups(path, live, saved):
            return
        if steps_an_optimizer(live):
            self._note_hidden_parameters(path, live, saved)
        outer, self._is_in_optimizer = self._is_in_optimizer, hasattr(live, "param_groups")
        self._pair_attributes(path, live, saved)
        self._is_in_optimizer = outer

    def finish(self) -> None:
        """Call it once the whole group is in the plan."""
        plan = self._plan
        for saved, otherwise in self._undecided:
            if id(saved) not in self._links:
                otherwise()
        # A wrapper's loader may yet change them.
        if not all(isinstance(load.target, LRScheduler) for load in plan.loads):
            for table in self._unchanged:
                plan.later(_refill, table, table.copy(), {})
        # Optimizers that are restored without their model leave its weights alone.
        for key, path in self._kept_parameters.items() if plan.has_module() else ():
            plan.add_tensor(path, self._parameters[key].live, self._parameters[key].saved)
        unlinked = []
        for refill in self._refills:
            if (contents := self._linked(refill.contents)) is None:
                unlinked.append(refill)
            else:
                plan.later(_refill, refill.live, contents, refill.kept)
        if unlinked:
            named = {f"{refill.path}#{n}": refill.contents for n, refill in enumerate(unlinked)}
            copied = plan.copy_out("", named, self._filler, plan.counterparts | self._links)
            for refill, contents in zip(unlinked, copied.values(), strict=True):
                plan.later(_refill, refill.live, self._suited(refill, contents), refill.kept)

    def _link(self, live: Any, saved: Any) -> None:
        self._links[id(saved)] = live
        self._taken.add(id(live))

    def _pair_groups(self, path: str, live: Any, saved: Any) -> bool:
        ours, theirs = live.param_groups, saved.param_groups
        if id(theirs) in self._links:
            return True
        if problems := mismatches(path, ours, theirs):
            self._plan.problems += problems
            return False
        for group, old in zip(ours, theirs, strict=True):
            self._link(group["params"], old["params"])
            for new, parameter in zip(group["params"], old["params"], strict=True):
                if parameter is not None:
                    self._link(new, parameter)
                    self._parameters[id(parameter)] = Stepped(parameter, new, old)
        self._pair(join(path, "param_groups"), ours, theirs)
        return True

    def _note_hidden_parameters(self, path: str, live: Any, saved: Any) -> None:
        """Those that an inner optimizer steps, but that are not in the wrapper's own groups."""
        groups = getattr(live, "param_groups", ())
        shown = {id(parameter) for group in groups for parameter in group["params"]}
        for name, inner in _graph.attributes(saved).items() if shown else ():
            for group in getattr(inner, "param_groups", ()) if is_a(inner, Optimizer) else ():
                for key in self._parameters.keys() & map(id, group["params"]):
                    if id(self._links[key]) not in shown:
                        self._kept_parameters[key] = join(path, name)

    def _pair(self, path: str, live: Any, saved: Any, parameter: Stepped | None = None) -> None:
        """Links `saved` to `live` if that can be restored in place. If not, it will be copied."""
        if id(saved) in self._parameters and parameter is None:
            self._kept_parameters[id(saved)] = path
        if id(saved) in self._links or _graph.is_value(saved) or live is None:
            return
        if live is saved or is_a(saved, _CODE) or handles.is_opaque(type(saved)):
            self._link(live, saved)
        elif is_a(saved, Tensor):
            if is_a(live, Tensor) and live.shape == saved.shape and id(live) not in self._taken:
                self._link(live, saved)
                self._plan.add_tensor(path, live, saved)
        elif is_restored_by_parts(saved) or hasattr(saved, "load_state_dict"):
            self._pair_member(path, live, saved)
        elif type(live) is not type(saved) or id(live) in self._taken:
            return
        elif interface.restore.find(type(saved)) and not has_step(type(saved)):
            self._pair_member(path, live, saved)
        elif is_a(saved, tuple):
            for position, sides in enumerate(zip(live, saved, strict=False)):
                self._pair(join(path, str(position)), *sides, parameter)
        elif is_a(saved, _REFILLABLE):
            self._link(live, saved)
            self._pair_items(path, live, saved, parameter)
        elif _holds_a_module(saved) or _shares_its_attributes(live):
            # Such as a trainer, or a library's global state: these only surround the optimizer.
            self._link(live, saved)
        elif _is_only_attributes(saved):
            self._link(live, saved)
            self._pair_attributes(path, live, saved)

    def _pair_member(self, path: str, live: Any, saved: Any) -> None:
        if is_restored_by_parts(saved) and is_same_kind(live, saved):
            self._plan.restored[id(saved)] = saved, live
            return self.add(path, live, saved)
        # An optimizer alone leaves the weights. A module with none of them is its own: an average.
        is_the_model = (
            self._is_in_optimizer
            and is_a(saved, nn.Module)
            and any(id(parameter) in self._parameters for parameter in saved.parameters())
        )
        if not is_the_model:
            self._plan.add(path, live, saved)
        self._link(live, saved)

    def _pair_attributes(self, path: str, live: Any, saved: Any) -> None:
        ours = _graph.attributes(live)
        theirs = {n: v for n, v in _graph.attributes(saved).items() if not _is_machinery(n, v)}
        # A class that chooses its own state may have left out what the live object needs.
        is_complete = not classes.has_foreign_hook(type(saved), *classes.STATE_HOOKS)
        is_complete = is_complete or is_wrapper(saved)
        lost = self._plan.dropped(saved, theirs)
        lost.update(
            name
            for name, value in ours.items()
            if _is_machinery(name, value)
            or (name not in theirs and not (is_complete and _is_data(value)))
        )
        self._pair_entries(path, ours, theirs, lost, None)

    def _pair_items(self, path: str, live: Any, saved: Any, parameter: Stepped | None) -> None:
        if is_a(saved, dict) and self._pair_states_at_once(path, live, saved):
            return
        saved = rekeyed(saved, self._live_id)
        if is_a(saved, dict):
            self._pair_entries(path, live, saved, self._plan.dropped(saved, saved), parameter)
            return
        items, ours = list(saved), dict(enumerate(live)) if not is_a(saved, set) else {}
        for position, item in enumerate(items):
            self._pair(join(path, str(position)), ours.get(position), item, parameter)
            items[position] = self._filled(item, ours.get(position))
        kept = {n: ours.get(n) for n in self._plan.dropped(saved, range(len(items)))}
        self._refills.append(_Refill(path, live, items, kept, parameter))

    def _pair_states_at_once(self, path: str, live: dict[Any, Any], saved: dict[Any, Any]) -> bool:
        """A shortcut for the usual `state`: the same tensors as it had, with other values."""
        owners = list(map(self._parameters.get, map(id, saved)))
        if not owners or not all(owners) or self._plan.contents.dropped_places:
            return False
        found = like_states(live, saved, owners)
        if found is None:
            return False
        ours, theirs = ([*s.values(), *ts] for s, ts in zip((live, saved), found, strict=True))
        taken, links = set(map(id, ours)), dict(zip(map(id, theirs), ours, strict=True))
        are_distinct = len(taken) == len(links) == len(ours)
        if not (
            are_distinct and taken.isdisjoint(self._taken) and links.keys().isdisjoint(self._links)
        ):
            return False
        self._links |= links
        self._taken |= taken

        def names() -> list[str]:
            return [join(path, f"{n}.{key}") for n, own in enumerate(saved.values()) for key in own]

        self._plan.update.add_tensors(names, *found)
        self._unchanged += (live, *live.values())
        return True

    def _pair_entries(
        self,
        path: str,
        live: dict[Any, Any],
        saved: dict[Any, Any],
        lost: set[Any],
        parameter: Stepped | None,
    ) -> None:
        """The entries with the keys that are `lost` keep their live values."""
        contents = {}
        # The snapshot may have dropped a parameter, and with it the key of its state.
        is_orphaned = None in saved and None not in live
        orphans = (key for key in live if is_a(key, Tensor) and id(key) not in self._taken)
        kept = {key: live[key] for key in orphans} if is_orphaned else {}
        keys = {self._links.get(id(key), key) for key in lost}
        for position, (key, value) in enumerate(saved.items()):
            if key in lost or (key is None and is_orphaned):
                continue
            held = live.get(own_key := self._links.get(id(key), key))
            owner = self._parameters.get(id(key))
            if (
                owner
                and is_a(value, dict)
                and not self._plan.dropped(value, value) <= {*(held or ())}
            ):
                # Without all of its entries, a parameter's state could not be stepped.
                keys.add(own_key)
                continue
            if parameter and is_counter(key, held) and _is_misplaced(held, parameter):
                held = None
            place = join(path, str(position) if owner else item_name(position, key))
            self._pair(place, held, value, owner or parameter)
            contents[key] = self._filled(value, held)
        kept.update((key, live[key]) for key in keys if key in live)
        self._refills.append(_Refill(path, live, contents, kept, parameter))

    def _live_id(self, key: int) -> int:
        return id(self._parameters[key].live) if key in self._parameters else key

    def _filled(self, saved: Any, live: Any) -> Any:
        return saved if id(saved) in self._links else self._filler.filled(saved, live)

    def _linked(self, contents: Any) -> Any:
        """With the live objects in place of the snapshot's. None if any is yet to be copied."""
        items = [*contents, *contents.values()] if type(contents) is dict else contents
        links = self._links
        if not all(id(item) in links or _graph.is_value(item) for item in items):
            return None
        items, half = [links.get(id(item), item) for item in items], len(contents)
        return (
            dict(zip(items[:half], items[half:], strict=True)) if type(contents) is dict else items
        )

    def _suited(self, refill: _Refill, contents: Any) -> Any:
        """With each new tensor of a parameter's state where that parameter now needs it."""
        if type(contents) is not dict:
            return self._suited_to(refill.parameter, None, contents)
        owners = (self._parameters.get(id(key), refill.parameter) for key in refill.contents)
        entries = zip(owners, contents.items(), strict=True)
        return {key: self._suited_to(owner, key, value) for owner, (key, value) in entries}

    def _suited_to(self, owner: Stepped | None, name: Any, state: Any) -> Any:
        if id(state) in self._taken:
            return state
        if type(state) is dict:
            return {key: self._suited_to(owner, key, value) for key, value in state.items()}
        if type(state) in (list, tuple):
            return type(state)(self._suited_to(owner, None, item) for item in state)
        if not is_a(state, Tensor):
            return state
        with memory.ordinary_tensors():
            if owner is None:
                devices = [parameter.live.device for parameter in self._parameters.values()]
                is_astray = devices and not state.is_cpu and state.device not in devices
                return state.to(devices[0]) if is_astray else state
            name = name if type(name) is str else None
            return suited(name, state, owner.saved, owner.live, owner.group)


def _refill(live: Any, contents: Any, kept: dict[Any, Any]) -> None:
    live.clear()
    if is_a(live, (dict, set)):
        live.update(contents)
        live.update(kept)
    else:
        live.extend(kept.get(position, item) for position, item in enumerate(contents))


def _is_misplaced(counter: Any, parameter: Stepped) -> bool:
    """Whether the restored group's settings want it beside the parameter, and it is not."""
    return not counts_on_host(parameter.group) and counter.device != parameter.live.device


def _is_machinery(name: str, value: Any) -> bool:
    """Hooks, and a scheduler's wrapper of `step`, stay as they are."""
    return is_hook_table(name) or is_a(value, _CODE)


def _is_data(value: Any) -> bool:
    return _graph.is_value(value) or is_a(value, (Tensor, *_graph.CONTAINERS))


def _holds_a_module(obj: Any) -> bool:
    return any(is_a(value, nn.Module) for value in _graph.attributes(obj).values())


def _shares_its_attributes(obj: Any) -> bool:
    own = _graph.attributes(obj)
    return any(own is value for base in type(obj).__mro__ for value in vars(base).values())


def _is_only_attributes(obj: Any) -> bool:
    cls = type(obj)
    is_namespace = classes.native_new(cls) is object.__new__ or is_a(obj, types.SimpleNamespace)
    return is_namespace and not stdlib.slot_names(cls)
