"""What `drop` does to hooks, constants, the root, and parts that torch cannot do without."""

import collections
import functools

import pytest
import torch
from torch import nn

import fastclone
from fastclone import CloneError, _graph
from tests.support import jit
from tests.support.clones import calls_of, checked_clone, holding

X = torch.ones(1, 2)


class Recorder:
    def __init__(self):
        self.calls = 0

    def __call__(self, *_):
        self.calls += 1

    def note(self, *_):
        self.calls += 1


def run_everything(model, optimizer):
    model(X).sum().backward()
    optimizer.step()
    model.load_state_dict(model.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())


REGISTRATIONS = {
    "forward": lambda layer, _: layer.register_forward_hook,
    "forward_pre": lambda layer, _: layer.register_forward_pre_hook,
    "backward": lambda layer, _: layer.register_full_backward_hook,
    "state_dict_pre": lambda layer, _: layer.register_state_dict_pre_hook,
    "load_pre": lambda layer, _: layer.register_load_state_dict_pre_hook,
    "load_post": lambda layer, _: layer.register_load_state_dict_post_hook,
    "gradient": lambda layer, _: layer.weight.register_hook,
    "post_accumulate": lambda layer, _: layer.weight.register_post_accumulate_grad_hook,
    "step_pre": lambda _, optimizer: optimizer.register_step_pre_hook,
    "step_post": lambda _, optimizer: optimizer.register_step_post_hook,
    "optimizer_state_dict": lambda _, optimizer: optimizer.register_state_dict_post_hook,
    "optimizer_load": lambda _, optimizer: optimizer.register_load_state_dict_pre_hook,
}
FORMS = {
    "itself": lambda recorder: recorder,
    "method": lambda recorder: recorder.note,
    "partial": lambda recorder: functools.partial(recorder, 1),
    "partial_of_method": lambda recorder: functools.partial(recorder.note, 1),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", REGISTRATIONS)
def test_a_hook_goes_with_the_object_that_is_dropped(kind, form):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.recorder, kept = Recorder(), []
    for layer in model:
        register = REGISTRATIONS[kind](layer, optimizer)
        register(FORMS[form](model.recorder))
        register(lambda *_: kept.append(None))
    run_everything(*fastclone.clone((model, optimizer), drop="0.recorder"))
    assert (model.recorder.calls, len(kept)) == (0, 2)
    run_everything(model, optimizer)
    assert (model.recorder.calls, len(kept)) == (2, 4)


def test_a_hook_that_is_dropped_by_one_path_leaves_every_table():
    model, recorder = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), Recorder()
    first, _ = (layer.register_forward_hook(recorder) for layer in model)
    made = fastclone.clone(model, drop=f"0._forward_hooks.{first.id}")
    assert torch.equal(made(X), model(X))
    assert [len(layer._forward_hooks) for layer in (*made, *model)] == [0, 0, 1, 1]


@pytest.mark.parametrize("source", [nn.Sequential(nn.ReLU()), {"size": 1}], ids=type)
def test_the_root_may_be_dropped_by_its_type(source):
    assert fastclone.clone(source, drop=type(source)) is None


def with_optimizer():
    model = nn.Linear(2, 2)
    return model, torch.optim.Adam(model.parameters())


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda: jit.script(nn.Sequential(nn.Linear(2, 2))), "0"),
        (lambda: jit.script(nn.Sequential(nn.Linear(2, 2))), "0.weight"),
        (with_optimizer, "1.state"),
        (with_optimizer, "1.param_groups.0.params"),
        (lambda: holding(shape=torch.Size([2, 3])), "shape.0"),
    ],
)
def test_a_part_that_its_holder_needs_is_refused_by_name(make, path):
    with pytest.raises(CloneError, match="let drop= select what holds it") as caught:
        fastclone.clone(make(), drop=path)
    assert caught.value.path == path


def test_all_the_parts_of_a_recurrent_layer():
    source = holding(rnn=nn.LSTM(2, 2), head=nn.Linear(2, 2))
    made = fastclone.clone(source, drop="rnn.*")
    assert [name for name, _ in made.named_parameters()] == ["head.weight", "head.bias"]
    assert source.rnn(X)[0].shape == X.shape


CONSTANTS = [4, "name", (1, 2), ((1, 1), (..., 2)), nn.functional.relu, torch.tanh, nn.Linear]
CONSTANTS += [torch.channels_last, torch.strided, torch.per_tensor_affine]


@pytest.mark.parametrize("value", CONSTANTS)
def test_a_constant_is_dropped_only_where_it_is_named(value):
    pair = collections.namedtuple("Pair", "first second")
    source = holding(one=value, two=value, table={0: [value, value]}, pair=pair(value, value))
    made = checked_clone(source, drop=["one", "table.0.1", "pair.0"])
    assert (made.one, made.two, made.table) == (None, value, {0: [value, None]})
    assert made.pair.first is None and made.pair.second == value
    assert (source.one, source.table, source.pair) == (value, {0: [value, value]}, (value, value))


def test_constants_are_dropped_in_one_pass_over_their_holder():
    source = holding(sizes=list(range(200)), names=tuple("abc" * 50))
    reads = calls_of(_graph.parts, lambda: fastclone.clone(source, drop=["sizes.*", "names.*"]))
    made = fastclone.clone(source, drop=["sizes.*", "names.*"])
    assert (made.sizes, made.names) == ([None] * 200, (None,) * 150)
    assert 0 < sum(type(obj) in (list, tuple) for obj in reads) < 20
