"""Models from the libraries that people copy them in."""

import pytest
import torch
from torch import nn

import fastclone
from tests.support.cases import TOKENS, Net, X, tiny_lm
from tests.support.clones import checked_clone, independent_clone, storage


def logits(model):
    return model(input_ids=TOKENS).logits


def test_a_language_model_with_checkpointing_and_hooks(tmp_path):
    source = tiny_lm()
    source.gradient_checkpointing_enable()
    source.enable_input_require_grads()
    source(input_ids=TOKENS, output_hidden_states=True)
    made = independent_clone(source, logits)
    assert len(made(input_ids=TOKENS, output_hidden_states=True).hidden_states) == 2
    logits(made.train()).sum().backward()
    assert made.lm_head.weight.grad is not None and source.lm_head.weight.grad is None
    made.save_pretrained(tmp_path)
    assert torch.allclose(logits(type(made).from_pretrained(tmp_path)), logits(made.eval()))


def test_a_kv_cache_forks():
    model = tiny_lm()
    output = model(input_ids=TOKENS, use_cache=True)
    made = checked_clone(output)
    assert type(made) is type(output) and made.logits is made["logits"]
    forked = model(input_ids=TOKENS[:, :1], past_key_values=made.past_key_values).logits
    assert output.past_key_values.get_seq_length() == 3
    expected = model(input_ids=TOKENS[:, :1], past_key_values=output.past_key_values).logits
    assert torch.equal(forked, expected)


def test_a_lora_reference_has_only_its_kinds_to_itself():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    source = peft.get_peft_model(tiny_lm(), config)
    made = checked_clone(source, share=fastclone.frozen, requires_grad=False)
    for (name, old), new in zip(source.named_parameters(), made.parameters(), strict=True):
        assert (storage(old) != storage(new)) == ("lora_" in name) and not new.requires_grad
    expected = logits(source)
    with made.disable_adapter():
        assert not torch.equal(logits(made), expected) and torch.equal(logits(source), expected)
    checked_clone(source).merge_and_unload()
    assert torch.equal(logits(source), expected)


def test_an_offloaded_model():
    accelerate = pytest.importorskip("accelerate")
    source = accelerate.cpu_offload(Net(), torch.device("cpu"))
    assert torch.equal(checked_clone(source)(X), source(X))


def test_a_model_prepared_for_mixed_precision():
    accelerate = pytest.importorskip("accelerate")
    accelerator, net = accelerate.Accelerator(mixed_precision="bf16", cpu=True), Net()
    try:
        run = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1))
        independent_clone(run[0])
        made, optimizer = checked_clone(run)
        made(X).sum().backward()
        optimizer.step()
        assert not torch.equal(made.b.bias, net.b.bias) and net.b.bias.grad is None
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.slow
def test_a_lightning_module_during_and_after_fit(tmp_path):
    lightning = pytest.importorskip("lightning")
    copies = []

    class Task(lightning.LightningModule):
        def __init__(self, rate=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.net = Net()
            self.run = lambda x: self.net(x)

        def training_step(self, batch):
            self.last = self.run(batch)
            copies.append(checked_clone(self, requires_grad=False))
            return self.last.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.rate)

    source = Task()
    trainer = lightning.Trainer(
        max_steps=2, logger=False, accelerator="cpu", default_root_dir=tmp_path, barebones=True
    )
    trainer.fit(source, torch.utils.data.DataLoader(X))
    made = independent_clone(source, lambda model: model.run(X))
    assert len(copies) == 2 and made._trainer is None and source.trainer is trainer
    assert made.hparams.rate == 0.1 and made.hparams is not source.hparams


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"]
)
def test_torchao(config):
    quantization = pytest.importorskip("torchao.quantization")
    source = Net()
    quantization.quantize_(source, getattr(quantization, config)())
    made = checked_clone(source)
    assert type(made.a.weight) is type(source.a.weight) and isinstance(made.a.weight, nn.Parameter)
    assert torch.equal(made(X), source(X))
    assert checked_clone(source, share=fastclone.frozen).a.weight is source.a.weight
    assert torch.equal(fastclone.shared_clone(source, grads=False)(X), source(X))
    assert checked_clone(source, device="meta").a.weight.is_meta
    cast = checked_clone(source, dtype=torch.bfloat16)
    assert torch.equal(cast(X.bfloat16()), source.bfloat16()(X.bfloat16()))
