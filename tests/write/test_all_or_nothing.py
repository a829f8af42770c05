"""A call that starts to write finishes, whatever the types are and whatever interrupts it."""

import itertools
import signal

import pytest
import torch
from torch import nn, optim

import fastclone
from fastclone import CloneError, Snapshot, copy_into, ema_update
from tests.support.updates import Holder, assert_same, normed, train, values

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")

DTYPES = sorted(
    {d for n, d in vars(torch).items() if isinstance(d, torch.dtype) and not n.startswith("q")},
    key=str,
)
PACKED = [torch.uint4, torch.int2, torch.bits8, torch.bits16, torch.float4_e2m1fn_x2]


def holding(dtype, byte, layout=lambda t: t):
    data = layout(torch.full((2, 3 * dtype.itemsize), byte, dtype=torch.uint8).view(dtype))
    return Holder(first=nn.Parameter(torch.full((2,), float(byte))), rare=nn.Parameter(data, False))


def bits(tensor):
    return torch.tensor(list(tensor.untyped_storage())).tolist()


@pytest.mark.parametrize("decay", [0, 0.5])
@pytest.mark.parametrize("ours", DTYPES, ids=str)
def test_every_pair_of_types_is_written_or_refused_whole(ours, decay):
    for theirs in DTYPES:
        target = holding(ours, 0)
        try:
            ema_update(target, holding(theirs, 1), decay=decay)
        except CloneError as error:
            has_mean = ours.is_floating_point or ours.is_complex
            assert ours != theirs or (decay and (ours in PACKED or not has_mean))
            assert error.path == "rare"
            assert target.first.tolist() == [0, 0] and not any(bits(target.rare))
        else:
            assert target.first.tolist() == [1 - decay] * 2


@pytest.mark.parametrize("layout", [lambda t: t, torch.t, lambda t: t[:, ::2]])
@pytest.mark.parametrize("dtype", PACKED, ids=str)
def test_packed_types_are_copied_as_bytes(dtype, layout, given):
    source = holding(dtype, 3, layout)
    copies = [
        fastclone.clone(source),
        fastclone.clone(source, dtype=torch.bfloat16, requires_grad=True),
        fastclone.clone(source, share_memory=True),
        Snapshot(source).clone(),
        copy_into(holding(dtype, 0, layout), given(source)),
        ema_update(holding(dtype, 3, layout), given(source), decay=0.5),
    ]
    integers = torch.uint8 if dtype.itemsize == 1 else torch.int16
    for made in copies:
        assert made.rare.dtype == dtype and fastclone.audit(source, made).ok
        assert torch.equal(made.rare.view(integers), source.rare.view(integers))


def test_half_precision_complex_numbers_are_averaged(either_path):
    target, source = (Holder(w=nn.Parameter(torch.tensor([z]).chalf())) for z in (2j, 4 + 4j))
    assert ema_update(target, source, decay=0.5).w.cfloat().tolist() == [2 + 3j]


def test_a_tied_sparse_tensor_is_averaged_once():
    def tied(value):
        weight = nn.Parameter(torch.full((2,), value).to_sparse())
        return Holder(a=weight, b=weight)

    assert ema_update(tied(1.0), tied(5.0), decay=0.5).a.to_dense().tolist() == [3, 3]


class Interrupting(nn.Parameter):
    """Sends a signal when it is written, which happens by way of Python."""

    number = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in ("copy_", "_foreach_copy_") and cls.number:
            signal.raise_signal(cls.number)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("decay", [0, 0.5])
def test_a_signal_waits_for_the_last_write(number, decay, monkeypatch, request):
    def model(value):
        types = itertools.cycle([torch.float32, torch.float64, torch.float16])
        weights = {f"w{n}": torch.full((2,), value, dtype=next(types)) for n in range(9)}
        return Holder(**{name: Interrupting(weight) for name, weight in weights.items()})

    before = signal.signal(number, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(number, before))
    target, source = model(0.0), model(2.0)
    monkeypatch.setattr(Interrupting, "number", number)
    with pytest.raises(KeyboardInterrupt):
        ema_update(target, source, decay=decay)
    assert {weight[0].item() for weight in target.parameters()} == {2 * (1 - decay)}
    assert signal.getsignal(number) is signal.default_int_handler


def test_a_signal_waits_for_the_whole_of_a_restore(request):
    class Interrupted(optim.lr_scheduler.StepLR):
        def load_state_dict(self, state):
            signal.raise_signal(signal.SIGINT)
            super().load_state_dict(state)

    # A shell starts a background job with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    model = normed()
    optimizer = optim.Adam(model.parameters())
    run = model, optimizer, Interrupted(optimizer, 1)
    snapshot, expected = Snapshot(run), values(model)
    train(model, optimizer, 2, run[2])
    with pytest.raises(KeyboardInterrupt):
        snapshot.restore(run)
    assert_same(model, expected)
    assert not optimizer.state and run[2].last_epoch == 0
