"""`applied`, `swap` and `EMA.update` lose no weight, whatever interrupts or changes a block."""

import contextlib
import itertools
import os
import signal
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fastclone
from fastclone import EMA, clone, swap
from fastclone._internals import signals
from tests.support.updates import Holder, assert_same, param, values

X = torch.ones(1, 3)
PACKAGE = os.path.dirname(fastclone.__file__)

BLOCKS = {
    "applied": lambda model, other: EMA(other, decay=0.5).applied(model),
    "swap": swap,
}
each_block = pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("seen", torch.randn(1, 3))
        self.count = 1

    def grow(self):
        self.seen, self.count = torch.cat([self.seen, X]), self.count + 1

    def forward(self, x):
        return super().forward(x) + self.seen.sum(0) / self.count


CHANGES = {
    "grows a buffer": lambda model: model[0].grow(),
    "resizes a buffer": lambda model: model[0].seen.resize_(900, 3),
    "removes weight_norm": lambda model: parametrize.remove_parametrizations(model[1], "weight"),
    "removes orthogonal": lambda model: parametrize.remove_parametrizations(model[2], "weight"),
    "adds weight_norm": lambda model: parametrizations.weight_norm(model[0]),
    "prunes": lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
    "removes a layer": lambda model: model.pop(1),
    "exchanges a layer": lambda model: model.__setitem__(0, nn.Linear(3, 5)),
}


@each_block
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_block_that_changes_the_structure(block, change):
    def make():
        dressed = parametrizations.weight_norm, parametrizations.orthogonal
        return nn.Sequential(Remembering(), *(dress(nn.Linear(3, 3)) for dress in dressed))

    model, other = make(), make()
    before, parameters = [values(model), values(other), model(X)], list(model.parameters())
    with block(model, other):
        change(model.eval())
    assert_same([values(model), values(other), model(X)], before)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert not model.training


@pytest.mark.parametrize("change", [name for name in CHANGES if not name.startswith("removes")])
def test_a_block_that_changes_a_model_of_plain_layers(change):
    """With no hook and no tie, `applied` takes a shortcut."""
    model, other = (nn.Sequential(Remembering(), nn.Linear(3, 3)) for _ in range(2))
    before = [values(model), model(X)]
    with BLOCKS["applied"](model, other):
        assert_same(model, other)
        CHANGES[change](model)
    assert_same([values(model), model(X)], before)


@pytest.mark.parametrize("layout", [lambda t: t.t(), lambda t: t[:1].expand(3, 3)])
def test_applied_gives_back_a_buffer_that_is_not_contiguous(layout):
    model, other = (Holder(table=layout(torch.randn(3, 3))) for _ in range(2))
    before = values(model)
    with BLOCKS["applied"](model, other):
        assert_same(model, other)
    assert_same(model, before)


def test_a_blocks_cast_is_undone_and_its_attributes_stay():
    model, other = nn.Linear(3, 3), nn.Linear(3, 3)
    before = values(model)
    with BLOCKS["applied"](model, other):
        model.double().score = 1
    assert_same(model, before)
    assert model.score == 1


def test_the_weights_come_back_though_a_loader_fails_at_the_end():
    model, calls = nn.Linear(3, 3), itertools.count()
    before, ema = values(model), EMA(nn.Linear(3, 3), decay=0.5)
    model.register_load_state_dict_post_hook(lambda *_: [None][next(calls)])
    with pytest.raises(IndexError), ema.applied(model):
        pass
    assert_same(model, before)


@each_block
def test_a_block_works_in_an_exit_stack(block):
    model, other = nn.Linear(3, 3), nn.Linear(3, 3)
    before, lent = values(model), values(other)
    with contextlib.ExitStack() as stack:
        stack.enter_context(block(model, other))
        assert_same(model, lent)
    assert_same(model, before)


@each_block
def test_a_block_is_used_once(block):
    with (used := block(nn.Linear(3, 3), nn.Linear(3, 3))):
        pass
    with pytest.raises(RuntimeError, match="is over"), used:
        pass


@pytest.fixture
def handlers():
    """Two signals that raise. A shell starts a background job with the first one ignored."""
    numbers = signal.SIGINT, signal.SIGUSR1
    before = [signal.signal(number, signal.default_int_handler) for number in numbers]
    yield numbers
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


def interrupted(call, moments, number=signal.SIGINT):
    """Sends a signal at these events in fastclone's code. Returns whether it got that far."""
    events, sent = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        # The interpreter runs no handler between a function's last line and its caller.
        if event in ("call", "line") and next(events) in moments:
            sent.append(True)
            signal.raise_signal(number)
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        assert sent
    else:
        assert not sent
    finally:
        sys.settrace(None)
    return bool(sent)


def every_moment(call, stride=1):
    """Yields after each interrupted call, until one gets through."""
    call()
    for moment in itertools.count(0, stride):
        if not interrupted(call, [moment]):
            assert moment > 20
            return
        yield


def test_an_interrupt_on_the_way_in_or_out_of_a_swap(handlers):
    a, b = Holder(w=param(2)), Holder(w=param(2))
    before = values(a), values(b)

    def call():
        with swap(a, b):
            assert torch.equal(a.w, before[1]["w"])

    for _ in every_moment(call):
        assert_same((values(a), values(b)), before)
        assert [signal.getsignal(number) for number in handlers] == [signal.default_int_handler] * 2


def test_an_interrupt_on_the_way_in_or_out_of_applied(handlers):
    model, ema = Holder(w=param(2)), EMA(Holder(w=param(2)), decay=0.5)
    before = values(model)

    def call():
        with ema.applied(model):
            pass

    for _ in every_moment(call, stride=3):
        assert_same(model, before)


def test_an_interrupted_update_moves_the_average_and_its_count_together(handlers):
    model = Holder(w=nn.Parameter(torch.ones((), dtype=torch.float64)))
    ema = EMA(model, decay=0.99)
    ema.update(model)
    source = clone(model)
    source.w.data.zero_()
    for _ in every_moment(lambda: ema.update(source)):
        assert ema.module.w.item() == pytest.approx(0.99 ** (int(ema.n_averaged) - 1), rel=1e-9)


def test_a_second_handler_that_raises_leaves_ctrl_c_working(handlers):
    def call():
        with signals.deferred():
            pass

    for moment in range(60):
        interrupted(call, [moment, moment + 1], handlers[1])
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_each_handler_runs_though_an_earlier_one_raises(handlers):
    ran = []
    signal.signal(handlers[1], lambda *_: ran.append(True))
    with pytest.raises(KeyboardInterrupt), signals.deferred():
        for number in handlers:
            signal.raise_signal(number)
        assert not ran
    assert ran == [True]


def replace_layer(model):
    model[0] = nn.Linear(2, 2)


EXPORTS = {
    "half": nn.Module.half,
    "quantized": lambda model: torch.ao.quantization.quantize_dynamic(model, inplace=True),
    "assigned": lambda model: model.load_state_dict(clone(model.state_dict()), assign=True),
    "another layer": replace_layer,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_swap", [False, True])
@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_a_block_that_converts_or_replaces_the_weights(export, is_swap):
    model, other = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2))
    ema, parameters = EMA(other, decay=0.5), list(model.parameters())
    model(torch.rand(3, 2)).sum().backward()
    before = clone((model.state_dict(), ema.state_dict()))
    with swap(model, ema.module) if is_swap else ema.applied(model):
        export(model)
    torch.testing.assert_close((model.state_dict(), ema.state_dict()), before, rtol=0, atol=0)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert model[0].weight.grad.dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("merge", ["merge_adapter", "merge_and_unload"])
def test_a_block_that_merges_adapters(merge):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=1, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(2, 2)), config)
    expected = model(torch.ones(2))
    with EMA(model, decay=0.5).applied(model):
        getattr(model, merge)()
    assert torch.equal(model(torch.ones(2)), expected)
