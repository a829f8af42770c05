"""The walker's first stretch, in which tensors wait for memory and the memo holds no references."""

import collections
import contextlib
import copy
import gc
import sys

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeCopyMode, FakeTensorMode

import fastclone
from tests.support.parity import Hook, Plain, each, having, patched, same_copy, same_result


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


Row = collections.namedtuple("Row", "state reward")


def hooked_row(tensor):
    return Hook(lambda memo: copy.deepcopy(tensor, memo))


@pytest.mark.parametrize("wrap", [lambda tensor: Row(tensor, 1), hooked_row])
def test_rows_of_one_buffer_copy_it_once(wrap, native_calls):
    source = list(map(wrap, torch.randn(20, 5)))
    with native_calls(1):
        patched(source)
    same_copy(source)


def test_a_hooks_own_deepcopy_uses_the_copies_that_are_waiting(native_calls):
    layer = nn.Linear(2, 2)
    source = [hooked_row(layer), layer]
    with native_calls(1):
        patched(source)
    same_copy(source)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: FakeCopyMode(FakeTensorMode())])
def test_a_hook_that_copies_under_a_mode(mode):
    def scenario(deepcopy):
        def under_mode(memo):
            with mode():
                return copy.deepcopy(tensor, memo)

        tensor = torch.ones(2)
        result, _ = deepcopy([Hook(under_mode), tensor])
        return type(result), result.is_inference()

    same_result(scenario)


def test_a_hook_that_frees_the_storage_of_a_waiting_view():
    class Offloading(Plain):
        def __setstate__(self, state):
            state["tensor"].untyped_storage().resize_(0)

    def scenario(deepcopy):
        base = torch.ones(1000)
        *_, view = deepcopy([base, Offloading(tensor=base), base[10:]])
        return view.untyped_storage().nbytes()

    same_result(scenario)


@contextlib.contextmanager
def while_classifying(cls, action):
    """Stands for a finalizer, a signal or another thread."""

    def watch(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "classify" and frame.f_locals["cls"] is cls:
            action()

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(previous)


@pytest.mark.native
@pytest.mark.parametrize("size", [1000, 100_000])
def test_a_source_that_is_resized_while_the_batch_is_open(size, either_path):
    tensor, reusers = torch.full((size,), 7.0), []

    def resize(nbytes):
        tensor.untyped_storage().resize_(nbytes)
        reusers.extend(torch.zeros(size) for _ in range(20))

    with while_classifying(unseen := type("Unseen", (), {}), lambda: resize(8 * size)):
        result, _ = fastclone.deepcopy([tensor, unseen()])
    assert reusers and result.eq(7).all()
    with (
        while_classifying(unseen := type("Unseen", (), {}), lambda: resize(0)),
        pytest.raises(RuntimeError, match="changed"),
    ):
        fastclone.deepcopy([tensor, unseen()])


def test_a_shared_attribute_that_a_hook_removes():
    def scenario(deepcopy):
        class Evicting:
            def __getstate__(self):
                del module.first, module.last

        module = having(nn.Module(), first=[], evicting=Evicting())
        module.last = module.first
        result = deepcopy(module)
        return result.first is result.last

    assert same_result(scenario)


def test_a_hook_that_asks_for_a_copied_tensors_dict():
    def scenario(deepcopy):
        tensor = torch.ones(1)
        result, attributes = deepcopy([tensor, Hook(lambda m: copy.deepcopy(vars(tensor), m))])
        return vars(result) is attributes

    assert same_result(scenario)


def test_a_reducers_items_are_read_after_its_state():
    class Growing(dict):
        def __reduce_ex__(self, protocol):
            return Growing, (), Hook(lambda memo: self.update(late=1) or {}), None, self.items()

    assert same_result(lambda deepcopy: dict(deepcopy(Growing(a=0)))) == {"a": 0, "late": 1}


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

    def interrupt():
        raise KeyboardInterrupt

    unseen, layer = type("Unseen", (), {}), Finalized(200, 200)
    fastclone.deepcopy([layer])
    gc.collect()
    totals.clear()
    with contextlib.suppress(KeyboardInterrupt), while_classifying(unseen, interrupt):
        fastclone.deepcopy([layer, unseen()])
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
