"""Writes that a `with` block undoes at its end: `swap` and `EMA.applied`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._graph import overlap
from . import steps
from .backup import Structure
from .checks import is_same_tensor
from .copies import values_cloned
from .listing import Listing, ModuleListing, Source
from .members import members
from .names import under
from .operation import SWAP, Operation, Verb
from .plan import Plan
from .roles import Role
from .skip import Skip

# The model keeps its own non-persistent buffers, which are mostly caches.
_EXACT = Operation(Verb.LERP, writes_caches=False)


def _structure_of(listings: list[ModuleListing]) -> Structure:
    parts = (module for listing in listings for module in listing.modules.values())
    return Structure(parts, (module for listing in listings for module in listing.managers))


def _undo(write_back: Callable[[], None], structure: Structure | None) -> None:
    """Runs `write_back` into the original weights, even if the block has replaced or cast them."""
    if structure is None:
        return write_back()
    structure.put_weights_back()
    try:
        write_back()
    except Exception:
        structure.roll_back(only_changed=True)
        write_back()


class Exchange:
    def __init__(self, a: Any, b: Any, skip: Skip) -> None:
        self._a, self._b, self._skip = a, Source(b), skip
        self._structure: Structure | None = None
        # The swaps so far. A plan sets `is_done` as it writes, so an interrupt cannot miscount
        # them.
        self._plans: list[Plan] = []

    def swap(self) -> None:
        self._plans.append(steps.plan_for(self._a, self._b, SWAP, self._skip))
        self._plans[-1].run()

    def note_structure(self) -> None:
        sides = (s for m in members("", self._a, self._b, []) for s in (m.target, m.source.value))
        self._structure = _structure_of(
            [ModuleListing(s) for s in sides if isinstance(s, nn.Module)]
        )

    def swap_back(self) -> None:
        if sum(plan.is_done for plan in self._plans) % 2:
            _undo(self.swap, self._structure)


def hand_over(model: nn.Module, lender: nn.Module, skip: Skip) -> None:
    """Writes what a `Loan` would, for good."""
    steps.write(model, Source(lender), _EXACT, skip)


class Loan:
    """Lends a model the values of another, and gives it its own back."""

    def __init__(self, model: nn.Module, lender: nn.Module, skip: Skip) -> None:
        self._model, self._lender, self._skip = model, lender, skip
        self._plan: Plan | None = None
        self._structure: Structure | None = None

    def begin(self) -> None:
        ours, theirs = ModuleListing(self._model, "", Role.SAVES), ModuleListing(self._lender)
        skipped = self._skip.paths(self._model, self._lender, [("", ours, theirs)])
        plan = steps.plan_for(self._model, Source(self._lender), _EXACT, self._skip)
        self._own = _set_aside(ours.run_savers(), theirs, skipped)
        self._plan = plan
        plan.run()
        self._structure = _structure_of([ours])

    def end(self) -> None:
        if self._plan is None or not self._plan.is_done:
            return
        try:
            _undo(self._write_back, self._structure)
        except BaseException:
            # A loader has failed, and the weights must come back without it.
            self._write_back(runs_loaders=False)
            raise
        self._plan = self._structure = None
        del self._own

    def _write_back(self, runs_loaders: bool = True) -> None:
        own = self._own
        if runs_loaders:
            steps.write(self._model, Source(own), _EXACT, self._skip)
            return
        now = ModuleListing(self._model).values
        names = [n for n in own.values if n in now and now[n].shape == own.values[n].shape]
        steps.write([now[name] for name in names], Source([own.values[name] for name in names]))


def _set_aside(ours: Listing, theirs: Listing, skipped: set[str]) -> Listing:
    """A copy of what the lender's state will overwrite, on the CPU if that is where it is."""
    values = ours.values
    unwritten = under(skipped, values)
    common = [name for name in values if name in theirs.values and name not in unwritten]
    sides = [side[name] for side in (values, theirs.values) for name in common]
    tied = set(map(id, overlap.candidates(sides)))
    unwritten.update(
        n for n in common if id(values[n]) in tied and is_same_tensor(values[n], theirs.values[n])
    )
    is_on_host = all(theirs.values[name].is_cpu for name in common)
    device = torch.device("cpu") if is_on_host else None
    own = Listing(ours.root)
    own.modules, own.metadata = ours.modules, ours.metadata
    written = {name: value for name, value in values.items() if name not in unwritten}
    own.values = own.saved = values | values_cloned(written, device=device)
    if ours.saved is not values:
        made = {n: v for n, v in ours.saved.items() if not is_same_tensor(v, values.get(n))}
        own.saved = {name: own.values.get(name) for name in ours.saved} | values_cloned(made)
    own.parameters = {name: own.values[name] for name in ours.parameters}
    return own
