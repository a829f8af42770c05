"""What a class's own copy hook makes, resets or passes on, and how little else is searched."""

import collections
import contextlib
import copy
import functools
import gc
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fastclone
from fastclone import _graph
from fastclone._graph import routes
from tests.support.cases import Net, X
from tests.support.clones import calls_of, checked_clone, holding, no_collector, storage


def built(build):
    """A module whose copy is constructed, with a `part` made by `build(new, original)`."""

    class Built(nn.Module):
        def __init__(self, original=None):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4, 4))
            self.part = build(self, original)

        def __deepcopy__(self, memo):
            return type(self)(self)

    return Built()


OWN_CLASS = {
    "parametrized": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "fx": lambda: torch.fx.symbolic_trace(Net()),
    "copied fx": lambda: copy.deepcopy(torch.fx.symbolic_trace(Net())),
}
OPTIONS = [
    ({"dtype": torch.float64}, lambda t: t.dtype == torch.float64),
    ({"device": "meta"}, lambda t: t.is_meta),
    ({"requires_grad": False}, lambda t: not t.requires_grad),
    ({"share_memory": True}, lambda t: t.is_shared()),
]
each_option = pytest.mark.parametrize(
    ("options", "applied"), OPTIONS, ids=[next(iter(options)) for options, _ in OPTIONS]
)


@each_option
@pytest.mark.parametrize("in_source", [True, False])
@pytest.mark.parametrize("make", OWN_CLASS.values(), ids=OWN_CLASS)
def test_options_reach_a_module_with_a_class_of_its_own(make, in_source, options, applied):
    source = built(lambda _, original: make() if original or in_source else None)
    assert set(map(applied, fastclone.clone(source, **options).part.parameters())) == {True}
    assert not any(map(applied, source.parameters()))


@pytest.mark.parametrize("make", OWN_CLASS.values(), ids=OWN_CLASS)
def test_history_is_cut_in_such_a_module(make):
    def build(new, original):
        module = make()
        module.register_buffer("start", (original or new).weight * 2)
        return module

    assert not fastclone.clone(built(build)).part.start.requires_grad


@each_option
@pytest.mark.parametrize("is_garbage", [True, False], ids=["garbage", "registry"])
def test_options_reach_what_something_else_lists(is_garbage, options, applied):
    registry = []

    def build(*_):
        part = types.SimpleNamespace(table={"scale": [nn.Parameter(torch.ones(2))]})
        holder = [] if is_garbage else registry
        holder += [holder, part, part.table, part.table["scale"]]
        return part

    source = built(build)
    with no_collector():
        assert applied(checked_clone(source, **options).part.table["scale"][0])
    assert not applied(source.part.table["scale"][0])


def in_garbage(make):
    def build(_, original):
        garbage = [make() if original else None]
        garbage.append(garbage)
        return garbage[0]

    return build


@each_option
@pytest.mark.parametrize("make", [Net, *OWN_CLASS.values()], ids=["plain", *OWN_CLASS])
def test_garbage_is_no_outside_holder(make, options, applied):
    source = built(in_garbage(make))
    with no_collector():
        assert all(map(applied, fastclone.clone(source, **options).part.parameters()))
        assert not gc.isenabled()


SCALE = torch.ones(2)


@pytest.mark.parametrize("name", ["global", "class", "closure"])
def test_a_tensor_that_a_hook_attaches_is_never_changed(name):
    captured = torch.ones(2)

    class Attaching(Net):
        kept = torch.ones(2)

        def __setstate__(self, state):
            super().__setstate__(state)
            self.scale = {"global": SCALE, "class": Attaching.kept, "closure": captured}[name]

    assert fastclone.clone(Attaching(), dtype=torch.float64).scale.dtype == torch.float64
    assert {SCALE.dtype, Attaching.kept.dtype, captured.dtype} == {torch.float32}


def test_an_outside_object_is_copied_only_if_an_option_would_change_it():
    table = {"scale": torch.ones(2)}
    source = built(lambda _, original: original and table)
    assert checked_clone(source, dtype=torch.float32).part is table
    first, second = fastclone.clones(source, 2, dtype=torch.float64)
    assert first.part is not second.part and first.part["scale"].dtype == torch.float64
    assert table["scale"].dtype == torch.float32


def test_a_logged_tensor_keeps_its_history_and_the_copy_gets_none():
    log = []

    def build(new, original):
        log.append((original or new).weight * 2)
        return log[-1]

    assert not checked_clone(built(build)).part.requires_grad and log[-1].requires_grad


CAPTURES = {
    "closure": lambda t: lambda: t,
    "default": lambda t: lambda t=t: t,
    "partial": lambda t: functools.partial(torch.clone, t),
}


@pytest.mark.parametrize("dtype", [None, torch.float64])
@pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)
def test_history_is_cut_in_what_a_new_callable_holds(capture, dtype):
    source = built(lambda new, original: capture((original or new).weight * 2))
    held = checked_clone(source, dtype=dtype).part()
    assert not held.requires_grad and held.dtype == (dtype or torch.float32)
    assert source.part().requires_grad


def test_a_new_callable_that_reaches_the_source_through_a_list_is_refused():
    source = built(lambda new, old: (lambda items: lambda: items[0])([(old or new).weight * 2]))
    with pytest.raises(fastclone.CloneError, match=r"'part'.*'items'"):
        fastclone.clone(source)


def test_a_view_that_a_hook_makes_follows_a_cast():
    made = checked_clone(built(lambda new, _: new.weight.t()), dtype=torch.float64)
    made.part.sum().backward()
    assert made.weight.grad.eq(1).all() and storage(made.part) == storage(made.weight)


@pytest.mark.parametrize("derive", [lambda w: w @ w, lambda w: (w @ w).double()])
def test_history_does_not_outlive_a_cast(derive):
    made = checked_clone(built(lambda new, _: derive(new.weight)), dtype=torch.float64)
    (made.part * made.weight).sum().backward()
    assert not made.part.requires_grad and torch.equal(made.weight.grad, made.part)


def test_options_reach_what_a_hook_adds_to_the_parts_that_it_was_given():
    class Adding(Net):
        def __setstate__(self, state):
            scale = state["scale"] = torch.ones(2)
            super().__setstate__(state)
            self.a.register_buffer("mask", torch.ones(2))
            self.b.getters.append(lambda: scale)

    source = Adding()
    source.b.getters = []
    made = checked_clone(source, dtype=torch.float64)
    assert made.a.mask.dtype == made.scale.dtype == torch.float64
    assert made.b.getters[0]() is made.scale


def test_a_frozen_reference_has_no_history_that_leads_to_the_source():
    layer = nn.utils.weight_norm(nn.Linear(4, 4))
    source = holding(layer=layer, tied=holding(transposed=layer.weight_v.t()))
    layer.seen, layer.table = nn.Linear(4, 4)(X), torch.ones(2)
    made = checked_clone(source, share=["layer", "tied"], requires_grad=False)
    for path in ("layer.weight", "layer.seen", "tied.transposed"):
        old, new = (_graph.follow(model, path.split(".")) for model in (source, made))
        assert storage(new) == storage(old) and old.requires_grad and not new.requires_grad
    assert made.layer.table is layer.table


class Forgetful(Net):
    def __init__(self):
        super().__init__()
        self.log, self.cache, self.gone, self.count = [1], {"k": X.clone()}, [2], 3
        self.register_buffer("table", torch.ones(2))
        self.teacher = nn.Linear(2, 2)

    def __getstate__(self):
        state = {**vars(self), "cache": {}, "_modules": {"a": self.a, "b": self.b}}
        return {name: state[name] for name in state.keys() - {"log", "gone", "count"}}

    def __setstate__(self, state):
        vars(self).update(state, log=[])
        self.table = torch.zeros(2)


@pytest.mark.parametrize("name", ["log", "cache", "gone", "count", "table", "teacher"])
def test_what_is_dropped_is_none_though_a_hook_resets_it_or_leaves_it_out(name):
    source = nn.Sequential(Forgetful())
    assert getattr(fastclone.clone(source, drop=f"0.{name}")[0], name) is None
    assert getattr(source[0], name) is not None


def copied_by(hook):
    class Hooked(nn.Module):
        def __deepcopy__(self, memo):
            return hook(self, memo)

    source = Hooked()
    source.current, source.best = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    source.register_buffer("table", torch.ones(2))
    source.log, source.count, source.state = [1], 300, {"cache": X.clone(), "step": 1}
    source.items = [torch.full((1,), float(i)) for i in range(3)]
    return source


def amended(**changes):
    """A hook that copies with the memo, and then sets each attribute to `change(new, source)`."""

    def hook(source, memo):
        new = object.__new__(type(source))
        vars(new).update(copy.deepcopy(vars(source), memo))
        for name, change in changes.items():
            setattr(new, name, change(new, source))
        return new

    return hook


def with_the_same_dict(source, _):
    new = object.__new__(type(source))
    object.__setattr__(new, "__dict__", vars(source))
    return new


SOURCES_OWN = {
    "registry": (lambda source, _: copy.copy(source), "table"),
    "container": (lambda source, _: copy.copy(source), "state.cache"),
    "__dict__": (with_the_same_dict, "log"),
    "__dict__, for a constant": (with_the_same_dict, "count"),
    "other module": (amended(current=lambda _, source: source.best), "current.running_mean"),
    "other module, for a constant": (amended(current=lambda _, source: source.best), "current.eps"),
}


@pytest.mark.parametrize(("hook", "path"), SOURCES_OWN.values(), ids=SOURCES_OWN)
def test_a_drop_never_writes_to_what_a_hook_took_from_the_source(hook, path):
    source = copied_by(hook)
    before = [(path, _graph.parts(obj)) for path, obj in _graph.walk(source)]
    with contextlib.suppress(fastclone.CloneError):
        assert _graph.follow(fastclone.clone(source, drop=path), path.split(".")) is None
    for place, parts in before:
        now = _graph.parts(_graph.follow(source, place.split(".") if place else []))
        assert [id(value) for _, value, _ in now] == [id(value) for _, value, _ in parts]


def test_a_drop_adds_no_blank_to_a_part_of_the_source():
    source = copied_by(amended(current=lambda _, source: source.best))
    source.current.extra = [1]
    made = fastclone.clone(source, drop="current.extra")
    assert made.current is made.best is not source.best
    assert not hasattr(source.best, "extra")


@pytest.mark.parametrize(
    "move", [lambda items: [t for t in items if t is not None], lambda items: items[::-1]]
)
def test_a_drop_does_not_blank_an_item_that_a_hook_moved_into_its_place(move):
    source = copied_by(amended(items=lambda new, _: move(new.items)))
    with pytest.raises(fastclone.CloneError, match=r"cannot drop 'items\.0'"):
        fastclone.clone(source, drop="items.0")


def test_a_drop_reaches_into_a_list_that_a_hook_has_lengthened():
    source = copied_by(amended(items=lambda new, _: [*new.items, "added"]))
    source.items = [{"cache": X.clone(), "step": 300}, 400]
    made = fastclone.clone(source, drop=["items.0.cache", "items.0.step", "items.1"])
    assert made.items == [{"cache": None, "step": None}, None, "added"]


def test_a_constant_that_a_hook_moved_into_a_dropped_place_is_kept():
    source = copied_by(amended(items=lambda new, _: new.items[-2:]))
    source.items = [1.5, 2.5, 3.5]
    assert fastclone.clone(source, drop="items.*").items == [None, None]
    with pytest.raises(fastclone.CloneError, match=r"cannot drop 'items\.0'"):
        fastclone.clone(source, drop="items.0")


def with_state(**changes):
    """A module that hands over `change(self)` for each of these attributes."""

    class Edited(nn.Module):
        def __getstate__(self):
            return {**vars(self), **{name: change(self) for name, change in changes.items()}}

    return Edited()


def test_tensors_that_a_state_hook_makes_keep_more_than_their_data():
    bare, tagged, trained, hooked = (torch.ones(2, requires_grad=True) for _ in range(4))
    tagged.tags, trained.grad = ["kept"], torch.full((2,), 3.0)
    hooked.register_hook(lambda grad: 2 * grad)
    made = fastclone.clone(with_state(late=lambda _: [bare, bare, tagged, trained, hooked])).late
    assert made[0] is made[1]
    assert storage(made[0]) != storage(bare)
    assert made[2].tags == ["kept"]
    assert made[2].tags is not tagged.tags
    assert made[3].grad.tolist() == [3, 3]
    made[4].sum().backward()
    assert made[4].grad.tolist() == [2, 2]
    assert hooked.grad is None


@pytest.mark.parametrize("unwanted", [nn.Dropout(), nn.LayerNorm(2)], ids=["plain", "weighted"])
def test_a_state_hook_may_filter_out_a_dropped_layer(unwanted):
    def kept(source):
        return {"layers": nn.Sequential(*(m for m in source.layers if m is not unwanted))}

    source = with_state(_modules=kept)
    source.layers = nn.Sequential(nn.ReLU(), unwanted, nn.Linear(2, 2))
    made = fastclone.clone(source, drop=unwanted)
    assert [type(layer) for layer in made.layers] == [nn.ReLU, nn.Linear]


def test_a_state_hook_may_empty_or_shorten_a_container_whose_items_are_dropped():
    source = with_state(cache=lambda _: {}, history=lambda source: source.history[-2:])
    source.cache, source.history = {3: X.clone()}, list(torch.ones(4, 1))
    made = fastclone.clone(source, drop=["cache.*", "history.*"])
    assert (made.cache, made.history) == ({}, [None, None])


def test_a_drop_leaves_alone_the_defaults_that_a_hook_attached():
    defaults = {"mask": X}
    source = built(lambda _, original: defaults if original else {"mask": X.clone(), "more": [1]})
    with pytest.raises(fastclone.CloneError, match=r"cannot drop 'part\.mask'"):
        fastclone.clone(source, drop="part.*")
    assert list(defaults) == ["mask"] and defaults["mask"] is X


def test_dropping_the_items_of_a_hooked_modules_list_takes_no_pass_for_each():
    def walked(count):
        source = with_state()
        source.cache = list(torch.ones(count, 1))
        return len(calls_of(_graph.objects._items, lambda: fastclone.clone(source, drop="cache.*")))

    assert walked(40) - walked(20) <= 20 * 4


def standing_for(make, protocol):
    methods = {"__deepcopy__": lambda *_: make(), "__reduce__": lambda _: (make, ())}
    return type("StandIn", (nn.Module,), {protocol: methods[protocol]})()


each_stand_in = pytest.mark.parametrize("protocol", ["__deepcopy__", "__reduce__"])
each_depth = pytest.mark.parametrize("wrap", [lambda m: m, nn.Sequential], ids=["root", "inside"])


@each_option
@each_stand_in
@each_depth
def test_a_global_that_a_hook_returns_is_left_alone(wrap, protocol, options, applied):
    outside = Net()
    made = fastclone.clone(wrap(standing_for(lambda: outside, protocol)), **options)
    assert set(map(applied, made.parameters())) == {True}
    assert not any(map(applied, outside.parameters()))


@each_option
@each_stand_in
@each_depth
def test_options_reach_a_new_result_of_another_class(wrap, protocol, options, applied):
    for made in fastclone.clones(wrap(standing_for(Net, protocol)), 2, **options):
        assert set(map(applied, made.parameters())) == {True}


@each_option
@each_stand_in
def test_the_copys_own_closure_is_no_outside_holder(protocol, options, applied):
    def holding_a_getter(part):
        return holding(part=part, get=lambda: part)

    made = fastclone.clone(holding_a_getter(standing_for(Net, protocol)), **options)
    assert made.get() is made.part and set(map(applied, made.parameters())) == {True}


def test_a_result_of_a_base_class_is_the_copys_own_though_a_registry_lists_it():
    registry = []

    class Derived(Net):
        def __deepcopy__(self, memo):
            registry.append(Net())
            return registry[-1]

    assert fastclone.clone(Derived(), dtype=torch.float64).a.weight.dtype == torch.float64


def test_a_snapshot_runs_hooks_in_the_mode_that_it_was_taken_in():
    source = built(lambda new, original: original and new.weight.copy_(original.weight * 2))
    with torch.no_grad():
        snapshot = fastclone.Snapshot(source)
    assert snapshot.clone().weight.is_leaf and torch.is_grad_enabled()
    snapshot = fastclone.Snapshot(built(lambda new, _: new.weight.t()))
    with torch.no_grad():
        assert snapshot.clone().part.grad_fn is not None


class Passing:
    def __init__(self):
        self.function = lambda: X

    def __deepcopy__(self, memo):
        return copy.copy(self)


class Refilling(nn.Sequential):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.table, self.view = torch.ones(2), self[0][0].weight.t()


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float64}], ids=str)
def test_the_layers_that_no_hook_touched_are_not_walked(options):
    if not fastclone.info().native:
        pytest.skip("without the native module every search is a walk")

    def walked(layers):
        source = Refilling(nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))), nn.LSTM(2, 2))
        source.passing = Passing()
        return len(calls_of(_graph.parts, lambda: fastclone.clone(source, **options)))

    assert walked(40) == walked(2)


def test_a_log_that_many_hooks_read_is_searched_once():
    def steps(layers):
        log = [torch.ones(1) for _ in range(10 * layers)]
        source = nn.Sequential(*(nn.Identity() for _ in range(layers)))
        for layer in source:
            layer.register_forward_hook(lambda module, args, out: out * len(log))
        return len(calls_of(routes.Search._add, lambda: checked_clone(source)))

    assert steps(40) <= 2 * steps(20)


def trained_with(count):
    """A module whose hook calls a trainer with callbacks that each name attributes of their own."""

    class Trainer:
        def fire(self):
            return [callback.on_step() for callback in self.callbacks]

    def callback(number):
        def on_step(self):
            return self.trainer.step, self.own

        names = ("trainer", "step", f"own{number}")
        on_step.__code__ = on_step.__code__.replace(co_names=names)
        made = type("Callback", (), {"on_step": on_step})()
        made.trainer = trainer
        return made

    trainer, source = Trainer(), nn.Linear(2, 2)
    trainer.callbacks = list(map(callback, range(count)))
    source.register_forward_hook(lambda *_: trainer.fire())
    return source, trainer


def test_a_trainer_is_not_searched_once_for_each_subset_of_its_callbacks():
    def steps(count):
        source, _ = trained_with(count)
        return len(calls_of(routes.Search._add, lambda: fastclone.clone(source)))

    assert steps(40) <= 2 * steps(20)
    source, trainer = trained_with(30)
    trainer.callbacks[-1].own29 = source
    with pytest.raises(fastclone.CloneError, match="through the variable 'trainer'"):
        fastclone.clone(source)


def test_every_hook_that_reaches_the_source_through_one_log_is_named():
    source = holding(weight=nn.Parameter(torch.ones(2)))
    log = [[source.weight]]
    source.first, source.second = lambda: log[0], lambda: log[0]
    with pytest.raises(fastclone.CloneError, match=r"drop=\['first', 'second'\]"):
        fastclone.clone(source)
    made = copy.deepcopy(source)
    assert [f.path for f in fastclone.audit(source, made).findings] == ["first", "second"]


WRITERS = {
    "item": lambda log: lambda m, *_: log["w"].append(m.weight.detach()),
    "computed key": lambda log: lambda m, *_: log[f"{str(m.training)[:0]}w"].append(m.weight.data),
    "setdefault": lambda log: lambda m, *_: log.setdefault("w", []).append(m.weight.detach()),
}


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_writing_to_a_list_in_an_outside_log_is_no_tie(writer):
    source, log = Net(), collections.defaultdict(list)
    source.a.register_forward_hook(writer(log))
    source(X)
    checked_clone(source)(X)
    assert len(log["w"]) == 2
    log["w"] = source.history = []
    with pytest.raises(fastclone.CloneError, match="'history', through the variable 'log'"):
        fastclone.clone(source)
