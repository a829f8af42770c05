"""The callback beside other code that reads or writes the module: its own hooks, and tuners."""

import inspect

import pytest
import torch

import fastclone
from tests.callbacks.by_hand import DECAY, assert_near, assert_same, average, weights

pytest.importorskip("lightning")

from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.tuner import Tuner

from fastclone.lightning import EMACallback
from tests.callbacks.fits import BATCHES, Regression, fit, last_checkpoint, read

pytestmark = pytest.mark.slow


def fit_with_ema(folder, build=Regression, ema=None, **options):
    return fit(folder, EMACallback(decay=DECAY, **ema or {}), module=build(), **options)


class Rereading(Regression):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = self.state_dict()


class OwnFormat(Regression):
    """Saves under other keys and loads them itself, as is usual for adapters."""

    strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = self.net.state_dict()

    def on_load_checkpoint(self, checkpoint):
        self.net.load_state_dict(checkpoint["state_dict"])


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize("build", [Rereading, OwnFormat])
def test_a_hook_that_reads_the_module_saves_the_average(tmp_path, build, precision):
    fitter, module = fit_with_ema(tmp_path, build, epochs=1, precision=precision)
    path = last_checkpoint(fitter)
    assert_same(read(path)["current_model_state"], module.history[-1])
    assert_same(build.load_from_checkpoint(path, strict=False).to(module.dtype), module)
    assert_near(module, average(module.history))
    _, resumed = fit_with_ema(tmp_path, build, resume=path, precision=precision)
    _, unbroken = fit_with_ema(tmp_path, build, precision=precision)
    assert_same(resumed.history[-1], unbroken.history[-1])
    assert_same(resumed, unbroken)


def test_a_hook_that_leaves_a_frozen_part_out_adds_no_third_copy(tmp_path):
    class Distilling(Regression):
        def __init__(self):
            super().__init__()
            self.teacher = torch.nn.Linear(512, 512).requires_grad_(False)

        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["teacher.weight"]

    fitter, module = fit_with_ema(tmp_path, Distilling, epochs=1)
    (path,) = tmp_path.rglob("*.ckpt")
    assert path.stat().st_size < 1.1 * module.teacher.weight.nbytes
    fitter, _ = fit_with_ema(tmp_path, Rereading, epochs=1)
    assert "average_model_state" not in read(last_checkpoint(fitter))


def test_an_average_whose_names_match_nothing_is_refused(tmp_path):
    path = last_checkpoint(fit_with_ema(tmp_path, OwnFormat, epochs=1)[0])
    torch.save({k: v for k, v in read(path).items() if k != "average_model_state"}, path)
    with pytest.raises(fastclone.CloneError, match=r"none of its names, such as '0\.bias'"):
        fit_with_ema(tmp_path, OwnFormat, resume=path)


class Renamed(Regression):
    entries = ("state_dict",)

    def __init__(self):
        super().__init__()
        self.net.add_module("head", self.net[3])
        delattr(self.net, "3")

    def on_load_checkpoint(self, checkpoint):
        for entry in self.entries:
            checkpoint[entry] = {k.replace("3", "head"): v for k, v in checkpoint[entry].items()}


def test_keys_that_a_hook_renames_must_be_renamed_in_the_raw_weights_too(tmp_path, monkeypatch):
    path = last_checkpoint(fit_with_ema(tmp_path, epochs=1)[0])
    with pytest.raises(fastclone.CloneError, match=r"current_model_state.*net\.head\.bias"):
        fit_with_ema(tmp_path, Renamed, resume=path)
    monkeypatch.setattr(Renamed, "entries", ("state_dict", "current_model_state"))
    assert_same(fit_with_ema(tmp_path, Renamed, resume=path)[1], fit_with_ema(tmp_path, Renamed)[1])


WRITES = {
    "in_place": lambda module, value: module.threshold.fill_(value),
    "through_data": lambda module, value: module.threshold.data.fill_(value),
    "assigned": lambda module, value: setattr(module, "threshold", torch.tensor([value])),
    "resized": lambda module, value: setattr(module, "threshold", torch.full([int(value)], value)),
}


@pytest.mark.parametrize("buffers", ["copy", "average"])
@pytest.mark.parametrize("write", WRITES)
def test_a_buffer_that_validation_sets_is_kept(tmp_path, write, buffers):
    class Calibrating(Regression):
        def __init__(self):
            super().__init__()
            self.register_buffer("threshold", torch.zeros(1))

        def on_validation_epoch_end(self):
            WRITES[write](self, float(self.threshold[0]) + 1)

    def thresholds(path):
        return [read(path)[key]["threshold"][0] for key in ("state_dict", "current_model_state")]

    fitter, module = fit_with_ema(tmp_path, Calibrating, {"buffers": buffers})
    assert [module.threshold[0], *thresholds(last_checkpoint(fitter))] == [2, 2, 2]
    fitter.validate(module, BATCHES)
    fitter.save_checkpoint(path := tmp_path / "later.ckpt")
    assert [module.threshold[0], *thresholds(path)] == [3, 3, 3]
    raw = fit(tmp_path, module=Calibrating())[1]
    assert_same(read(path)["current_model_state"], weights(raw) | {"threshold": module.threshold})


def test_a_buffer_that_inference_mode_makes_anew_with_its_old_value(tmp_path):
    module = Regression()
    module.register_buffer("threshold", torch.ones(1))
    module.on_validation_epoch_end = lambda: setattr(module, "threshold", torch.ones(1))
    fitter, _ = fit(tmp_path, EMACallback(decay=DECAY), module=module, epochs=1)
    fitter.validate(module, BATCHES)
    fitter.save_checkpoint(path := tmp_path / "later.ckpt")
    assert_same(read(path)["current_model_state"], module.history[-1])


def test_a_layer_may_be_added_between_fit_and_a_checkpoint(tmp_path):
    fitter, module = fit_with_ema(tmp_path, epochs=1)
    module.head = torch.nn.Linear(1, 1)
    fitter.save_checkpoint(path := tmp_path / "later.ckpt")
    head = {name: value for name, value in weights(module).items() if "head" in name}
    assert_near(read(path)["state_dict"], average(module.history) | head)
    assert_same(read(path)["current_model_state"], module.history[-1] | head)


def test_freezing_after_fit_keeps_the_average(tmp_path):
    fitter, module = fit_with_ema(tmp_path, ema={"skip": fastclone.frozen})
    module.freeze()
    fitter.save_checkpoint(path := tmp_path / "frozen.ckpt")
    for state in (module, read(path)["state_dict"]):
        assert_near(state, average(module.history))


def test_a_layer_that_is_frozen_late_keeps_its_average(tmp_path):
    class Freezing(Regression):
        def on_train_epoch_end(self):
            self.net[0].requires_grad_(False)

    def frozen_already():
        (module := Freezing()).on_train_epoch_end()
        return module

    ema = {"skip": fastclone.frozen}
    _, module = fit_with_ema(tmp_path, Freezing, ema)
    assert_near(module, average(module.history))
    path = last_checkpoint(fit_with_ema(tmp_path, Freezing, ema, epochs=1)[0])
    assert_same(fit_with_ema(tmp_path, frozen_already, ema, resume=path)[1], module)


def test_a_tuner_may_run_once_there_is_an_average(tmp_path):
    fitter, module = fit_with_ema(tmp_path, epochs=1)
    fitter.fit_loop.max_epochs = 2
    Tuner(fitter).lr_find(module, BATCHES, num_training=4, update_attr=False)
    del module.history[4:]
    fitter.fit(module, BATCHES, BATCHES)
    assert len(module.history) == 8
    assert_near(module, average(module.history))


@pytest.mark.parametrize("hook", ["on_validation_end", "on_train_end"])
def test_the_last_hooks_see_the_average_in_any_order(tmp_path, hook):
    seen, module = [], Regression()
    first, last = (LambdaCallback(**{hook: lambda _, m: seen.append(weights(m))}) for _ in range(2))
    setattr(module, hook, lambda: seen.append(weights(module)))
    fit(tmp_path, first, EMACallback(decay=DECAY), last, module=module, epochs=1)
    assert len(seen) == 3
    for state in seen:
        assert_near(state, average(module.history))


def test_the_signature_names_every_option_of_ema():
    """`LightningCLI` accepts only the arguments that it finds there."""
    ours, theirs = (
        {name: p.default for name, p in inspect.signature(cls).parameters.items()}
        for cls in (EMACallback, fastclone.EMA)
    )
    assert ours == {name: default for name, default in theirs.items() if name != "model"}
