"""The fast paths for meta tensors, wrapper subclasses and packed weights change no result."""

import copy

import pytest
import torch
from torch import nn

import fastclone
from fastclone._internals import composite
from tests.support.parity import each, having, same_copy
from tests.support.unusual import UNUSUAL, X, torchao_int8

pytestmark = pytest.mark.filterwarnings("ignore")


@each(UNUSUAL)
def test_the_copy_is_the_standard_librarys(build):
    same_copy(build())


@each({name: build for name, build in UNUSUAL.items() if name != "meta"})
@pytest.mark.parametrize("copier", [fastclone.deepcopy, fastclone.clone])
def test_the_copy_computes_the_same(build, copier):
    source = build()
    assert torch.equal(copier(source)(X), source(X))


def meta_views():
    whole = torch.empty(4, 4, device="meta")
    return [whole, whole[1], whole.t(), whole[:, ::2], nn.Parameter(whole), whole.expand(2, 4, 4)]


def meta_with_gradient():
    leaf = torch.empty(3, device="meta", requires_grad=True)
    return having(leaf, grad=torch.empty_like(leaf), note=[1])


@pytest.mark.parametrize("build", [meta_views, meta_with_gradient])
def test_meta_tensors(build):
    same_copy(build())


@pytest.mark.parametrize("copier", [fastclone.deepcopy, fastclone.clone])
def test_the_inner_tensors_of_wrappers_are_one_batch(copier, native_calls):
    source = torchao_int8(10)
    with native_calls(1):
        twin = copier(source)
    assert twin[9].weight.qdata.data_ptr() != source[9].weight.qdata.data_ptr()


def test_a_wrapper_keeps_its_attributes_and_what_they_share():
    source = torchao_int8()
    weight = having(source[0].weight, owner=source[0], notes=[1])
    same_copy((weight.qdata, source, weight.notes, weight.scale))


def test_a_wrapper_class_with_a_copy_of_its_own_takes_no_shortcut():
    weight = torchao_int8()[0].weight
    assert composite.is_copied_as_its_parts(type(weight)), "torchao's base class has changed"

    class Scaled(type(weight)):
        def __deepcopy__(self, memo):
            return "its own"

    weight.__class__ = Scaled
    assert fastclone.deepcopy([weight]) == copy.deepcopy([weight]) == ["its own"]


@pytest.mark.parametrize("name", ["quantized", "per_channel", "half"])
def test_a_clone_has_packed_weights_of_its_own(name):
    source = UNUSUAL[name]()
    twin, expected = fastclone.clone(source), source(X)
    for layer in twin:
        layer.bias().detach().add_(1)
    assert torch.equal(source(X), expected)
    assert fastclone.audit(source, twin).ok
