"""State dicts from files and wrappers, and models that are not plain modules."""

import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fastclone
from fastclone import copy_into, ema_update
from tests.support.updates import Holder, assert_same, blend, normed, refused, tied, values

from ..support import cases, jit
from ..support.distributed import fake_group, scoped_group

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def checkpointed(module):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return checkpoint_wrapper(module)


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = {
    "none": lambda module: module,
    "compiled": compiled,
    "parallel": nn.DataParallel,
    "both": lambda module: compiled(nn.DataParallel(module)),
    "checkpointed": checkpointed,
    "compiled_inside": lambda module: nn.Sequential(compiled(module[0]), *module[1:]),
    "parallel_inside": lambda module: nn.Sequential(nn.DataParallel(module[0]), *module[1:]),
}


@pytest.mark.slow
@pytest.mark.parametrize("ours", WRAPPERS)
def test_wrappers_are_looked_through(ours, given):
    for wrap in WRAPPERS.values():
        target, source = normed(), normed()
        wrapped = WRAPPERS[ours](target)
        assert copy_into(wrapped, given(wrap(source))) is wrapped
        assert_same(target, source)


def test_ddp_is_looked_through(given):
    with scoped_group():
        fake_group()
        a, b, c = normed(), normed(), normed()
        wrapped = nn.parallel.DistributedDataParallel(b)
        copy_into(c, given(copy_into(wrapped, given(a))))
    assert_same(c, a)


def test_a_child_that_is_merely_called_module(given):
    source = Holder(module=nn.Linear(2, 2))
    assert_same(copy_into(Holder(module=nn.Linear(2, 2)), given(source)), source)
    assert_same(copy_into(Holder(module=nn.Linear(2, 2)), given(nn.DataParallel(source))), source)


def test_two_keys_for_one_tensor_are_not_merged():
    target = Holder(w=torch.zeros(1))
    with refused(target, "_orig_mod.w: not in the target"):
        copy_into(target, {"w": torch.ones(1), "_orig_mod.w": torch.ones(1) * 2})


def test_a_state_dict_is_not_changed():
    state = nn.DataParallel(normed()).state_dict()
    keys = list(state)
    copy_into(normed(), state)
    assert list(state) == keys


@pytest.mark.parametrize("mmap", [False, True])
def test_from_torch_load(mmap, tmp_path):
    source = tied()
    torch.save(source.state_dict(), tmp_path / "saved.pt")
    assert_same(copy_into(tied(), torch.load(tmp_path / "saved.pt", mmap=mmap)), source)


def test_from_safetensors(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    source, path = tied(), str(tmp_path / "saved.safetensors")
    safetensors.save_model(source, path)
    assert_same(copy_into(tied(), safetensors.load_file(path)), source)


def test_keys_that_a_state_dict_hook_renamed():
    def rename(module, state, prefix, metadata):
        state[f"{prefix}gamma"] = state.pop(f"{prefix}weight")

    target, source = nn.Linear(2, 2), nn.Linear(2, 2)
    for side in (target, source):
        side.register_state_dict_post_hook(rename)
    assert_same(copy_into(target, source.state_dict()), source)


def reloaded(module):
    file = io.BytesIO()
    jit.save(jit.script(module), file)
    return jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "convert",
    [
        jit.script,
        lambda module: jit.trace(module, torch.randn(3, 4)),
        reloaded,
        torch.fx.symbolic_trace,
    ],
    ids=["script", "trace", "loaded", "fx"],
)
def test_torchscript_and_fx(convert, given):
    x, source = torch.randn(3, 4), normed().eval()
    middle = copy_into(convert(normed().eval()), given(source))
    assert_same(middle(x), source(x))
    assert_same(copy_into(normed(), given(middle)), source)
    expected = blend(middle.state_dict()["0.bias"], (other := normed())[0].bias, 0.5)
    ema_update(middle, given(convert(other.eval())), decay=0.5)
    torch.testing.assert_close(middle.state_dict()["0.bias"], expected)


@pytest.mark.parametrize(
    "dress",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.random_unstructured(layer, "weight", 0.5),
    ],
)
def test_derived_weights(dress, given):
    target, source, x = dress(nn.Linear(4, 4)), dress(nn.Linear(4, 4)), torch.randn(2, 4)
    assert_same(copy_into(target, given(source)).eval()(x), source.eval()(x))


@pytest.mark.slow
def test_transformers(given):
    target, source = cases.tiny_lm(), cases.tiny_lm()
    old, new = values(target), values(source)
    ema_update(target, given(source), decay=0.75)
    torch.testing.assert_close(values(target), {n: blend(old[n], new[n], 0.75) for n in old})
    assert_same(copy_into(target, given(source))(cases.TOKENS).logits, source(cases.TOKENS).logits)


@pytest.mark.slow
def test_peft_kinds_over_a_shared_base():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"])
    source = peft.get_peft_model(cases.tiny_lm(), config)
    target = fastclone.clone(source, share=fastclone.frozen)
    for form in (source, source.state_dict()):
        for parameter in source.parameters():
            if parameter.requires_grad:
                nn.init.normal_(parameter)
        assert_same(copy_into(target, form), source)


@pytest.mark.slow
def test_torchao_weights_are_copied_but_not_averaged():
    quantization = pytest.importorskip("torchao.quantization")
    x, sides = torch.randn(2, 32), [nn.Sequential(nn.Linear(32, 32, bias=False)) for _ in range(3)]
    for side in sides:
        quantization.quantize_(side, quantization.Int8WeightOnlyConfig())
    assert_same(copy_into(sides[0], sides[2])(x), sides[2](x))
    assert_same(ema_update(sides[0], sides[2], decay=0.5)(x), sides[2](x))
    with pytest.raises(fastclone.CloneError, match=r"0\.weight: .*skip="):
        ema_update(sides[1], sides[2], decay=0.5)
