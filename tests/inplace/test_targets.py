"""State dicts, tensors, iterables and groups on either side of `copy_into` and `ema_update`."""

import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastclone import CloneError, Snapshot, clone, copy_into, ema_update, frozen, swap
from tests.inplace.models import columns, each_kind, mean, normed, slices, state
from tests.support.updates import Counted, assert_same, blend, param, refused, tied, values

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def shadows(model):
    return [parameter.detach().clone() for parameter in model.parameters()]


@each_kind
def test_a_state_dict_is_refreshed_in_place(make, given):
    target, source = make().state_dict(), make()
    tensors = {key: value for key, value in target.items() if torch.is_tensor(value)}
    expected = mean([state(source), state(target)], [1, 3])
    ema_update(target, given(source), decay=0.75, buffers="average")
    assert_close(state(target), expected)
    assert copy_into(target, given(source)) is target
    assert_same(state(target), state(source))
    assert all(target[key] is tensor for key, tensor in tensors.items())


@pytest.mark.parametrize("wrapped", [0, 1])
def test_a_wrappers_keys_are_kept(wrapped, given):
    sides = [normed(), normed()]
    bare = list(sides)
    sides[wrapped] = nn.DataParallel(sides[wrapped])
    target = sides[0].state_dict()
    assert list(copy_into(target, given(sides[1]))) == list(sides[0].state_dict())
    assert_same(*bare)


def test_a_state_dict_may_omit_a_name_of_a_tie(given):
    target, source = clone(dict(tied().named_parameters())), tied()
    assert_same(copy_into(target, given(source))["embed.weight"], source.head.weight)


def test_a_module_tells_a_state_dict_its_buffers():
    target, source = normed().state_dict(), normed()
    ema_update(target, source, decay=0.5)
    assert_same(target["1.running_mean"], source[1].running_mean)


def test_extra_state_in_a_state_dict_is_a_copy(given):
    target, source = Counted(1).state_dict(), Counted([2])
    copy_into(target, given(source))
    source.history[0].append(3)
    assert target["_extra_state"] == [[2]]
    with pytest.raises(CloneError, match="read-only"):
        copy_into(types.MappingProxyType(target), source)


def test_a_mismatch_leaves_a_state_dict_alone(given):
    model = normed()
    source = normed()
    source[3] = nn.Linear(6, 3)
    with refused(model, r"(?s)3\.weight: shape.*3\.bias: shape"):
        copy_into(model.state_dict(), given(source))


FORMS = {
    "module": lambda model: model,
    "generator": lambda model: model.parameters(),
    "list": lambda model: list(model.parameters()),
    "values": lambda model: dict(model.named_parameters()).values(),
    "dict": lambda model: dict(model.named_parameters()),
}


@pytest.mark.parametrize("ours", FORMS)
@pytest.mark.parametrize("theirs", [*FORMS, "snapshot", "snapshot_of_list"])
def test_tensors_are_matched_by_position(ours, theirs):
    forms = FORMS | {"snapshot": Snapshot, "snapshot_of_list": lambda m: Snapshot(shadows(m))}
    target, source = tied(), tied()
    expected = [blend(a, b, 0.75) for a, b in zip(shadows(target), shadows(source), strict=True)]
    ema_update(FORMS[ours](target), forms[theirs](source), decay=0.75)
    assert_close(shadows(target), expected)
    copy_into(FORMS[ours](target), forms[theirs](source))
    assert_same(target, source)


def test_a_module_stands_for_its_parameters_and_lends_their_names():
    model = normed()
    model[0].requires_grad_(False)
    target = [torch.zeros_like(parameter) for parameter in model.parameters()]
    copy_into(target, nn.DataParallel(model), skip=[frozen, "3.bias"])
    assert [bool(tensor.any()) for tensor in target] == [False, False, True, True, True, False]
    with refused(model, "6 tensors in the target, but 5"):
        copy_into(model, target[1:])
    with refused(model, r"3\.bias: shape"):
        copy_into(model, [*target[:-1], torch.ones(7)])


@pytest.mark.parametrize("form", [lambda x: x, Snapshot], ids=["live", "snapshot"])
@pytest.mark.parametrize(
    "group",
    [
        lambda a, b, t: (a, b, t),
        lambda a, b, t: [(a.state_dict(), list(b.parameters())), t],
        lambda a, b, t: {"a": a, "rest": {"b": b.state_dict(), "t": t}},
        lambda a, b, t: {"critics": (a, b), "shadows": [t]},
    ],
    ids=["tuple", "nested", "dict", "dict_of_groups"],
)
def test_groups(group, form):
    ours, theirs = ((nn.Linear(2, 2), tied(), param()) for _ in range(2))

    def flat(side):
        return [*shadows(side[0]), *shadows(side[1]), side[2].detach().clone()]

    expected = [blend(a, b, 0.75) for a, b in zip(flat(ours), flat(theirs), strict=True)]
    ema_update(group(*ours), form(group(*theirs)), decay=0.75)
    assert_close(flat(ours), expected)
    copy_into(group(*ours), form(group(*theirs)))
    assert_same(flat(ours), flat(theirs))


def test_a_group_takes_one_native_call_and_members_of_any_form(native_calls):
    targets, sources = ([normed() for _ in range(3)] for _ in range(2))
    forms = sources[0], sources[1].state_dict(), Snapshot(sources[2])
    with native_calls(1):
        copy_into(nn.ModuleList(targets), forms)
    assert_same([*map(values, targets)], [*map(values, sources)])


def test_a_group_is_checked_as_a_whole():
    first = normed()
    with refused(first, r"1\.weight: shape") as caught:
        copy_into((first, nn.Linear(2, 2)), (normed(), nn.Linear(3, 2)))
    assert caught.value.path == "1.weight"
    with refused(first, "a group of 2 in the target, but a group of 1"):
        copy_into((first, normed()), [normed()])


@pytest.mark.parametrize("form", [lambda x: x, Snapshot], ids=["live", "snapshot"])
def test_skip_in_a_group(form):
    ours, theirs = ((normed(), normed()) for _ in range(2))
    kept = values(ours[1][0])
    copy_into(ours, form(theirs), skip="1.0")
    assert_same(ours[0], theirs[0]), assert_same(ours[1][0], kept)
    assert_same(ours[1][1], theirs[1][1])


def test_what_a_group_shares_is_averaged_once():
    ours, theirs = (
        [nn.Sequential(encoder, nn.Linear(2, 1)) for _ in range(2)]
        for encoder in (nn.Linear(2, 2), nn.Linear(2, 2))
    )
    expected = blend(ours[0][0].weight, theirs[0][0].weight, 0.5)
    ema_update(ours, theirs, decay=0.5)
    assert_close(ours[1][0].weight, expected)


def test_a_lone_tensor():
    target = torch.zeros(2)
    assert ema_update(target, torch.ones(2, dtype=torch.float64), decay=0.75) is target
    assert target.tolist() == [0.25, 0.25]


def test_a_checkpoint_with_an_optimizers_state():
    def checkpoint():
        model = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters(), float(torch.rand(())))
        model(torch.randn(2)).sum().backward()
        optimizer.step()
        return {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "epoch": id(model),
        }

    target, source = checkpoint(), checkpoint()
    moment = target["optimizer"]["state"][0]["exp_avg"]
    copy_into(target, source)
    assert_same(moment, source["optimizer"]["state"][0]["exp_avg"])
    assert target["optimizer"]["param_groups"] == source["optimizer"]["param_groups"]
    assert target["epoch"] == source["epoch"]


@pytest.mark.parametrize("bad", [None, 3, "w", {torch.ones(1)}, [None], Snapshot(torch.ones(1))])
def test_what_cannot_be_a_target(bad):
    with pytest.raises(TypeError, match="target"):
        ema_update(bad, [torch.ones(1)], decay=0.5)


@pytest.mark.parametrize("make", [slices, columns])
def test_a_thousand_views_of_one_storage(make):
    a, b = make(1000), make(1000)
    old, new = values(a), values(b)

    def joined(tensors):
        return torch.cat(list(tensors.values()))

    swap(a, b)
    assert_same([joined(values(a)), joined(values(b))], [joined(new), joined(old)])
    ema_update(a, b, decay=0.75)
    assert_close(joined(values(a)), blend(joined(new), joined(old), 0.75))
    copy_into(a.state_dict(), b)
    assert_same(joined(values(a)), joined(old))
