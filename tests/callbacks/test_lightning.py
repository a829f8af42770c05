"""Real fits with the callback, each held to a fit without it."""

import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import fastclone
from tests.callbacks.by_hand import (
    DECAY,
    assert_near,
    assert_same,
    average,
    mark_as_zero3,
    warm_up,
    weights,
)

pytest.importorskip("lightning")

from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner

from fastclone.lightning import EMACallback
from tests.callbacks.fits import BATCHES, Regression, Steps, fit, last_checkpoint, trainer

slow = pytest.mark.slow


def check_fit(folder, build=Regression, steps=8, every=1, **options):
    """Training is as without the callback, and all else sees the average."""
    _, plain = fit(folder, module=build(), **options)
    callback = EMACallback(decay=DECAY, update_every=every)
    fitter, module = fit(folder, callback, module=build(), **options)
    assert len(module.history) == callback.ema.n_averaged == steps
    for ours, theirs in zip(module.history, plain.history, strict=True):
        assert_same(ours, theirs)
    expected = average(plain.history, every)
    assert_near(module.evaluated[-2], average(plain.history[: steps // 2], every))
    for state in (module.evaluated[-1], module, callback.ema.module):
        assert_near(state, expected)
    return fitter, callback


def test_it_averages_each_step_and_evaluates_the_average(tmp_path):
    fitter, callback = check_fit(tmp_path, num_sanity_val_steps=2)
    module = fitter.lightning_module
    assert_same(module.evaluated[0], Regression())
    assert isinstance(callback.ema, fastclone.EMA) and not callback.ema.training
    for run in (fitter.validate, fitter.test, fitter.predict):
        module.evaluated.clear()
        run(module, BATCHES)
        assert_same(module.evaluated.pop(), callback.ema.module)


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"accumulate_grad_batches": 3, "steps": 4},
        {"every": 3},
        {"precision": "bf16-mixed"},
        {"precision": "bf16-true"},
    ],
    ids=str,
)
def test_with_the_options_of_a_trainer(tmp_path, options):
    _, callback = check_fit(tmp_path, **options)
    assert callback.ema.module.net[0].weight.dtype == torch.float32


class Half(Regression):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Configured(Regression):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        self.net = self.net or Regression().net


class Lazy(Regression):
    def __init__(self):
        super().__init__()
        self.net[3] = nn.LazyLinear(1)


class Measuring(Regression):
    def __init__(self):
        super().__init__()
        self.error = pytest.importorskip("torchmetrics").MeanSquaredError()

    def loss(self, batch):
        self.error(batch[1] * 2, batch[1])
        self.log("error", self.error)
        return super().loss(batch)


class TwoOptimizers(Regression):
    """Steps both on every second batch."""

    is_bare = False

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            for optimizer in self.optimizers(use_pl_optimizer=not self.is_bare):
                optimizer.step()
                optimizer.zero_grad()
            self.step_before = -1

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.05) for part in (self.net[:2], self.net[2:])]


class BareOptimizers(TwoOptimizers):
    is_bare = True


def compiled():
    return torch.compile(Regression(), backend="eager")


def compiled_inside():
    module = Regression()
    module.net = torch.compile(module.net, backend="eager")
    return module


@slow
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (Half, {"precision": "16-true"}),
        (Configured, {}),
        (Lazy, {}),
        (Measuring, {}),
        (TwoOptimizers, {"steps": 4}),
        (BareOptimizers, {"steps": 4}),
        (compiled, {}),
        (compiled_inside, {}),
    ],
)
def test_with_each_kind_of_module(tmp_path, build, options):
    check_fit(tmp_path, build, **options)


@slow
def test_with_the_other_package(tmp_path):
    package = pytest.importorskip("pytorch_lightning")
    check_fit(tmp_path, type("Other", (Steps, package.LightningModule), {}), package=package)


@slow
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_is_not_averaged(tmp_path, fused):
    class Overflowing(Regression):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (torch.inf if batch_idx in (0, 2) else 1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.05, fused=fused)

    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    callback = EMACallback(decay=DECAY)
    _, module = fit(tmp_path, callback, module=Overflowing(), plugins=[plugin])
    assert callback.ema.n_averaged == 4
    assert_near(module, average(module.history[1::2]))


@slow
def test_the_options_of_ema_are_passed_on(tmp_path):
    module = Regression()
    skipped = module.net[3].parameters()
    callback = EMACallback(decay=warm_up, buffers="average", skip=skipped, drop="history")
    fit(tmp_path, callback, module=module)
    own = {name: value for name, value in module.history[-1].items() if name.startswith("net.3")}
    assert_near(module, average(module.history, decay=warm_up, buffers=True) | own)
    assert callback.ema.module.history is None


@slow
def test_lora_shares_its_base(tmp_path):
    peft = pytest.importorskip("peft")
    module, callback = Regression(), EMACallback(decay=DECAY, share=fastclone.frozen)
    module.net = peft.get_peft_model(module.net, peft.LoraConfig(r=2, target_modules=["0"]))
    fit(tmp_path, callback, module=module)
    assert_near(module, average(module.history))
    assert callback.ema.module.net.model[3].weight is module.net.model[3].weight


@slow
def test_a_shared_layer_is_averaged_from_when_it_is_unfrozen(tmp_path):
    module, callback = Regression(), EMACallback(decay=DECAY, share=fastclone.frozen)
    module.net[0].requires_grad_(False)
    thaw = LambdaCallback(on_train_epoch_end=lambda _, module: module.requires_grad_())
    fit(tmp_path, callback, thaw, module=module)
    late = {name: value for name, value in average(module.history[4:]).items() if "net.0" in name}
    assert_near(module, average(module.history) | late)


@slow
def test_early_stopping_judges_the_average_and_ends_on_it(tmp_path):
    stopping = EarlyStopping("loss", min_delta=100, patience=1)
    fitter, module = fit(tmp_path, stopping, EMACallback(decay=DECAY), epochs=9)
    assert fitter.global_step == 8
    assert_near(module, average(module.history))
    assert fitter.callback_metrics["loss"] == fitter.validate(module, BATCHES)[0]["loss"]


class Failing(Regression):
    error = ZeroDivisionError

    def validation_step(self, batch, batch_idx):
        if error := self.error:
            self.error = None
            raise error


@slow
def test_an_exception_during_validation_leaves_the_raw_weights(tmp_path):
    module, fitter = Failing(), trainer(tmp_path, EMACallback(decay=DECAY))
    with pytest.raises(ZeroDivisionError):
        fitter.fit(module, BATCHES, BATCHES)
    assert_same(module, module.history[-1])
    for run in (fitter.validate, fitter.test, fitter.predict):
        run(module, BATCHES)
        assert_near(module.evaluated.pop(), average(module.history))
        assert_same(module, module.history[-1])

    module.load_state_dict(module.history[0])
    fitter.validate(module, BATCHES)
    assert_same(module.evaluated.pop(), module.history[0])


@slow
def test_a_second_fit_goes_on_from_the_raw_weights(tmp_path):
    modules = []
    for callbacks in ([], [EMACallback(decay=DECAY)]):
        fitter, module = fit(tmp_path, *callbacks, epochs=1)
        fitter.test(module, BATCHES)
        fitter.fit_loop.max_epochs = 2
        fitter.fit(module, BATCHES, BATCHES)
        modules.append(module)
    assert len(module.history) == 8
    assert_same(module.history[-1], modules[0].history[-1])
    assert_near(module, average(module.history))


@slow
@pytest.mark.parametrize("is_new", [False, True])
def test_other_weights_are_left_as_they_are_and_get_a_new_average(tmp_path, is_new):
    callback = EMACallback(decay=DECAY)
    _, module = fit(tmp_path, callback)
    module = Regression() if is_new else module
    module.load_state_dict(weights(Regression()))
    module.history.clear()
    trainer(tmp_path, callback).validate(module, BATCHES)
    assert_same(module.evaluated[-1], Regression())
    fit(tmp_path, callback, module=module, epochs=1)
    assert_near(module, average(fit(tmp_path, epochs=1)[1].history))


@slow
def test_a_search_for_the_learning_rate_leaves_no_trace(tmp_path):
    module, callback = Regression(), EMACallback(decay=DECAY)
    fitter = trainer(tmp_path, callback)
    Tuner(fitter).lr_find(module, BATCHES, num_training=4, update_attr=False)
    module.history.clear()
    fitter.fit(module, BATCHES, BATCHES)
    assert callback.ema.n_averaged == len(module.history) > 0
    assert_near(module, average(module.history))


@slow
@pytest.mark.parametrize("is_saved", [False, True])
def test_metrics_keep_what_they_have_counted(tmp_path, is_saved):
    torchmetrics = pytest.importorskip("torchmetrics")

    class Counting(Regression):
        def __init__(self):
            super().__init__()
            self.targets, self.validations = torchmetrics.CatMetric(), torchmetrics.SumMetric()
            self.targets.persistent(is_saved)
            self.validations.persistent(is_saved)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.targets.update(batch[1][:, 0])

        def on_validation_epoch_end(self):
            self.validations.update(1)

    callback = EMACallback(decay=DECAY)
    fitter, module = fit(tmp_path, callback, module=Counting())
    assert (module.validations.compute(), len(module.targets.compute())) == (2, 64)
    _, resumed = fit(
        tmp_path, callback, module=Counting(), resume=last_checkpoint(fitter), epochs=3
    )
    assert resumed.validations.compute() == 1 + 2 * is_saved
    assert_same(resumed.net, fit(tmp_path, callback, epochs=3)[1].net)


@slow
@pytest.mark.parametrize("drop", [None, "held", "held.data"])
def test_parts_of_the_run_that_the_module_holds_are_not_copied(tmp_path, drop):
    class Holding(Regression):
        def on_fit_start(self):
            self.fitter, self.held = self.trainer, {"data": BATCHES, "callback": callback}

    callback = EMACallback(decay=DECAY, drop=drop)
    fitter, module = fit(tmp_path, callback, module=Holding())
    assert_near(module, average(module.history))
    assert callback.ema.module.fitter is fitter
    expected = {None: module.held, "held": None, "held.data": module.held | {"data": None}}
    assert callback.ema.module.held == expected[drop]


@slow
def test_a_module_may_bring_its_own_callback(tmp_path):
    made = []

    class Bringing(Regression):
        def configure_callbacks(self):
            made.append(weakref.ref(callback := EMACallback(decay=DECAY)))
            return callback

    fitter, module = fit(tmp_path, module=Bringing())
    fitter.test(module, BATCHES)
    assert_near(module.evaluated[-1], average(module.history))
    gc.collect()
    assert [callback() is None for callback in made] == [True, False]


@slow
def test_a_pruned_layer_is_refused_and_its_average_is_kept(tmp_path):
    def prune_it(_, module):
        prune.l1_unstructured(module.net[0], "weight", 0.5)

    module, callback = Regression(), EMACallback(decay=DECAY)
    with pytest.raises(fastclone.CloneError, match=r"net\.0\.weight"):
        fit(tmp_path, callback, LambdaCallback(on_train_epoch_end=prune_it), module=module)
    assert_near(callback.ema.module, average(module.history[:4]))


@slow
def test_it_can_be_pickled_for_a_spawned_process(tmp_path):
    fitter, module = fit(tmp_path, EMACallback(decay=DECAY), epochs=1)
    copy = pickle.loads(pickle.dumps(fitter))
    copy.lightning_module.trainer = copy
    copy.save_checkpoint(tmp_path / "copy.ckpt", weights_only=True)
    saved = torch.load(tmp_path / "copy.ckpt", weights_only=True)
    assert_same(saved["current_model_state"], module.history[-1])


@slow
def test_zero3_is_refused_before_the_first_step(tmp_path):
    mark_as_zero3(module := Regression())
    with pytest.raises(fastclone.CloneError, match=r"ZeRO-3.*FSDP2"):
        fit(tmp_path, EMACallback(decay=DECAY), module=module)
    assert_same(module, Regression())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"decay": 2}, ValueError),
        ({"update_every": 0}, ValueError),
        ({"buffers": "mean"}, ValueError),
        ({"skip": 3}, TypeError),
        ({"use_buffers": True}, TypeError),
    ],
)
def test_a_bad_argument_is_refused_at_once(options, error):
    with pytest.raises(error, match=next(iter(options))):
        EMACallback(**{"decay": DECAY, **options})


def test_two_averages_are_refused(tmp_path):
    with pytest.raises(RuntimeError, match="more than one"):
        trainer(tmp_path, EMACallback(decay=0.5), EMACallback(decay=0.9))
