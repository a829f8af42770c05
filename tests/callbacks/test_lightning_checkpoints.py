"""What a Lightning checkpoint holds, whenever it is saved, and the runs that resume from it."""

import pytest
import torch

import fastclone
from tests.callbacks.by_hand import DECAY, assert_near, assert_same, average, warm_up

pytest.importorskip("lightning")

from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from fastclone.lightning import EMACallback
from tests.callbacks.fits import BATCHES, Regression, fit, last_checkpoint, read, trainer

pytestmark = pytest.mark.slow


def assert_holds_both(path, history):
    saved = read(path)
    history = history[: saved["global_step"]]
    assert_same(saved["current_model_state"], history[-1])
    assert_near(saved["state_dict"], average(history))
    assert_near(Regression.load_from_checkpoint(path), average(history))
    assert saved["averaging_state"] == {"n_averaged": len(history)}
    assert b"fastclone" not in path.read_bytes().replace(bytes(path.parent), b"")


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize(
    "when",
    [{"monitor": "loss", "save_on_train_epoch_end": False}, {"every_n_train_steps": 3}, {}],
    ids=["after_validation", "after_a_step", "after_an_epoch"],
)
def test_model_checkpoint_saves_both(tmp_path, when, weights_only):
    saver = ModelCheckpoint(tmp_path, save_top_k=-1, save_weights_only=weights_only, **when)
    _, module = fit(tmp_path, saver, EMACallback(decay=DECAY), val_check_interval=2)
    paths = list(tmp_path.glob("*.ckpt"))
    assert len(paths) >= 2 and "on_save_checkpoint" not in vars(module)
    for path in paths:
        assert_holds_both(path, module.history)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize(
    "hook", ["on_train_batch_end", "on_validation_batch_end", "on_validation_end", "on_train_end"]
)
def test_another_callback_may_save_at_any_time(tmp_path, hook, is_first):
    path = tmp_path / "own.ckpt"
    saver = LambdaCallback(**{hook: lambda trainer, *_: trainer.save_checkpoint(path)})
    both = [saver, EMACallback(decay=DECAY)]
    _, module = fit(tmp_path, *(both if is_first else both[::-1]))
    assert_holds_both(path, fit(tmp_path)[1].history)
    assert_near(module.evaluated[-1], average(module.history))
    assert_near(module, average(module.history))


def test_a_checkpoint_after_an_exception_has_both(tmp_path):
    saver = ModelCheckpoint(tmp_path, "failed", save_on_exception=True)
    failure = LambdaCallback(on_validation_batch_end=lambda *_: 1 / 0)
    module = Regression()
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, EMACallback(decay=DECAY), saver, failure, module=module)
    assert_holds_both(tmp_path / "failed.ckpt", module.history)


@pytest.mark.parametrize("is_after_fit", [False, True])
@pytest.mark.parametrize(
    ("ours", "options"),
    [
        ({"update_every": 3}, {"accumulate_grad_batches": 2}),
        ({"buffers": "average"}, {"precision": "bf16-true"}),
        ({"dtype": torch.bfloat16}, {"num_sanity_val_steps": 1}),
    ],
)
def test_a_resumed_run_repeats_an_unbroken_one(tmp_path, ours, options, is_after_fit):
    def run(folder, **more):
        callback = EMACallback(decay=warm_up, **ours)
        return callback, *fit(tmp_path / folder, callback, **options, **more)

    expected, _, unbroken = run("unbroken", epochs=3)
    _, first, _ = run("first", epochs=1)
    path = last_checkpoint(first)
    if is_after_fit:
        first.save_checkpoint(path)
    callback, _, resumed = run("elsewhere", epochs=3, resume=path)
    assert_same(callback.ema, expected.ema)
    assert_same(resumed.history[-1], unbroken.history[-1])
    assert_same(resumed, unbroken)


def test_resuming_a_finished_run_ends_on_the_average(tmp_path):
    fitter, module = fit(tmp_path, EMACallback(decay=DECAY))
    _, resumed = fit(tmp_path, EMACallback(decay=DECAY), resume=last_checkpoint(fitter))
    assert not resumed.history
    assert_same(resumed, module)


def test_a_checkpoint_without_an_average_starts_one(tmp_path):
    callback = EMACallback(decay=DECAY)
    _, module = fit(tmp_path / "earlier", callback)
    plain, _ = fit(tmp_path / "plain", epochs=1)
    fit(tmp_path, callback, module=module, resume=last_checkpoint(plain))
    assert callback.ema.n_averaged == 4
    assert_near(module, average(fit(tmp_path)[1].history[4:]))


def test_testing_a_checkpoint_uses_its_average(tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="loss", mode="max")
    fitter, module = fit(tmp_path, EMACallback(decay=DECAY), saver)
    assert read(saver.best_model_path)["global_step"] == 4
    for tester in (fitter, trainer(tmp_path, EMACallback(decay=DECAY))):
        tester.test(module, BATCHES, ckpt_path=saver.best_model_path)
        assert_near(module.evaluated.pop(), average(module.history[:4]))


@pytest.mark.parametrize("option", ["skip", "drop", "share"])
def test_what_has_no_average_is_saved_as_the_model_has_it(tmp_path, option):
    def build():
        module = Regression()
        module.extra = torch.nn.Linear(2, 2)
        module.on_train_epoch_start = lambda: module.extra.bias.data.add_(1)
        return module

    def run(**more):
        return fit(tmp_path, EMACallback(decay=DECAY, **{option: "extra"}), module=build(), **more)

    fitter, module = run(epochs=1)
    assert_same(read(last_checkpoint(fitter))["state_dict"], module)
    assert_same(module.extra, {"weight": build().extra.weight, "bias": build().extra.bias + 1})
    assert_same(run(resume=last_checkpoint(fitter))[1], run()[1])


class SavesTrained(Regression):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)
        self.strict_loading = False

    def state_dict(self, *args, **kwargs):
        frozen = {name for name, p in self.named_parameters() if not p.requires_grad}
        return {k: v for k, v in super().state_dict(*args, **kwargs).items() if k not in frozen}


def test_a_module_that_saves_only_what_it_trains(tmp_path):
    def run(**more):
        callback = EMACallback(decay=DECAY, share=fastclone.frozen)
        return fit(tmp_path, callback, module=SavesTrained(), **more)

    fitter, module = run(epochs=1)
    assert_near(read(last_checkpoint(fitter))["state_dict"], average(module.history))
    assert_same(run(resume=last_checkpoint(fitter))[1], run()[1])


def test_the_modules_own_hook_sees_the_average_in_a_checkpoint_of_weights(tmp_path):
    class Exporting(Regression):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {"bias": checkpoint["state_dict"]["net.3.bias"]}

    saver = ModelCheckpoint(tmp_path, save_weights_only=True)
    _, module = fit(tmp_path, EMACallback(decay=DECAY), saver, module=Exporting())
    assert_same(read(saver.best_model_path)["state_dict"], {"bias": module.net[3].bias})


@pytest.mark.skipif(not hasattr(callbacks, "EMAWeightAveraging"), reason="needs Lightning 2.6")
@pytest.mark.parametrize("order", [1, -1], ids=["to_lightning", "from_lightning"])
@pytest.mark.parametrize(("every", "accumulated"), [(1, 1), (1, 2), (3, 1), (3, 2)])
def test_checkpoints_pass_both_ways(tmp_path, order, every, accumulated):
    first, second = [
        EMACallback(decay=DECAY, update_every=every, buffers="average"),
        callbacks.EMAWeightAveraging(decay=DECAY, update_every_n_steps=every),
    ][::order]
    options = {"accumulate_grad_batches": accumulated}
    fitter, _ = fit(tmp_path, first, **options)
    _, module = fit(tmp_path, second, epochs=4, resume=last_checkpoint(fitter), **options)
    history = fit(tmp_path, epochs=4, **options)[1].history
    assert_same(module.history[-1], history[-1])
    # Lightning averages this counter, and fastclone copies it.
    counter = {"net.1.num_batches_tracked": module.net[1].num_batches_tracked}
    assert_near(module, average(history, every, buffers=True) | counter)
