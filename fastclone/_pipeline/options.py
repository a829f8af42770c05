"""The options of `clone`, checked before anything is copied."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from .._errors import wrong_type
from .._internals import memory
from .batch import BatchCopier, copy_batch

Device = torch.device | str | int


class Options(NamedTuple):
    device: torch.device | None = None
    dtype: torch.dtype | None = None
    requires_grad: bool | None = None
    grads: bool = False
    # Supplies CPU storages, where ordinary ones will not do.
    allocate: memory.Allocator | None = None
    # Whether `dtype` is for 16-bit floats alone.
    only_widens: bool = False
    # The `id`s of the tensors that `dtype` does not apply to.
    uncast: frozenset[int] = frozenset()
    # A snapshot has its own way to copy a batch.
    copier: BatchCopier = copy_batch

    @property
    def converts(self) -> bool:
        return self.device is not None or self.dtype is not None

    def changes(self, tensor: torch.Tensor) -> bool:
        return self.casts(tensor) or self.moves(tensor)

    def casts(self, tensor: torch.Tensor) -> bool:
        with memory.no_torch_function():
            is_float = tensor.is_floating_point() and not memory.is_packed(tensor.dtype)
            is_meant = is_float and (tensor.itemsize == 2 or not self.only_widens)
            is_other = self.dtype not in (None, tensor.dtype)
            return is_meant and is_other and id(tensor) not in self.uncast

    def widens(self, tensor: torch.Tensor) -> bool:
        """Whether a cast to `dtype` keeps every bit of the tensor."""
        with memory.no_torch_function():
            return self.dtype is not None and self.dtype.itemsize > tensor.itemsize

    def moves(self, tensor: torch.Tensor) -> bool:
        with memory.no_torch_function():
            return self.device not in (None, tensor.device)


def checked_options(
    device: Device | None,
    dtype: torch.dtype | None,
    requires_grad: bool | None,
    grads: bool,
    pin_memory: bool,
    share_memory: bool,
) -> Options:
    check_flags(grads=grads, pin_memory=pin_memory, share_memory=share_memory)
    if requires_grad is not None:
        check_flags(requires_grad=requires_grad)
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, such as torch.bfloat16, not {dtype!r}")
    if dtype is not None and (not dtype.is_floating_point or memory.is_packed(dtype)):
        raise ValueError(
            f"dtype must be a floating type that torch can cast to, such as torch.bfloat16, not "
            f"{dtype}. To quantize, clone first"
        )
    if pin_memory and share_memory:
        raise ValueError("pin_memory and share_memory conflict: memory cannot be both. Pass one")
    target = None if device is None else checked_device(device)
    if (pin_memory or share_memory) and target is not None and target.type != "cpu":
        option = "pin_memory" if pin_memory else "share_memory"
        raise ValueError(f"{option} is for CPU tensors, so it conflicts with device={device!r}")
    if pin_memory:
        _check_pinning()
    allocate = memory.new_pinned_storage if pin_memory else None
    return Options(
        target, dtype, requires_grad, grads, memory.new_shared_storage if share_memory else allocate
    )


def _check_pinning() -> None:
    if not torch.accelerator.is_available():
        raise RuntimeError(
            "pin_memory needs an accelerator, and torch has found none. Pass "
            "pin_memory=torch.accelerator.is_available()"
        )
    # On MPS, some versions of torch answer with the device's memory, which the host cannot use.
    if (found := memory.new_pinned_storage(1).device.type) != "cpu":
        raise RuntimeError(
            f"torch {torch.__version__} cannot pin CPU memory for {found}. Leave out pin_memory"
        )


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")


def checked_device(device: Device) -> torch.device:
    """The device with its index filled in and its backend initialised. Raises if it is unusable."""
    if isinstance(device, bool) or not isinstance(device, Device):
        hint = f". Pass dtype={device}" if isinstance(device, torch.dtype) else ""
        raise TypeError(
            f"device must be a torch.device, a string or an index, not {device!r}{hint}"
        )
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device={device!r} cannot be used: {error}") from error


def check_module(module: object, name: str = "module") -> None:
    if not isinstance(module, nn.Module):
        raise wrong_type(f"{name} must be a torch.nn.Module", module, "Pass the module itself")
