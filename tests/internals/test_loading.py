"""What the adapters assume of torch's private parts. A failure here means that torch changed."""

import inspect

import pytest
import torch
from torch import nn

from fastclone import _kinds  # noqa: F401
from fastclone._graph import modules
from fastclone._internals import autograd, loading, wrappers
from fastclone._write.roles import Role, role_of_class
from tests.inplace.test_sources import checkpointed, compiled
from tests.support import jit
from tests.support.distributed import fake_group, scoped_group
from tests.support.updates import Counted, normed


@pytest.mark.parametrize("wrap", [compiled, checkpointed, nn.DataParallel])
def test_a_wrapper_holds_its_module_under_the_known_name(wrap):
    inner = nn.Linear(1, 1)
    wrapper = wrap(inner)
    assert wrappers.unwrap(wrapper) is inner and role_of_class(type(wrapper)) & Role.UNUSUAL
    keys = [wrappers.without_wrappers(key) for key in wrapper.state_dict()]
    names = wrappers.without_parallel_wrappers(keys, {"weight", "bias"})
    assert list(names.values()) == ["weight", "bias"]
    for name, key in zip(names.values(), wrapper.state_dict(), strict=True):
        assert wrappers.respelled(wrapper, name, True) == key
        assert wrappers.respelled(wrapper, key, False) == name


def test_ddp_holds_its_module_under_the_known_name():
    inner = nn.Linear(1, 1)
    with scoped_group():
        fake_group()
        assert wrappers.unwrap(nn.parallel.DistributedDataParallel(inner)) is inner


def test_savers_and_loaders_take_the_arguments_that_they_are_given():
    def arguments(method):
        return " ".join(inspect.signature(method).parameters)

    assert arguments(nn.Module._save_to_state_dict) == "self destination prefix keep_vars"
    assert arguments(nn.Module._load_from_state_dict) == (
        "self state_dict prefix local_metadata strict missing_keys unexpected_keys error_msgs"
    )


def test_torchs_modules_keep_all_their_state_in_the_registries():
    assert not any(role_of_class(type(module)) for module in normed().modules())
    assert role_of_class(Counted) == Role.SAVES | Role.LOADS
    assert Counted(1).state_dict()[loading.EXTRA_STATE] == [1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_registries_agree_with_the_public_iterators():
    for module in (nn.BatchNorm1d(2), jit.script(nn.BatchNorm1d(2))):
        parameters, buffers, _ = modules.registries(module)
        assert list(parameters.keys()) == list(dict(module.named_parameters()))
        assert list(buffers.keys()) == list(dict(module.named_buffers()))


def test_persistence_and_versions_agree_with_the_state_dict():
    model = normed()
    model[1].register_buffer("cache", torch.ones(1), persistent=False)
    assert list(loading.non_persistent(model[1])) == ["cache"]
    assert loading.metadata_of(model.state_dict())["1"] == loading.metadata_for(model[1])


@pytest.mark.parametrize("when", ["pre", "post"])
def test_hooks_are_found_where_torch_files_them(when):
    saver, loader = nn.Linear(1, 1), nn.Linear(1, 1)
    getattr(saver, f"register_state_dict_{when}_hook")(lambda *arguments: None)
    getattr(loader, f"register_load_state_dict_{when}_hook")(lambda *arguments: None)
    assert loading.instance_saves(saver) and not loading.instance_loads(saver)
    assert loading.instance_loads(loader) and not loading.instance_saves(loader)
    assert loading.sees_entries(loader) == (when == "pre")


def test_the_loaders_that_only_upgrade_are_still_those():
    overriding = {
        cls.__name__
        for base in vars(nn).values()
        if isinstance(base, type)
        for cls in base.__mro__
        if "_load_from_state_dict" in vars(cls)
    }
    assert overriding == {"Module", "_NormBase", "_InstanceNorm"}
    for dress in (nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm):
        layer = dress(nn.Linear(2, 2))
        assert loading.may_upgrade(layer) and not loading.instance_loads(layer)


def test_a_mismatch_is_told_from_a_loaders_own_error():
    with pytest.raises(RuntimeError) as caught:
        nn.Linear(1, 1).load_state_dict({})
    assert loading.is_mismatch(caught.value) and not loading.is_mismatch(RuntimeError("no"))


def test_a_version_can_be_set_back():
    tensor = torch.ones(1).add_(1)
    autograd.set_version(tensor, 0)
    assert autograd.version_of(tensor) == 0
