"""Tensors that share memory: within the target, within the source, and between the two."""

import pytest
import torch
from torch import nn

import fastclone
from fastclone import copy_into, ema_update
from tests.support.updates import Holder, assert_same, blend, param, refused, tensors, tied, values

VIEWS = {
    "same": lambda w: {"a": w, "b": w},
    "transposed": lambda w: {"a": w, "b": w.t()},
    "flat": lambda w: {"a": w[:2], "all": w.view(-1), "b": w[2:]},
    "adjacent": lambda w: {"a": w[:2], "b": w[2:]},
    "staggered": lambda w: {"a": w[:3], "b": w[1:]},
    "columns": lambda w: {"a": w[:, :2], "b": w[:, 2:]},
    "crossing": lambda w: {"a": w[1], "b": w[:, 1]},
}


def viewing(kind):
    return Holder(**{k: nn.Parameter(v) for k, v in VIEWS[kind](torch.randn(4, 6)).items()})


@pytest.mark.parametrize("decay", [0, 0.75, 1])
@pytest.mark.parametrize("kind", ["identity", *VIEWS])
@pytest.mark.parametrize("form", ["module", "snapshot", "spelled_out"])
def test_each_element_is_written_once(kind, decay, form, either_path):
    target, source = (tied() if kind == "identity" else viewing(kind) for _ in range(2))
    old, new = values(target), values(source)
    source = {"module": source, "snapshot": fastclone.Snapshot(source), "spelled_out": new}[form]
    ema_update(target, source, decay=decay)
    torch.testing.assert_close(values(target), {n: blend(old[n], new[n], decay) for n in old})


@pytest.mark.parametrize("kind", VIEWS)
def test_autograd_sees_the_write_under_every_name(kind, given):
    def make():
        return Holder(**{k: nn.Parameter(v.data) for k, v in tensors(viewing(kind)).items()})

    target = make()
    before = [tensor._version for tensor in target.parameters()]
    copy_into(target, given(make()))
    assert all(t._version > old for t, old in zip(target.parameters(), before, strict=True))


@pytest.mark.parametrize("decay", [0.75, 1])
@pytest.mark.parametrize("view", [lambda w: w[:4], lambda w: w[1:3], lambda w: w])
def test_a_parameter_is_averaged_though_a_buffer_views_it(view, decay, given, either_path):
    def make(whole):
        return Holder(w=nn.Parameter(whole[:4]), view=view(whole))

    old, new = torch.randn(6), torch.randn(6)
    target = ema_update(make(old.clone()), given(make(new)), decay=decay)
    expected = torch.cat([blend(old, new, decay)[:4], new[4:]])
    torch.testing.assert_close(values(target), values(make(expected)))


def test_a_tied_target_cannot_take_two_values(given):
    target = tied()
    with refused(target, "embed.weight: tied to 'head.weight'"):
        copy_into(target, given(Holder(embed=nn.Embedding(5, 3), head=nn.Linear(3, 5))))
    target = viewing("staggered")
    with refused(target, "new values differ"):
        ema_update(target, given(Holder(a=param(3, 6), b=param(3, 6))), decay=0.5)


def test_an_untied_target_takes_a_tied_source(given):
    target, source = Holder(embed=nn.Embedding(5, 3), head=nn.Linear(3, 5)), tied()
    assert_same(copy_into(target, given(source)), source)
    assert target.head.weight is not target.embed.weight


@pytest.mark.parametrize(
    ("make", "omitted"),
    [
        (tied, ["head.weight"]),
        (tied, ["embed.weight"]),
        (lambda: viewing("transposed"), ["a"]),
        (lambda: viewing("flat"), ["a", "b"]),
    ],
)
def test_a_state_dict_needs_one_name_of_a_tie(make, omitted):
    source = make()
    state = {name: value for name, value in values(source).items() if name not in omitted}
    assert_same(copy_into(make(), state), source)


@pytest.mark.parametrize("kind", ["adjacent", "staggered", "columns"])
def test_a_neighbour_is_not_a_tie(kind):
    target = viewing(kind)
    with refused(target, "b: missing"):
        copy_into(target, {"a": viewing(kind).a})


@pytest.mark.parametrize("alias", [lambda w: w, lambda w: nn.Parameter(w.data)])
@pytest.mark.parametrize("as_state_dict", [False, True])
def test_what_both_sides_share_is_left_alone(alias, as_state_dict):
    source = Holder(shared=param(3), own=param(3))
    target = Holder(shared=alias(source.shared), own=param(3))
    before = source.shared.clone()
    ema_update(target, source.state_dict() if as_state_dict else source, decay=0.3)
    assert source.shared._version == target.shared._version == 0
    assert target.own._version > 0 and torch.equal(source.shared, before)


def test_a_model_is_its_own_source():
    model = tied()
    before = model.head.weight._version
    assert copy_into(model, model).head.weight._version == before


@pytest.mark.parametrize("kind", ["swapped", "shifted", "transposed", "tied_to_shared"])
def test_a_target_inside_its_source_is_refused(kind):
    a, b = torch.randn(3, 3), torch.randn(3, 3)
    ours, theirs = {
        "swapped": ((a, b), (b, a)),
        "shifted": ((a[:2], b), (a[1:], b.clone())),
        "transposed": ((a, b), (a.t(), b.clone())),
        "tied_to_shared": ((a, a), (a, b)),
    }[kind]
    target = Holder(a=ours[0], b=ours[1])
    with refused(target, "lies in the memory of the source's"):
        copy_into(target, Holder(a=theirs[0], b=theirs[1]))


def test_packed_recurrent_weights(given):
    target, source, x = nn.LSTM(3, 4, 2), nn.LSTM(3, 4, 2), torch.randn(5, 3)
    target(x)
    assert_same(copy_into(target, given(source))(x), source(x))
