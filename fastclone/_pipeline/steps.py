"""The steps of `clone`, in order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .._errors import CloneError, Refusal, TooDeep, set_note, where
from .._graph import modules
from .._internals import memory
from .._protocol.error_path import locate
from .batch import one_copy
from .cloner import Context, Replica, rebuilt
from .drop import blame_drops
from .independence import refuse_if_tied
from .index import Index
from .options import Options
from .share import Selection
from .survey import Survey
from .user_hooks.mend import mend


def run_steps(
    source: Any,
    options: Options,
    selection: Selection,
    count: int = 1,
    index: Index | None = None,
    checks_callables: bool = True,
) -> tuple[list[Replica], Index]:
    """Makes one or more clones. A source that never changes can be given its earlier `index`."""
    grad_mode, replicas = torch.is_grad_enabled(), [Replica() for _ in range(count)]
    with _naming_the_culprit(source, selection), memory.ordinary_tensors(), one_copy():
        # 1. Index all that the source holds: closures and ties need the whole picture.
        index = index or selection.index_of(source, options)
        _refuse_hidden_parameters(index)
        context = Context(source, index, options, selection)
        stage = context.stage
        # 2. Survey the tensors that the rebuild will reach.
        tensors, arrays = Survey(index, stage)(source, selection.memo_entries(), is_first=True)
        # 3. Copy them in one batch, for all replicas.
        finished = stage.start(tensors, selection.aliased, [r.tensors for r in replicas])
        for replica in replicas:
            # Hooks run as the caller would have them, so what they derive from weights can train.
            # 4. Rebuild the object graph around the tensors.
            with torch.set_grad_enabled(grad_mode), rebuilt(context, replica, finished, arrays):
                # 5. Mend what classes' own copy hooks did, and drop what the memo could not.
                mend(context, replica)
    # 6. Refuse a copy that would go on using its source.
    if checks_callables:
        refuse_if_tied(context, replicas[0])
    return replicas, index


def plain_clone(part: Any, *, stand_ins: dict[int, Any] | None = None) -> Any:
    """A clone with default options. `stand_ins` replace the objects with their `id`s."""
    return run_steps(part, Options(), Selection(dict(stand_ins or {})), checks_callables=False)[0][
        0
    ].result


def _refuse_hidden_parameters(index: Index) -> None:
    for obj in (*index.others, *index.annotated.values()):
        if refusal := modules.refusal(obj):
            raise Refusal(*refusal, culprit=obj)


@contextlib.contextmanager
def _naming_the_culprit(source: Any, selection: Selection) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise _clone_error(refusal, source, selection.can_drop) from refusal.__cause__
    except CloneError:
        raise
    except RecursionError:
        raise TooDeep() from None
    except Exception as error:
        blamed = None
        with contextlib.suppress(Exception):
            path, culprit = locate(error, source)
            set_note(error, f"while copying {where(path, culprit)}.")
            blamed = blame_drops(selection.drops, error, path, culprit)
        if blamed is not None:
            raise blamed from error
        raise


def _clone_error(refusal: Refusal, source: object, can_drop: bool) -> CloneError:
    path, culprit = locate(refusal, source)
    or_drop = f", or drop={path!r} for None" if can_drop else ""
    if refusal.way_out:
        way_out = refusal.way_out
    elif path:
        way_out = f"Pass share={path!r} to use the same object in the copy{or_drop}."
    elif isinstance(source, Iterator):
        way_out = "Pass a list of its items, such as list(model.parameters())."
    else:
        way_out = "As part of something else, it can be selected with share= or drop=."
    reason = str(refusal).rstrip(".")
    return CloneError(f"cannot copy {where(path, culprit)}: {reason}. {way_out}", path)
