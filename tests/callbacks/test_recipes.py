"""Programs that keep an `EMA` with code of their own, and their move to the callbacks."""

import pytest

import fastclone
from tests.callbacks.by_hand import DECAY, assert_near, assert_same, average, warm_up, weights

pytest.importorskip("accelerate")
pytest.importorskip("lightning")
pytest.importorskip("transformers")

from fastclone.lightning import EMACallback
from tests.callbacks import recipes, trainings
from tests.callbacks.fits import BATCHES, Regression, fit, last_checkpoint, read, trainer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("accumulated", "updates"), [(1, 12), (2, 6)])
def test_lightning_resumes_with_the_recipe_or_the_callback(tmp_path, accumulated, updates):
    def run(callback, **options):
        return fit(tmp_path, callback, accumulate_grad_batches=accumulated, **options)

    _, unbroken = run(expected := recipes.EMACallback(warm_up), epochs=3)
    first, _ = run(recipes.EMACallback(warm_up), epochs=1)
    for callback in (recipes.EMACallback(warm_up), EMACallback(decay=warm_up)):
        _, resumed = run(callback, epochs=3, resume=last_checkpoint(first))
        assert callback.ema.n_averaged == updates
        assert_same(callback.ema, expected.ema)
        assert_same(resumed.history[-1], unbroken)


def test_the_lightning_recipe_validates_with_the_average_and_saves_both(tmp_path):
    fitter, module = fit(tmp_path, callback := recipes.EMACallback(DECAY))
    assert_near(module.evaluated[-1], average(module.history))
    saved = read(path := last_checkpoint(fitter))
    assert_same(saved["state_dict"], module.history[-1])
    assert_same(saved["callbacks"]["EMACallback"], callback.ema)

    for later in (recipes.EMACallback(0.5), EMACallback(decay=0.5)):
        (metrics,) = trainer(tmp_path, later).validate(Regression(), BATCHES, ckpt_path=path)
        assert metrics["loss"] == fitter.callback_metrics["loss"]


def test_an_ema_as_an_attribute_of_a_lightning_module(tmp_path):
    class Holding(Regression):
        def __init__(self):
            super().__init__()
            self.ema = fastclone.EMA(self.net, decay=warm_up)

        def on_train_batch_end(self, *_):
            self.ema.update(self.net)

    first, _ = fit(tmp_path, module=Holding(), epochs=1)
    _, module = fit(tmp_path, module=Holding(), resume=last_checkpoint(first))
    assert_same(module.ema.module, fit(tmp_path, EMACallback(decay=warm_up))[1].net)


class Pasted(recipes.EMATrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, decay=DECAY, **kwargs)


def test_transformers_resumes_with_the_recipe_or_the_callback(tmp_path):
    unbroken = trainings.train(tmp_path, cls=Pasted, ema=False)
    assert_near(unbroken.evaluated[-1], average(unbroken.history))
    expected, checkpoint = weights(unbroken.ema), tmp_path / "checkpoint-2"
    assert_same(trainings.train(tmp_path, cls=Pasted, ema=False, resume=checkpoint).ema, expected)
    assert_same(trainings.train(tmp_path / "new", resume=checkpoint).callback.ema, expected)
