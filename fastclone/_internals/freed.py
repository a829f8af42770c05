"""Lets a copy hook run on a Parameter whose storage was freed, and raises if it reads the data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import memory


class _RefuseReads(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        takes_only_the_layout = func.is_view or name.endswith("_like") or name.startswith("new_")
        tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if not takes_only_the_layout and any(map(memory.is_freed, tensors)):
            raise RuntimeError("cannot copy a Parameter whose storage was freed or shrunk")
        return func(*args, **(kwargs or {}))


def guarded(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wraps `hook` so that reading a freed tensor raises, where torch would crash."""

    def run(memo: Any) -> Any:
        with _RefuseReads():  # type: ignore[no-untyped-call]
            return hook(memo)

    return run
