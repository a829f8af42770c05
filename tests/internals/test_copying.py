"""One test for each private part of torch or CPython that we lean on, to notice it changing."""

import copy
import copyreg
import functools
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing._internal.two_tensor import TwoTensor

from fastclone import _kinds  # noqa: F401
from fastclone._graph import modules
from fastclone._graph.kind import kind_of
from fastclone._internals import classes, dynamo, memory, stdlib, torch_nn
from fastclone._kinds.optimizers.state import HOOK_TABLES
from tests.support.parity import Plain, having

# stdlib, classes and torch_nn


def test_the_standard_function_is_found():
    assert stdlib.DEEPCOPY is copy.deepcopy
    assert stdlib.DEEPCOPY.__code__.co_varnames[:2] == ("x", "memo")


def test_the_tables_are_those_that_copy_reads(monkeypatch):
    monkeypatch.setitem(stdlib.REDUCERS, Plain, lambda x: (str, ("reduced",)))
    assert copy.deepcopy(Plain()) == "reduced"
    monkeypatch.setitem(stdlib.COPIERS, Plain, lambda x, memo: "copied")
    assert copy.deepcopy(Plain()) == "copied"


def test_every_builtin_copier_is_one_that_we_know():
    builtin = {cls for cls, copier in stdlib.COPIERS.items() if copier.__module__ == "copy"}
    assert builtin - stdlib.ATOMS == {list, tuple, dict, types.MethodType}
    assert {type(None), int, bool, float, str, type, types.FunctionType} <= stdlib.ATOMS


def test_slot_names_are_mangled_and_inherited():
    class Base:
        __slots__ = ("__hidden", "__weakref__")

    class Derived(Base):
        __slots__ = ("shown",)

    assert stdlib.slot_names(Derived) == ["shown", "_Base__hidden"]


def test_a_modules_state_is_its_attributes_but_the_compiled_call():
    layer = having(nn.Linear(1, 1), extra=[])
    attributes = list(vars(layer).items())
    layer.compile(backend="eager")
    assert vars(layer).keys() - dict(attributes).keys() == {torch_nn.COMPILED_CALL}
    make, arguments, state, *rest = layer.__reduce_ex__(4)
    assert (make, arguments, rest) == (copyreg.__newobj__, (nn.Linear,), [None, None])
    assert state is not vars(layer)
    assert [(k, id(v)) for k, v in state.items()] == [(k, id(v)) for k, v in attributes]


def test_setstate_adds_the_backfilled_fields_and_nothing_else():
    known_classes = [
        c for c in vars(nn).values() if isinstance(c, type) and issubclass(c, nn.Module)
    ]
    # Dynamo wraps `Module.__setstate__` at its first compilation, and it then does more.
    is_torchs = torch_nn.has_module_hook(nn.Module, "__setstate__")
    known = {cls: fields for cls in known_classes if (fields := torch_nn.backfilled_fields(cls))}
    assert (nn.Conv2d in known, nn.LSTM in known) == (is_torchs, False)
    for cls, fields in known.items():
        state, blank = {name: object() for name in fields}, object.__new__(cls)
        blank.__setstate__(dict(state))
        assert list(vars(blank).items()) == list(state.items())


def test_the_registries_hold_a_modules_parts():
    layer = having(nn.BatchNorm1d(1), child=nn.ReLU())
    assert set(vars(nn.Module())) == torch_nn.MODULE_FIELDS
    for registry, name in zip(torch_nn.REGISTRIES, ("weight", "running_var", "child"), strict=True):
        assert vars(layer)[registry][name] is getattr(layer, name)


def test_classes_are_read_past_their_metaclass():
    class Meta(type):
        def __getattribute__(cls, name):
            raise AssertionError(name)

    cls = Meta("Guarded", (Plain,), {"own": 1})
    assert classes.bases_of(cls)[1:] == (Plain, object)
    assert classes.namespace_of(cls)["own"] == classes.class_attribute(cls, "own") == 1


def test_a_wrapped_hook_does_not_pass_for_torchs():
    wrapper = functools.wraps(nn.Module.__getstate__)(lambda self: {})
    cls = type("Wrapped", (nn.Module,), {"__getstate__": wrapper})
    assert classes.has_foreign_hook(cls, "__getstate__")
    assert not torch_nn.has_module_hook(cls, "__getstate__")


@pytest.mark.parametrize("hook", ["__getattr__", "__getstate__", "__setstate__"])
def test_module_hooks_are_recognised(hook):
    # After the first `torch.compile`, Dynamo's wrapper stands in for `__setstate__` and must run.
    is_wrapped = vars(nn.Module)[hook].__module__.startswith("torch._dynamo")
    assert torch_nn.has_module_hook(nn.Linear, hook) != is_wrapped


def test_a_recurrent_layer_hands_over_its_tensors():
    layer = nn.LSTM(1, 1)
    assert torch_nn.hands_over_its_attributes(nn.LSTM)
    assert layer.__getstate__()["_parameters"] is layer._parameters


@pytest.mark.parametrize(
    "module", [nn.LSTM(1, 1), nn.ParameterList(), nn.ParameterDict(), nn.LazyLinear(1)], ids=str
)
def test_torchs_private_fields_are_known(module):
    own = {name for name in vars(module).keys() - torch_nn.MODULE_FIELDS if name[0] == "_"}
    assert own == kind_of(type(module)).private_fields


def test_an_optimizers_hook_tables_are_known():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    assert {name for name in vars(optimizer) if name.endswith("_hooks")} == set(HOOK_TABLES)


def test_every_table_that_a_hook_is_registered_in_is_found():
    layer = nn.Linear(2, 2)
    for owner in (layer, layer.weight, torch.optim.SGD(layer.parameters())):
        names = [n for n in dir(owner) if n.startswith("register_") and n.endswith("_hook")]
        assert names
        for name in names:
            with getattr(owner, name)(lambda *_: None):
                assert [len(table) for _, table in modules.hook_tables(owner)] == [1], name
            # torch allows a module only one kind of backward hook.
            layer._is_full_backward_hook = None


def test_the_parametrized_copier_is_recognised():
    layer = parametrizations.weight_norm(nn.Linear(1, 1))
    assert torch_nn.is_parametrized_copier(type(layer).__deepcopy__)
    assert not torch_nn.is_parametrized_copier(type(layer).__getstate__)


def test_the_tensor_copiers_are_recognised():
    assert torch_nn.copies_as_torch_does(torch.Tensor) and torch_nn.copies_as_torch_does(
        nn.Parameter
    )


# dynamo


def compile_and_count(function):
    graphs = []
    torch.compiler.reset()
    result = torch.compile(function, backend=lambda g, _: graphs.append(g) or g)(torch.ones(1))
    return result, len(graphs)


def test_is_tracing_tells_traced_code_from_eager():
    def function(x):
        return x + (1 if dynamo.is_tracing() else 0)

    assert (function(torch.ones(1)), compile_and_count(function)[0]) == (1, 2)


def test_never_compile_reaches_what_the_code_calls():
    def callee(x):
        return x + 1

    def caller(x):
        return callee(x) + 1

    assert compile_and_count(caller) == (3, 1)
    dynamo.never_compile(caller.__code__)
    compiled = torch.compile(caller, backend=lambda *_: pytest.fail("compiled"))
    assert compiled(torch.ones(1, dtype=torch.double)) == 3


def test_an_untraced_function_breaks_the_graph():
    @dynamo.untraced
    def middle(x):
        return x + (100 if dynamo.is_tracing() else 1)

    assert compile_and_count(lambda x: middle(x + 1) + 1) == (4, 2)


def test_a_compiled_function_is_stamped_with_its_id():
    compiled, twin = torch.compile(lambda x: x, backend="eager"), object()
    attributes = dict(vars(compiled))
    dynamo.update_wrapper_id(compiled, twin, attributes)
    assert [k for k, v in attributes.items() if v == id(twin)] == [
        k for k, v in vars(compiled).items() if v == id(compiled)
    ]


# memory


def test_no_torch_function_runs_no_subclass_code():
    lazy = nn.UninitializedParameter()
    with pytest.raises(ValueError):
        lazy.numel()
    with memory.no_torch_function():
        assert lazy.numel() == 0


def test_wrappers_are_told_from_strided_tensors():
    plain, inside = torch.ones(2), []
    torch.func.vmap(lambda x: inside.append(memory.is_strided(x)) or x)(plain)
    assert memory.is_wrapper(TwoTensor(plain, plain)) and not memory.is_wrapper(plain)
    assert memory.is_strided(plain) and memory.is_strided(plain.to("meta"))
    assert inside == [False]
    assert not any(map(memory.is_strided, [TwoTensor(plain, plain), plain.to_sparse()]))


def test_views_have_one_storage_id():
    base = torch.ones(4)
    assert memory.storage_id(base) == memory.storage_id(base[2:]) != memory.storage_id(base + 1)


def test_extents_leave_a_copy_on_write_tensor_lazy():
    base = torch.ones(4, 4)
    start = base.data_ptr()
    view = torch._lazy_clone(base)[1:3, 1:3]
    assert memory.extent_in_storage(view) == (20, 44)
    assert memory.extent_in_memory(view) == (start + 20, start + 44)
    assert torch._C._is_cow_tensor(view)
    assert memory.extent_in_memory(base.to("meta")) == (0, 0)


def test_only_views_past_the_end_of_their_storage_are_freed():
    base = torch.ones(4)
    views = [base, base[:2], base[4:]]
    base.untyped_storage().resize_(8)
    assert [memory.is_freed(view) for view in views] == [True, False, False]


def test_a_view_of_a_storage_has_no_base_and_takes_signs():
    source = torch.tensor([1 + 2j, 3 + 4j])
    view = memory.view_of(source.untyped_storage(), source.dtype, 1, (1,), (1,))
    assert view._base is None and view.data_ptr() == source[1:].data_ptr()
    assert memory.with_signs_of(source.conj()._neg_view(), view).tolist() == [-3 + 4j]


def test_classes_are_changed_without_their_constructors():
    class Strict(nn.Parameter):
        def __new__(cls):
            raise AssertionError

    data = torch.ones(2)
    made = memory.as_class(Strict, data, True)
    plain = memory.as_plain(made)
    assert type(made) is Strict and made.is_leaf and made.requires_grad
    assert type(plain) is torch.Tensor and not plain.requires_grad
    assert plain.data_ptr() == data.data_ptr()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_data_is_replaced_under_the_same_object(device):
    parameter = having(nn.Parameter(torch.ones(2)), tag="kept")
    memory.replace_data(parameter, torch.zeros(3, device=device))
    assert (type(parameter), parameter.tag) == (nn.Parameter, "kept")
    assert (parameter.device.type, parameter.shape) == (device, (3,))


def test_shared_storage():
    storage = memory.new_shared_storage(24)
    assert storage.is_shared() and storage.nbytes() == 24


@pytest.mark.gpu
def test_pinned_storage():
    storage = memory.new_pinned_storage(24)
    assert storage.is_pinned() and storage.nbytes() == 24


def test_ordinary_tensors_can_be_made_in_inference_mode():
    with torch.inference_mode():
        with memory.ordinary_tensors():
            assert not torch.ones(1).is_inference() and not torch.is_grad_enabled()
        assert torch.ones(1).is_inference()
