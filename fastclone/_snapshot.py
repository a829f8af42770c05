"""`Snapshot`: a clone that is never touched again, from which others are made for little."""

from __future__ import annotations

import dataclasses
from typing import Any, Generic, TypeVar

import torch

from ._graph import objects as _graph
from ._internals import memory
from ._internals.dynamo import untraced
from ._internals.handles import Opaque
from ._pipeline.index import Index
from ._pipeline.options import Device, Options, checked_device, checked_options
from ._pipeline.share import Selection, resolve
from ._pipeline.steps import Pipeline
from ._pipeline.store import Store
from ._restore import dropped as _holes
from ._restore.group import restore
from ._restore.plan import Contents
from ._select import Selector

_T = TypeVar("_T")
_Target = TypeVar("_Target")


@dataclasses.dataclass
class _Kept:
    template: Any
    store: Store
    # What the template shares with the original, as its copies must too.
    selection: Selection
    holes: _graph.Holes
    # Copy hooks run again for each clone, and must find the mode that they first ran in.
    grad_mode: bool
    holders: dict[int, list[tuple[str, str]]] | None
    # Of the template, from its first clone on.
    index: Index | None = None

    def thaw(
        self, part: Any, device: Device | None = None, *, stand_ins: dict[int, Any] | None = None
    ) -> Any:
        options = Options(device=None if device is None else checked_device(device), grads=True)
        selection = self.selection
        selection.check_unconverted(part, options)
        if stand_ins:
            selection = Selection({**selection.shared, **stand_ins}, selection.aliased)
        is_whole = part is self.template and not stand_ins
        index = self.index if is_whole else None
        with torch.set_grad_enabled(self.grad_mode):
            pipeline = Pipeline(part, options, selection, copier=self.store.thaw, index=index)
            (copy,) = pipeline.run(warn=False)
        if is_whole:
            self.index = pipeline.index
        return copy


class Snapshot(Opaque, Generic[_T]):
    """Freezes `x`. It takes the options of `clone`.

    `device`, `pin_memory` and `share_memory` say only where the snapshot is kept. Copies of CPU
    tensors on Linux share its pages until they write to them.
    """

    __module__ = "fastclone"

    @untraced
    def __init__(
        self, x: _T, *, share: Selector | None = None, drop: Selector | None = None, **options: Any
    ) -> None:
        checked = checked_options(**options)
        if checked.device is not None and checked.device.type == "meta":
            raise ValueError("device='meta' would keep no values in the snapshot")
        if checked.allocate is not None and any(map(memory.is_off_host, Index(x, {}).tensors)):
            checked = checked._replace(device=torch.device("cpu"))
        # What is shared stays where it is, wherever the rest is kept.
        selection = resolve(x, share, drop, checked._replace(device=None))
        store = Store()
        pipeline = Pipeline(x, checked, selection, copier=store.freeze)
        (template,) = pipeline.run()
        aliases = (pipeline.tables[0][key] for key in selection.aliased)
        inherited = Selection(selection.shared, {id(alias): alias for alias in aliases})
        holes = _holes.find(x, template) if selection.drops else {}
        has_optimizer = pipeline.index and any(pipeline.index.of_type(torch.optim.Optimizer))
        self._kept: _Kept | None = _Kept(
            template,
            store,
            inherited,
            holes,
            torch.is_grad_enabled(),
            {} if has_optimizer else None,
        )

    @property
    def nbytes(self) -> int:
        """The size of the tensors that it holds: 0 once it is closed."""
        kept = self._kept
        return 0 if kept is None else kept.store.nbytes

    @untraced
    def clone(self, *, device: Device | None = None) -> _T:
        """What `clone` would have given when the snapshot was taken, on `device` if given."""
        kept = self._open()
        result: _T = kept.thaw(kept.template, device)
        return result

    @untraced
    def restore(self, target: _Target) -> _Target:
        """Rolls back a model, an optimizer, a scheduler or a tuple of them, in place."""
        restore(target, contents_of(self))
        return target

    def close(self) -> None:
        """Lets go of the frozen state. Copies that were made from it live on."""
        self._kept = None

    def _open(self) -> _Kept:
        if (kept := self._kept) is None:
            raise ValueError("this snapshot is closed")
        return kept

    def __enter__(self) -> Snapshot[_T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Snapshot[_T]:
        """The frozen state never changes, so a model that stores its snapshot can share it."""
        twin = object.__new__(type(self))
        twin._kept = self._kept
        return twin

    def __reduce__(self) -> Any:
        raise TypeError("a Snapshot cannot be saved or sent: save its .clone() instead")

    def __repr__(self) -> str:
        kept = self._kept
        held = f"of {type(kept.template).__qualname__}, {self.nbytes} bytes" if kept else "closed"
        return f"<Snapshot {held}>"


def contents_of(snapshot: Snapshot[Any]) -> Contents:
    kept = snapshot._open()
    return Contents(kept.template, kept.holes, kept.thaw, kept.holders)
