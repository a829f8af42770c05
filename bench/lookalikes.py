"""Plain torch.nn models with the tensors of the transformers ones, for where that is missing.

Only BERT is ever run, so the others hold layers without wiring them.
"""

from collections.abc import Callable

from torch import nn


def resnet(hidden_sizes: list[int], depths: list[int]) -> nn.Module:
    def conv(inputs: int, outputs: int, kernel: int) -> nn.Module:
        layer = nn.Conv2d(inputs, outputs, kernel, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())

    inputs = 64
    model = nn.ModuleList([conv(3, inputs, 7)])
    for width, depth in zip(hidden_sizes, depths, strict=True):
        model.append(conv(inputs, width, 1))  # The stage's shortcut.
        for _ in range(depth):
            neck = width // 4
            block = conv(inputs, neck, 1), conv(neck, neck, 3), conv(neck, width, 1)
            model.append(nn.Sequential(*block))
            inputs = width
    return model


def bert(
    vocab_size: int,
    hidden_size: int,
    intermediate_size: int,
    num_hidden_layers: int,
    num_attention_heads: int,
) -> nn.Module:
    def dense(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, outputs), nn.Dropout())

    def layer() -> nn.Module:
        # Not TransformerEncoderLayer: it packs three projections into one tensor.
        attention = nn.Sequential(*(dense(hidden_size, hidden_size) for _ in "qkvo"))
        up, down = dense(hidden_size, intermediate_size), dense(intermediate_size, hidden_size)
        norm = nn.LayerNorm
        return nn.Sequential(attention, norm(hidden_size), up, nn.GELU(), down, norm(hidden_size))

    return nn.Sequential(
        nn.Embedding(vocab_size, hidden_size),
        nn.LayerNorm(hidden_size),
        *(layer() for _ in range(num_hidden_layers)),
        dense(hidden_size, hidden_size),
    )


def llama(
    vocab_size: int,
    hidden_size: int,
    intermediate_size: int,
    num_hidden_layers: int,
    num_attention_heads: int,
    num_key_value_heads: int | None = None,
    tie_word_embeddings: bool = False,
) -> nn.Module:
    keys = hidden_size // num_attention_heads * (num_key_value_heads or num_attention_heads)

    def layer() -> nn.Module:
        widths = hidden_size, keys, keys, hidden_size, *[intermediate_size] * 3
        projections = [nn.Linear(hidden_size, width, bias=False) for width in widths]
        return nn.ModuleList([*projections, nn.RMSNorm(hidden_size), nn.RMSNorm(hidden_size)])

    embedding = nn.Embedding(vocab_size, hidden_size)
    head = nn.Linear(hidden_size, vocab_size, bias=False)
    if tie_word_embeddings:
        head.weight = embedding.weight
    layers = [layer() for _ in range(num_hidden_layers)]
    return nn.ModuleList([embedding, *layers, nn.RMSNorm(hidden_size), head])


BY_ARCHITECTURE: dict[str, Callable[..., nn.Module]] = {
    "ResNetModel": resnet,
    "BertModel": bert,
    "LlamaForCausalLM": llama,
}
