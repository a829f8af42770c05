"""Non-persistent buffers, and the plain attributes that describe them."""

import copy
import types

import numpy as np
import pytest
import torch
from torch import nn

import fastclone
from fastclone import CloneError, Snapshot, clone, copy_into, ema_update, swap
from tests.support.updates import assert_same, refused

CALLS = {
    "copy_into": copy_into,
    "from a snapshot": lambda target, source: copy_into(target, Snapshot(source)),
    "by name": lambda target, source: copy_into(target, source, skip=nn.Conv1d),
    "ema": lambda target, source: ema_update(target, source, decay=0.5),
    "ema of buffers": lambda t, s: ema_update(t, s, decay=0.5, buffers="average"),
    "swap": lambda target, source: (swap(target, clone(source)), target)[1],
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
each_start = pytest.mark.parametrize("start", ["table", "None", "persistent None", "absent"])
each_history = pytest.mark.parametrize(
    ("ours", "theirs"), [((), (5,)), ((5,), ()), ((7,), (5,)), ((5,), (5,))]
)


def restore(target, source):
    return Snapshot(source).restore(target)


class Growing(nn.Module):
    """Its table follows the longest input so far."""

    def __init__(self, start="table"):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.length = 2 if start == "table" else 0
        if start != "absent":
            table = self.made(2) if start == "table" else None
            self.register_buffer("table", table, persistent=start == "persistent None")

    def made(self, length):
        return torch.arange(length).to(self.weight).div(length).detach()

    def forward(self, length):
        if length > self.length:
            self.register_buffer("table", self.made(length), persistent=False)
            self.length = length
        return self.weight * self.table[:length] * self.length


def run(model, *lengths):
    for length in lengths:
        model(length)
    return model


@each_call
@each_start
@each_history
def test_a_table_of_another_length_is_left_with_its_length(call, start, ours, theirs):
    target, source = run(Growing(start), *ours), run(Growing(start), *theirs)
    expected = clone(target)
    call(target, source)
    assert target.length == expected.length
    assert_same(dict(target.named_buffers()), dict(expected.named_buffers()))
    for length in (2, 6, 9):
        assert_same(target(length), expected(length))


@each_start
@each_history
def test_a_restore_brings_a_table_of_any_shape_with_its_length(start, ours, theirs):
    target, source = run(Growing(start), *ours), run(Growing(start), *theirs)
    restore(target, source)
    assert target.length == source.length and list(target.state_dict()) == ["weight"]
    assert_same(dict(target.named_buffers()), dict(source.named_buffers()))
    assert fastclone.audit(source, target).ok
    for length in (2, 6, 9):
        assert_same(target(length), source(length))


class Stretching(nn.Module):
    """Its table keeps its shape, and is the original itself until it is stretched."""

    def __init__(self, original_is_buffer):
        super().__init__()
        self.register_buffer("table", torch.ones(3), persistent=False)
        if original_is_buffer:
            self.register_buffer("original", self.table, persistent=False)
        else:
            self.original = self.table
        self.length, self.shape, self.label = 1, None, "fresh"

    def stretch(self, length):
        self.table, self.length = self.original / length, torch.tensor(length)
        self.shape, self.only_now = (length, 3), 1.5
        return self


@each_call
@pytest.mark.parametrize("original_is_buffer", [False, True])
def test_a_table_of_the_same_shape_is_left_if_the_numbers_differ(call, original_is_buffer):
    target = call(Stretching(original_is_buffer), Stretching(original_is_buffer).stretch(4))
    assert_same((target.table, target.original), (torch.ones(3), torch.ones(3)))
    assert (target.length, target.shape, hasattr(target, "only_now")) == (1, None, False)


@pytest.mark.parametrize("original_is_buffer", [False, True])
def test_a_restore_unties_and_ties_two_tables(original_is_buffer):
    target, source = Stretching(original_is_buffer).eval(), Stretching(original_is_buffer)
    restore(target, source.stretch(4))
    assert_same((target.table, target.original), (source.table, torch.ones(3)))
    assert (target.length, target.shape, target.only_now) == (4, (4, 3), 1.5)
    assert target.length is not source.length and not target.training
    restore(target, Stretching(original_is_buffer))
    assert (target.length, target.shape, hasattr(target, "only_now")) == (1, None, False)
    assert target.table is target.original and target.table.tolist() == [1, 1, 1]


@each_call
def test_a_table_is_written_where_the_numbers_agree(call):
    target, source = Growing().eval(), Growing()
    target.name, source.name, table = "teacher", "student", target.table
    source.table.fill_(4)
    call(target, source)
    assert target.table is table and table.min() >= 2
    assert target.name == "teacher" and not target.training


@each_call
@pytest.mark.parametrize("lengths", [(), (5,)])
def test_a_teacher_keeps_its_temperature(call, lengths):
    teacher, student = Growing(), run(Growing(), *lengths)
    teacher.temperature, student.temperature = 0.04, 0.1
    student.weight.data.fill_(3)
    call(teacher, student)
    assert teacher.temperature == 0.04 and teacher.weight > 1


@each_call
def test_a_length_on_the_parent_still_fits_the_table_on_the_child(call):
    def make(length):
        parent = nn.Sequential(run(Growing(), length))
        parent.cached = length
        return parent

    target = call(make(8), make(4))
    assert len(target[0].table) == target.cached == 8


def test_a_view_of_a_weight_stays_one():
    target, source = Growing(), run(Growing(), 5)
    for side in (target, source):
        side.alias = side.weight.detach()
    for call in (copy_into, restore):
        assert call(target, source).alias.data_ptr() == target.weight.data_ptr()


@each_call
def test_a_table_that_cannot_be_written_is_left(call):
    target, source = Growing(), run(Growing(), 5)
    with torch.inference_mode():
        target(5)
    source.weight.data.fill_(3)
    assert call(target, source).weight > 1 and target.table.is_inference()


def test_a_restore_replaces_a_table_that_grew_under_inference_mode():
    target, source = Growing(), run(Growing(), 5)
    with torch.inference_mode():
        target(5)
    restore(target, source)(5).sum().backward()
    assert not target.table.is_inference()


@pytest.mark.parametrize("start", ["table", "None"])
def test_a_new_table_takes_the_type_of_the_weights(start):
    target = restore(Growing(start).double(), run(Growing(start), 5))
    assert target.table.dtype == torch.float64


def test_a_table_that_is_kept_skipped_or_dropped_stays():
    source = nn.Sequential(Growing(), nn.Linear(1, 1))
    source[0].table.fill_(9)
    for call in (
        lambda t: ema_update(t, source, decay=0.5, buffers="keep"),
        lambda t: copy_into(t, source, skip="0"),
        lambda t: copy_into(t, source, skip="0.table"),
        lambda t: Snapshot(source, drop="0.table").restore(t),
        lambda t: copy_into(t, source.state_dict()),
    ):
        assert call(nn.Sequential(Growing(), nn.Linear(1, 1)))[0].table.tolist() == [0, 0.5]


def test_a_refused_call_leaves_the_table():
    target, source = Growing(), run(Growing(), 5)
    source.extra = nn.Parameter(torch.ones(1))
    with refused(target, "extra"):
        restore(target, source)
    assert target.length == 2


@pytest.mark.slow
@pytest.mark.parametrize("call", [*CALLS.values(), restore])
def test_dynamic_rotary_embeddings(call):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=8,
        initializer_range=0.5,
        rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0},
    )
    source = transformers.LlamaForCausalLM(config).eval()
    target, short, long = copy.deepcopy(source), torch.arange(6)[None], torch.arange(40)[None] % 16
    expected = source(short).logits
    # The second time, the target has been reset, which ties its two tables.
    for _ in range(2):
        source(long)
        assert_same(call(target, source)(short).logits, expected)


class Keyed(nn.Module):
    def __init__(self, make_key):
        super().__init__()
        self.make_key, self.key = make_key, None
        self.register_buffer("table", None, persistent=False)

    def forward(self, length):
        if self.key != self.make_key(length):
            self.key = self.make_key(length)
            self.rebuild(length)
        return self.table.sum()

    def rebuild(self, length):
        self.table = torch.full((2,), length)


@pytest.mark.parametrize("call", [*CALLS.values(), restore])
@pytest.mark.parametrize(
    "make_key",
    [
        lambda n: (n, torch.device("cpu"), torch.float32),
        lambda n: [n],
        lambda n: {"n": n},
        np.int64,
        torch.tensor,
    ],
)
def test_a_table_never_parts_from_the_number_that_keys_it(call, make_key):
    for length in (3, 5):
        assert call(run(Keyed(make_key), 3), run(Keyed(make_key), 5))(length) == 2 * length


def test_a_table_that_another_configuration_describes_is_left():
    def rotary(base):
        module = nn.Module()
        module.config = types.SimpleNamespace(name=str(id(module)), rope={"base": base})
        module.register_buffer("table", torch.rand(2), persistent=False)
        return module

    for base in (10, 20):
        target, source = rotary(10), rotary(base)
        assert torch.equal(copy_into(target, source).table, source.table) == (base == 10)


def test_lists_of_parameters_that_may_be_offloaded_are_refused():
    sides = (list(nn.Linear(2, 2, device="meta").parameters()) for _ in range(2))
    with pytest.raises(CloneError, match="offloaded"):
        copy_into(*sides)
