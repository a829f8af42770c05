"""The models: real architectures with random weights, built in seconds and never downloaded."""

import copy
import logging
import random
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from bench import lookalikes
from bench.checks import tensors
from bench.harness import Config, Unavailable, note

MLP = "3-layer MLP"
MANY = "5,001 modules"
BLOCKS = "1,001 modules"
RESNET = "ResNet-50"
BERT = "BERT-base"
LLAMA = "Llama 1.2B, bf16"
LLAMA_7B = "Llama 7B, bf16"
LORA = "BERT-base with LoRA"
LORA_LLAMA = "16-layer Llama with LoRA"
LAYER = "small encoder layer"
RNNS = "100 GRUs"

# transformers imports torchao where that is installed, and its warnings would bury the results.
for _logger in ("torchao", "torch.utils._pytree"):
    logging.getLogger(_logger).setLevel(logging.ERROR)

_latest: dict[tuple[str, str, bool], nn.Module] = {}
_RUN = 1 << 20  # Elements written from the pool of random values at a time.

# Each shape is spelled as the transformers config takes it; `lookalikes` takes the same.
_TINY_TEXT = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_TINY_RESNET = {"hidden_sizes": [16, 32], "depths": [1, 1]}
_RESNET = {"hidden_sizes": [256, 512, 1024, 2048], "depths": [3, 4, 6, 3]}
_BERT = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}
_LLAMA = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
_LLAMA_7B = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def build(name: str, config: Config) -> nn.Module:
    """The named model, which must not be changed: the next row may get the same one."""
    if (key := (name, config.device, config.quick)) not in _latest:
        if not config.brief:
            _latest.clear()
        _latest[key] = build_anew(name, config)
    return _latest[key]


def build_anew(name: str, config: Config) -> nn.Module:
    """The named model on the configured device; under --quick, a miniature of it."""
    quick = config.quick
    narrow = _TINY_TEXT if quick else _TINY_TEXT | {"num_hidden_layers": 16}
    skeletons: dict[str, Callable[[], nn.Module]] = {
        MLP: _mlp,
        MANY: partial(blocks, 10 if quick else 1250),
        BLOCKS: partial(blocks, 10 if quick else 250),
        LAYER: partial(nn.TransformerEncoderLayer, 64, 4, 128),
        RNNS: lambda: nn.ModuleList(nn.GRU(16, 16) for _ in range(3 if quick else 100)),
        RESNET: partial(_library, "ResNetModel", _TINY_RESNET if quick else _RESNET),
        BERT: partial(_library, "BertModel", _TINY_TEXT if quick else _BERT),
        LORA: partial(_lora, "BertModel", _TINY_TEXT if quick else _BERT, "query", "value"),
        LORA_LLAMA: partial(_lora, "LlamaForCausalLM", narrow, "q_proj", "v_proj"),
        LLAMA: partial(_llama, _TINY_TEXT if quick else _LLAMA),
        LLAMA_7B: partial(_llama, _TINY_TEXT if quick else _LLAMA_7B),
    }
    return materialize(skeletons[name], config.device)


def blocks(count: int) -> nn.Module:
    """Four modules and four tiny tensors a block: all graph and no bytes."""
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()) for _ in range(count))
    )


def slabs(count: int, width: int) -> nn.Module:
    """All bytes and no graph."""
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))


def deep_llama_on_meta(layers: int) -> nn.Module:
    with torch.device("meta"):
        return _llama(_LLAMA_7B | {"num_hidden_layers": layers})


def agent(steps: int) -> Any:
    """A small network with a replay buffer: many tuples of small NumPy arrays."""
    if not find_spec("numpy"):
        raise Unavailable("numpy is not installed")
    states = [torch.randn(4).numpy().copy() for _ in range(2 * steps)]
    model: Any = _mlp()
    model.memory = [(states[2 * n], n % 2, 1.0, states[2 * n + 1], False) for n in range(steps)]
    return model


def trained(model: nn.Module) -> tuple[nn.Module, torch.optim.Optimizer]:
    """A copy that has gradients, and an Adam that has stepped it."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return model, optimizer


def optimizer_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    state = {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}
    return {f"{name}.{key}": value for name, own in state.items() for key, value in own.items()}


def nbytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in tensors(model).values())


def materialize(skeleton: Callable[[], nn.Module], device: str) -> nn.Module:
    """Build on the meta device, then write every page: an untouched one is free to read.

    Real initialisers take minutes on the large models, and `to_empty` unties weights.
    """
    with torch.device("meta"):
        model = skeleton()
    pool = torch.randn(2 * _RUN, generator=torch.Generator().manual_seed(0)).mul_(0.02).to(device)
    offsets = random.Random(0)
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, meta in table.items():
                if meta is not None:
                    if meta not in made:
                        made[meta] = _filled_like(meta, pool, offsets)
                    table[name] = made[meta]  # type: ignore[assignment]
    return model.eval()


def _filled_like(meta: Tensor, pool: Tensor, offsets: random.Random) -> Tensor:
    tensor = torch.empty(meta.shape, dtype=meta.dtype, device=pool.device)
    for run in torch.split(tensor.view(-1), _RUN):
        # Each run differs, so a check notices bytes that land in the wrong place. Integer
        # tensors round to zero, which is a valid index.
        run.copy_(pool.narrow(0, offsets.randrange(_RUN), len(run)))
    return nn.Parameter(tensor, meta.requires_grad) if isinstance(meta, nn.Parameter) else tensor


def _mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 8)
    )


def _library(architecture: str, shape: dict[str, Any]) -> nn.Module:
    if not find_spec("transformers"):
        note("transformers is not installed, so its models are torch.nn ones of the same shape.")
        return lookalikes.BY_ARCHITECTURE[architecture](**shape)
    import transformers

    cls = getattr(transformers, architecture)
    model: nn.Module = cls(cls.config_class(**shape))
    return model


def _llama(shape: dict[str, Any]) -> nn.Module:
    return _library("LlamaForCausalLM", shape).bfloat16()


def _lora(architecture: str, shape: dict[str, Any], *adapted: str) -> nn.Module:
    if not find_spec("peft"):
        raise Unavailable("peft is not installed")
    import peft

    base: Any = _library(architecture, shape)
    return peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=list(adapted)))
