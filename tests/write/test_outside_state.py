"""State that only a module's own saver and loader know."""

import copy

import pytest
import torch
from torch import nn

from fastclone import CloneError, Snapshot, copy_into
from tests.support import jit
from tests.support.updates import Counted, Holder, assert_same, refused

quantization = pytest.importorskip("torch.ao.quantization")
pytestmark = pytest.mark.filterwarnings("ignore")

IMAGE = torch.linspace(-1, 1, 32).view(1, 2, 4, 4)


def test_extra_state_arrives_as_a_copy(given):
    source = nn.Sequential(Counted([1], torch.ones(2)))
    target = copy_into(nn.Sequential(Counted()), given(source))
    assert_same(target, source)
    assert_same(target[0].history, source[0].history)
    target[0].history[0].append(2), target[0].history[1].zero_()
    assert_same(source[0].history, [[1], torch.ones(2)])


def test_extra_state_may_be_none_or_change_its_shape(given):
    target, source = Counted(), Counted()
    for state in [(torch.ones(2),), (torch.ones(3), torch.ones(1)), None]:
        source.history = state
        torch.testing.assert_close(copy_into(target, given(source)).history, state)


def test_extra_state_waits_for_the_checks(given):
    target = Holder(layer=Counted(1), b=torch.zeros(1))
    with refused(target, "b: shape"):
        copy_into(target, given(Holder(layer=Counted(2), b=torch.zeros(2))))
    assert target.layer.history == [1]


def test_extra_state_on_one_side_only(given):
    with pytest.raises(CloneError, match="_extra_state: missing"):
        copy_into(Counted(), given(nn.Linear(2, 2)))
    with pytest.raises(CloneError, match="_extra_state: not in the target"):
        copy_into(nn.Linear(2, 2), given(Counted()))


def test_state_that_cannot_be_loaded_is_not_passed_over(given):
    class SavesOnly(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[f"{prefix}scale"] = torch.tensor(id(self))

    target, source = SavesOnly(2, 2), SavesOnly(2, 2)
    with refused(target, "scale: .*cannot load"):
        copy_into(target, given(source))
    assert_same(copy_into(target, given(source), skip="scale"), source)


def prepared(training=False, channels=3):
    model = nn.Sequential(
        quantization.QuantStub(),
        nn.Conv2d(2, channels, 3),
        nn.Flatten(),
        nn.Linear(4 * channels, 2),
        quantization.DeQuantStub(),
    )
    engine = torch.backends.quantized.engine
    if training:
        model.qconfig = quantization.get_default_qat_qconfig(engine)
        return quantization.prepare_qat(model)
    model.qconfig = quantization.get_default_qconfig(engine)
    return quantization.prepare(model.eval())


def calibrated(model):
    model(torch.randn(8, 2, 4, 4))
    return model


def static(channels=3):
    return quantization.convert(calibrated(prepared(channels=channels)))


def dynamic(layer, dtype=torch.qint8):
    return quantization.quantize_dynamic(nn.Sequential(layer), dtype=dtype)


def embedding(rows=5):
    layer = nn.Embedding(rows, 4)
    layer.qconfig = quantization.float_qparams_weight_only_qconfig
    return quantization.convert(nn.Sequential(layer))


QUANTIZED = {
    "static": (static, IMAGE),
    "dynamic": (lambda n=3: dynamic(nn.Linear(4, n)), IMAGE),
    "float16": (lambda n=3: dynamic(nn.Linear(4, n), torch.float16), IMAGE),
    "lstm": (lambda n=3: dynamic(nn.LSTM(4, n)), IMAGE[0]),
    "embedding": (embedding, torch.tensor([0, 2])),
}


@pytest.mark.parametrize("kind", QUANTIZED)
def test_packed_weights(kind, given):
    make, x = QUANTIZED[kind]
    target, source = make(), make()
    expected = source(x)
    assert_same(copy_into(target, given(source))(x), expected)
    copy_into(source, make())
    assert_same(target(x), expected)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_packed_weights_of_another_shape(kind, given):
    make, x = QUANTIZED[kind]
    target = make()
    expected = target(x)
    with pytest.raises(CloneError, match="shape"):
        copy_into(target, given(make(7)))
    assert_same(target(x), expected)


@pytest.mark.parametrize("training", [False, True])
def test_observers_are_resized_as_by_load_state_dict(training, given):
    source = calibrated(prepared(training))
    target, usual = prepared(training), prepared(training)
    usual.load_state_dict(copy.deepcopy(source.state_dict()))
    copy_into(target, given(source))
    assert_same(target.state_dict(), usual.state_dict())
    assert_same(
        quantization.convert(target.eval())(IMAGE), quantization.convert(usual.eval())(IMAGE)
    )


def test_observers_are_not_resized_by_a_refused_copy(given):
    target, source = prepared(training=True), calibrated(prepared(training=True))
    source.register_buffer("extra", torch.ones(1))
    with refused(target, "extra: not in the target"):
        copy_into(target, given(source))


def test_a_per_channel_observer_does_not_share_its_new_buffers(given):
    target, source = (quantization.PerChannelMinMaxObserver() for _ in range(2))
    source(torch.randn(3, 4))
    assert_same(copy_into(target, given(source)), source)
    assert target.min_val.data_ptr() != source.min_val.data_ptr()


def test_a_wrappers_version_is_not_taken_for_the_modules():
    target, source = (dynamic(nn.Linear(4, 3))[0] for _ in range(2))
    assert_same(copy_into(target, nn.DataParallel(source).state_dict())(IMAGE), source(IMAGE))


@pytest.mark.parametrize("kind", ["static", "lstm"])
def test_packed_weights_in_torchscript_are_not_passed_over(kind, given):
    target, source = (jit.script(QUANTIZED[kind][0]()) for _ in range(2))
    with refused(target, "param.*: (missing|its module cannot load)"):
        copy_into(target, given(source))


def test_an_old_key_that_a_loader_hands_to_a_submodule_arrives():
    class Renaming(nn.Sequential):
        def _load_from_state_dict(self, state, prefix, *rest):
            state.pop(f"{prefix}unused", None)
            state.setdefault(f"{prefix}0.weight", torch.ones(2, 2))
            if f"{prefix}bias" in state:
                state[f"{prefix}0.bias"] = state.pop(f"{prefix}bias")
            super()._load_from_state_dict(state, prefix, *rest)

    target, source = Renaming(nn.Linear(2, 2)), Renaming(nn.Linear(2, 2))
    assert copy_into(target, {**source.state_dict(), "bias": torch.ones(2)})[0].bias.tolist() == [
        1,
        1,
    ]
    assert_same(copy_into(target, {**source.state_dict(), "unused": torch.ones(2)}), source)


def with_metric(seen):
    model = Holder(layer=nn.Linear(2, 2), total=pytest.importorskip("torchmetrics").SumMetric())
    model.total.persistent(True)
    model.total.update(seen)
    return model


def test_attributes_that_a_modules_own_state_dict_saves_arrive(given):
    source, target = with_metric(5.0), with_metric(1.0)
    assert copy_into(target, Snapshot(source, drop="total")).total.sum_value == 1
    assert copy_into(target, given(source)).total.sum_value == 5
    assert_same(target.layer, source.layer)
    target.total.update(1.0)
    assert source.total.sum_value == 5
