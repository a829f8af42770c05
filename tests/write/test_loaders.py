"""A module's own savers and loaders take part in every write, where torch would call them."""

import contextlib
from collections.abc import Mapping

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastclone import EMA, CloneError, Snapshot, average, clone, copy_into, ema_update, frozen, swap
from tests.support.loaders import DRESSES, Folding, Layer, fold
from tests.support.updates import Counted, Holder, assert_same, param, refused, tensors, values

X = torch.linspace(-1, 1, 6).view(2, 3)


@contextlib.contextmanager
def applied(target, source):
    with EMA(source, decay=0.5).applied(target):
        yield


# Each gives a block in which the target holds the source's weights.
WRITES = {
    "copy_into": lambda t, s: contextlib.nullcontext(copy_into(t, s)),
    "by name": lambda t, s: contextlib.nullcontext(copy_into(t, s, skip=nn.Conv1d)),
    "state dict": lambda t, s: contextlib.nullcontext(copy_into(t, s.state_dict())),
    "snapshot": lambda t, s: contextlib.nullcontext(copy_into(t, Snapshot(s))),
    "group": lambda t, s: contextlib.nullcontext(copy_into({"a": [t]}, {"a": [s]})),
    "wrapped": lambda t, s: contextlib.nullcontext(copy_into(nn.DataParallel(t), s)),
    "ema_update": lambda t, s: contextlib.nullcontext(ema_update(t, s, decay=0)),
    "average": lambda t, s: contextlib.nullcontext(average([s, s], into=t)),
    "generator": lambda t, s: contextlib.nullcontext(average(iter([s]), into=t)),
    "restore": lambda t, s: contextlib.nullcontext(Snapshot(s).restore(t)),
    "swap": swap,
    "applied": applied,
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
each_dress = pytest.mark.parametrize("dress", DRESSES.values(), ids=DRESSES)


def around(layer):
    return nn.Sequential(nn.Linear(3, 3), layer, nn.Linear(3, 3))


@each_write
@each_dress
@pytest.mark.parametrize("place", [lambda layer: layer, around], ids=["root", "inside"])
def test_the_target_computes_what_the_source_does(write, dress, place):
    target, source = place(dress()), place(dress())
    own, expected, parameters = target(X), source(X), list(target.parameters())
    with write(target, source):
        assert_same(target(X), expected)
    assert_same(source(X), expected)
    assert all(a is b for a, b in zip(target.parameters(), parameters, strict=True))
    if write in (swap, applied):
        assert_same(target(X), own)


@each_dress
@pytest.mark.parametrize("buffers", ["copy", "average", "keep"])
def test_an_average_is_of_the_parameters_and_what_is_derived_follows(dress, buffers, given):
    target, source = around(dress()), around(dress())
    pairs = zip(target.parameters(), source.parameters(), strict=True)
    expected = [old.lerp(new, 0.25) for old, new in pairs]
    ema_update(target, given(source), decay=0.75, buffers=buffers)
    assert_close(list(target.parameters()), expected)
    if hasattr(target[1], "folded"):
        assert_same(target[1].folded, 2 * target[1].weight)


@each_dress
def test_what_is_skipped_stays_whatever_key_it_is_saved_under(dress, given):
    target, source = around(dress()), around(dress())
    weight, version = target[1].weight.clone(), target[1].weight._version
    copy_into(target, given(source), skip="1.weight")
    assert_same((target[1].weight, target[1].bias), (weight, source[1].bias))
    assert target[1].weight._version == version
    if hasattr(target[1], "folded"):
        assert_same(target[1].folded, 2 * weight)


@pytest.mark.parametrize("dress", [DRESSES["post hook"], Folding])
def test_a_list_of_weights_refreshes_what_is_derived(dress):
    target, source = around(dress()), around(dress())
    own, shadows = target(X), [parameter.detach().clone() for parameter in source.parameters()]
    with swap(target, shadows):
        assert_same(target(X), source(X))
    assert_same(target(X), own)
    ema_update(target, shadows, decay=0.5)
    assert_same(target[1].folded, 2 * target[1].weight)
    assert_same(copy_into(target, shadows)(X), source(X))


@each_write
def test_a_layer_that_sets_itself_up_learns_that_it_was_loaded(write):
    class ActNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.is_set_up = param(3), False
            self.register_load_state_dict_pre_hook(
                lambda self, *_: setattr(self, "is_set_up", True)
            )

        def forward(self, x):
            if not self.is_set_up:
                self.shift.data, self.is_set_up = x.mean(0), True
            return x - self.shift

    target, source = ActNorm(), ActNorm()
    source(X + 5)
    expected = source(X)
    with write(target, source):
        assert_same(target(X), expected)


@each_write
def test_a_hook_runs_once_and_after_what_it_reads(write):
    def make(calls):
        first, last = nn.Linear(3, 3), fold(Layer())

        def refresh(module, _):
            calls.append(module)
            module.folded = first.weight.detach() + module.weight.detach()

        last.register_load_state_dict_post_hook(refresh)
        refresh(last, None)
        return nn.Sequential(first, last)

    calls = []
    target, source = make(calls), make([])
    expected = source(X)
    with write(target, source):
        assert_same(target(X), expected)
        assert len(calls) == 2


def test_a_saver_that_rounds_costs_an_average_and_a_swap_no_bits():
    def halve(module, state, prefix, _):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].half()

    a, b = sides = [fold(Layer()) for _ in range(2)]
    for side in sides:
        side.register_state_dict_post_hook(halve)
        side.register_load_state_dict_post_hook(lambda *_: None)
    before = values(a), values(b)
    with swap(a, b):
        assert_same((values(b), values(a)), before)
    with applied(a, b):
        assert_same(a, b)
    assert_same((values(a), values(b)), before)
    ema_update(a, b, decay=0.9999)
    assert_close(a.weight, before[0]["weight"].lerp(b.weight, 1e-4), atol=1e-7, rtol=0)


@each_write
def test_a_loader_is_never_handed_the_sources_own_tensors(write):
    class Keeping(Holder):
        def _load_from_state_dict(self, state, prefix, *rest):
            self.kept = state[f"{prefix}inner.weight"]
            state[f"{prefix}inner.bias"].neg_().neg_()
            super()._load_from_state_dict(state, prefix, *rest)

    target, source = (Keeping(inner=nn.Linear(3, 3)) for _ in range(2))
    before, version = values(source), source.inner.bias._version
    with write(target, source):
        getattr(target, "kept", torch.ones(1)).zero_()
    assert_same(source, before)
    assert write is swap or source.inner.bias._version == version


def test_a_loader_may_build_and_resize_its_children(given):
    class Growing(nn.Sequential):
        def _load_from_state_dict(self, state, prefix, *rest):
            while f"{prefix}{len(self)}.weight" in state:
                self.append(nn.Linear(3, 3))
            super()._load_from_state_dict(state, prefix, *rest)

    source = around(Growing(nn.Linear(3, 3), nn.Linear(3, 3)))
    assert_same(copy_into(around(Growing()), given(source))(X), source(X))


def test_a_post_hook_may_excuse_keys():
    target = around(nn.Linear(3, 3))
    state = {**around(nn.Linear(3, 3)).state_dict(), "unknown": X}
    del state["1.bias"]
    handle = target[1].register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    with refused(target, "unchanged:\n  unknown: not in the target\nBoth sides"):
        copy_into(target, state)
    target[1].register_load_state_dict_post_hook(lambda _, keys: keys.unexpected_keys.clear())
    assert_same(copy_into(target, state)[2].weight, state["2.weight"])
    handle.remove()


def test_a_hook_on_a_wrapper_sees_the_wrappers_keys(given):
    seen = []
    target, source = nn.DataParallel(nn.Linear(3, 3)), nn.Linear(3, 3)
    target.register_load_state_dict_pre_hook(lambda _, state, *rest: seen.extend(state))
    assert_same(copy_into(target, given(source)).module, source)
    assert seen == ["module.weight", "module.bias"]


def test_the_roots_own_load_state_dict_is_called_and_its_mismatches_are_listed(given):
    class Own(nn.Sequential):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.total = self[0].weight.sum().item()

    target, source = Own(nn.Linear(3, 3)), Own(nn.Linear(3, 3))
    assert copy_into(target, given(source)).total == source[0].weight.sum().item()
    with refused(target, r"0\.weight: size mismatch"):
        copy_into(target, given(Own(nn.Linear(2, 3))))


@pytest.mark.parametrize("hooked", [False, True])
def test_old_checkpoints_are_upgraded_as_by_torch(hooked):
    def make(weight_norm):
        return nn.Sequential(nn.BatchNorm1d(3), weight_norm(nn.Linear(3, 3))).eval()

    with pytest.warns(FutureWarning):
        source, target = make(nn.utils.weight_norm), make(nn.utils.parametrizations.weight_norm)
    if hooked:
        target.register_load_state_dict_post_hook(lambda *_: None)
    state = {k: v for k, v in source.state_dict().items() if k != "0.num_batches_tracked"}
    assert_close(copy_into(target, state)(X), source(X))


def test_a_loader_is_told_the_version_that_was_saved(given):
    class Versioned(nn.Linear):
        _version = 7

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.seen = metadata.get("version")
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    source = nn.DataParallel(around(nn.DataParallel(Versioned(3, 3))))
    assert copy_into(around(Versioned(3, 3)), given(source))[1].seen == 7
    assert copy_into(around(Versioned(3, 3)), dict(source.state_dict()))[1].seen is None


def test_a_tie_with_a_layer_that_loads_is_written_once_and_takes_one_value(given):
    def make(is_tied):
        model = around(DRESSES["post hook"]())
        model[0].weight = model[1].weight if is_tied else model[0].weight
        return model

    target, source = make(True), make(True)
    expected = target[0].weight.lerp(source[0].weight, 0.5)
    assert_close(ema_update(target, given(source), decay=0.5)[1].folded, 2 * expected)
    with refused(target, "tied to"):
        copy_into(target, given(make(False)))


@each_write
@pytest.mark.parametrize("error", [LookupError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["extra state", "post hook on the root"])
def test_a_loader_that_raises_leaves_the_target_unchanged(write, error, where):
    class Failing(Counted):
        fails = False

        def set_extra_state(self, state):
            self.history.append("half done")
            self.table.add_(1)
            self.bias.data = torch.zeros(5)
            if self.fails:
                raise error

    def make():
        model = Holder(
            first=nn.BatchNorm1d(3), lazy=nn.Linear(2, 2), layer=Failing(1), last=nn.Linear(1, 1)
        )
        model.layer.table = torch.randn(2)
        return model

    def fail(*_):
        raise error

    target, source = make(), make()
    if where == "extra state":
        target.layer.fails = True
    else:
        target.register_load_state_dict_post_hook(fail)
    before, table = [values(target), values(source)], target.layer.table.clone()
    marks = [(tensor._version, tensor.data_ptr()) for tensor in tensors(target).values()]
    with pytest.raises(error), write(target, source):
        pass
    assert_same([values(target), values(source)], before)
    assert_same((target.layer.table, target.layer.history), (table, [1]))
    assert [(t._version, t.data_ptr()) for t in tensors(target).values()] == marks


def test_a_lazy_layer_is_lazy_again_after_a_refusal():
    target = nn.Sequential(nn.LazyLinear(3), Counted())
    with pytest.raises(CloneError, match=r"1\.weight: size mismatch"):
        copy_into(target, nn.Sequential(nn.Linear(3, 3), nn.Linear(5, 2)))
    assert target[0].has_uninitialized_params() and target[0](torch.ones(7)).shape == (3,)


def test_plain_modules_beside_and_beneath_a_loader_are_written_in_batches(monkeypatch):
    def make():
        return nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(9)), DRESSES["fused"]())

    target, source, loaded = make(), make(), []
    target.register_load_state_dict_pre_hook(lambda *_: None)
    original = nn.Module._load_from_state_dict
    spy = lambda self, *rest: loaded.append(self) or original(self, *rest)  # noqa: E731
    monkeypatch.setattr(nn.Module, "_load_from_state_dict", spy)
    assert_same(copy_into(target, source), source)
    assert loaded == [target, target[9]]


class Table(nn.Module, Mapping):
    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self._buffers["mean.of.all"] = torch.randn(3)

    def __getitem__(self, name):
        return {"answer": 42}[name]

    def __iter__(self):
        return iter(["answer"])

    def __len__(self):
        return 1


@each_write
def test_a_module_that_is_a_mapping_and_has_dots_in_a_buffers_name(write):
    target, source = Table(), Table()
    expected = values(source)
    with write(target, source):
        assert_same(target, expected)


@pytest.mark.slow
@pytest.mark.parametrize("write", [name for name in WRITES if name != "applied"])
@pytest.mark.parametrize("offloaded", [(0,), (1,), (0, 1)])
def test_offloaded_weights_are_not_passed_over(write, offloaded):
    accelerate = pytest.importorskip("accelerate")
    sides = around(nn.Linear(3, 3)), around(nn.Linear(3, 3))
    for side in offloaded:
        accelerate.cpu_offload(sides[side][1], torch.device("cpu"))
    before = sides[0](X)
    with pytest.raises(CloneError, match=r"1\.weight: .*(offloaded|meta)"), WRITES[write](*sides):
        pass
    assert_same(sides[0](X), before)
    assert_same(copy_into(*sides, skip="1")[2], sides[1][2])


def test_a_snapshots_saver_runs_on_a_copy():
    source = nn.Linear(3, 3)
    source.register_state_dict_pre_hook(lambda module, *_: module.bias.data.add_(1))
    snapshot, expected = Snapshot(source), clone(source).state_dict()
    for _ in range(2):
        assert_same(copy_into(nn.Linear(3, 3), snapshot).bias, expected["bias"])


class Calibrating(nn.Module):
    """Until it is loaded it uses a running statistic, which it saves as its parameter."""

    def __init__(self):
        super().__init__()
        self.scale, self.is_calibrating = nn.Parameter(torch.ones(())), True
        self.register_buffer("running", torch.rand(()))

    def forward(self, x):
        return x * (self.running if self.is_calibrating else self.scale)

    def _save_to_state_dict(self, state, prefix, _):
        state[f"{prefix}scale"] = (self.running if self.is_calibrating else self.scale).detach()

    def _load_from_state_dict(self, state, prefix, *_):
        self.scale.data.copy_(state[f"{prefix}scale"])
        self.is_calibrating = False


class Int8(torch.Tensor):
    """Each operator works on a dequantized temporary, so `copy_` does nothing."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape)
        self.codes, self.scale = codes, scale
        return self

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Int8(**inner)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        if operator is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scale)
        plain = (a.codes * a.scale if isinstance(a, cls) else a for a in args)
        return operator(*plain, **kwargs or {})


class Int8Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", Int8(torch.randint(99, (3,)).char(), torch.rand(())))

    def forward(self, x):
        return x * self.weight


class SavedFlat(Int8Layer):
    def _save_to_state_dict(self, state, prefix, _):
        state.update({f"{prefix}codes": self.weight.codes, f"{prefix}scale": self.weight.scale})

    def _load_from_state_dict(self, state, prefix, *_):
        assert f"{prefix}weight" not in state
        self.weight = Int8(state[f"{prefix}codes"], state[f"{prefix}scale"])


@each_write
@pytest.mark.parametrize("make", [Calibrating, Int8Layer, SavedFlat])
def test_the_ways_of_quantization_libraries(write, make):
    target, source = around(make()), around(make())
    own, expected = target(X), source(X)
    with write(target, source):
        assert_same(target(X), expected)
    assert_same(source(X), expected)
    if write in (swap, applied):
        assert_same(target(X), own)


class SavesItsTable(Layer):
    def __init__(self):
        super().__init__()
        self.table = torch.arange(3.0)

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}table"] = self.table


@each_write
def test_state_that_cannot_be_loaded_passes_if_the_target_has_it(write):
    target, source = around(SavesItsTable()), around(SavesItsTable())
    expected = source(X)
    with write(target, source):
        assert_same(target(X), expected)
    source[1].table += 1
    with pytest.raises(CloneError, match="cannot load it"):
        copy_into(target, source)


def test_the_loader_of_a_shared_base_is_not_run_for_state_that_is_equal():
    class NeverLoads(SavesItsTable):
        def _load_from_state_dict(self, *_):
            raise NotImplementedError

    model = around(NeverLoads().requires_grad_(False))
    ema = EMA(model, decay=0.5, share=frozen)
    nn.init.zeros_(model[0].bias)
    ema.update(model)
    with ema.applied(model):
        assert not ema.module[0].bias.any()
    model[1].table += 1
    with pytest.raises(NotImplementedError):
        ema.update(model)


def test_a_swap_of_layers_that_load_and_are_tied():
    a, b = sides = [around(Folding()) for _ in range(2)]
    for side in sides:
        side[0].weight = side[1].weight
    before = a(X), b(X)
    swap(a, b)
    assert_same((b(X), a(X)), before)
