"""Real fits with the manual's Lightning callback."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.updates import assert_same, values
from tests.test_docs import ROOT, examples

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore", "error:fastclone")]


@pytest.fixture(scope="module")
def page():
    """What the guide has defined by the end of its Lightning section."""
    pytest.importorskip("lightning")
    namespace = {"__name__": "example"}
    for example in examples(ROOT / "docs/guides/ema.md"):
        exec(example, namespace)
        if "fit" in namespace:
            break
    with namespace["temporary"]:
        yield namespace


@pytest.mark.parametrize(
    ("options", "updates"),
    [({}, 12), ({"accumulate_grad_batches": 2}, 6)],
)
def test_a_resumed_run_ends_where_an_unbroken_one_does(page, options, updates):
    unbroken, expected = page["fit"](3, **options)
    first, _ = page["fit"](1, **options)
    resumed, ema = page["fit"](3, first.checkpoint_callback.best_model_path, **options)
    assert ema.n_averaged == updates
    assert_same(ema, expected)
    assert_same(resumed.lightning_module, unbroken.lightning_module)


def test_it_validates_with_the_average_and_saves_both(page):
    trainer, ema = page["fit"](2)
    losses = [
        nn.functional.mse_loss(module.eval().net(page["x"]), page["y"]).detach()
        for module in (ema.module, trainer.lightning_module)
    ]
    assert_close(trainer.callback_metrics["loss"], losses[0])
    assert not torch.allclose(*losses)
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
    assert_same(dict(saved["state_dict"]), values(trainer.lightning_module))
    assert_same(dict(saved["callbacks"]["EMACallback"]), values(ema))

    later = page["L"].Trainer(callbacks=[page["EMACallback"](0.5)], logger=False)
    path = trainer.checkpoint_callback.best_model_path
    (metrics,) = later.validate(page["Regression"](), trainer.val_dataloaders, ckpt_path=path)
    assert metrics["loss"] == trainer.callback_metrics["loss"]


def test_an_ema_as_an_attribute_of_the_module(page, tmp_path):
    class Holding(page["Regression"]):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__()
            self.ema = page["fastclone"].EMA(self.net, decay=page["warm_up"])

        def on_train_batch_end(self, *_):
            self.ema.update(self.net)

    batches = torch.utils.data.DataLoader([*zip(page["x"], page["y"], strict=True)], batch_size=8)
    resume = None
    for epochs in (1, 2):
        module = Holding()
        trainer = page["L"].Trainer(max_epochs=epochs, default_root_dir=tmp_path, logger=False)
        trainer.fit(module, batches, ckpt_path=resume)
        resume = trainer.checkpoint_callback.best_model_path
    assert_same(module.ema.module, page["fit"](2)[1].module.net)
