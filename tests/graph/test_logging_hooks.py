"""A hook that only logs is kept, whatever its logger holds. One that uses the source is refused."""

import collections
import functools

import pytest
import torch
from torch import nn

import fastclone
from tests.support.cases import Net, X
from tests.support.clones import checked_clone

TRAINER = """
class Trainer:
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), 0.1)
        self.log, self.last, self.calls = [], {}, 0
        self.by_name, self.by_module = defaultdict(list), defaultdict(list)
        self.names = {module: name for name, module in model.named_modules()}
        self.parts = {"net": model, "notes": []}
        self.wrapper = torch.nn.Sequential(model)
        self.bias, self.which = model.a.bias.detach(), "model"

    def __iter__(self):
        yield self.model

    def __enter__(self):
        return self.model

    @cache
    def cached(self):
        return self.model

    @property
    def net(self):
        return self.model

    @property
    def rate(self):
        return self.optimizer.param_groups[0]["lr"]

    def record(self, name, value):
        self.by_name[name].append(value)

    def scale(self):
        return self.model.a.weight.sum()

    def evaluate(self, x):
        return self.model(x)

    def attach(self):
        def hook(module, args, out):
            %s

        self.model.b.register_forward_hook(hook)

def store(log, value):
    log.append(value)

def weight_of(trainer):
    return trainer.model.a.weight
"""
LOGGING = [
    "self.log.append(out)",
    "self.log.append((module, out if self.calls else None))",
    "self.log += [out]",
    "self.last['b'] = out",
    "self.last[module] = out.detach()",
    "self.last = {'b': out}",
    "self.calls += 1; self.log.append(out)",
    "self.by_name['b'].append(module.weight.detach())",
    "self.by_module[module].append(out)",
    "self.by_name.setdefault('b', []).append(out)",
    "self.parts['notes'].append(out)",
    "self.record(self.names.get(module), out)",
    "self.record('rate', self.rate); self.log.append(out)",
    "log = self.log; log.append(out)",
    "store(self.log, out)",
    "if len(self.log) < 9: self.log.append(out)",
    "if 'b' not in self.last or not self.log: self.log.append(out)",
    "for tensor in (*args, out): self.log.append(tensor)",
    "if self.model.training: self.log.append(out.detach())",
    "self.log.append(type(self.model).__name__)",
    "self.log.append(out); self.log.pop(0)",
    "self.log = self.log[-10:] + [out]",
    "return self.log.append(out)",
    "return self.record('b', out)",
    "self.last['sum'] = self.last.get('sum', 0) + out.sum()",
    "self.log.append(out); out.register_hook(lambda grad: self.last.__setitem__('b', grad))",
    "if module not in self.last: self.last[module] = []\n            self.last[module].append(out)",
    "if getattr(self, 'is_on', True): self.log.append(out)",
]
USING = [
    "return out * self.model.a.weight.sum()",
    "return out * self.net.a.weight.sum()",
    "return out * self.scale()",
    "return out * self.parts['net'].a.bias",
    "return out * self.parts.get('net').a.bias",
    "return out * getattr(self, 'model').a.bias",
    "return out * weight_of(self).sum()",
    "return out * self.wrapper[0].a.bias",
    "me = self; return out * me.model.a.bias",
    "return out * sum(p.sum() for p in self.model.parameters())",
    "return out * next(iter(self.names)).a.bias",
    "self.record(self.names[module], out)",
    "self.optimizer.step()",
    "self.optimizer.param_groups[0]['params'][0].data.mul_(2)",
    "self.model.seen = out",
    "self.log.append(out); return out + self.log[0]",
    "return out * 2 if self.model.training else out",
    "if self.model.training: out.mul_(2)",
    "if self.model.training: module.factor = 2",
    "return out * len(self.names.get(module, ''))",
    "return out * 3 if module in self.names else out",
    "out.add_(self.bias)",
    "return out.add(self.bias)",
    "torch.add(out.data, self.bias, out=out.data)",
    "torch.nn.init.zeros_(self.bias)",
    "self.bias[0] = 1",
    "self.bias *= 2",
    "out.register_hook(lambda grad: grad * self.bias)",
    "return out * getattr(self, self.which).a.bias",
    "return out * vars(self)['model'].a.bias",
    "return out * self.cached().a.bias",
    "return out * sum(net.a.bias for net in self)",
    "with self as net: return out * net.a.bias",
]


def trained_by(body):
    scope = {"__name__": "__main__", "torch": torch, "defaultdict": collections.defaultdict}
    scope["cache"] = functools.cache
    exec(TRAINER % body, scope)
    trainer = scope["Trainer"](Net())
    trainer.log.append(trainer.model(X))
    trainer.attach()
    return trainer


@pytest.mark.parametrize("body", LOGGING)
def test_logging_to_a_trainer_that_holds_the_model(body):
    trainer = trained_by(body)
    expected = trainer.model(X)
    made = checked_clone(trainer.model)
    assert list(made.b._forward_hooks.values()) == list(trainer.model.b._forward_hooks.values())
    nn.init.zeros_(trainer.model.a.weight)
    assert torch.equal(made(X), expected)


@pytest.mark.parametrize("body", USING)
def test_using_the_model_through_its_trainer(body):
    trainer = trained_by(body)
    with pytest.raises(fastclone.CloneError, match="the variable 'self'") as caught:
        fastclone.clone(trainer.model)
    assert not fastclone.clone(trainer.model, drop=caught.value.path).b._forward_hooks
    # With the trainer copied too, the hook is rebuilt around the copy.
    assert fastclone.audit(trainer, fastclone.clone(trainer)).ok


def test_a_partial_of_a_log_that_holds_the_sources_activations():
    def save(store, name, module, args, out):
        store[name] = out

    source, store = Net(), {}
    hook = functools.partial(save, store, "b")
    source.b.register_forward_hook(lambda *given: hook(*given))
    before = source(X), store["b"]
    checked_clone(source)(X)
    assert store["b"] is not before[1]


@pytest.mark.parametrize("is_running", [True, False])
def test_a_hook_object_that_holds_the_profilers_handles(is_running):
    class Timer:
        def start(self, *_):
            self.record = torch.profiler.record_function("layer").__enter__()
            self.handle = self.record.record

        def stop(self, *_):
            self.record.__exit__(None, None, None)

    source, timer = Net(), Timer()
    source.a.register_forward_pre_hook(timer.start)
    source.a.register_forward_hook(timer.stop)
    with torch.profiler.profile() as timer.profiler:
        expected = source(X)
        made = checked_clone(source) if is_running else None
    assert torch.equal((made or checked_clone(source))(X), expected)


@pytest.mark.slow
@pytest.mark.parametrize("profiler", [None, "pytorch"])
def test_hooks_that_log_through_lightning(tmp_path, profiler):
    lightning = pytest.importorskip("lightning")
    copies = []

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()
            self.net.a.register_forward_hook(lambda m, i, out: self.log("a", out.mean()))

        def training_step(self, batch):
            loss = self.net(batch).sum()
            copies.extend(map(fastclone.clone, (self, self.net)))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def report(module, args, out):
        trainer.logger.log_metrics({"b": out.mean()}, step=trainer.global_step)

    source = Task()
    source.net.b.register_forward_hook(report)
    trainer = lightning.Trainer(
        max_steps=2, accelerator="cpu", default_root_dir=tmp_path, profiler=profiler
    )
    trainer.fit(source, torch.utils.data.DataLoader(X))
    assert len(copies) == 4 and copies[1].a.weight is not source.net.a.weight
