"""Random tangles of containers, modules, hooks and views, for what no listed case thought of."""

import collections
import copy
import random

import pytest
import torch
from torch import nn

from tests.support.parity import Plain, having, same_outcome


class Stateful(Plain):
    def __getstate__(self):
        return [dict(vars(self))]

    def __setstate__(self, state):
        vars(self).update(state[0])


class Hooked(Plain):
    def __deepcopy__(self, memo):
        result = memo[id(self)] = Hooked()
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result


class WithSetter(nn.Module):
    def __setstate__(self, state):
        super().__setstate__({**state, "was_blank": not vars(self)})


class Items(list):
    pass


Pair = collections.namedtuple("Pair", "first second")

# The walker changes its ways when Python code first runs, and again when a hook gets the memo.
WITHOUT_PYTHON = [list, dict, collections.OrderedDict, Plain, nn.Module]
REDUCED = [WithSetter, collections.deque, Stateful, Items, lambda: collections.defaultdict(list)]
LEVELS = [WITHOUT_PYTHON, WITHOUT_PYTHON + REDUCED, [*WITHOUT_PYTHON, *REDUCED, Hooked]]


def tangle(seed):
    draw = random.Random(seed)
    level = seed % len(LEVELS)
    holders = [draw.choice(LEVELS[level])() for _ in range(draw.randrange(2, 9))]
    base = torch.randn(draw.choice([6, 6000]))
    tensors = [base, base[2:], base.view(2, -1).t(), nn.Parameter(base), torch.ones(1)]
    if level == 2:
        tensors.append(having(base[:1], grad=tensors[-1]))
    holders.append(vars(draw.choice(tensors)))

    def pick():
        obj = draw.choice(holders)
        options = [obj, obj, draw.choice(tensors), (obj, 1), [], 7, getattr(obj, "__dict__", None)]
        if isinstance(obj, nn.Module):
            options += [obj._forward_hooks, obj._buffers]
        if isinstance(obj, Plain):
            options.append(obj.method)
        if level and isinstance(obj, (Plain, nn.Module)):
            options += [{obj}, {obj: []}, Pair(obj, draw.choice(tensors[:3]))]
        return draw.choice(options)

    for step in range(3 * len(holders)):
        holder = draw.choice(holders)
        if isinstance(holder, (list, collections.deque)):
            holder.append(pick())
        else:
            (holder if isinstance(holder, dict) else vars(holder))[f"a{step}"] = pick()
    return holders[:2]


@pytest.mark.parametrize("first", range(0, 600, 50))
def test_random_graphs(first):
    for seed in range(first, first + 50):
        same_outcome(tangle(seed))


@pytest.mark.soak
def test_many_random_graphs():
    for seed in range(20_000):
        same_outcome(tangle(seed))


def test_a_cycle_whose_only_shared_member_is_a_dict():
    """The survey does not note objects with one owner, and must still come to an end."""

    def ring():
        first = Plain()
        return vars(having(first, next=Plain(next=first)))

    same_outcome(ring())
