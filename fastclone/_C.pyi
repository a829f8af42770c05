"""The native module, built from csrc/."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, UntypedStorage, dtype

# The fields of `Request` in _pipeline/batch.py.
_Request = tuple[Tensor, Any, Any, type, bool]

class Rules:
    """Remembers `classify`'s answer for each class, until the class changes."""

    def __init__(self, helpers: tuple[Any, ...], /) -> None: ...

class Survey:
    """Walks plain data without running user code. Each scan skips what earlier ones saw."""

    def __init__(self, rules: Rules, raw: bool, /) -> None: ...
    def scan(
        self, root: object, memo: dict[Any, Any] | None, list_objects: bool, /
    ) -> tuple[list[Tensor], list[Any], list[Any]]:
        """The exact Tensors and Parameters, the objects that stopped the scan, and all it met."""

    def note_holder(self, holder: object, /) -> None:
        """Starts recording what holds what. The next scan's root is a list of `holder`'s parts."""

    def leading_to(self, ids: list[int], /) -> list[int]:
        """`ids`, and the `id` of every object that holds one of those objects, at any depth."""

class Walker:
    """Copies plain data and modules, and hands the rest to `make_general(walker, memo)`."""

    def __init__(
        self,
        rules: Rules,
        make_general: Callable[[Walker, dict[Any, Any]], object],
        memo: dict[Any, Any] | None,
        /,
    ) -> None: ...
    def copy(self, x: Any, /) -> Any: ...
    def prepare(self, root: object, /) -> None:
        """Batches the tensors under `root` as `deepcopy` would copy them."""

    def offer(self, sources: list[Any], copies: list[Any], /) -> None:
        """Supplies finished copies, to be used when their sources are reached."""

    def close(self) -> None: ...

class OneCopy:
    """Within a `with` block, this thread's batches count as one copy for the kept pages."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class SealedTensors:
    """Frozen tensors. Raises OSError where the system has no sealed files in memory."""

    def __init__(self, requests: Sequence[_Request], /) -> None: ...
    def map(self, requests: Sequence[_Request], /) -> list[Tensor] | None:
        """Copy-on-write copies, each laid out as its request's source. None if there is no room."""

def swap_memory(ours: list[Tensor], theirs: list[Tensor], /) -> None:
    """Exchanges the memory of each pair of tensors, whose storages must have the same size."""

def bind_deepcopy(
    rules: Rules, make_general: Callable[[Walker, dict[Any, Any]], object], declined: object, /
) -> Callable[[Any, Any], Any]:
    """Makes the native `deepcopy(x, memo)`.

    That function returns `declined` for a memo that is not an exact dict, when it is nested too
    deep, and inside a chain of hooks.
    """

def clone_if_plain(
    rules: Rules,
    make_general: Callable[[Walker, dict[Any, Any]], object],
    look_into: Callable[[Any], Any],
    choose: Callable[[list[Tensor]], list[Tensor] | None] | None,
    x: object,
    /,
) -> tuple[Any, list[Tensor]] | None:
    """Described in _pipeline/plain.py."""

def is_packed_weights(obj: object, /) -> bool:
    """Whether `obj` is the packed weights of a quantized linear layer or convolution."""

def copy_packed(objects: list[Any], /) -> dict[int, Any]:
    """Independent copies of the packed weights among `objects`, by `id`, made on all threads."""

def script_attributes(module: object, /) -> dict[str, Any] | None:
    """The attributes of a TorchScript C++ module, less its submodules. None if it is unreadable.

    `...` stands for each value that is not a tensor, a flag or None.
    """

def copy_tensors(
    requests: Sequence[_Request], allocate: Callable[[int], UntypedStorage] | None, /
) -> list[Tensor]: ...

class _HasTables:
    @property
    def kernel_kinds(self) -> list[tuple[str, int, dtype, dtype]]:
        """The launches that `run` leaves to the Triton kernel, as csrc/device/tables.h has them."""

    def kernel_rows(self) -> list[bytes]:
        """Each launch's table, with the tensors' current addresses."""

class Update(_HasTables):
    """A native write of pairs of tensors, which must be run at once or not at all.

    It averages the first `changed` pairs, or with no `weight` exchanges them, and copies the rest.
    """

    def __init__(
        self,
        targets: list[Any],
        sources: list[Any],
        changed: int,
        weight: float | None,
        has_kernel: bool,
        /,
    ) -> None: ...
    @property
    def doubtful(self) -> list[int]:
        """The pairs that need a closer look."""

    @property
    def leftovers(self) -> list[int]:
        """The pairs that `run` leaves alone."""

    @property
    def unaveraged(self) -> list[int]:
        """The pairs that were to be averaged, but hold no floats. They are copied."""

    @property
    def first_rounded(self) -> int | None:
        """The first pair that is rounded stochastically."""

    def run(self, non_blocking: bool, step: int, /) -> None:
        """Each `step` gives the rounding other noise."""

class Mean(_HasTables):
    """Will write the weighted mean of lists of tensors. csrc/ops/mean.h describes the arguments."""

    def __init__(
        self,
        targets: list[Any],
        sources: list[list[Any]],
        steps: list[float],
        positives: int,
        totals: tuple[float, float],
        leader: int,
        are_new: bool,
        has_kernel: bool,
        /,
    ) -> None: ...
    @property
    def is_simple(self) -> bool:
        """False if anything needs a closer look. It cannot be run then."""

    @property
    def unaveraged(self) -> list[int]:
        """The targets that hold several integers, which the caller must find equal."""

    def run(self) -> None: ...

def empty_like(tensors: list[Any], /) -> list[Tensor] | None:
    """Uninitialised, gapless tensors like `tensors`. None unless all are exact and ordinary."""

def places_in_tree(place: Any, rules: tuple[Any, ...], /) -> tuple[list[Any], list[Any]] | None:
    """The places in a module tree: the fully listed ones, and those that Python must search."""

def list_by_name(root: object, path: str, rules: tuple[Any, ...], roles: int, /) -> Any:
    """Lists a module tree's state by name. None if Python must list it.

    The result starts with three dicts by name: the modules, the values that are saved, and the
    parameters. Three lists of paths follow: the modules that have non-persistent buffers, and, if
    `roles` asks for them, those that save and those that load for themselves. Last come the modules
    that manage their parameters.
    """

def pair_by_position(
    target: object,
    source: object,
    rules: tuple[Any, ...],
    target_roles: int,
    source_roles: int,
    ignored: frozenset[str] | None,
    /,
) -> tuple[Any, ...]:
    """Pairs two module trees, and returns the fields of `Positions` in _write/by_position.py.

    Two modules are not entered if their parts' names differ, or if one has a role that is given for
    its side. With `ignored` the pairing is for a restore, and compares all other attributes too.
    """

def storage_ids(tensors: list[Tensor], with_meta: bool, /) -> list[int]:
    """Each tensor's storage `id`, or 0 unless it is exact, ordinary and inside its storage."""

def maybe_not_bare(tensors: list[Tensor], with_parameter_gradients: bool, /) -> list[Tensor]:
    """The tensors for which `is_bare` in _internals/autograd.py may be false."""

def are_distinct(objects: list[Any], /) -> bool:
    """Whether no object is in the list twice."""

def link_all(
    links: dict[int, Any], taken: dict[int, Any], live: list[Any], saved: list[Any], /
) -> bool:
    """Enters each live object in `links` under its saved one's `id`, and the reverse in `taken`.

    Returns False, and enters nothing, unless the pairs are one to one and agree with the entries
    that are there already.
    """

def have_same_shapes(a: list[Any], b: list[Any], /) -> bool:
    """Whether each pair has equal shapes. False too if any is not an exact, ordinary tensor."""

def overlapping(objects: list[Any], /) -> list[Any]:
    """The tensors and arrays whose storage or buffer may overlap another's."""

def are_operators_observed() -> bool:
    """Whether a mode, a transform or the tracer expects to see each operator."""

def huge_pages() -> str: ...
def native_calls() -> int:
    """How many batches, seals and updates have run. For tests."""

def force_fused(forced: bool, /) -> None:
    """Sends CPU tensors down the accelerator path. For tests."""

def kept_bytes() -> int: ...
def give_back_kept_pages() -> None: ...
def chosen_loops() -> list[str]: ...
def force_loop(number: int, /) -> None:
    """Makes every job use its candidate loop of this number. -1 ends that. For tests."""
