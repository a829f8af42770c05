"""Libraries that imported `deepcopy` long before the patch gain from it, with the same result."""

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import fastclone
from fastclone import _native
from tests.support.cases import TOKENS, Net, X, tiny_lm
from tests.support.parity import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


def same_when_patched(source, call):
    torch.manual_seed(0)
    expected = call()
    torch.manual_seed(0)
    core = _native.load()
    before = core and core.native_calls()
    with fastclone.patch():
        actual = call()
    assert core is None or core.native_calls() > before
    assert_same(source, expected, actual)


def test_transformer_encoder(native_calls):
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    with native_calls(3):
        same_when_patched(layer, lambda: nn.TransformerEncoder(layer, 3))


def test_averaged_model(native_calls):
    net = Net()

    def average():
        averaged = swa_utils.AveragedModel(net)
        averaged.update_parameters(net)
        return averaged

    with native_calls(1):
        same_when_patched(net, average)


def test_loading_an_optimizers_state():
    net = Net()
    optimizer = torch.optim.Adam([{"params": net.parameters()}], lr=torch.tensor(0.1))
    net(X).sum().backward()
    optimizer.step()
    state = optimizer.state_dict()

    def load():
        fresh = torch.optim.Adam(net.parameters())
        fresh.load_state_dict(state)
        return fresh.state_dict()

    same_when_patched(state, load)


def test_quantization():
    net = Net()
    same_when_patched(net, lambda: torch.ao.quantization.quantize_dynamic(net)(X))


def test_a_hook_that_copies_its_own_attributes_is_batched(native_calls):
    traced = torch.fx.symbolic_trace(Net())
    with fastclone.patch(), native_calls(1):
        result = fastclone.deepcopy(traced)
    assert torch.equal(result(X), traced(X))


@pytest.mark.slow
def test_lightnings_weight_averaging(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit():
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=1,
            max_epochs=2,
            barebones=True,
            default_root_dir=tmp_path,
            callbacks=[lightning.callbacks.WeightAveraging()],
            # Left to itself, Lightning looks for a cluster.
            plugins=[LightningEnvironment()],
        )
        trainer.fit(task := Task(), torch.utils.data.DataLoader(X))
        return task.state_dict()

    same_when_patched(None, fit)


@pytest.mark.slow
def test_transformers_copies_its_generation_settings():
    model = tiny_lm()
    model.generation_config.suppress_tokens = torch.tensor([3])
    same_when_patched(model, lambda: model.generate(TOKENS, max_new_tokens=2, do_sample=False))


@pytest.mark.slow
def test_peft_copies_the_modules_that_it_saves():
    peft = pytest.importorskip("peft")

    def adapt():
        config = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["norm"])
        return peft.get_peft_model(tiny_lm(), config).state_dict()

    same_when_patched(None, adapt)
