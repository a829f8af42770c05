"""Each kind of model under each option, and the kinds on top of each other."""

import concurrent.futures
import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fastclone
from tests.support import jit
from tests.support.cases import Net, X
from tests.support.cases.modules import Forwarding
from tests.support.clones import checked_clone, holding, independent_clone, storage
from tests.support.oracle import differences


def edited(edit):
    def build():
        net = Net()
        return edit(net) or net

    return build


def hook_everything(net):
    net.register_forward_pre_hook(lambda m, args: (args[0] + net.a.bias,))
    net.register_full_backward_hook(lambda m, grad_in, grad_out: None)
    net.register_load_state_dict_pre_hook(lambda m, *args: net)
    net.register_state_dict_post_hook(lambda m, *args: None)


class OwnHook(Net):
    def __deepcopy__(self, memo):
        new = memo[id(self)] = object.__new__(type(self))
        vars(new).update(copy.deepcopy(vars(self), memo))
        return new


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def parametrized_root(module):
    module.scale = nn.Parameter(torch.ones(2, 2), requires_grad=False)
    return parametrize.register_parametrization(module, "scale", nn.Identity())


KINDS = {
    "hooks": edited(hook_everything),
    "pruned": edited(lambda net: prune.l1_unstructured(net.a, "weight", 2) and None),
    "tied": edited(lambda net: setattr(net.b, "weight", nn.Parameter(net.a.weight.detach().t()))),
    "scripted": lambda: jit.script(Net()),
    "traced": lambda: jit.trace(Net(), X),
    "fx": lambda: torch.fx.symbolic_trace(Net()),
    "own hook": OwnHook,
    "parametrized own hook": lambda: parametrized_root(OwnHook()),
    "parametrized fx": lambda: parametrized_root(torch.fx.symbolic_trace(Net())),
    "forwarding": lambda: Forwarding(OwnHook()),
    "lstm": lambda: Recurrent(4, 4),
    "normed lstm": lambda: parametrizations.weight_norm(Recurrent(4, 4), "weight_hh_l0"),
    "pruned lstm": lambda: prune.l1_unstructured(Recurrent(4, 4), "weight_hh_l0", 2),
    "averaged": lambda: torch.optim.swa_utils.AveragedModel(Net(), use_buffers=True),
}
each_kind = pytest.mark.parametrize("build", KINDS.values(), ids=KINDS)


@each_kind
def test_a_clone_of_a_clone(build):
    made = independent_clone(checked_clone(build()))
    made.load_state_dict(build().state_dict())


@each_kind
def test_a_cast_with_gradients(build):
    source = build()
    source(X).sum().backward()
    made = checked_clone(source, dtype=torch.float64, grads=True, share_memory=True)
    torch.testing.assert_close(made(X.double()).float(), source(X))
    for old, new in zip(source.parameters(), made.parameters(), strict=True):
        assert new.is_shared()
        assert new.grad is old.grad is None or torch.equal(new.grad, old.grad.double())


@each_kind
def test_meta(build):
    source = build()
    made = checked_clone(source, device="meta")
    assert {t.device.type for t in made.state_dict().values()} == {"meta"}
    assert list(made.state_dict()) == list(source.state_dict())


@each_kind
def test_a_frozen_reference_over_the_same_memory(build):
    source = build()
    made = checked_clone(source, share=list(source.parameters()), requires_grad=False)
    assert list(map(storage, made.parameters())) == list(map(storage, source.parameters()))
    assert not made(X).requires_grad and source(X).requires_grad


def test_frozen_selects_in_a_loaded_script(tmp_path):
    net = Net()
    net.a.requires_grad_(False)
    jit.script(net).save(tmp_path / "net.pt")
    source = jit.load(tmp_path / "net.pt")
    made = fastclone.clone(source, share=fastclone.frozen)
    assert made.a.weight is source.a.weight and made.b.weight is not source.b.weight
    made = fastclone.clone(source, share="b.weight", requires_grad=False)
    assert storage(made.b.weight) == storage(source.b.weight)
    assert source.b.weight.requires_grad and not made.b.weight.requires_grad


class OwnParameter(nn.Parameter):
    def __deepcopy__(self, memo):
        return OwnParameter(self.data.clone(), self.requires_grad)


def test_a_parameter_class_with_a_hook_of_its_own():
    source = holding(weight=OwnParameter(torch.ones(2)))
    made = checked_clone(source, dtype=torch.float16, requires_grad=False).weight
    assert (type(made), made.dtype, made.requires_grad) == (OwnParameter, torch.float16, False)
    alias = fastclone.shared_clone(source, grads=False).weight
    assert alias is not source.weight and storage(alias) == storage(source.weight)


class Boxed(torch.Tensor):
    __slots__ = ("inner",)

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return cls.rewrap(args[0].inner)


def test_a_wrapper_that_cannot_be_flattened(monkeypatch):
    source = [Boxed(torch.ones(2))]
    monkeypatch.setattr(Boxed, "rewrap", Boxed, raising=False)
    assert storage(checked_clone(source)[0].inner) != storage(source[0].inner)
    monkeypatch.setattr(Boxed, "rewrap", torch.clone)
    monkeypatch.setattr(Boxed, "__torch_function__", torch._C._disabled_torch_function_impl)
    with pytest.raises(fastclone.CloneError, match="Boxed"):
        fastclone.clone(source)


def test_a_custom_operator_is_shared():
    operator = torch.library.custom_op(
        "fastclone_test::twice", mutates_args=(), schema="(Tensor x) -> Tensor"
    )(lambda x: 2 * x)
    assert checked_clone(holding(op=operator)).op is operator


def test_threads_clone_one_source_at_once():
    source = KINDS["tied"]()
    source.lock = threading.Lock()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        copies = list(pool.map(fastclone.clone, [source] * 16))
    assert len({storage(made.a.weight) for made in copies}) == 16
    assert all(torch.equal(made(X), source(X)) for made in copies)


def test_as_deep_as_deepcopy_goes():
    source = nn.Linear(1, 1)
    for _ in range(120):
        source = nn.Sequential(source)
    assert differences(source, copy.deepcopy(source), checked_clone(source)) == []


def test_fake_tensors_stay_in_their_mode():
    with torch._subclasses.FakeTensorMode() as mode:
        made = fastclone.clone(nn.Linear(2, 3), dtype=torch.float16)
        assert made(torch.ones(2).half()).shape == (3,) and made.weight.fake_mode is mode
