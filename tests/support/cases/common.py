"""The small models and checks that the cases are made of."""

import pytest
import torch
from torch import nn

X = torch.linspace(-1.0, 2.0, 12).reshape(3, 4)
TOKENS = torch.tensor([[1, 5, 2]])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)
        self.b = nn.Linear(4, 4)

    def forward(self, x):
        return self.b(torch.tanh(self.a(x)))


def tiny_lm():
    pytest.importorskip("transformers")
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=16,
            hidden_size=8,
            intermediate_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            max_position_embeddings=8,
            tie_word_embeddings=True,
        )
    ).eval()


def ptr(t):
    return t.untyped_storage().data_ptr()


def nudge(module):
    with torch.no_grad():
        for p in module.parameters():
            p.add_(0.25)


def expect(*pairs):
    failed = [message for ok, message in pairs if not ok]
    assert not failed, "; ".join(failed)


def check_same_output(src, dup):
    assert torch.equal(src(X), dup(X)), "outputs differ"


def check_default(src, dup, call=lambda m: m(X)):
    """Same type and output; afterwards each model follows its own weights only."""

    def out(m):
        with torch.no_grad():
            return call(m).clone()

    assert type(dup).__name__ == type(src).__name__, f"copy is a {type(dup).__name__}"
    start = out(src)
    assert torch.allclose(out(dup), start), "outputs differ right after copying"
    nudge(dup)
    own = out(dup)
    assert torch.allclose(out(src), start), "editing the copy changed the source"
    assert not torch.allclose(own, start), "copy ignores its own weights and runs the source's"
    nudge(src)
    assert torch.allclose(out(dup), own), "copy's output still depends on the source's weights"


def check_lm(src, dup):
    check_default(src, dup, lambda m: m(input_ids=TOKENS).logits)
