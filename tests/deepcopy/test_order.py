"""Hooks run in the same order, and find the source and the copy in the same state."""

import collections
import gc

import pytest
import torch
from torch import nn

from tests.support.parity import Hook, Plain, having, same_result


def test_hooks_run_once_each_and_in_order():
    def scenario(deepcopy):
        log = []

        def mark(name):
            return Hook(lambda memo: log.append(name) or name)

        twice = mark("twice")
        layer = having(nn.Linear(1, 1), first=mark("attribute"), second=twice)
        layer.register_buffer("b", having(torch.ones(1), note=mark("on a tensor")))
        ordered = collections.OrderedDict({mark("ordered key"): mark("ordered value")})
        deepcopy([{mark("key"): mark("value")}, ordered, layer, (mark("item"), twice), {mark("s")}])
        return log

    assert len(same_result(scenario)) == 9


@pytest.mark.parametrize("parent_class", [Plain, nn.Module])
def test_a_child_finds_its_parent_empty_and_may_write_to_it(parent_class):
    class Child:
        def __setstate__(self, state):
            self.saw = list(vars(state["parent"]))
            vars(state["parent"]).update(adopted=True, early="overwritten")

    def scenario(deepcopy):
        parent = having(parent_class(), early=1)
        parent.child = having(Child(), parent=parent)
        result = deepcopy(parent)
        return result.child.saw, list(vars(result)), result.early

    assert same_result(scenario)[0] == []


def test_a_key_that_is_hashed_before_it_has_its_state():
    class Key(Plain):
        def __hash__(self):
            return hash(self.name)

    def scenario(deepcopy):
        key = Key(name="k")
        key.table = {key: 1}
        with pytest.raises(AttributeError) as caught:
            deepcopy(key)
        return caught.value.args

    same_result(scenario)


def test_setstate_sees_filled_tensors():
    class Summing(nn.Linear):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.total = self.weight.sum().item()

    source = nn.Sequential(Summing(300, 300), Summing(2, 2))
    totals = same_result(lambda deepcopy: [layer.total for layer in deepcopy(source)])
    assert totals == [layer.weight.sum().item() for layer in source]


CHANGES = {
    "add": lambda table: table.update(added=[1]),
    "remove": lambda table: table.pop("last"),
    "replace": lambda table: table.update(last="replaced"),
    "swap": lambda table: (table.pop("first"), table.update(added=[1])),
    "clear": lambda table: table.clear(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("holder", [dict, collections.OrderedDict, Plain, nn.Module])
def test_a_table_that_a_hook_changes(holder, change):
    def scenario(deepcopy):
        def table(obj):
            return obj if isinstance(obj, dict) else vars(obj)

        source = holder()
        hook = Hook(lambda memo: CHANGES[change](table(source)) and None)
        table(source).update(first=[0], hook=hook, last=[torch.ones(1)])
        try:
            return repr(table(deepcopy(source)))
        except RuntimeError as error:
            return str(error)

    same_result(scenario)


@pytest.mark.parametrize("change", [list.clear, list.pop, lambda x: x.append(torch.zeros(1))])
def test_a_list_that_a_hook_changes(change):
    def scenario(deepcopy):
        source = [[0], Hook(lambda memo: change(source)), torch.ones(1), [2]]
        return repr(deepcopy(source))

    same_result(scenario)


def test_a_hook_that_swaps_a_later_parameter():
    def scenario(deepcopy):
        layer = nn.Linear(1, 1)
        swap = Hook(lambda memo: setattr(layer, "weight", nn.Parameter(torch.full((1, 1), 7.0))))
        return deepcopy([swap, layer])[1].weight.item()

    assert same_result(scenario) == 7


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("action", [gc.isenabled, gc.enable, gc.disable, lambda: 1 / 0])
def test_the_collector_is_as_the_program_set_it(enabled, action):
    def scenario(deepcopy):
        seen = []
        source = [nn.Linear(1, 1), Hook(lambda memo: seen.append(action())), nn.Linear(1, 1)]
        gc.enable() if enabled else gc.disable()
        try:
            deepcopy(source)
        except ZeroDivisionError:
            seen.append("raised")
        finally:
            seen.append(gc.isenabled())
            gc.enable()
        return seen

    same_result(scenario)
