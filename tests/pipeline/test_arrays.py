"""Tensors that share memory with NumPy arrays, or with tensors of other storages."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import fastclone
from tests.support.clones import checked_clone, holding, kinds


def from_tensor(make):
    weight = nn.Parameter(torch.arange(12.0).view(3, 4))
    return holding(weight=weight, other=make(weight.detach()))


def from_array(pick, hold=lambda array: array):
    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    return holding(weight=nn.Parameter(torch.from_numpy(pick(array))), other=hold(array))


TIES = {
    "array": lambda: from_tensor(torch.Tensor.numpy),
    "reversed part": lambda: from_tensor(lambda t: t.numpy()[::-1, 1::2]),
    "other type": lambda: from_tensor(lambda t: t.numpy().view(np.int32).T),
    "subclass": lambda: from_tensor(lambda t: np.ma.MaskedArray(t.numpy())),
    "matrix": lambda: from_tensor(lambda t: np.asmatrix(t.numpy())),
    "dlpack array": lambda: from_tensor(np.from_dlpack),
    "dlpack tensor": lambda: from_tensor(lambda t: torch.from_dlpack(t[1:])),
    "tensor": lambda: from_array(lambda array: array),
    "tensor of a part": lambda: from_array(lambda array: array[1:, 1:]),
    "two tensors": lambda: from_array(lambda array: array[1:], torch.from_numpy),
}
each_tie = pytest.mark.parametrize("make", TIES.values(), ids=TIES)


@each_tie
@pytest.mark.parametrize(
    "copier",
    [
        checked_clone,
        lambda m: checked_clone(m, dtype=torch.float32, device="cpu", share_memory=True),
        lambda m: fastclone.clones(m, 2)[1],
        lambda m: fastclone.Snapshot(m).clone(),
    ],
)
def test_they_stay_tied(copier, make):
    source, expected = make(), make()
    made = copier(source)
    assert type(made.other) is type(source.other) and made.other.tolist() == source.other.tolist()
    for model in (made, expected):
        model.weight.detach().add_(1)
    assert made.other.tolist() == expected.other.tolist() != source.other.tolist()


@each_tie
def test_audit_finds_them_untied(make):
    source = make()
    assert {kind for kind, _ in kinds(fastclone.audit(source, copy.deepcopy(source)))} == {"untied"}


@each_tie
@pytest.mark.parametrize("options", [{"dtype": torch.float64}, {"device": "meta"}], ids=str)
def test_an_array_is_never_cast_or_moved(make, options):
    source = make()
    made = checked_clone(source, **options)
    assert made.weight.dtype == options.get("dtype", torch.float32)
    if isinstance(source.other, np.ndarray):
        np.testing.assert_array_equal(made.other, source.other, strict=True)


def test_an_array_over_a_shared_tensor_stays_on_it():
    source = TIES["reversed part"]()
    for made in (
        checked_clone(source, share="weight"),
        fastclone.shared_clone(source, grads=False),
    ):
        assert np.shares_memory(made.other, source.weight.detach().numpy())


def test_an_array_that_only_a_closure_holds():
    source = holding(weight=nn.Parameter(torch.zeros(2)))
    array = source.weight.detach().numpy()
    source.read = lambda: array.sum()
    assert kinds(fastclone.audit(source, copy.deepcopy(source))) == {("reference", "read")}
    made = checked_clone(source)
    made.weight.detach().fill_(1)
    assert (made.read(), source.read()) == (2, 0)


def test_a_large_snapshot_keeps_the_tie_and_its_own_values():
    source = holding(weight=nn.Parameter(torch.zeros(1 << 19)))
    source.array = source.weight.detach().numpy()
    snapshot = fastclone.Snapshot(source)
    made = snapshot.clone()
    made.array[-1] = 1
    assert (made.weight[-1], snapshot.clone().weight[-1], source.weight[-1]) == (1, 0, 0)


def test_a_read_only_array_stays_so():
    source = TIES["array"]()
    source.other.flags.writeable = False
    assert not checked_clone(source).other.flags.writeable
