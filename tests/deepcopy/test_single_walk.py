"""The walker's first stretch, in which tensors wait for memory and the memo holds no references."""

import collections
import copy
import gc
import sys

import pytest
import torch
from torch import nn

import fastclone

from .parity import Hook, Plain, each, having, same_copy, same_result


class Summing(Plain):
    def __setstate__(self, state):
        self.total = sum(tensor.sum().item() for tensor in state["tensors"])


def views():
    """Large enough to wait for their memory."""
    base = torch.randn(300, 200)
    return [base[7:], base.t(), base, base.view(torch.uint8)[1::2], base[0, 0].expand(3), base[:0]]


INTERRUPTIONS = {
    "none": lambda seen: None,
    "__deepcopy__": lambda seen: Hook(lambda memo: copy.deepcopy(seen[0], memo).sum().item()),
    "__setstate__": lambda seen: Summing(tensors=seen),
    "a key to hash": lambda seen: {frozenset(): seen},
    "a new class": lambda seen: type("Unseen", (), {})(),
    "a tensor left to torch": lambda seen: having(seen[0][1].conj(), grad=torch.ones(200)),
}


@each(INTERRUPTIONS)
@pytest.mark.parametrize("position", range(1, 7))
def test_views_on_both_sides_of_python_code(build, position, either_path, native_calls):
    tensors = views()
    source = [tensors[:position], build(tensors[:position]), tensors[position:], nn.Linear(99, 99)]
    with native_calls(1):
        fastclone.deepcopy(source)
    same_copy(source)


def test_views_in_two_batches():
    first, *others = views()
    same_copy([first, collections.deque(others[:2]), collections.deque(others[2:])])


@pytest.mark.parametrize("dict_first", [True, False])
def test_a_value_with_one_owner_that_is_met_twice(dict_first):
    layer = having(nn.Linear(1, 1), sizes=[1])
    same_copy([vars(layer), layer] if dict_first else [layer, vars(layer)])


def test_a_root_dict_that_holds_its_own_module():
    layer = having(nn.Linear(1, 1), sizes=[1])
    layer.owners = [layer]
    same_copy(vars(layer))


def test_a_reducer_that_hands_over_what_was_copied_already():
    layer = nn.Linear(1, 1)

    class Reaching:
        def __reduce__(self):
            return tuple, ([layer.weight, layer._forward_hooks, layer._parameters],)

    new_layer, (weight, hooks, table) = fastclone.deepcopy([layer, Reaching()])
    assert weight is new_layer.weight
    assert hooks is new_layer._forward_hooks and table is new_layer._parameters


def test_a_hook_that_frees_what_was_copied_already():
    def scenario(deepcopy):
        lists = [[i] for i in range(100)]

        class Replacing(Plain):
            def __getstate__(self):
                lists.clear()
                # These would get the same addresses.
                return {"fresh": [[-i] for i in range(100)]}

        copied, replacing = deepcopy([lists, Replacing()])
        return copied, replacing.fresh

    same_result(scenario)


def test_each_instance_of_a_class_is_judged_by_its_own_attributes():
    old, renamed, compiled, hooked = (nn.Conv1d(1, 1, 1) for _ in range(4))
    del old.padding_mode
    vars(renamed)["other"] = vars(renamed).pop("_forward_pre_hooks")
    compiled._compiled_call_impl = len
    hooked.__deepcopy__ = lambda memo: "its own"
    for odd in (old, renamed, compiled, hooked):
        same_copy([nn.Conv1d(1, 1, 1), odd, nn.Conv1d(1, 1, 1)])


def test_a_finalizer_never_finds_an_unfilled_tensor():
    totals = []

    class Finalized(nn.Linear):
        def __del__(self):
            totals.append(self.weight.sum().item())

    def interrupt(frame, event, argument):
        if frame.f_code.co_name == "classify" and frame.f_locals["cls"] is unseen:
            raise KeyboardInterrupt

    unseen, layer = type("Unseen", (), {}), Finalized(200, 200)
    fastclone.deepcopy([layer])
    gc.collect()
    totals.clear()
    previous = sys.getprofile()
    sys.setprofile(interrupt)
    try:
        fastclone.deepcopy([layer, unseen()])
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(previous)
    gc.collect()
    # The error may come before there is a copy to finalize.
    assert set(totals) <= {layer.weight.sum().item()}


def test_a_half_used_iterator_hands_over_only_the_rest(native_calls):
    class Tail(list):
        def __reduce__(self):
            items = iter(self)
            next(items)
            return collections.deque, (), None, items

    with native_calls(0):
        assert list(fastclone.deepcopy(Tail([torch.ones(1), 2]))) == [2]
