"""Random module graphs. A graph is drawn as a seed and a size, so that it can be built twice."""

import collections
import copy
import functools
import random
import types

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from torch import nn

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
DTYPES = (*FLOATS, torch.complex64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)

recipes = st.tuples(st.integers(0, 2**32), st.integers(1, 40))


def budget(examples, seeded=True):
    return settings(
        max_examples=examples,
        derandomize=seeded,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def total(tensor):
    values = tensor.detach().resolve_conj().contiguous()
    return (torch.view_as_real(values) if values.is_complex() else values).double().sum().item()


class Node(nn.Module):
    """Its output depends on every tensor that it or its hooks can reach."""

    def forward(self, x):
        tensors = [*self.parameters(recurse=False), *self.buffers(recurse=False)]
        x += sum(map(total, tensors))
        x += sum(read() for name, read in vars(self).items() if name.startswith("read"))
        return x + sum(child(0.0) for child in self.children())

    def hook(self, module, inputs, output):
        return output + sum(map(total, self.parameters(recurse=False)))


class Stateful(Node):
    def __getstate__(self):
        return dict(vars(self))

    def __setstate__(self, state):
        vars(self).update(state)


class WithMemo(Node):
    def __deepcopy__(self, memo):
        new = memo[id(self)] = object.__new__(type(self))
        vars(new).update(copy.deepcopy(vars(self), memo))
        return new


class Shallow(Node):
    def __deepcopy__(self, memo):
        return copy.copy(self)


class Rebuilding(Node):
    """It makes weights of its own, and passes all else on as it is."""

    def __deepcopy__(self, memo):
        new = Rebuilding()
        vars(new).update({name: v for name, v in vars(self).items() if name[0] != "_"})
        new._modules.update(self._modules)
        for name, weight in self._parameters.items():
            new.register_parameter(
                name, nn.Parameter(weight.detach().clone(), weight.requires_grad)
            )
        for name, buffer in self._buffers.items():
            new.register_buffer(name, buffer.clone(), name not in self._non_persistent_buffers_set)
        return new


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


Pair = collections.namedtuple("Pair", "left right")

CONTAINERS = (
    lambda a, b: [a, b],
    lambda a, b: (a, 1, b),
    lambda a, b: {"a": a, 2: b},
    lambda a, b: collections.OrderedDict(a=a, b=b),
    lambda a, b: collections.defaultdict(list, a=[a, b]),
    lambda a, b: collections.deque([a, b], maxlen=3),
    lambda a, b: types.SimpleNamespace(a=a, b=b),
    lambda a, b: Slotted([a, b]),
    Pair,
)


class Builder:
    """`values` seeds the numbers alone, so two builds can be twins that differ in value."""

    def __init__(self, seed, values, closures, expanded, hooks):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(values)
        self.closures, self.expanded = closures, expanded
        self.classes = (Node, Node, Stateful, *([WithMemo, Shallow, Rebuilding] if hooks else []))
        self.modules = [self.random.choice(self.classes)() if hooks else Node()]
        self.tensors = []
        self.objects = []

    def new_tensor(self):
        choose = self.random.choice
        shape = [choose((0, 1, 1, 2, 3, 3, 5)) for _ in range(choose((0, 1, 2, 2, 3, 4)))]
        if self.random.random() < 0.04:
            shape = [choose((1031, 2048)), choose((67, 600))]
        numbers = torch.randint(-50, 50, shape, generator=self.generator)
        return (numbers > 0 if (dtype := choose(DTYPES)) is torch.bool else numbers).to(dtype)

    def view_of(self, tensor):
        tensor, choice = tensor.detach(), self.random.randrange(6)
        if tensor.dim() == 0 or choice == 0:
            return tensor
        dim = self.random.randrange(tensor.dim())
        if choice == 1:
            return tensor.permute(self.random.sample(range(tensor.dim()), tensor.dim()))
        if choice == 2:
            return tensor.transpose(0, dim)[1:]
        if choice == 3:
            return tensor.transpose(0, dim)[::2]
        if choice == 4 and self.expanded:
            return tensor.expand(2, *tensor.shape)
        return tensor.conj() if self.expanded else tensor.unsqueeze(dim)

    def data(self):
        is_tied = self.tensors and self.random.random() < 0.3
        return self.view_of(self.random.choice(self.tensors) if is_tied else self.new_tensor())

    def any_object(self):
        return self.random.choice([*self.modules, *self.tensors, *self.objects, None, "text"])

    def grow(self, name):
        module, choice = self.random.choice(self.modules), self.random.randrange(11)
        if choice < 2:
            self.modules.append(self.random.choice(self.classes)())
            module.add_module(name, self.modules[-1])
        elif choice == 2:
            # Only a later module, so that the forward pass ends.
            if later := self.modules[self.modules.index(module) + 1 :]:
                module.add_module(name, self.random.choice(later))
        elif choice < 5:
            data = self.data()
            trains = (data.is_floating_point() or data.is_complex()) and self.random.random() < 0.8
            self.tensors.append(nn.Parameter(data, requires_grad=trains))
            module.register_parameter(name, self.tensors[-1])
        elif choice == 5:
            self.tensors.append(self.data())
            module.register_buffer(name, self.tensors[-1], self.random.random() < 0.8)
        elif choice == 6 and self.tensors:
            tied = self.random.choice(self.tensors)
            is_parameter = isinstance(tied, nn.Parameter)
            (module.register_parameter if is_parameter else module.register_buffer)(name, tied)
        elif choice < 9:
            make = self.random.choice(CONTAINERS)
            self.objects.append(make(self.any_object(), self.any_object()))
            vars(module)[name] = self.objects[-1]
        elif choice == 9:
            handle = module.register_forward_hook(self.random.choice(self.modules).hook)
            vars(module)[name] = handle if self.random.random() < 0.5 else module._forward_hooks
        elif self.tensors:
            tensor = self.random.choice(self.tensors)
            readers = [functools.partial(total, tensor)]
            readers += [lambda: total(tensor), lambda t=tensor: total(t)] if self.closures else []
            vars(module)[f"read{name}"] = self.random.choice(readers)


def build(recipe, values=0, closures=False, expanded=True, hooks=False):
    seed, size = recipe
    builder = Builder(seed, values, closures, expanded, hooks)
    for step in range(size):
        builder.grow(f"n{step}")
    return builder.modules[0]


def tensors_of(module):
    return [*module.parameters(), *module.buffers()]


def scramble(module):
    """Changes every byte of every storage."""
    storages = {t.untyped_storage()._cdata: t.untyped_storage() for t in tensors_of(module)}
    for storage in storages.values():
        flat = torch.empty(0, dtype=torch.uint8).set_(storage)
        flat.copy_(flat == 0)
