"""Random graphs against the oracle and against plain torch. `make soak` draws many more."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from torch import nn

import fastclone
from tests.robustness.graphs import FLOATS, budget, build, recipes, scramble, tensors_of
from tests.support import oracle

modes = pytest.mark.parametrize(
    "mode",
    [budget(40), pytest.param(budget(2500, seeded=False), marks=pytest.mark.soak)],
    ids=["quick", "long"],
)


@modes
def test_deepcopy_agrees_with_the_standard_library(mode):
    @mode
    @given(recipes, st.booleans())
    def check(recipe, has_memo):
        source = build(recipe, closures=True)
        actual = fastclone.deepcopy(source, {} if has_memo else None)
        assert oracle.differences(source, copy.deepcopy(source), actual) == []

    check()


@modes
def test_a_clone_computes_what_its_source_does_and_then_goes_its_own_way(mode):
    @mode
    @given(recipes, st.sampled_from([fastclone.clone, lambda x: fastclone.Snapshot(x).clone()]))
    def check(recipe, copier):
        source = build(recipe, closures=True)
        expected = source(0.0)
        first, second = copier(source), copier(source)
        assert first(0.0) == expected
        assert fastclone.audit(source, first).findings == []
        scramble(first)
        assert source(0.0) == expected
        scramble(source)
        assert second(0.0) == expected

    check()


def train(model, optimizer):
    for parameter in filter(is_trained, model.parameters()):
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()


def is_trained(parameter):
    return parameter.requires_grad and parameter.dtype in FLOATS


@modes
def test_under_copy_hooks_training_one_side_leaves_the_other(mode):
    @mode
    @given(recipes, st.booleans(), st.booleans())
    def check(recipe, optimizer_first, through_snapshot):
        source = build(recipe, closures=True, expanded=False, hooks=True)
        trained = [*filter(is_trained, source.parameters()), nn.Parameter(torch.ones(1))]
        order = -1 if optimizer_first else 1
        run = (source, torch.optim.SGD(trained, lr=1))[::order]
        expected = source(0.0)
        made = fastclone.Snapshot(run).clone() if through_snapshot else fastclone.clone(run)
        assert fastclone.audit(run, made).findings == []
        fork = made[::order]
        assert fork[0](0.0) == expected
        train(*fork)
        assert source(0.0) == expected
        learned = fork[0](0.0)
        train(*run[::order])
        assert fork[0](0.0) == source(0.0) == learned

    check()


@modes
def test_a_cast_gives_what_tensor_to_gives(mode):
    @mode
    @given(recipes, st.sampled_from(FLOATS))
    def check(recipe, dtype):
        source = build(recipe)
        copied = fastclone.clone(source, dtype=dtype)
        for old, new in zip(tensors_of(source), tensors_of(copied), strict=True):
            expected = old.to(dtype) if old.is_floating_point() else old
            torch.testing.assert_close(new, expected, rtol=0, atol=0)

    check()


@modes
def test_updates_agree_with_plain_torch(mode):
    @mode
    @given(recipes, st.sampled_from([0.0, 0.25, 0.9]), st.booleans())
    def check(recipe, decay, expanded):
        target, source = (build(recipe, values, expanded=expanded) for values in (1, 2))
        before = source(0.0)
        expected = [
            torch.lerp(old.detach(), new.detach(), 1 - decay)
            if decay and (old.is_floating_point() or old.is_complex())
            else new.detach().clone()
            for old, new in zip(tensors_of(target), tensors_of(source), strict=True)
        ]
        if decay:
            # A parameter that is not made of floats must be equal on both sides.
            for old, new in zip(target.parameters(), source.parameters(), strict=True):
                if not (old.is_floating_point() or old.is_complex()):
                    fastclone.copy_into(old, new)
            fastclone.ema_update(target, source, decay=decay, buffers="average")
        else:
            fastclone.copy_into(target, source)
        for actual, wanted in zip(tensors_of(target), expected, strict=True):
            # A 16-bit one may be rounded the other way.
            torch.testing.assert_close(actual.detach(), wanted)
        assert source(0.0) == before

    check()


class Snapshots(RuleBasedStateMachine):
    """Each model and snapshot is shadowed by eager copies of the values that it should hold."""

    def __init__(self):
        super().__init__()
        model = nn.Sequential(nn.Linear(600, 500), nn.Linear(5, 3))
        self.models = [(model, self.values(model))]
        self.snapshots = []

    @staticmethod
    def values(model):
        return [parameter.detach().clone() for parameter in model.parameters()]

    @rule(which=st.integers(0, 99), slot=st.integers(0, 3), at=st.integers(0), numpy=st.booleans())
    def write(self, which, slot, at, numpy):
        model, shadow = self.models[which % len(self.models)]
        flat = list(model.parameters())[slot].detach().view(-1)
        for tensor in (flat.numpy() if numpy else flat, shadow[slot].view(-1)):
            tensor[at % len(flat)] += 1

    @rule(which=st.integers(0, 99))
    def freeze(self, which):
        model, shadow = self.models[which % len(self.models)]
        self.snapshots.append((fastclone.Snapshot(model), copy.deepcopy(shadow)))

    @rule(which=st.integers(0, 99), onto=st.none() | st.integers(0, 99))
    def clone_or_restore(self, which, onto):
        if not self.snapshots:
            return
        snapshot, shadow = self.snapshots[which % len(self.snapshots)]
        if onto is None:
            self.models.append((snapshot.clone(), copy.deepcopy(shadow)))
        else:
            onto %= len(self.models)
            self.models[onto] = snapshot.restore(self.models[onto][0]), copy.deepcopy(shadow)

    @rule(which=st.integers(0, 99))
    def close(self, which):
        if self.snapshots:
            self.snapshots.pop(which % len(self.snapshots))[0].close()

    @rule(which=st.integers(0, 99), slot=st.integers(0, 3))
    def let_go(self, which, slot):
        """Of a whole model, or of one storage, which frees pages beside the others'."""
        model, _ = self.models[which % len(self.models)]
        if slot == 0 and len(self.models) > 1:
            del self.models[which % len(self.models)]
        else:
            parameter = list(model.parameters())[slot]
            parameter.data = parameter.data.clone()

    @invariant()
    def nothing_has_crossed(self):
        for model, shadow in self.models:
            assert all(map(torch.equal, model.parameters(), shadow))


@pytest.mark.parametrize("runs", [8, pytest.param(400, marks=pytest.mark.soak)])
def test_no_write_crosses_between_a_snapshots_copies(runs):
    run_state_machine_as_test(Snapshots, settings=budget(runs, seeded=runs < 100))
