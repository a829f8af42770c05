"""What the adapters assume of torch's private parts. A failure here means that torch changed."""

import inspect

import pytest
import torch
from torch import nn

from fastclone import _adapters  # noqa: F401
from fastclone._graph import modules
from fastclone._internals import loading, wrappers
from fastclone._update.state import is_plain
from tests.inplace.test_sources import checkpointed, compiled
from tests.support import jit
from tests.support.distributed import fake_group, scoped_group
from tests.support.updates import Counted, normed


@pytest.mark.parametrize("wrap", [compiled, checkpointed, nn.DataParallel])
def test_a_wrapper_holds_its_module_under_the_known_name(wrap):
    inner = nn.Linear(1, 1)
    wrapper = wrap(inner)
    assert wrappers.unwrap(wrapper) is inner and not is_plain(type(wrapper))
    keys = [wrappers.without_wrappers(key) for key in wrapper.state_dict()]
    names = wrappers.without_parallel_wrappers(keys, {"weight", "bias"})
    assert list(names.values()) == ["weight", "bias"]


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
    assert all(is_plain(type(module)) for module in normed().modules())
    assert loading.outside_state(Counted(1)) == {"_extra_state": [1]}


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
    assert loading.saved_version(model.state_dict(), "1") == loading.version_of(model[1]) > 1


def test_a_load_hook_counts_as_a_loader():
    layer = nn.Linear(1, 1)
    assert not loading.can_load(layer)
    layer.register_load_state_dict_pre_hook(lambda *arguments: None)
    assert loading.can_load(layer)
