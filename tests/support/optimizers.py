"""Optimizers around other optimizers, in the shapes that published ones have."""

import collections
import random
import types

import torch
from torch import optim
from torch.optim import Optimizer


class Thin(Optimizer):
    def __init__(self, parameters):
        self.inner = optim.Adam(parameters, 0.1)
        self.param_groups, self.state = self.inner.param_groups, self.inner.state

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure):
        return self.inner.step(closure)


class Constructed(Optimizer):
    """Shares its groups, but not its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"rho": 0.1})
        self.inner = optim.Adam(self.param_groups, 0.1)
        self.param_groups = self.inner.param_groups

    def step(self, closure):
        loss = self.inner.step(closure)
        self.param_groups[0]["lr"] *= 0.9
        return loss


class Relinking(Constructed):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


class Slow(Thin):
    """Keeps slow weights, counters and noise in every place that it can."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.state = collections.defaultdict(dict)
        self.fast = self.param_groups[0]["params"][:]
        self.count, self.recent = 0, collections.deque(maxlen=2)
        self.stats = types.SimpleNamespace(total=torch.zeros(()), seen=set())
        self.noise = random.Random(0), torch.Generator()

    def step(self, closure):
        loss = self.inner.step(closure)
        self.count += 1
        self.recent.append(loss.item())
        self.stats.total += 1
        self.stats.seen.add(self.count)
        if not hasattr(self, "slow"):
            self.slow = [torch.zeros_like(p) for p in self.fast]
        scale = sum(self.recent) + self.stats.total + len(self.stats.seen) + self.noise[0].random()
        with torch.no_grad():
            for p, slow in zip(self.fast, self.slow, strict=True):
                slower = self.state[p].setdefault("slower", torch.zeros_like(p))
                slower.lerp_(slow.lerp_(p, 0.5), 1 / (1 + self.count))
                p.add_(slower * scale * torch.rand((), generator=self.noise[1]), alpha=0.01)
        return loss


class Forgetful(Slow):
    """Its state has neither `defaults` nor most of what it needs, nor what cannot be copied."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.defaults, self.ticks = self.inner.defaults, (n for n in range(9))

    def __getstate__(self):
        return {"state": self.state, "inner": self.inner}


class Forwarding:
    """No Optimizer at all. Everything but its own count is the inner one's."""

    def __init__(self, parameters):
        self.inner, self.count = optim.SGD(parameters, 0.1, momentum=0.9), 0

    param_groups = property(lambda self: self.inner.param_groups)

    def __getstate__(self):
        return self.inner.__getstate__()

    def __setstate__(self, state):
        self.inner.__setstate__(state)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure):
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 / self.count
        return self.inner.step(closure)


class Nested(Thin):
    def __init__(self, parameters):
        self.inner = Slow(parameters)
        self.param_groups, self.state = self.inner.param_groups, self.inner.state


class Several:
    """Steps a list of optimizers, and a scheduler of its own."""

    def __init__(self, parameters):
        first, *rest = parameters
        self.parts = [optim.Adam([first], 0.1), optim.RMSprop(rest)]
        self.scheduler = optim.lr_scheduler.CosineAnnealingLR(self.parts[0], 9)

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()

    def step(self, closure):
        loss = closure()
        for part in (*self.parts, self.scheduler):
            part.step()
        return loss


class Masters(Thin):
    """Steps float64 copies of the weights."""

    def __init__(self, parameters):
        self.weights = list(parameters)
        self.masters = [p.detach().double().requires_grad_() for p in self.weights]
        super().__init__(self.masters)

    def step(self, closure):
        for weight in self.weights:
            weight.grad = None
        loss = closure()
        for weight, master in zip(self.weights, self.masters, strict=True):
            master.grad = weight.grad.double()
        self.inner.step()
        for weight, master in zip(self.weights, self.masters, strict=True):
            weight.detach().copy_(master)
        return loss


class Counting(optim.SGD):
    """Wraps nothing, but keeps a count outside its state."""

    count = 0

    def step(self, closure):
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 / self.count
        return super().step(closure)


class Noam:
    """Its own state dict leaves the optimizer out."""

    def __init__(self, parameters):
        self.optimizer, self.count = optim.Adam(parameters), 0

    def __getattr__(self, name):
        return getattr(vars(self)["optimizer"], name)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]

    def step(self, closure):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.count**-0.5
        return self.optimizer.step(closure)


class ById(Thin):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.counts = collections.Counter()

    def step(self, closure):
        loss = self.inner.step(closure)
        for parameter in self.param_groups[0]["params"]:
            self.counts[id(parameter)] += 1
            parameter.detach().add_(self.counts[id(parameter)] / 10)
        return loss


WRAPPERS = [
    Noam,
    ById,
    Thin,
    Constructed,
    Relinking,
    Slow,
    Forgetful,
    Forwarding,
    Nested,
    Several,
    Masters,
]
