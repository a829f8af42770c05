"""What a selector reaches, and what it spares itself from reading."""

import copy
import functools
import sys
import types

import pytest
import torch
from torch import nn

import fastclone
from fastclone import _graph
from tests.support.cases import Net
from tests.support.clones import calls_of, checked_clone, holding, kinds

X = torch.ones(1, 2)


SELECTORS = {
    "path": (lambda m: "0.a.weight", {"0.a.weight"}),
    "module path": (lambda m: "0.b", {"0.b.weight", "0.b.bias"}),
    "star crosses dots": (lambda m: "0*bias", {"0.a.bias", "0.b.bias"}),
    "enough stars for an index": (
        lambda m: ["*.a.bias", "0.a.bi*", "*b.w*ht", "1.b*", "1*as"],
        {"0.a.bias", "0.b.weight", "1.bias"},
    ),
    "second name of a tie": (lambda m: "2.weight", {"0.a.weight"}),
    "type": (lambda m: nn.LayerNorm, {"1.weight", "1.bias"}),
    "absent type": (lambda m: nn.Conv2d, set()),
    "module": (lambda m: m[1], {"1.weight", "1.bias"}),
    "tensor": (lambda m: m[1].bias, {"1.bias"}),
    "function": (lambda m: lambda path, obj: path == "1.bias", {"1.bias"}),
    "frozen": (lambda m: fastclone.frozen, {"0.b.bias"}),
    "generator": (lambda m: m[1].parameters(), {"1.weight", "1.bias"}),
    "mixed": (lambda m: ["1.bias", (fastclone.frozen,)], {"1.bias", "0.b.bias"}),
}


@pytest.mark.parametrize(("selector", "expected"), SELECTORS.values(), ids=SELECTORS)
def test_selectors(selector, expected):
    source = nn.Sequential(Net(), nn.LayerNorm(4), nn.Linear(4, 4, bias=False))
    source[2].weight = source[0].a.weight
    source[0].b.bias.requires_grad = False
    shared = dict(fastclone.clone(source, share=selector(source)).named_parameters())
    kept = dict(fastclone.clone(source, drop=selector(source)).named_parameters())
    assert {name for name, p in source.named_parameters() if shared[name] is p} == expected
    assert shared.keys() - kept.keys() == expected


def test_paths_through_containers_and_suggestions():
    source = (nn.Linear(2, 2), {"data": [torch.ones(1)]})
    made = checked_clone(source, share=["0.weight", "1.data"])
    assert made[0].weight is source[0].weight and made[1]["data"] is source[1]["data"]
    with pytest.raises(ValueError, match=r"Did you mean '0\.weight'"):
        fastclone.clone(source, share="0.wieght")


def test_a_type_selects_the_root_too():
    source = nn.Sequential(nn.Linear(2, 2))
    assert fastclone.clone(source, share=nn.Sequential) is source


class Tokenizer:
    def __init__(self):
        self.calls = 0

    def __call__(self, text, pair=None):
        self.calls += 1
        return [len(text)]


def test_a_callable_part_is_selected_and_not_called():
    source = holding(tokenizer=Tokenizer(), layer=nn.Linear(2, 2))
    shared = checked_clone(source, share=source.tokenizer)
    assert shared.tokenizer is source.tokenizer and shared.layer is not source.layer
    dropped = fastclone.clone(source, drop=source.tokenizer)
    assert dropped.tokenizer is None and dropped.layer is not None
    assert source.tokenizer.calls == 0


def test_a_selecting_function_may_be_kept_on_the_model():
    source = holding(layer=nn.Linear(2, 2), rule=lambda path, obj: path == "layer.bias")
    made = checked_clone(source, share=source.rule)
    assert made.layer.bias is source.layer.bias and made.layer.weight is not source.layer.weight


@pytest.mark.parametrize("option", ["share", "drop"])
@pytest.mark.parametrize("selector", ["data", ["data", "layer.*"], types.SimpleNamespace], ids=str)
def test_data_that_is_selected_whole_is_not_searched(selector, option):
    records = [{"number": n} for n in range(50)]
    source = holding(layer=nn.Linear(2, 2), data=types.SimpleNamespace(records=records))
    reads = set(
        map(id, calls_of(_graph.parts, lambda: fastclone.clone(source, **{option: selector})))
    )
    made = fastclone.clone(source, **{option: selector})
    assert made.data is (source.data if option == "share" else None)
    assert id(source) in reads and reads.isdisjoint(map(id, records))


def test_a_star_passes_over_torchs_bookkeeping_but_not_a_users_private_attribute():
    source = holding(rnn=nn.LSTM(2, 2))
    source.rnn._notes = ["mine"]
    made, expected = checked_clone(source, share="rnn.*"), source.rnn(X)[0]
    assert made.rnn.weight_ih_l0 is source.rnn.weight_ih_l0
    assert made.rnn._notes is source.rnn._notes
    made.rnn.weight_ih_l0 = nn.Parameter(torch.zeros(8, 2))
    assert torch.equal(source.rnn(X)[0], expected)
    assert not torch.equal(made.rnn(X)[0], expected)


class Watcher(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.body, self.seen = nn.Linear(2, 2), []
        if way == "forward":
            self.body.forward, self.path = self.record, "body.forward"
        else:
            hook = self.record if way == "method" else lambda *given: self.record(*given)
            self.path = f"body._forward_hooks.{self.body.register_forward_hook(hook).id}"

    def record(self, *given):
        self.seen.append(given)


@pytest.mark.parametrize("way", ["forward", "method", "closure"])
def test_a_shared_module_that_calls_back_into_the_source_is_refused(way):
    source = Watcher(way)
    with pytest.raises(fastclone.CloneError, match=f"'{source.path}': it would go on using"):
        fastclone.clone(source, share="body")
    made = fastclone.clone(source, share=["body", source.path])
    assert kinds(fastclone.audit(source, made, share="body")) == {("reference", source.path)}
    made.body(X)
    assert len(source.seen) == 1

    assert checked_clone(source, share=["body", source.path]).body is source.body
    made = checked_clone(source, share=["body.weight", "body.bias"])
    made.body(X)
    assert (len(source.seen), len(made.seen)) == (1, 2)


def test_a_shared_module_may_have_hooks_on_itself_or_on_outside_objects():
    source, log = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), []
    layer = source[0]
    layer.register_forward_hook(lambda *_: log.append(layer.weight.shape))
    checked_clone(source, share="0")(X)
    assert log == [(2, 2)]


def test_a_hook_of_a_shared_module_that_is_itself_a_part_of_the_source():
    source = holding(body=nn.Linear(2, 2), counter=Tokenizer())
    path = f"body._forward_pre_hooks.{source.body.register_forward_pre_hook(source.counter).id}"
    with pytest.raises(fastclone.CloneError, match="using the source's 'counter'"):
        fastclone.clone(source, share="body")
    made = copy.deepcopy(source, {id(source.body): source.body})
    assert kinds(fastclone.audit(source, made, share="body")) == {("reference", path)}
    assert checked_clone(source, share=["body", "counter"]).counter is source.counter


def test_the_annotations_that_wrappers_have_in_common_tie_nothing():
    source = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    for layer in source:
        bound = functools.partial(nn.Linear.forward, layer)
        layer.forward = functools.update_wrapper(bound, layer.forward)
    label = "__annotate__" if sys.version_info >= (3, 14) else "__annotations__"
    assert getattr(source[0].forward, label) is getattr(source[1].forward, label)
    assert torch.equal(checked_clone(source, share="0")(X), source(X))
