"""Checks that a timed copy is right. They use nothing of fastclone's, which is under test."""

from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

DECAY = 0.9
_SPOILED = 1  # No model's weights are near it.


class WrongCopy(Exception):
    """A contender's result differs from its source, or is still tied to it."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise WrongCopy(problem)


def tensors(model: nn.Module) -> dict[str, Tensor]:
    """A tie appears once, so a copy that breaks it has other names."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def check_copy(
    source: nn.Module,
    *copies: nn.Module,
    dtype: torch.dtype | None = None,
    device: str | None = None,
    shared: Collection[str] = (),
) -> None:
    """Each copy equals `source`, cast and moved as given, and no two share any but `shared`."""
    originals, structure = tensors(source), _structure(source)
    for copy in copies:
        require(_structure(copy) == structure, "the modules differ")
        copied = tensors(copy)
        require(copied.keys() == originals.keys(), "the tensors' names or ties differ")
        for name, tensor in copied.items():
            original = originals[name]
            if name in shared:
                require(tensor is original, f"{name} should be the source's own")
                continue
            require(type(tensor) is type(original), f"{name} differs in type")
            require(tensor.requires_grad == original.requires_grad, f"{name} differs in grad mode")
            expected = original.detach().to(device, dtype if original.is_floating_point() else None)
            require(same_bits(tensor.detach(), expected), f"{name} differs")
    _check_no_common_memory([_spans(model, shared) for model in (source, *copies)])
    _check_no_common_objects([_module_parts(model) for model in (source, *copies)])


def check_state(source: Mapping[str, Any], copy: Mapping[str, Any]) -> None:
    """The same for a state dict."""
    require(source.keys() == copy.keys(), "the names differ")
    for name, tensor in source.items():
        require(
            same_bits(tensor.detach(), copy[name].detach().to(tensor.device)), f"{name} differs"
        )
        require(tensor.data_ptr() != copy[name].data_ptr(), f"{name} is shared")


def check_data(source: object, copy: object) -> None:
    """The same for plain data."""
    require(type(copy) is type(source) and copy == source, "the data differs")
    _check_no_common_objects([_mutable_parts(source), _mutable_parts(copy)])


def spoil(targets: Iterable[Tensor]) -> None:
    """Overwrite what an in-place call is to write, so that doing nothing cannot pass."""
    for target in targets:
        target.detach().fill_(_SPOILED)


def check_average(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    """Each spoiled target has taken exactly one step of `DECAY` towards its source."""
    for target, source in zip(targets, sources, strict=True):
        source = source.to(target.device)
        error = source.detach().float().mul(1 - DECAY).add_(DECAY * _SPOILED).sub_(target.detach())
        # A 16-bit target may be rounded either way.
        tolerance = max(1e-6, torch.finfo(target.dtype).eps)
        require(error.abs_().max() < tolerance, "the average differs")
        require(not same_bits(target.detach(), source.detach()), "the source was written")


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    # Wide words compare several times faster than half-precision values do.
    wide = all(t.nbytes % 8 == 0 and t.storage_offset() == 0 for t in (a, b))
    word = torch.int64 if wide else torch.uint8
    return torch.equal(a.reshape(-1).view(word), b.reshape(-1).view(word))


def _structure(model: nn.Module) -> list[tuple[str, type, bool]]:
    return [(name, type(module), module.training) for name, module in model.named_modules()]


def _spans(model: nn.Module, shared: Collection[str]) -> set[tuple[str, int, int]]:
    """A set, since views of one storage within a model tie it to no other."""
    storages = (t.untyped_storage() for name, t in tensors(model).items() if name not in shared)
    return {(str(s.device), s.data_ptr(), s.nbytes()) for s in storages if s.nbytes()}


def _check_no_common_memory(groups: Iterable[set[tuple[str, int, int]]]) -> None:
    spans = sorted(span for group in groups for span in group)
    for (device, start, size), (next_device, next_start, _) in pairwise(spans):
        require(device != next_device or start + size <= next_start, "memory is shared")


def _check_no_common_objects(groups: Iterable[Iterable[object]]) -> None:
    seen: set[int] = set()
    for group in groups:
        identities = set(map(id, group))
        require(seen.isdisjoint(identities), "a mutable object is shared")
        seen |= identities


def _module_parts(model: nn.Module) -> Iterable[object]:
    for module in model.modules():
        yield module
        yield from (
            value for value in vars(module).values() if isinstance(value, dict | list | set)
        )


def _mutable_parts(value: Any) -> Iterable[object]:
    if isinstance(value, Enum):  # A member is its own copy.
        return
    if isinstance(value, dict | list | set) or hasattr(value, "__dict__"):
        yield value
    contents = getattr(value, "__dict__", value)
    if isinstance(contents, dict | list | tuple):
        for item in contents.values() if isinstance(contents, dict) else contents:
            yield from _mutable_parts(item)
