"""`skip`, in each form that a selector has."""

import pytest
import torch
from torch import nn

import fastclone
from fastclone import copy_into
from tests.support.updates import Counted, Holder, assert_same, normed, param, refused, tied, values

NORM = ["1.weight", "1.bias", "1.running_mean", "1.running_var", "1.num_batches_tracked"]


def check(target, source, skip, skipped, given=lambda source: source):
    old, new = values(target), values(source)
    copy_into(target, given(source), skip=skip)
    assert_same(target, {name: (old if name in skipped else new)[name] for name in old})


@pytest.mark.parametrize(
    ("selector", "skipped"),
    [
        (lambda _: "3.bias", ["3.bias"]),
        (lambda _: "1", NORM),
        (lambda _: "*.running_*", NORM[2:4]),
        (lambda _: nn.BatchNorm1d, NORM),
        (lambda target: target[1], NORM),
        (lambda target: target[0].weight, ["0.weight"]),
        (lambda target: target[0].parameters(), ["0.weight", "0.bias"]),
        (lambda _: lambda path, obj: path == "0.bias", ["0.bias"]),
        (lambda _: fastclone.frozen, ["3.weight"]),
        (lambda _: ["0.bias", {nn.BatchNorm1d}], ["0.bias", *NORM]),
        (lambda _: [], []),
        (lambda _: nn.Conv1d, []),
    ],
)
def test_each_form(selector, skipped, given):
    target = normed()
    target[3].weight.requires_grad_(False)
    check(target, normed(), selector(target), skipped, given)


def test_a_plain_list_of_parts(given):
    target = normed()
    target.heads = [target[1], {"bias": target[0].bias}, target]
    check(target, normed(), "heads", [*NORM, "0.bias"], given)


def test_a_part_of_the_source():
    source = normed()
    check(normed(), source, [source[1], source[0].bias], [*NORM, "0.bias"])


def test_skipped_parts_need_not_match(given):
    target = Holder(body=nn.Linear(2, 2), head=nn.Linear(2, 3), ours=nn.Linear(1, 1))
    source = Holder(body=nn.Linear(2, 2), head=nn.Linear(2, 9), theirs=nn.Linear(1, 1))
    skipped = [name for name in values(target) if not name.startswith("body")]
    check(target, source, ["head", "ours", "theirs"], skipped, given)


def test_a_path_that_matches_nothing(given):
    with pytest.raises(ValueError, match=r"skip='0\.wieght'.*'0\.weight'"):
        copy_into(normed(), given(normed()), skip="0.wieght")
    with pytest.raises(ValueError, match="skip"):
        copy_into(normed(), given(normed()), skip=nn.Linear(1, 1))


@pytest.mark.parametrize("by_memory", [False, True])
@pytest.mark.parametrize("skip", ["embed", "head.weight"])
def test_either_name_of_a_tie(skip, by_memory, given):
    target = tied()
    if by_memory:
        target.head.weight = nn.Parameter(target.embed.weight.data)
    check(target, tied(), skip, ["embed.weight", "head.weight"], given)


def test_a_tie_in_the_source_alone_skips_no_more(given):
    target = Holder(embed=nn.Embedding(5, 3), head=nn.Linear(3, 5))
    check(target, tied(), "head", ["head.weight", "head.bias"], given)


def test_a_skipped_view_is_not_written_through_its_flat_buffer(given):
    def make():
        flat = torch.randn(4)
        return Holder(w=nn.Parameter(flat[:2]), flat=flat)

    target = make()
    with refused(target, "flat: shares memory with 'w', which is skipped"):
        copy_into(target, given(make()), skip="w")


def test_columns_of_one_matrix_are_skipped_apart():
    def make():
        return Holder(**dict(zip("qk", torch.randn(3, 4).chunk(2, 1), strict=True)))

    check(make(), make(), "q", ["q"])


def test_a_skipped_part_of_the_source_is_not_written():
    source = Holder(a=param(2), b=param(2))
    target = Holder(a=source.b)
    with refused(target, "a: shares memory with 'b'"):
        copy_into(target, source, skip="b")


@pytest.mark.parametrize("skip", ["0", "0._extra_state"])
def test_extra_state(skip, given):
    target = nn.Sequential(Counted(1), Counted(2))
    copy_into(target, given(nn.Sequential(Counted(3), Counted(4))), skip=skip)
    assert [layer.history for layer in target] == [[1], [4]]


def test_autograd_sees_no_write_to_what_is_skipped(given):
    target = Counted(1)
    loss = target(torch.randn(2, requires_grad=True)).sum()
    copy_into(target, given(Counted(2)), skip="weight")
    loss.backward()
    assert target.history == [2]


@pytest.mark.parametrize("skip", ["1", "module.1"])
def test_paths_with_and_without_a_wrapper(skip, given):
    target, source = normed(), normed()
    expected = {**values(source), **{name: values(target)[name] for name in NORM}}
    copy_into(nn.DataParallel(target), given(source), skip=skip)
    assert_same(target, expected)


def adapted():
    model = normed()
    model[0].requires_grad_(False)
    return model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "form", [lambda m: m, fastclone.Snapshot, lambda m: m.state_dict(keep_vars=True)]
)
@pytest.mark.parametrize("skip", [fastclone.frozen, [fastclone.frozen, "3.bias"]])
def test_frozen_is_asked_of_the_source_where_the_target_is_frozen_throughout(skip, form):
    target, source = fastclone.clone(adapted(), requires_grad=False), adapted()
    old, new = values(target), values(source)
    fastclone.ema_update(target, form(source), decay=0.5, skip=skip)
    assert_same(target[0].weight, old["0.weight"])
    torch.testing.assert_close(target[3].weight, (old["3.weight"] + new["3.weight"]) / 2)


@pytest.mark.parametrize(
    "call",
    [
        lambda t, s: copy_into(t, s, skip="*"),
        lambda t, s: copy_into(t, s, skip=nn.Module),
        lambda t, s: copy_into(t, s.state_dict(), skip=fastclone.frozen),
        lambda t, s: copy_into(t, s.requires_grad_(False), skip=fastclone.frozen),
        lambda t, s: fastclone.ema_update(t, s, decay=0.5, skip=nn.Parameter),
    ],
)
def test_a_skip_that_leaves_nothing_to_write_warns(call):
    with pytest.warns(UserWarning, match="skip= selects every") as caught:
        call(normed().requires_grad_(False), normed())
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_copying_the_buffers_alone_gets_no_warning():
    target = normed()
    check(target, normed(), nn.Parameter, dict(target.named_parameters()))
