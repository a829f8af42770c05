"""What a hook builds past the memo counts as the copy, and what it loses or passes on is mended."""

import copy
import pickle
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import fastclone
from tests.support.cases import Net, X
from tests.support.clones import holding, storage


def checked_clone(source, **options):
    """These hooks run constructors, and so draw random numbers."""
    made = fastclone.clone(source, **options)
    report = fastclone.audit(source, made, share=options.get("share"))
    assert report.ok, report
    return made


class Rebuilding(Net):
    def __deepcopy__(self, memo):
        new = type(self)()
        new.load_state_dict(self.state_dict(), strict=False)
        return new


class Pickling(Net):
    def __deepcopy__(self, memo):
        return pickle.loads(pickle.dumps(self))


class Shallow(Net):
    def __deepcopy__(self, memo):
        return copy.copy(self)


class OwnMemo(Net):
    def __deepcopy__(self, memo):
        new = object.__new__(type(self))
        vars(new).update(copy.deepcopy(vars(self), {id(self): new}))
        return new


class Aliasing(Net):
    def __deepcopy__(self, memo):
        new = type(self)()
        new.load_state_dict(self.state_dict(), assign=True)
        return new


class Reloading(Net):
    def __getstate__(self):
        return dict(self.state_dict())

    def __setstate__(self, state):
        self.__init__()
        self.load_state_dict(state)


HOOKED = [Rebuilding, Pickling, Shallow, OwnMemo, Aliasing, Reloading]
each_hook = pytest.mark.parametrize("cls", HOOKED)
each_copier = pytest.mark.parametrize(
    "copier",
    [checked_clone, lambda x, **o: fastclone.Snapshot(x, **o).clone()],
    ids=["clone", "snapshot"],
)


def step(model, optimizer):
    optimizer.zero_grad()
    model(X.to(model.a.weight.dtype)).square().sum().backward()
    optimizer.step()


@each_hook
@each_copier
@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_a_fork_learns_as_the_run_does(cls, copier, order, dtype):
    model = cls()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    step(model, optimizer)
    before = model(X)
    fork, its_optimizer = copier((model, optimizer)[::order], dtype=dtype)[::order]
    step(fork, its_optimizer)
    assert torch.equal(model(X), before) and fork.a.weight.dtype == (dtype or torch.float32)
    step(model, optimizer)
    torch.testing.assert_close(fork.a.weight.float(), model.a.weight)


@each_hook
@each_copier
@pytest.mark.parametrize("is_first", [True, False])
def test_ties_and_references_from_elsewhere_find_the_copy(cls, copier, is_first):
    net = cls()
    weight = net.a.weight
    others = holding(tied=weight, layer=net.b, view=weight.t(), get=lambda: weight)
    made = copier([others, net] if is_first else [net, others])
    others, new = made if is_first else made[::-1]
    assert others.tied is others.get() is new.a.weight and others.layer is new.b
    assert torch.equal(new(X), net(X))
    others.view.sum().backward()
    assert new.a.weight.grad.eq(1).all() and weight.grad is None


@pytest.mark.parametrize("cls", HOOKED)
def test_ties_inside_and_between_hooked_modules(cls):
    first, second = cls(), cls()
    first.b.weight = second.a.weight = first.a.weight
    second.b = first.a
    made = checked_clone(source := nn.Sequential(first, second))
    assert torch.equal(made(X), source(X))
    assert made[0].b.weight is made[1].a.weight is made[0].a.weight and made[1].b is made[0].a


def test_the_hooks_own_values_and_object_are_kept():
    made = []

    class Zeroing(Net):
        def __deepcopy__(self, memo):
            made.append(Zeroing())
            nn.init.zeros_(made[-1].a.weight)
            return made[-1]

    source = Zeroing()
    assert checked_clone(source) is made[-1]
    new, weight = checked_clone((source, source.a.weight))
    assert weight is new.a.weight and not weight.any() and source.a.weight.any()


def test_a_hook_of_an_object_that_is_no_module():
    class Agent:
        def __init__(self):
            self.nets = {"actor": Net()}

        def __deepcopy__(self, memo):
            new = Agent()
            new.nets["actor"].load_state_dict(self.nets["actor"].state_dict())
            return new

    source = Agent()
    optimizer, made = checked_clone((torch.optim.SGD(source.nets["actor"].parameters()), source))
    assert optimizer.param_groups[0]["params"][0] is made.nets["actor"].a.weight


class PointingBack(nn.Parameter):
    def __deepcopy__(self, memo):
        new = type(self)(self.detach().clone())
        new.layer = self.layer
        return new


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.float64}, {"requires_grad": False}], ids=str
)
def test_a_parameter_that_points_back_at_its_layer(options):
    source = Net()
    source.a.weight = PointingBack(source.a.weight.detach())
    source.a.weight.layer, source.codes = source.a, source.a.weight.data
    made, optimizer = checked_clone((source, torch.optim.SGD(source.parameters())), **options)
    assert type(made.a.weight) is PointingBack and made.a.weight.layer is made.a
    assert optimizer.param_groups[0]["params"][0] is made.a.weight


class Scaling(Rebuilding):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout()
        self.register_buffer("noise", torch.rand(4), persistent=False)

    def forward(self, x):
        return self.dropout(self.head(super().forward(x))) * self.scale + self.noise


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_what_the_source_got_after_its_constructor_is_not_lost(dtype):
    source = Scaling()
    source.head, source.scale, source.unread = nn.Linear(4, 4), 3, (n for n in ())
    source.a.register_forward_hook(lambda module, args, out: out + source.b.bias)
    source.b.weight.requires_grad_(False)
    source.to(dtype).eval().a.bias.data += 1e-12
    made, x = checked_clone(source), X.to(dtype)
    expected = source(x)
    nn.init.zeros_(source.b.bias)
    assert torch.equal(made(x), expected) and not made.b.weight.requires_grad
    assert not hasattr(made, "unread")


def passing_on(part, in_memo=False):
    class Passing(nn.Module):
        def __deepcopy__(self, memo):
            if in_memo:
                memo[id(self.part)] = self.part
            return holding(part=self.part)

    source = Passing()
    source.part = part
    return source


@pytest.mark.parametrize(
    "make",
    [Net, X.clone, lambda: [X.clone()], lambda: types.SimpleNamespace(mean=X.numpy().copy())],
)
def test_weights_that_a_hook_passes_on_are_copied_unless_the_memo_shares_them(make):
    source = passing_on(part := make())
    assert checked_clone(source).part is not part
    assert checked_clone(source, share="part").part is part
    assert fastclone.clone(passing_on(part, in_memo=True)).part is part


def test_plain_data_that_a_hook_passes_on_stays_unless_it_is_copied_elsewhere():
    for part in ({"a": 1}, (n for n in ())):
        assert checked_clone(passing_on(part)).part is part
    made, vocabulary = checked_clone((passing_on(part := {"a": 1}), part))
    assert made.part is vocabulary is not part


@pytest.mark.parametrize("is_the_sources", [True, False])
def test_a_module_from_a_registry_is_never_changed(is_the_sources):
    registry = {"backbone": nn.Sequential(nn.Linear(4, 4), nn.Dropout())}

    class Attaching(Net):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.backbone = registry["backbone"]

    source, outside = Attaching(), registry["backbone"]
    source.backbone = outside if is_the_sources else copy.deepcopy(outside)
    assert fastclone.clone(source).backbone is outside
    made = fastclone.clone(source, dtype=torch.bfloat16, requires_grad=False)
    made.backbone[0].register_forward_hook(print)
    assert torch.equal(made.backbone[0].weight, outside[0].weight.bfloat16())
    assert outside[0].weight.dtype == torch.float32 and outside[0].weight.requires_grad
    assert not outside[0]._forward_hooks and storage(made.backbone[0].bias) != storage(
        outside[0].bias
    )


@pytest.mark.parametrize("cls", [Rebuilding, Reloading])
def test_what_was_done_to_a_model_after_its_constructor_arrives(cls):
    source = cls().double().eval()
    source.a.register_forward_hook(lambda module, args, out: out + 2)
    source.b.bias.requires_grad_(False)
    made = checked_clone(source)
    assert torch.equal(made(X.double()), source(X.double()))
    assert not made.training and not made.b.bias.requires_grad


@pytest.mark.parametrize("change", ["swapped", "pruned"])
def test_a_layer_that_the_constructor_builds_otherwise_is_the_sources(change):
    source = Rebuilding()
    if change == "swapped":
        source.a = nn.Tanh()
    else:
        prune.l1_unstructured(source.a, "weight", 0.5)
    assert torch.equal(checked_clone(source)(X), source(X))


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "table first"])
def test_weights_in_a_table_that_copies_itself_stay_the_models(order):
    class Table(dict):
        def __deepcopy__(self, memo):
            return Table({name: tensor.clone() for name, tensor in self.items()})

    model = nn.BatchNorm1d(4)
    table = Table(weight=model.weight, mean=model.running_mean)
    model, table = fastclone.clone((model, table)[::order])[::order]
    assert table["weight"] is model.weight and table["mean"] is model.running_mean


def test_dtype_narrows_what_a_modules_own_apply_converts():
    class Anchored(nn.Linear):
        def _apply(self, convert):
            self.anchors = convert(self.anchors)
            return super()._apply(convert)

    source = nn.Sequential(Anchored(4, 4))
    source[0].anchors, source[0].table = torch.rand(4), torch.rand(4)
    (made,) = checked_clone(source, dtype=torch.bfloat16)
    assert torch.equal(made.anchors, source[0].anchors.bfloat16())
    assert made.table.dtype == source[0].anchors.dtype == torch.float32
