"""Non-persistent buffers, and the plain attributes that describe them."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import fastclone
from fastclone import Snapshot, copy_into, ema_update
from tests.support.updates import assert_same, refused

CALLS = {
    "copy_into": copy_into,
    "restore": lambda target, source: Snapshot(source).restore(target),
    "ema": lambda target, source: ema_update(target, source, decay=0.5),
    "ema of buffers": lambda t, s: ema_update(t, s, decay=0.5, buffers="average"),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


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
@pytest.mark.parametrize("start", ["table", "None", "persistent None", "absent"])
@pytest.mark.parametrize(("ours", "theirs"), [((), (5,)), ((5,), ()), ((7,), (5,)), ((5,), (5,))])
def test_a_table_arrives_in_any_shape_with_its_length(call, start, ours, theirs):
    target, source = run(Growing(start), *ours), run(Growing(start), *theirs)
    call(target, source)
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
def test_a_table_of_the_same_shape_takes_its_numbers_along(call, original_is_buffer):
    target, source = Stretching(original_is_buffer).eval(), Stretching(original_is_buffer)
    source.label = "stretched"
    call(target, source.stretch(4))
    assert_same((target.table, target.original), (source.table, torch.ones(3)))
    assert (target.length, target.shape, target.only_now) == (4, (4, 3), 1.5)
    assert target.length is not source.length
    assert target.label == "fresh" and not target.training
    call(target, Stretching(original_is_buffer))
    assert (target.length, target.shape, hasattr(target, "only_now")) == (1, None, False)
    assert_same(target.table, torch.ones(3))


@each_call
def test_attributes_stay_where_no_table_changes(call):
    target, source = Growing(), Growing()
    target.rate, source.rate, table = 0.0, 0.5, target.table
    source.weight.data.fill_(3)
    call(target, source)
    assert target.rate == 0 and target.table is table and target.weight > 1


def test_a_view_of_a_weight_stays_one():
    target, source = Growing(), run(Growing(), 5)
    for side in (target, source):
        side.alias = side.weight.detach()
    assert copy_into(target, source).alias.data_ptr() == target.weight.data_ptr()


@each_call
def test_a_table_that_grew_under_inference_mode(call):
    target, source = Growing(), run(Growing(), 5)
    with torch.inference_mode():
        target(5)
    call(target, source)(5).sum().backward()
    assert not target.table.is_inference()


@pytest.mark.parametrize("start", ["table", "None"])
def test_a_new_table_takes_the_type_of_the_weights(start):
    target = copy_into(Growing(start).double(), run(Growing(start), 5))
    assert target.table.dtype == torch.float64


def test_what_is_kept_skipped_or_dropped_stays_whole():
    source = nn.Sequential(run(Growing(), 5), nn.Linear(1, 1))
    for call in (
        lambda t: ema_update(t, source, decay=0.5, buffers="keep"),
        lambda t: copy_into(t, source, skip="0"),
        lambda t: copy_into(t, source, skip="0.table"),
        lambda t: Snapshot(source, drop="0.table").restore(t),
        lambda t: copy_into(t, source.state_dict()),
    ):
        target = call(nn.Sequential(Growing(), nn.Linear(1, 1)))
        assert (target[0].length, len(target[0].table)) == (2, 2)


def test_a_refused_call_leaves_the_table():
    target, source = Growing(), run(Growing(), 5)
    source.extra = nn.Parameter(torch.ones(1))
    with refused(target, "extra"):
        copy_into(target, source)
    assert target.length == 2


@pytest.mark.slow
@each_call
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
        self.table = torch.arange(length)


@each_call
@pytest.mark.parametrize(
    "make_key",
    [
        lambda n: (n, torch.device("cpu"), torch.float32),
        lambda n: [n],
        lambda n: {"n": n},
        str,
        np.int64,
    ],
)
def test_whatever_the_modules_code_keys_its_table_by_arrives(call, make_key):
    target = call(run(Keyed(make_key), 3), run(Keyed(make_key), 5))
    assert (target(3), target(5)) == (3, 10)


@each_call
def test_what_describes_no_table_stays(call):
    target, source = Growing(), run(Growing(), 5)
    for side, name in ((target, "teacher"), (source, "student")):
        side.name, side.temperature = name, torch.zeros(1, requires_grad=True)
    target.is_teacher, target.kind, source.kind = True, torch.float64, torch.float32
    temperature = target.temperature
    call(target, source)
    assert (target.name, target.is_teacher, target.kind) == ("teacher", True, torch.float64)
    assert target.temperature is temperature and target.length == 5
