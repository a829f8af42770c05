"""A user's mistake gets an error that says what to do, and doing that works."""

import numpy as np
import pytest
import torch
from torch import nn

from fastclone import (
    EMA,
    CloneError,
    Snapshot,
    average,
    clone,
    clones,
    copy_into,
    ema_update,
    swap,
)
from tests.support.updates import assert_same


def net(width=2):
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, width))


def wrapped(model):
    return nn.ModuleDict({"body": model})


def sgd(model):
    return torch.optim.SGD(model.parameters())


def ema_of(model, **options):
    return EMA(model, **{"decay": 0.9, **options})


def arrays(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def update_twice(ema, model):
    ema.update(model)
    ema.update(model)


def said(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


# The mistake, made with a model at hand, and what its error must say.
OPTIONS = [
    (lambda m: clone(m, dtype="bfloat16"), "such as torch.bfloat16, not 'bfloat16'"),
    (lambda m: clone(m, dtype=torch.int8), "not torch.int8. To quantize, clone first"),
    (lambda m: clone(m, device=torch.half), "Pass dtype=torch.float16"),
    (lambda m: clone(m, share="0", dtype=torch.half), "from torch.float32 to torch.float16"),
    (lambda m: clone(m, share="0", device="meta"), "from cpu to meta"),
    (lambda m: clone(m.to("meta"), device="cpu"), "leave device= out and call .to_empty()"),
    (lambda m: Snapshot(m, device="meta"), "use clone(x, device='meta')"),
    (lambda m: ema_update(m, net(), decay=99), "the share that the average keeps"),
    (lambda m: update_twice(ema_of(m, decay=lambda: 0.9), m), "updates so far: decay(1)"),
    (lambda m: average([m, m], weights=[1]), "one weight for each source"),
    (lambda m: average([m, m], weights=0.5), "one weight for each source"),
]
SELECTORS = [
    (lambda m: clone(m, share="frozen"), "pass fastclone.frozen"),
    (lambda m: clone(m, share="weight"), "Did you mean '*.weight'"),
    (lambda m: clone(m, drop="xyz"), "as named_parameters() does"),
    (lambda m: clone(m, share=0), "For a position, pass '0'"),
    (lambda m: clone(m, share=lambda p: p.requires_grad), "called with (path, obj)"),
    (lambda m: clone(m, drop=lambda _, p: p.requires_grad), "in drop= about '0' (Linear)"),
]
ARGUMENTS = [
    (lambda m: clone(m.parameters()), "list(model.parameters())"),
    (lambda m: clones(nn.Linear, 3), "Pass an instance: Linear(...)"),
    (lambda m: ema_of(m.parameters()), "Pass the module itself"),
    (lambda m: ema_of(m).update(10), "the model must be a module"),
    (lambda m: copy_into(m, "best.pt"), "load that first"),
    (lambda m: copy_into(m, m.state_dict), "Call it: .state_dict()"),
    (lambda m: copy_into(m, m.named_parameters()), "Pass dict(pairs)"),
    (lambda m: copy_into(m, arrays(m)), "torch.as_tensor"),
    (lambda m: copy_into(m, [np.ones(2)]), "not ndarray. Convert it with torch.as_tensor"),
    (lambda m: copy_into(m, net().state_dict().values()), "by position with a module's param"),
    (lambda m: copy_into((m, sgd(m)), (sgd(m), m)), "0: Sequential in the target, but SGD"),
    (lambda m: copy_into(sgd(m), m), "in the same order"),
    (lambda m: Snapshot((m, sgd(m))).restore((sgd(m), m)), "in its order"),
    (lambda m: average(m), "as in average([a, b])"),
    (lambda m: average(["a.pt", "b.pt"]), "load that first"),
    (lambda m: average([m.parameters()]), "a dict of tensors"),
    (lambda m: average([arrays(m)]), "torch.as_tensor"),
    (lambda m: average([{"model": m.state_dict()}]), "the model's state dict alone"),
]
MISMATCHES = [
    (lambda m: copy_into(m, wrapped(net())), "The source has these names under 'body.'"),
    (lambda m: copy_into(m, wrapped(net()).state_dict()), "source has these names under 'body.'"),
    (lambda m: copy_into(wrapped(net()), m), "The target has these names under 'body.'"),
    (lambda m: average([m, wrapped(net())]), "under 'body.'"),
    (lambda m: copy_into(m, {"model": m.state_dict(), "epoch": 3}), "model's entry: ['model']."),
    (lambda m: copy_into(m, Snapshot({"a": m, "b": net()})), "entry: ['a'] or ['b']."),
    (lambda m: copy_into(m, ema_of(m)), "The source has the names of an EMA. Pass its .module"),
    (lambda m: ema_update(ema_of(m), m, decay=0.9), "The target has the names of an EMA"),
    (lambda m: swap(m, net().half()), "torch.float32 in a, but torch.float16 in b"),
    (lambda m: swap(m, net(5)), "b (the source) does not fit a (the target)"),
    (lambda m: average([m, m, net(5)]), "source 2 (the source) does not fit source 0"),
    (lambda m: average([m, m], into=net(5)), "does not fit into= (the target)"),
    (lambda m: ema_of(m).update(net(5)), "the model that the EMA was made from"),
    (lambda m: ema_of(m).applied(net(5)).__enter__(), "does not fit the model (the target)"),
    (lambda m: Snapshot(m).restore(net(5)), "Pass what the snapshot was taken of"),
    (lambda m: Snapshot(m).restore(net().to("meta")), "leave it out with drop="),
    (lambda m: copy_into(sgd(m), sgd(m[0])), "let skip= select it"),
    (
        lambda m: ema_of(m.bfloat16())(torch.ones(2, 2).bfloat16()),
        "the average has dtype torch.float32, but an input has torch.bfloat16",
    ),
    (
        lambda m: ema_of(m[0])(input=torch.ones(2, 5, device="meta")),
        "the average has device cpu, but an input has meta",
    ),
]
MISTAKES = OPTIONS + SELECTORS + ARGUMENTS + MISMATCHES


@pytest.mark.parametrize(("mistake", "advice"), MISTAKES, ids=[advice for _, advice in MISTAKES])
def test_the_error_says_what_to_do(mistake, advice):
    with pytest.raises((TypeError, ValueError, RuntimeError, AttributeError)) as caught:
        mistake(net())
    assert advice in said(caught.value)


@pytest.mark.parametrize(
    "write",
    [
        copy_into,
        swap,
        lambda target, source, **skip: copy_into(target, source.state_dict(), **skip),
        lambda target, source, **skip: ema_update(target, source, decay=0, **skip),
        lambda target, source, **skip: average([source], into=target, **skip),
    ],
)
def test_the_paths_of_the_error_leave_out_all_that_differs(write):
    target, source = net(), net(5)
    target.ours, source.theirs = nn.Linear(1, 1), nn.Linear(1, 1)
    expected = clone(source[0])
    with pytest.raises(CloneError, match=r"skip=error\.paths leaves these out\.$") as caught:
        write(target, source)
    write(target, source, skip=caught.value.paths)
    assert_same(target[0], expected)


def test_a_prefix_is_blamed_only_if_it_explains_every_missing_name():
    with pytest.raises(CloneError) as caught:
        copy_into(net(), wrapped(net()[:1]))
    assert "under" not in str(caught.value)


def test_an_error_of_the_average_gets_no_note_if_the_input_suits_it():
    with pytest.raises(RuntimeError, match="shapes") as caught:
        ema_of(net())(torch.ones(2, 5))
    assert "applied" not in said(caught.value)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no accelerator")
def test_pinning_with_no_accelerator_names_a_value_that_works_everywhere():
    with pytest.raises(RuntimeError, match=r"pin_memory=torch\.accelerator\.is_available\(\)"):
        clone(net(), pin_memory=True)
