"""Views of parameters, of arrays and of dicts stay views in a clone."""

import collections
import copy
import types

import numpy as np
import pytest
import torch
from torch import distributions, nn

import fastclone
from tests.support.cases import Net, X
from tests.support.clones import checked_clone, holding, kinds

VIEWS = {
    "transposed": torch.t,
    "rows": lambda weight: weight[1:3],
    "chunk": lambda weight: weight.chunk(2)[1],
    "expanded": lambda weight: weight[:1].expand(3, 4),
    "of a view": lambda weight: weight.view(-1)[3::2],
    "complex": lambda weight: torch.view_as_complex(weight.view(4, 2, 2)),
}
COPIERS = {
    "clone": checked_clone,
    "cast": lambda x: checked_clone(x, dtype=torch.float64),
    "clones": lambda x: fastclone.clones(x, 2)[1],
    "snapshot": lambda x: fastclone.Snapshot(x).clone(),
    "replica": lambda x: fastclone.shared_clone(x, grads=False),
    "no_grad": torch.no_grad()(checked_clone),
    "inference_mode": torch.inference_mode()(fastclone.clone),
}


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_gradients_reach_a_parameter_through_its_stored_view(view, copier):
    source = Net()
    source.a.tied = view(source.b.weight)
    made = copier(source)
    made.a.tied.abs().sum().backward()
    assert source.b.weight.grad is None
    source.a.tied.abs().sum().backward()
    torch.testing.assert_close(made.b.weight.grad.float(), source.b.weight.grad)
    torch.optim.SGD(made.parameters(), 0.1).step()
    assert torch.equal(made.a.tied, view(made.b.weight))


def test_a_view_follows_its_parameter_into_being_frozen_thawed_shared_or_left_out():
    source = Net()
    source.tied = source.a.weight.t()
    frozen = checked_clone(source, requires_grad=False)
    assert not frozen.tied.requires_grad
    thawed = checked_clone(frozen, requires_grad=True)
    thawed.tied.sum().backward()
    assert thawed.a.weight.grad is not None and source.a.weight.grad is None
    for made in (checked_clone(source, drop="a"), checked_clone(holding(tied=source.tied))):
        assert torch.equal(made.tied, source.tied) and not made.tied.requires_grad
    fastclone.shared_clone(source).tied.sum().backward()
    assert source.a.weight.grad is not None


def test_a_view_of_memory_that_its_parameter_has_left_keeps_its_values():
    source = Net()
    source.tied = source.a.weight.t()
    source.a.weight.data = torch.zeros(4, 4)
    assert torch.equal(checked_clone(source).tied, source.tied)


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float16}, {"device": "meta"}], ids=str)
@pytest.mark.parametrize("view", [lambda a: a[2:], lambda a: a[::-2], lambda a: a.reshape(2, 3).T])
def test_arrays_over_one_anothers_memory(view, options):
    source = Net()
    source.tree = np.arange(6.0)
    source.leaves = view(source.tree)
    assert kinds(fastclone.audit(source, copy.deepcopy(source))) == {("untied", "leaves")}
    for made in (checked_clone(source, **options), fastclone.Snapshot(source).clone()):
        made.tree += 1
        assert np.array_equal(made.leaves, view(source.tree + 1))


DICT_VIEWS = [lambda d: d.keys(), lambda d: d.values(), lambda d: d.items(), types.MappingProxyType]


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("view", DICT_VIEWS)
@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
def test_views_of_a_dict(cls, view, is_first):
    table = cls(scale=X.clone())
    seen = view(table)
    parts = {"view": view(table), "table": table, "get": lambda: seen}
    source = holding(**dict(parts.items() if is_first else reversed(parts.items())))
    made = checked_clone(source)
    made.table["more"] = 1
    assert type(made.view) is type(source.view)
    assert (len(made.view), len(made.get()), len(source.view)) == (2, 2, 1)
    assert len(checked_clone(holding(view=view(table))).view) == 1
    snapshot = fastclone.Snapshot(source)
    table["more"] = 1
    assert len(snapshot.restore(source).view) == 1


def test_the_inverse_of_a_transform():
    source = holding(loc=nn.Parameter(torch.ones(())), plain=distributions.SigmoidTransform().inv)
    source.affine = distributions.AffineTransform(source.loc, 2.0)
    source.inverse, held = source.affine.inv, holding(affine=source.affine, loc=source.loc)
    made, alone = checked_clone(source), checked_clone(held)
    expected = source.inverse(X)
    nn.init.zeros_(source.loc)
    assert torch.equal(made.plain(X.sigmoid()), source.plain(X.sigmoid()))
    assert made.affine.inv is made.inverse and torch.equal(made.inverse(X), expected)
    assert torch.equal(alone.affine.inv(X), expected)
