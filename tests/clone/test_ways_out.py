"""Each way out that an error offers leads to a copy that works."""

import ast
import re

import pytest
import torch
from torch import nn

import fastclone
from fastclone import CloneError, Snapshot, audit, clone, copy_into
from tests.support.cases import Net, X
from tests.support.clones import checked_clone, holding

TAPPED = """
taps = {}
class Tapped(torch.nn.Sequential):
    def forward(self, x):
        self.taps.clear()
        return super().forward(x) + self.taps["first"]
model = Tapped(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
model.taps = taps
model[0].register_forward_hook(lambda m, i, o%s: taps.update(first=o.detach()))
"""
READING = """
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
W = %s
model[0].register_forward_hook(lambda m, i, o: o + float(%s.sum()))
"""
NOTEBOOKS = {
    "taps": TAPPED % "",
    "view": READING % ("model[1].weight.detach()", "W"),
    "array": READING % ("model[1].weight.detach().numpy()", "W"),
    "history": READING % ("model[1].weight * 2", "W"),
    "layer": READING % ("model[1]", "W.bias"),
    "root": READING % ("model", "W[1].bias"),
    "two parts": READING % ("model[1].weight; B = model[1].bias", "(W + B)"),
}


def notebook(text):
    scope = {"__name__": "__main__", "torch": torch}
    exec(text, scope)
    return scope["model"]


def offers(message):
    found = re.findall(r"(share|drop)=('[^']*'|\[.*?\])", str(message))
    assert found
    return [(option, ast.literal_eval(selector)) for option, selector in found]


@pytest.mark.parametrize("share", [[], ["0"]], ids=["copied", "shared"])
@pytest.mark.parametrize("text", NOTEBOOKS.values(), ids=NOTEBOOKS)
def test_each_offer_for_a_callable_that_uses_the_source_works(text, share):
    source = notebook(text)
    with pytest.raises(CloneError, match="through the global") as caught:
        clone(source, share=share)
    for option, selector in offers(caught.value):
        made = (checked_clone if option == "share" else clone)(
            source, **{"share": share, option: [*share, selector]}
        )
        if option == "drop":
            assert not made[0]._forward_hooks and source[0]._forward_hooks
        else:
            assert torch.equal(made(X), source(X))


def test_one_offer_serves_for_a_hook_on_every_layer():
    source = notebook(
        "model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(5)))\n"
        "for layer in model: layer.register_forward_hook(lambda m, i, o: o * model[0].bias)"
    )
    with pytest.raises(CloneError, match="So would 4 more") as caught:
        clone(source)
    for option, selector in offers(caught.value):
        made = clone(source, **{option: selector})
        assert torch.equal(made(X), source(X)) == (option == "share")


def test_a_callable_that_holds_the_object_itself_needs_nothing():
    source = notebook(TAPPED % ", taps=taps")
    made = checked_clone(source)
    assert torch.equal(made(X), source(X)) and made.taps is not source.taps


@pytest.mark.parametrize("where", ["attribute", "gradient hook"])
def test_whatever_a_shared_part_runs_is_refused(where):
    source = Net()
    other = source.b
    if where == "attribute":
        source.a.scale = lambda: other.bias
    else:
        source.a.weight.register_hook(lambda grad: grad * other.bias)
    with pytest.raises(CloneError, match="using the source's 'b'") as caught:
        clone(source, share="a")
    assert not audit(source, clone(source, share=["a", caught.value.path]), share="a").ok
    for _, selector in offers(caught.value):
        assert checked_clone(source, share=["a", selector]).b is other


def test_what_cannot_be_copied():
    source = holding(batches=(n for n in range(3)))
    with pytest.raises(CloneError) as caught:
        clone(source)
    results = {option: checked_clone(source, **{option: s}) for option, s in offers(caught.value)}
    assert results["share"].batches is source.batches and results["drop"].batches is None


def test_share_against_dtype():
    source = Net()
    with pytest.raises(ValueError, match=r"out of share=, leave dtype= out, or convert the source"):
        clone(source, share="a", dtype=torch.float64)
    assert checked_clone(source, dtype=torch.float64).a.bias.dtype == torch.float64
    assert checked_clone(source, share="a").a is source.a
    source.a.double()
    assert checked_clone(source, share="a", dtype=torch.float64).a is source.a


def test_one_member_of_a_snapshots_group():
    source, target = Net(), Net()
    snapshot = Snapshot((source, torch.optim.SGD(source.parameters())))
    with pytest.raises(CloneError, match=r"whole group.*Snapshot\(snapshot.clone\(\)\["):
        snapshot.restore(target)
    assert torch.equal(Snapshot(snapshot.clone()[0]).restore(target)(X), source(X))
    other = Net()
    assert torch.equal(
        snapshot.restore((other, torch.optim.SGD(other.parameters())))[0](X), source(X)
    )


@pytest.mark.parametrize(
    "make",
    [lambda m: bytearray(m.count), lambda m: torch.optim.SGD(list(m.parameters())[: m.count])],
)
def test_a_member_that_cannot_be_restored_can_be_dropped(make):
    source, target = Net(), Net()
    source.count, target.count = 1, 2
    with pytest.raises(CloneError, match="drop= select it"):
        Snapshot((source, make(source))).restore((target, make(target)))
    Snapshot((source, make(source)), drop="1").restore((target, make(target)))
    assert torch.equal(target(X), source(X))


def test_a_tensor_that_cannot_be_written_can_be_skipped():
    target, source = Net(), Net()
    target.register_buffer("odd", torch.zeros(2))
    source.register_buffer("odd", torch.zeros(2, dtype=torch.uint8).view(torch.uint4))
    with pytest.raises(CloneError, match="skip= leaves it out") as caught:
        copy_into(target, source)
    assert torch.equal(copy_into(target, source, skip=caught.value.path)(X), source(X))


def test_a_lazy_module_is_run_once_first():
    source, target = nn.LazyLinear(4), nn.LazyLinear(4)
    with pytest.raises(ValueError, match="run the lazy module once"):
        fastclone.shared_clone(source, grads=False)
    expected = source(X)
    assert torch.equal(fastclone.shared_clone(source, grads=False)(X), expected)
    with pytest.raises(CloneError, match="run it once first"):
        copy_into(list(target.parameters()), source)
    target(X)
    copy_into(list(target.parameters()), source)
    assert torch.equal(target(X), expected)
