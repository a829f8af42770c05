"""An error keeps its type, and gains a note that says where it arose and what would work."""

import copy
import dataclasses
import threading

import pytest
import torch
from torch import nn

import fastclone
from tests.support import cases
from tests.support.cases import Net
from tests.support.parity import COPIERS, Hook, Plain, having, patched

ADVICE = "fastclone.clone"


def note(source, copier=fastclone.deepcopy):
    with pytest.raises(Exception) as caught:
        copier(source)
    (text,) = caught.value.__notes__
    return text


def generator():
    return (i for i in ())


def with_buffer(value):
    net = Net()
    net.b.register_buffer("cache", value)
    return net


class Refusing(nn.Linear):
    def __setstate__(self, state):
        raise ValueError


class Renaming(Plain):
    def __getstate__(self):
        return {"fresh": generator()}


class Nesting(Plain):
    def __deepcopy__(self, memo):
        return Nesting(**copy.deepcopy(vars(self), memo))


PATHS = {
    "'guard' (lock)": lambda: having(Net(), guard=threading.Lock()),
    "'0.b.cache' (Tensor)": lambda: nn.Sequential(with_buffer(Net().a.bias * 2)),
    "'jobs.train.1' (generator)": lambda: Plain(jobs={"train": [0, generator()]}),
    "'1' (Refusing)": lambda: nn.Sequential(Net(), Refusing(1, 1)),
    "'holder' (generator)": lambda: Plain(holder=Renaming()),
    "'outer.inner.pending' (generator)": lambda: Plain(
        outer=Nesting(inner=Nesting(pending=generator()))
    ),
    "'t.note' (generator)": lambda: Plain(t=having(torch.ones(1), note=generator())),
    "the object itself (generator)": generator,
}


@pytest.mark.parametrize("place", PATHS)
@pytest.mark.parametrize("copier", COPIERS)
def test_one_note_names_the_path(place, copier):
    assert f"while copying {place}" in note(PATHS[place](), copier)


def raising(error):
    def action(memo):
        raise error

    return Hook(action)


def test_a_hooks_exception_is_passed_on_with_its_own_notes():
    error = having(KeyError("mine"), __notes__=["my note"])
    with pytest.raises(KeyError) as caught:
        fastclone.deepcopy([raising(error)])
    assert caught.value is error
    assert error.args == ("mine",) and error.__context__ is None
    assert error.__notes__[0] == "my note" and "'0'" in error.__notes__[1]


def test_an_exception_that_takes_no_note():
    @dataclasses.dataclass(frozen=True)
    class Sealed(Exception):
        pass

    with pytest.raises(Sealed):
        fastclone.deepcopy([raising(Sealed())])


def test_finding_the_path_runs_none_of_the_sources_code():
    calls = []

    class Watched(Plain):
        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

        def __repr__(self):
            calls.append("repr")

    source = [threading.Lock(), Watched(a=[])]
    calls.clear()
    assert "'0'" in note(source)
    assert calls == []


def test_a_hook_may_catch_an_error_and_go_on():
    def attempt(memo):
        try:
            copy.deepcopy(generator(), memo)
        except TypeError:
            return "fell back"

    assert patched([Hook(attempt), [1]]) == ["fell back", [1]]


def test_clone_is_suggested_only_if_nothing_else_is_in_its_way():
    net = having(Net(), guard=threading.Lock())
    assert ADVICE in note(net)
    assert ADVICE not in note(having(net, pending=generator()))
    assert ADVICE not in note(raising(ValueError()))


def test_clone_is_not_suggested_for_a_freed_parameter():
    net = Net()
    net.b.weight.untyped_storage().resize_(0)
    text = note(net)
    assert "'b.weight'" in text and ADVICE not in text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        "weight_norm",
        "pruned",
        "cached_activation",
        "lock",
        "python_generator",
        "process_group",
        "fsdp1",
        "fsdp2",
        "lazy_batchnorm",
    ],
)
def test_clone_is_suggested_exactly_where_it_succeeds(name):
    with cases.built(name) as source:
        try:
            fastclone.deepcopy(source)
        except Exception as error:
            suggested = ADVICE in error.__notes__[0]
        else:
            pytest.skip("this torch can copy it")
        try:
            fastclone.clone(source)
        except fastclone.CloneError:
            assert not suggested
        else:
            assert suggested


class ViaSuper(nn.Parameter):
    def __deepcopy__(self, memo):
        return super().__deepcopy__(memo)


class ViaData(nn.Parameter):
    def __deepcopy__(self, memo):
        return ViaData(self.data * 1)


class Coping(nn.Parameter):
    def __deepcopy__(self, memo):
        return Coping(torch.zeros_like(self.data))


def freed(cls):
    parameter = cls(torch.ones(1000))
    parameter.untyped_storage().resize_(0)
    return having(nn.Module(), weight=parameter)


@pytest.mark.parametrize("cls", [ViaSuper, ViaData])
@pytest.mark.parametrize("copier", [*COPIERS, fastclone.clone])
def test_a_hook_that_would_read_a_freed_parameter(cls, copier):
    with pytest.raises(RuntimeError, match="freed"):
        copier(freed(cls))


@pytest.mark.parametrize("copier", COPIERS)
def test_a_hook_that_copes_with_a_freed_parameter(copier):
    assert torch.equal(copier(freed(Coping)).weight, torch.zeros(1000))


@pytest.mark.parametrize("copier", COPIERS)
def test_a_wrapper_that_forwards_to_a_freed_parameter(copier):
    class Forwarding(Plain):
        def __getattr__(self, name):
            return getattr(vars(self)["inner"], name)

    with pytest.raises(RuntimeError, match="freed"):
        copier(Forwarding(inner=freed(nn.Parameter).weight))
