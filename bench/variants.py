"""The memory of eight variants, as in docs/guides/variants.md: `python -m bench.variants`."""

import copy

import torch
import transformers

import fastclone
from bench import system

VARIANTS = 8


def compare(name, original, change):
    """Prints what the variants hold once each has been changed and run."""
    before = _private_bytes()
    variants = [copy.deepcopy(original) for _ in range(VARIANTS)]
    expected = [change(variant, number) for number, variant in enumerate(variants)]
    copied = _private_bytes() - before
    del variants

    before = _private_bytes()
    with fastclone.Snapshot(original) as start:
        variants = [start.clone() for _ in range(VARIANTS)]
        results = [change(variant, number) for number, variant in enumerate(variants)]
        mapped = _private_bytes() - before
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
        print(
            f"{name}: deepcopy {copied / 1e6:.0f} MB; the snapshot's file "
            f"{start.nbytes / 1e6:.0f} MB, and its clones {mapped / 1e6:.0f} MB"
        )


def _private_bytes():
    """It leaves out a snapshot's file, which the resident size counts once for each clone."""
    system.settle()
    return system.memory("RssAnon")


def branches():
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=512,
        intermediate_size=512,
        num_hidden_layers=12,
        num_attention_heads=8,
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(1000, (1, 2000))

    def go_on(cache, number):
        for _ in range(16):
            logits = model(torch.tensor([[number]]), cache=cache).logits
        return logits

    for cache in transformers.StaticCache(config, 2048), transformers.DynamicCache(config=config):
        model(prompt, cache=cache)
        compare(type(cache).__name__, cache, go_on)


def ablations():
    model = transformers.BertModel(transformers.BertConfig()).eval()
    tokens = torch.randint(1000, (1, 16))

    def without_a_head(variant, layer):
        variant.encoder.layer[layer].attention.output.dense.weight[:, :64] = 0
        return variant(tokens).pooler_output

    model(tokens)
    compare("BERT-base", model, without_a_head)


if __name__ == "__main__":
    with torch.no_grad():
        branches()
        ablations()
