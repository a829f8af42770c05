"""`Snapshot`: a clone that is never touched again, from which others are made for little."""

from __future__ import annotations

import dataclasses
import types
import weakref
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from . import _graph
from . import _kinds as _kinds
from ._graph import overlap
from ._graph.kind import Kind, kind_of
from ._internals import loading, memory, wrappers
from ._internals.dynamo import untraced
from ._internals.handles import Opaque
from ._pipeline.batch import Request, storage_ids
from ._pipeline.index import Index
from ._pipeline.options import Device, Options, checked_device, checked_options
from ._pipeline.share import Selection, resolve
from ._pipeline.steps import plain_clone, run_steps
from ._pipeline.store import Store
from ._restore.contents import Contents, Originals, find_dropped
from ._restore.group import members_of, restore
from ._select import Selector
from ._write.listing import Source

_T = TypeVar("_T")
_Target = TypeVar("_Target")


@dataclasses.dataclass
class _Kept:
    template: Any
    store: Store
    # What the template shares with the original, as its copies must too.
    selection: Selection
    dropped_places: _graph.DroppedPlaces
    # Copy hooks run again for each clone, and must find the grad mode that they first ran in.
    grad_mode: bool
    originals: Originals
    global_state: dict[int, tuple[Any, Any]]
    # The template's index, which is kept from its first clone on.
    index: Index | None = None

    def copy_out(
        self,
        part: Any,
        device: Device | None = None,
        *,
        stand_ins: dict[int, Any] | None = None,
        to_original_devices: bool = True,
    ) -> Any:
        _lease = self.store.lease
        copier = self.store.copy_home if to_original_devices else self.store.copy_out
        device = None if device is None else checked_device(device)
        options = Options(device, grads=True, copier=copier)
        selection = self.selection
        selection.check_unconverted(part, options)
        if stand_ins:
            selection = Selection({**selection.shared, **stand_ins}, selection.aliased)
        is_whole = part is self.template and not stand_ins
        index = self.index if is_whole else None
        with torch.set_grad_enabled(self.grad_mode):
            (replica,), index = run_steps(
                part, options, selection, index=index, checks_callables=False
            )
        if is_whole:
            self.index = index
        return replica.result

    def state_dict(self) -> Any:
        """The state dict of a copy, as a saver may change its module.

        With no saver, only tensors are copied.
        """
        module, _lease = wrappers.unwrap(self.template), self.store.lease
        if isinstance(module, nn.Module) and loading.saves_as_torch_does(module):
            with memory.ordinary_tensors():
                state = module.state_dict()
                tensors = list(state.values())
                if all(type(t) is Tensor for t in tensors) and all(storage_ids(tensors)):
                    requests = [Request(t, None, None, Tensor, False) for t in tensors]
                    state.update(zip(list(state), self.store.copy_out(requests, None), strict=True))
                    return state
        if isinstance(module, nn.Module):
            return self.save(module, "")
        return self.copy_out(self.template, to_original_devices=False)

    def save(self, part: Any, prefix: str) -> Any:
        """The state dict of a copy of the part."""
        copy = self.copy_out(part, to_original_devices=False)
        state: Any = loading.save(copy, prefix)
        # A quantized embedding's scales lie in memory that dies with its module.
        for key, value in state.items():
            if isinstance(value, Tensor) and value.is_quantized:
                state[key] = plain_clone(value)
        return state


class Snapshot(Opaque, Generic[_T]):
    """Freezes `x`, to roll back to or to make cheap copies from.

    It takes the options of `clone`, but `device`, `pin_memory` and `share_memory` say only where
    the snapshot is kept. The last two mean on the CPU. Any number of snapshots may be alive. One
    cannot be pickled: save its `state_dict()` or its `clone()`. Copy hooks run when it is taken and
    again for each clone, always in the grad mode that it was taken in.

    Args:
        x: a model, an optimizer, a scheduler, a tuple or a dict of these, or any other object.

    Examples:
        >>> model = nn.Linear(2, 2)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> good = fastclone.Snapshot((model, optimizer))
        >>> _ = nn.init.constant_(model.weight, torch.nan)
        >>> _ = good.restore((model, optimizer))
        >>> bool(model.weight.isfinite().all())
        True
    """

    __module__ = "fastclone"

    @untraced
    def __init__(
        self,
        x: _T,
        *,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        requires_grad: bool | None = None,
        grads: bool = False,
        share: Selector | None = None,
        drop: Selector | None = None,
        pin_memory: bool = False,
        share_memory: bool = False,
    ) -> None:
        checked = checked_options(device, dtype, requires_grad, grads, pin_memory, share_memory)
        if checked.device is not None and checked.device.type == "meta":
            raise ValueError(
                "device='meta' would keep no values in the snapshot. For the structure alone, use "
                "clone(x, device='meta')"
            )
        if checked.allocate is not None and any(map(memory.is_off_host, Index(x, {}).tensors)):
            checked = checked._replace(device=torch.device("cpu"))
        # What is shared stays where it is, wherever the rest is kept.
        selection = resolve(x, share, drop, checked._replace(device=None))
        store = Store()
        (replica,), index = run_steps(x, checked._replace(copier=store.copy_in), selection)
        if share_memory:
            store.seal()
        aliases = _graph.by_id(replica.tensors[key] for key in selection.aliased)
        hooked = replica.cloner.hooked() if replica.cloner else []
        for _, other in hooked:
            if isinstance(other, Snapshot):
                other._hold_weakly()
        copies = [(t, replica.tensors[id(t)]) for t in index.tensors if id(t) in replica.tensors]
        self._kept: _Kept | weakref.ref[_Kept] | None = _Kept(
            template=replica.result,
            store=store,
            selection=Selection(selection.shared, aliases),
            dropped_places=find_dropped(x, replica.result, selection.drops, hooked),
            grad_mode=torch.is_grad_enabled(),
            originals=Originals(copies, index.arrays, members_of(x, nn.Module)),
            global_state=_global_state(replica.result),
        )

    @property
    def nbytes(self) -> int:
        """The size of the tensors that it holds: 0 once it is closed."""
        kept = self._held()
        return 0 if kept is None else kept.store.nbytes

    @untraced
    def clone(self, *, device: Device | None = None) -> _T:
        """What `clone` would have given when the snapshot was taken.

        For CPU tensors on Linux it copies no data, once the first call has moved the snapshot to
        pages that can be shared: the kernel copies a page when it is first written. Elsewhere,
        and for a small snapshot, it copies at once.

        Args:
            device: where the copy goes, if not to the devices that the original had.

        Examples:
            >>> start = fastclone.Snapshot(nn.Linear(2, 2))
            >>> a, b = start.clone(), start.clone()
            >>> torch.equal(a.weight, b.weight), a.weight is b.weight
            (True, False)
        """
        kept = self._open()
        if kept.store.serves_the_cpu() if device is None else checked_device(device).type == "cpu":
            kept.store.seal()
        result: _T = kept.copy_out(kept.template, device)
        return result

    @untraced
    def restore(self, target: _Target) -> _Target:
        """Makes `target` what `clone()` would give, in place, so that the same steps repeat.

        That covers all that the snapshot holds: weights, plain attributes, gradients (None, unless
        it was taken with `grads=True`), optimizers, schedulers, scalers and random generators,
        wherever they are held. In a group, the modules `torch.random`, `numpy.random` and `random`
        stand for their global generators, which for torch include those of an accelerator that is
        in use. Optimizers that are restored with no module leave the weights alone.

        An object that has a counterpart in the snapshot keeps its identity, and a parameter or a
        buffer its address. These stay as they are: `requires_grad`, hooks, the training mode, other
        snapshots, and what was shared, dropped or left out by a copy hook. If a dropped entry of
        a parameter's optimizer state is missing from the target too, none of that state goes back.

        For the weights alone, use `copy_into(target, snapshot)`.

        Args:
            target: what the snapshot was taken of, or something built like it. It is returned.

        Raises:
            CloneError: listing every mismatch. The target is then unchanged.

        Examples:
            >>> run = {"model": nn.Linear(2, 2), "step": 1}
            >>> snapshot = fastclone.Snapshot(run)
            >>> run["step"] = 2
            >>> snapshot.restore(run)["step"]
            1
        """
        restore(target, contents_of(self))
        return target

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """The state dict of the module that it holds, ready for `torch.save` or safetensors.

        The tensors are where the snapshot is kept. Each is contiguous and has memory of its own, as
        safetensors requires, and writing to it changes nothing else. A DDP or `torch.compile`
        wrapper around the module leaves no prefix on the keys. A snapshot of a state dict gives
        that, with its keys as they were.

        Examples:
            >>> best = fastclone.Snapshot(nn.Linear(2, 2), device="cpu")
            >>> list(best.state_dict())
            ['weight', 'bias']
        """
        kept = self._open()
        if not isinstance(kept.template, (nn.Module, Mapping)):
            raise TypeError(
                f"this is a snapshot of a {type(kept.template).__qualname__}, not of a module. Use "
                "snapshot.clone()[position].state_dict() for a member"
            )
        state = kept.state_dict()
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        shared = [
            t
            for t in (*kept.selection.shared.values(), *kept.selection.aliased.values())
            if isinstance(t, Tensor)
        ]
        tied = set(map(id, overlap.candidates([*tensors.values(), *shared])))
        with memory.ordinary_tensors():
            for key, tensor in tensors.items():
                is_strided = memory.is_strided(tensor)
                if is_strided and (id(tensor) in tied or not tensor.is_contiguous()):
                    state[key] = tensor.clone(memory_format=torch.contiguous_format)
                elif not is_strided and shared:
                    state[key] = plain_clone(tensor)
        return state  # type: ignore[no-any-return]

    def close(self) -> None:
        """Lets go of the frozen state, as the end of a `with` block does. Its copies live on.

        Closing it again does nothing. Any other use is a `ValueError`, except of `nbytes`.

        Examples:
            >>> with fastclone.Snapshot(nn.Linear(2, 2)) as snapshot:
            ...     snapshot.nbytes
            24
            >>> snapshot.close()
            >>> snapshot.nbytes
            0
        """
        self._kept = None

    def _held(self) -> _Kept | None:
        return self._kept() if isinstance(self._kept, weakref.ref) else self._kept

    def _hold_weakly(self) -> None:
        """Holds the state weakly, so that an enclosing snapshot does not keep this one open."""
        self._kept = None if (kept := self._held()) is None else weakref.ref(kept)

    def _open(self) -> _Kept:
        if (kept := self._held()) is None:
            raise ValueError("this snapshot is closed. Use it before close() or inside its `with`")
        return kept

    def __enter__(self) -> Snapshot[_T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Snapshot[_T]:
        """The frozen state never changes, so a model that stores its snapshot can share it."""
        other = object.__new__(type(self))
        other._kept = self._held()
        return other

    def __reduce__(self) -> Any:
        raise TypeError("a Snapshot cannot be saved or sent: save its .clone() instead")

    def __repr__(self) -> str:
        kept = self._held()
        held = f"of {type(kept.template).__qualname__}, {self.nbytes} bytes" if kept else "closed"
        return f"<Snapshot {held}>"


class _HeldSnapshot(Kind, of=[lambda cls: cls is Snapshot]):
    stays = True


def _global_state(group: Any) -> dict[int, tuple[Any, Any]]:
    members = members_of(group, types.ModuleType)
    parts = ((m, find(m)) for m in members if (find := kind_of(type(m)).global_state))
    return {id(member): (part, plain_clone(part)) for member, part in parts if part is not None}


def contents_of(snapshot: Snapshot[Any]) -> Contents:
    kept = snapshot._open()
    source = Source(kept.template, kept.dropped_places, kept.copy_out, kept.save, kept.store.lease)
    return Contents(source, kept.selection.shared, kept.originals, kept.global_state)
