"""The rebuild under `clone`'s rules, where they differ from the copy protocol's."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import traceback
import types
from collections.abc import Callable, Container, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import _graph, _native
from .._errors import Refusal
from .._graph import backrefs, closures, is_a
from .._graph.kind import copier_of, kind_of
from .._graph.lookups import reads_only_values
from .._graph.routes import routes
from .._internals import autograd, classes, composite, forks, handles, memory, stdlib, torch_nn
from .._protocol.copier import MISSING, Call, Copier, fill_attributes
from .index import CAPTURING_ATOMS, Index, native_rules, not_bare
from .memo import RoutedMemo
from .options import Options
from .share import Selection
from .structure import StructureCopier
from .survey import Survey
from .tensors import Table, TensorStage, why_uncopyable

if TYPE_CHECKING:
    from .. import _C


class Context:
    """What the replicas of one call have in common."""

    def __init__(self, source: Any, index: Index, options: Options, selection: Selection) -> None:
        self.source, self.index, self.options, self.selection = source, index, options, selection
        self.stage = TensorStage(index, options)


@dataclasses.dataclass
class Replica:
    """One copy in the making."""

    tensors: Table = dataclasses.field(default_factory=dict)
    result: Any = None
    # None if the native walker made the whole copy.
    cloner: Cloner | None = None
    # Whether a hook has derived anything from a tensor that needs a gradient.
    has_history: bool = False


class Cloner(StructureCopier):
    atoms = (stdlib.ATOMS - CAPTURING_ATOMS) | {torch.dtype}

    def __init__(
        self, walker: _C.Walker | None, memo: dict[Any, Any], context: Context, table: Table
    ) -> None:
        super().__init__(walker, memo)
        self.index, self.options = context.index, context.options
        self.selection, self.stage = context.selection, context.stage
        self._state_cells, self.hidden = self.index.state_cells, self.index.hidden
        self._table, self._survey = table, Survey(self.index, self.stage)
        # With no walker, the `id` of each tensor whose copy is complete in the table.
        self.finished: Container[int] = ()
        self._running_hooks: set[int] = set()
        self._copiers = classes.Answers(copier_of)
        self.ran_deepcopy_hook = False
        self._has_users_hook = classes.Answers(classes.has_users_hook)
        self._skips_new = classes.Answers(classes.skips_new)
        # By `id`, the objects that were copied by a hook of their class's own.
        self._hooked: dict[int, Any] = {}
        # (part of the source, callable that the copy runs) pairs. The part gives the error a path.
        self.callables: list[tuple[Any, Any]] = []
        # The `id` of each post-accumulate hook that the copy does not get.
        self.left_out: set[int] = set()

    def hooked(self) -> list[tuple[Any, Any]]:
        """Each object whose class's own copy hook has run, paired with its copy."""
        return [(x, self.memo.get(key, x)) for key, x in self._hooked.items()]

    def resume_survey(self, state: object) -> None:
        # Beyond the walker's depth, each level would survey all the levels beneath it again.
        if self.walker is None:
            return
        tensors, arrays = self._survey(state, self.memo)
        table, annotated = self._table, self.index.annotated
        if tensors := [t for t in tensors if id(t) not in table or id(t) in annotated]:
            self._prepare(tensors)
        if tensors:
            # The index cannot tell which tensors are bare, as a hook may have made or changed any.
            plain = [t for t in tensors if type(t) in (Tensor, nn.Parameter) and id(t) in table]
            unusual = set(map(id, not_bare(plain)))
            finished = [tensor for tensor in plain if id(tensor) not in unusual]
            self.walker.offer(finished, [table[id(tensor)] for tensor in finished])
        if arrays:
            self.walker.offer(*self.stage.copy_lone(arrays))

    def _prepare(self, tensors: list[Tensor]) -> None:
        with torch.no_grad():
            self.stage.prepare(tensors, [self._table])

    def call_for(self, x: Any) -> Call:
        cls: type = type(x)
        if issubclass(cls, Tensor):
            if id(x) in self.finished:
                return self._table.__getitem__, id(x)
            if id(x) in self.selection.aliased or not classes.has_foreign_hook(cls, "__deepcopy__"):
                return self.copy_tensor, x
            return super().call_for(x)
        if issubclass(cls, closures.CAPTURING):
            return self.copy_callable, x
        if handles.is_handle(cls):
            return lambda x: x, x
        if cls in _graph.DICT_VIEWS:
            return lambda x: closures.view_like(x, self.copy(_graph.viewed_dict(x))), x
        if issubclass(cls, functools.partial) and self._calls_dropped(x):
            return lambda x: None, x
        if cls is functools.partial and not vars(x):
            return self.copy_partial, x
        if issubclass(cls, dict) and _graph.attributes(x) is x and self.find_hook(x) is None:
            return self.copy_own_namespace, x
        if (copier := self._copiers[cls]) is not None:
            return functools.partial(copier, self), x
        if call := backrefs.call_of(cls):
            self.callables.append((x, call))
        return super().call_for(x)

    # The copy protocol, with hooks looked up past any `__getattr__` that forwards them.

    def find_hook(self, x: Any) -> Any:
        return x.__deepcopy__ if _has(x, "__deepcopy__") else None

    def obeys(self, cls: type, *hooks: str) -> bool:
        """Whether someone other than torch has defined one of the hooks, so a kind must run it."""
        return classes.has_foreign_hook(cls, *hooks)

    def call_for_hook(self, x: Any, hook: Callable[[Any], Any]) -> Call:
        return functools.partial(self.run_hook, x), hook

    def run_hook(self, x: Any, hook: Callable[[Any], Any]) -> Any:
        self.ran_deepcopy_hook = True
        self._hooked[id(x)] = x
        self._running_hooks.add(id(x))
        routed = RoutedMemo(
            self.memo, self._route, lambda key: is_a(self.index.members.get(key), Tensor)
        )
        try:
            return hook(routed)
        finally:
            # `copy` keeps objects alive under the routed memo's `id`, which will be reused.
            if (kept := self.memo.pop(id(routed), None)) is not None:
                self.remember(kept, kept)
            self._running_hooks.discard(id(x))

    def _route(self, key: Any) -> Any:
        """For a foreign hook, the copy of the source's part with this `id`, or else MISSING."""
        if key in self._running_hooks or (x := self.index.members.get(key)) is None:
            return MISSING
        self.resume_survey(x)
        return self.copy(x)

    def note_state_hook(self, x: Any) -> None:
        if self._has_users_hook[type(x)]:
            self._hooked[id(x)] = x

    def reduce(self, x: Any) -> Any:
        self.note_state_hook(x)
        try:
            if _forwards_getstate(x):
                return object.__new__, (type(x),), _graph.attributes(x) or None
            recipe = super().reduce(x)
            cls: type = type(x)
            if recipe[0] is stdlib.CALL_NEW and len(recipe[1]) == 1 and self._skips_new[cls]:
                return classes.native_new(cls), *recipe[1:]
            return recipe
        except RecursionError:
            raise
        except Exception as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            origin = str(frame.f_globals.get("__name__"))
            if origin != Copier.__module__ and not classes.is_library(origin):
                raise
            raise Refusal(str(error)) from error

    def set_state(self, x: Any, y: Any, state: Any) -> None:
        self.note_state_hook(x)
        if _has(y, "__setstate__"):
            y.__setstate__(state)
        else:
            fill_attributes(y, state)
        if is_a(y, nn.Module) and (name := torch_nn.COMPILED_CALL) in _graph.attributes(x):
            vars(y)[name] = self.copy(_graph.attributes(x)[name])

    def copy_own_namespace(self, x: Any) -> Any:
        """Copies a dict with `self.__dict__ = self`, a tie that the copy protocol would lose."""
        y = self.copy_reduced(x)
        if type(y) is type(x) and _graph.attributes(y) is not y:
            object.__setattr__(y, "__dict__", y)
        return y

    @forks.cached_property
    def packed_copies(self) -> dict[int, Any]:
        """By `id`, copies of the source's packed weights, made on all threads at once."""
        core = _native.load()
        return core.copy_packed(self.index.others) if core else {}

    def copy_unconverted(self, state: Any) -> Any:
        """Copies state that only its owner understands, with no option applied."""
        context = Context(state, Index(state, {}), Options(), Selection())
        return Cloner(None, {}, context, {}).copy(state)

    # Callables.

    def copy_callable(self, x: Any) -> Any:
        y = self.rebind(x)
        self.callables.append((x, y))
        return y

    def copy_method(self, x: types.MethodType) -> Any:
        y = closures.bind(self.rebind(x.__func__), self.copy(x.__self__))
        self.callables.append((x, y))
        return y

    def is_copied(self, obj: Any) -> bool:
        if id(obj) in self.memo:
            return self.memo[id(obj)] is not obj
        is_immutable = closures.is_holder(obj) and not is_a(obj, functools.partial)
        if is_immutable or _graph.is_value(obj) or handles.is_handle(type(obj)):
            return False
        return id(obj) in self.index.members

    def is_dropped(self, obj: Any) -> bool:
        return self.memo.get(id(obj), obj) is None

    def _calls_dropped(self, x: Any) -> bool:
        """Whether `x` is a partial or a method whose function or owner was dropped."""
        if is_a(x, functools.partial):
            inner = [x.func]
        elif is_a(x, closures.METHODS):
            inner = [held for _, held in closures.captures(x) if held is not None]
        else:
            return False
        return any(self.is_dropped(part) or self._calls_dropped(part) for part in inner)

    def rebind(self, x: Any) -> Any:
        """What a callable in the copy holds in place of `x`: only the source's parts are copied."""
        if type(x) in _graph.SCALARS:
            return x
        if id(x) in self.memo:
            return self.copy(x)
        if self.is_copied(x):
            self.resume_survey(x)
            return self.copy(x)
        if is_a(x, functools.partial) and self._calls_dropped(x):
            return None
        held = closures.each_reachable([x], enters=lambda holder: id(holder) not in self.memo)
        private = self._state_cells
        if not any(id(obj) in private or self.is_copied(obj) for obj in itertools.chain([x], held)):
            return x
        y = closures.rebuild(x, self)
        if id(x) not in self.memo:
            self.remember(x, y)
        return self.memo[id(x)]

    # Tensors.

    def copy_tensor(self, x: Any) -> Any:
        if (real := self.index.real_parameters.get(id(x))) is not None:
            return self.copy(real)
        if (parameter := autograd.viewed_parameter(x)) is not None:
            base = self.base_for(parameter)
            # Copying the parameter's attributes may have led back here.
            if id(x) in self.memo:
                return self.memo[id(x)]
            if base is not None and (view := autograd.view_like(x, base)) is not None:
                self.memo[id(x)] = self._table[id(x)] = view
                self._copy_tensor_attributes(x, view)
                return view
        if id(x) not in self._table:
            if refusal := why_uncopyable(x, self.options):
                raise refusal
            if not memory.is_wrapper(x):
                self._prepare([x])
        y: Any = self._table.get(id(x))
        if y is None:
            with torch.no_grad():
                y = kind_of(type(x)).copy_wrapper(self, x)
            y = self._table[id(x)] = y.requires_grad_(self.stage.requires_grad(x))
        self.memo[id(x)] = y
        self._copy_tensor_attributes(x, y)
        with memory.no_torch_function():
            grad, is_leaf = self.stage.gradient(x), autograd.is_leaf(x)
            if autograd.has_own_grad_dtype(x):
                y.grad_dtype = x.grad_dtype
        if grad is not None:
            y.grad = self.copy(grad)
        # A detached activation has left the backward pass that its hooks were for.
        if is_leaf and (hooks := autograd.gradient_hooks(x)) is not None:
            setattr(y, autograd.GRADIENT_HOOKS, self.copy(hooks))
        if (hooks := autograd.post_accumulate_hooks(x)) is not None:
            setattr(y, autograd.POST_ACCUMULATE_HOOKS, self._copy_step_hooks(hooks))
        return y

    def base_for(self, parameter: Tensor) -> Any:
        """The base for the copy of a stored view of `parameter`. None leaves that copy detached."""
        is_known = id(parameter) in self.memo or id(parameter) in self._table
        return self.copy(parameter) if is_known or self.is_copied(parameter) else None

    def _copy_step_hooks(self, hooks: Any) -> Any:
        """Keeps each post-accumulate hook, unless it would step an optimizer that is not copied."""
        # A handle that removes one of the hooks may have had the table copied already.
        if (kept := self.memo.get(id(hooks))) is None:
            self.remember(hooks, kept := type(hooks)())
        for key, hook in hooks.items():
            if id(hook) not in self.selection.shared and self.steps_outside(hook):
                kept.pop(key, None)
                self.left_out.add(id(hook))
            else:
                kept[key] = self.rebind(hook)
                self.callables.append((hook, kept[key]))
        return kept

    def steps_outside(self, hook: Any) -> bool:
        def is_end(obj: Any) -> bool:
            is_copied_module = is_a(obj, nn.Module) and self.is_copied(obj)
            return is_copied_module or kind_of(type(obj)).steps_tensors

        reached = (r for r in routes([hook], is_end) if kind_of(type(r.target)).steps_tensors)
        # A hook that only reads a value, such as the learning rate, does not step the optimizer.
        driven = (obj for obj, _, use in reached if not (use and reads_only_values(obj, use)))
        return any(not self.is_copied(obj) or self.is_dropped(obj) for obj in driven)

    def _copy_tensor_attributes(self, x: Tensor, y: Tensor) -> None:
        """Copies attributes and slots, except those that a wrapper's copy has made for itself."""
        made = _graph.attributes(y)
        for name, value in list(_graph.attributes(x).items()):
            if made.get(name, value) is value and not name.startswith(composite.SIZE_CACHES):
                made[name] = self.copy(value)
        filled = dict(_graph.slots(y))
        for slot, value in _graph.slots(x):
            if filled.get(slot, value) is value:
                slot.__set__(y, self.copy(value))


def _has(obj: Any, name: str) -> bool:
    return classes.class_attribute(type(obj), name) is not None or name in _graph.attributes(obj)


def _forwards_getstate(x: Any) -> bool:
    """Whether `__getattr__` would supply a wrapped object's `__getstate__`, before Python 3.11."""
    cls = type(x)
    return (
        not _has(x, "__getstate__")
        and _has(x, "__getattr__")
        and cls not in stdlib.REDUCERS
        and all(classes.is_from_object(cls, h) for h in ("__new__", "__reduce_ex__", "__reduce__"))
        and not stdlib.slot_names(cls)
    )


@contextlib.contextmanager
def rebuilt(
    context: Context, replica: Replica, finished: list[Tensor], arrays: list[Any]
) -> Iterator[None]:
    """Copies the graph around the replica's tensors. The `finished` ones need no further work.

    Within the block, the replica's cloner can copy further parts at full speed.
    """

    def make_cloner(walker: Any, memo: dict[Any, Any]) -> Cloner:
        replica.cloner = Cloner(walker, memo, context, replica.tensors)
        replica.cloner.finished = () if walker else set(map(id, finished))
        return replica.cloner

    memo, recorded = context.selection.memo_entries(), autograd.operations_recorded()
    core = _native.load()
    walker = core and core.Walker(native_rules(core), make_cloner, memo or None)
    try:
        if walker:
            walker.offer(finished, [replica.tensors[id(tensor)] for tensor in finished])
            walker.offer(*context.stage.copy_lone(arrays))
            walker.offer(context.index.inert_functions, context.index.inert_functions)
        replica.result = (walker or make_cloner(None, memo)).copy(context.source)
        replica.has_history = autograd.operations_recorded() != recorded
        yield
    finally:
        if walker:
            walker.close()
        if replica.cloner:
            replica.cloner.walker = None
