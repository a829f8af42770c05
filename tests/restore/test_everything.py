"""A restore brings back all that the snapshot holds, and leaves what it promises to leave."""

import collections
import dataclasses
import gc
import pathlib
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn, optim

from fastclone import CloneError, Snapshot, copy_into, ema_update
from tests.support import cases, jit
from tests.support.clones import no_collector
from tests.support.updates import Holder, assert_same, normed, param, refused, train, values

pytestmark = pytest.mark.filterwarnings("error:fastclone")

X = torch.linspace(-1, 1, 12).view(3, 4)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads = nn.Linear(4, 4), [nn.Linear(4, 1), nn.Linear(4, 1)]
        self.centre, self.last, self.steps = torch.zeros(4), None, 0
        self.register_buffer("running", torch.zeros(4))
        self.noise, self.scaler = torch.Generator(), torch.amp.GradScaler("cpu", growth_interval=2)
        self.counts, self.recent = np.zeros(2), collections.deque(maxlen=2)
        self.stats = types.SimpleNamespace(total=0.0, seen=set())
        weights = [*self.parameters(), *(p for head in self.heads for p in head.parameters())]
        # The last one is the optimizer's alone.
        self.optimizer = optim.Adam([*weights, torch.zeros((), requires_grad=True)], 0.1)

    def step(self, x):
        self.steps += 1
        self.counts += x.sum().item()
        self.stats.total += x.mean().item()
        self.stats.seen.add(self.steps)
        features = self.body(x + torch.rand((), generator=self.noise))
        self.centre.lerp_(features.detach().mean(0), 0.5)
        self.running = self.running.detach() + features.mean(0)
        self.recent.append(features.detach())
        shift = self.counts[0] + self.stats.total + len(self.stats.seen) + sum(self.recent).mean()
        shift = shift + self.optimizer.param_groups[0]["params"][-1] + self.running.sum()
        self.last = self.heads[self.steps % 2](features - self.centre) + shift
        self.scaler.scale(self.last.square().mean()).backward()
        if self.steps % 2:
            # It steps on a NaN too, where the scaler would not.
            self.scaler.unscale_(self.optimizer)
            self.optimizer.step()
            self.scaler.update()
            self.optimizer.zero_grad()
        return self.last.detach(), self.scaler.get_scale()


@pytest.mark.parametrize("steps_before", [0, 2, 3])
@pytest.mark.parametrize("is_other", [False, True])
def test_the_same_steps_follow_a_nan(steps_before, is_other):
    agent = Agent()
    for _ in range(steps_before):
        agent.step(X)
    snapshot, expected = Snapshot(agent, grads=True), [agent.step(X) for _ in range(4)]
    agent = Agent() if is_other else agent
    held = [agent.heads, *agent.heads, agent.noise, agent.scaler, agent.stats, agent.optimizer]
    for _ in range(2):
        for _ in range(3):
            agent.step(X * torch.nan)
        snapshot.restore(agent)
        assert_same([agent.step(X) for _ in range(4)], expected)
    now = [agent.heads, *agent.heads, agent.noise, agent.scaler, agent.stats, agent.optimizer]
    assert list(map(id, now)) == list(map(id, held))


@pytest.mark.parametrize("grads", [False, True])
def test_gradients(grads):
    model = nn.Linear(4, 2)
    model(X).sum().backward()
    snapshot, expected = Snapshot(model, grads=grads), model.weight.grad.clone()
    model(X * torch.nan).sum().backward()
    model.bias.grad = None
    snapshot.restore(model)
    assert_same(model.weight.grad, expected if grads else None)
    assert (model.bias.grad is not None) == grads


def test_a_scaler_forgets_that_it_has_unscaled():
    model = nn.Linear(4, 2)
    run = model, optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
    snapshot = Snapshot(run)
    for _ in range(2):
        run[2].scale(model(X).sum()).backward()
        run[2].unscale_(run[1])
        assert_same(model.bias.grad, torch.full((2,), 3.0))
        snapshot.restore(run)


@pytest.mark.slow
def test_pefts_merged_flag():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(cases.tiny_lm(), config).eval()
    snapshot, expected = Snapshot(model), model(cases.TOKENS).logits
    model.merge_adapter()
    assert_same(snapshot.restore(model)(cases.TOKENS).logits, expected)


@pytest.mark.parametrize(
    "keep", [lambda m, s: setattr(m, "best", s), lambda m, s: m.last.append(s)]
)
def test_a_snapshot_keeps_no_other_alive_and_a_restore_leaves_them(keep):
    model, templates = nn.Linear(2, 2), []
    model.best, model.last = None, collections.deque(maxlen=1)
    first = Snapshot(model)
    for _ in range(4):
        keep(model, snapshot := Snapshot(model))
        templates.append(weakref.ref(snapshot._kept.template))
    gc.collect()
    assert [template() is not None for template in templates] == [False] * 3 + [True]
    for older in (first, snapshot):
        older.restore(model)
        assert (model.best or model.last[0]) is snapshot


def test_a_plain_tensor_is_written_in_place_but_the_callers_batch_is_not():
    model, batches = nn.Module(), torch.arange(6.0).view(3, 2)
    model.total, model.previous, model.array = torch.zeros(2), batches[0], np.zeros(2)
    snapshot, total, array = Snapshot(model), model.total, np.ones(2)
    model.total += 1
    model.previous, model.array = batches[2], array
    snapshot.restore(model)
    assert model.total is total and total.tolist() == [0, 0]
    assert (model.previous.tolist(), model.array.tolist()) == ([0, 1], [0, 0])
    assert (batches[2].tolist(), array.tolist()) == ([4, 5], [1, 1])


@pytest.mark.parametrize("change", [lambda m: None, lambda m: delattr(m, "flipped")])
def test_a_stored_view_of_a_weight_stays_one(change):
    model = nn.Linear(2, 3)
    model.flipped = model.weight.t()
    snapshot = Snapshot(model)
    change(model)
    snapshot.restore(model).weight.data.add_(1)
    assert_same(model.flipped, model.weight.t())


@dataclasses.dataclass(frozen=True)
class Config:
    rate: float
    sizes: tuple


class ReadOnly(dict):
    def refuse(self, *_):
        raise TypeError("read-only")

    __setitem__ = __delitem__ = clear = update = refuse

    def __reduce__(self):
        return ReadOnly, (dict(self),)


def test_what_is_immutable_is_replaced_and_never_edited():
    model, other, path = nn.Module(), Config(0.2, (3,)), pathlib.Path("later")
    model.kept, model.frozen = kept, frozen = Config(0.1, (1, 2)), ReadOnly(a=1)
    model.config, model.path, model.pair = kept, pathlib.Path("first"), (1, [2])
    snapshot, inner = Snapshot(model), model.pair[1]
    model.config, model.path, model.pair = other, path, (5, inner)
    inner.append(3)
    snapshot.restore(model)
    assert model.kept is kept is model.config and model.frozen is frozen
    assert (model.path, model.pair) == (pathlib.Path("first"), (1, [2])) and model.pair[1] is inner
    assert (other, path) == (Config(0.2, (3,)), pathlib.Path("later"))


def test_restored_callables_hold_the_live_objects():
    def make():
        model, calls = nn.Linear(2, 2), 0

        def count():
            nonlocal calls
            calls += 1
            return calls

        model.count, model.total, model.act = count, lambda: model.bias.sum(), torch.relu
        model.method, model.weak = model.extra_repr, weakref.ref(model)
        return model

    model = make()
    snapshot, total = Snapshot(model), model.total
    model.count(), model.count()
    model.act, model.method, model.weak = torch.tanh, None, None
    snapshot.restore(model)
    assert model.total is total and model.act is torch.relu and model.count() == 1
    assert model.method.__self__ is model is model.weak()
    del model.total
    snapshot.restore(model).bias.data.fill_(2)
    assert model.total() == 4


def test_hooks_flags_locks_and_the_mode_stay():
    model = normed()
    model.lock = lock = threading.Lock()
    first = model.register_forward_hook(lambda *_: torch.zeros(()))
    snapshot = Snapshot(model)
    first.remove()
    model.handle = handle = model[0].register_forward_hook(lambda *_: torch.ones(3, 6))
    snapshot.restore(model.requires_grad_(False).eval())
    assert model(X).shape == (3, 2) and model[0](X).eq(1).all()
    assert model.lock is lock and model.handle is handle
    assert not any(m.training for m in model.modules()) and not model[0].bias.requires_grad


@pytest.mark.parametrize("was_training", [False, True])
def test_a_module_that_merges_in_its_own_train_keeps_its_mode(was_training):
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.bias.data += self.training - mode
            return super().train(mode)

    model = nn.Sequential(Merging(1, 1))
    model[0].bias.data.zero_()
    snapshot = Snapshot(model.train(was_training))
    snapshot.restore(model.train(not was_training))
    assert (model[0].training, model[0].bias.item()) == (not was_training, was_training)


@pytest.mark.parametrize("trainer_before", [None, "first"])
def test_what_a_copy_hook_leaves_out_stays_and_a_loader_refreshes_it(trainer_before):
    class Leaving(nn.Linear):
        def __getstate__(self):
            return {**super().__getstate__(), "trainer": None, "doubled": None}

    model = Leaving(2, 2)
    model.trainer, model.doubled = trainer_before, None
    model.register_load_state_dict_post_hook(lambda m, _: setattr(m, "doubled", 2 * m.bias.data))
    snapshot, bias = Snapshot(model), model.bias.clone()
    model.trainer, model.doubled = "second", torch.zeros(2)
    model.bias.data.zero_()
    snapshot.restore(model)
    assert model.trainer == "second" and torch.equal(model.doubled, 2 * bias)


def test_a_layer_with_no_weights_may_be_exchanged_but_one_with_weights_may_not():
    model = normed()
    snapshot = Snapshot(model)
    model[2] = nn.Tanh()
    model.append(nn.Dropout())
    assert [type(layer) for layer in snapshot.restore(model)[2:]] == [nn.ReLU, nn.Linear]
    model[3] = nn.Bilinear(6, 6, 2)
    with refused(model, "3: Bilinear in the target, Linear in the snapshot.*copy_into"):
        snapshot.restore(model)


def test_a_tie_that_was_broken_is_made_again():
    model = Holder(a=param(2), b=param(2))
    model.b = model.a
    snapshot = Snapshot(model)
    model.b = param(2)
    assert snapshot.restore(model).b is model.a


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_modules_own_attributes():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.calls, self.seen = 0, [0.0]

        def forward(self, x):
            self.calls += 1
            self.seen.append(float(x.sum()))
            return x * self.calls + self.bias + len(self.seen)

    model = jit.script(Counting())
    snapshot, expected = Snapshot(model), model(X)
    assert_same(snapshot.restore(model)(X), expected)


def test_an_edited_graph_is_refused():
    model = torch.fx.symbolic_trace(normed())
    snapshot = Snapshot(model)
    next(node for node in model.graph.nodes if node.target == "3").target = "2"
    model.recompile()
    with pytest.raises(CloneError, match="graph has been edited"):
        snapshot.restore(model)


def test_a_group_is_not_filled_with_copies_of_its_members():
    model = normed()
    run = {"net": model}
    with refused(model, "(?s)net: not in the snapshot.*model: not in the target"):
        Snapshot({"model": normed()}).restore(run)
    assert run == {"net": model}


def test_copy_into_takes_only_the_weights_from_a_snapshot():
    model = normed()
    model.steps, model.optimizer = 0, optim.Adam(model.parameters())
    snapshot, expected = Snapshot(model), values(model)
    train(model, model.optimizer)
    model.steps = 1
    assert_same(copy_into(model, snapshot), expected)
    assert model.steps == 1 and model.optimizer.state


@pytest.mark.filterwarnings("ignore")
def test_packed_weights():
    model, other = (
        torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2))) for _ in "ab"
    )
    expected, snapshot = model(torch.ones(1, 2)), Snapshot(model)
    model.load_state_dict(other.state_dict())
    assert torch.equal(snapshot.restore(model)(torch.ones(1, 2)), expected)


@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: [t], lambda t: (t, 1), lambda t: {"x": t}])
def test_a_batch_that_the_run_has_moved_on_to_is_not_written(wrap):
    data = torch.arange(4.0)
    run = {"model": nn.Linear(2, 2), "batch": wrap(data[:2]), "total": (total := torch.zeros(()))}
    snapshot = Snapshot(run)
    run["batch"] = wrap(data[2:])
    total += 1
    torch.testing.assert_close(snapshot.restore(run)["batch"], wrap(torch.arange(2.0)))
    assert data.tolist() == [0, 1, 2, 3] and run["total"] is total and total == 0


def test_a_16_bit_average_takes_the_same_steps_again():
    model, target = run = [nn.Linear(16, 16).bfloat16() for _ in range(2)]

    def steps():
        return [ema_update(target, model, decay=0.99).weight.clone() for _ in range(5)][-1]

    for _ in range(2):
        snapshot, expected = Snapshot(run), steps()
        snapshot.restore(run)
        assert torch.equal(steps(), expected)


def test_hooks_that_came_later_keep_what_was_set_up_with_them():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    snapshot = Snapshot(model)
    model[0].seen, model[1].inner = [], model[1].forward
    model[0].register_forward_hook(lambda layer, *_: layer.seen.append(1))
    model[1].forward = lambda x: 0 * model[1].inner(x)
    assert not snapshot.restore(model)(torch.ones(2)).any() and model[0].seen == [1]


def test_snapshots_in_containers_stay():
    model = nn.Linear(2, 2)
    model.top, model.recent, model.best = {}, [], None
    for step in range(3):
        model.top[step] = 0.5, Snapshot(model)
        model.recent.append({"snapshot": Snapshot(model)})
    model.best = {"loss": 0.5, "snapshot": Snapshot(model)}
    model.top[0][1].restore(model)
    assert (len(model.top), len(model.recent), model.best["loss"]) == (3, 3, 0.5)


def test_a_restore_leaves_no_garbage_that_holds_either_side():
    model = nn.Linear(2, 2)
    model.cache = (torch.ones(1), [1])
    run = model, torch.optim.SGD(model.parameters())
    snapshot, weight = Snapshot(run), weakref.ref(model.weight)
    model.cache = None
    with no_collector():
        snapshot.restore(run)
        del model, run
        assert weight() is None


@pytest.mark.slow
def test_a_rollback_inside_a_lightning_step(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := snapshot.restore(self).layer(batch).sum())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    task = Task()
    task.layer = nn.Linear(2, 2)
    snapshot = Snapshot(task)
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", default_root_dir=tmp_path)
    trainer.fit(task, torch.utils.data.DataLoader(torch.ones(2, 2)))
    assert "loss" in trainer.callback_metrics
