"""`EMA`, held to `AveragedModel`."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from torch.testing import assert_close

from fastclone import EMA, CloneError, Snapshot, audit, clone, copy_into, frozen
from tests.inplace.models import each_kind, mean, normed, state
from tests.support import cases
from tests.support.updates import (
    Holder,
    assert_same,
    param,
    peak_bytes,
    refused,
    tensors,
    tied,
    train,
    values,
)
from tests.write.test_outside_state import QUANTIZED

pytestmark = pytest.mark.filterwarnings("ignore", "error:fastclone")


def warm_up(count):
    return count / (count + 3)


def move(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    return model


def averaged(model, **options):
    """An average that differs from the model, and that half precision cannot hold."""
    ema = EMA(model, decay=0.7, **options)
    for _ in range(2):
        ema.update(move(model))
    return ema


def usual(model, **options):
    def step(old, new, count):
        return old.lerp(new, 1 - warm_up(int(count))) if old.is_floating_point() else new

    return swa_utils.AveragedModel(model, avg_fn=step, **options)


@pytest.mark.parametrize("buffers", ["copy", "average"])
def test_it_agrees_with_averaged_model_and_checkpoints_pass_both_ways(buffers):
    def make(model):
        return EMA(model, decay=warm_up, buffers=buffers), usual(
            model, use_buffers=buffers != "copy"
        )

    model = normed()
    ours, theirs = make(model)
    for _ in range(2):
        for _ in range(3):
            train(model, torch.optim.SGD(model.parameters(), 0.1))
            ours.update(model), theirs.update_parameters(model)
            assert_close(ours.state_dict(), theirs.state_dict())
        saved = theirs.state_dict(), ours.state_dict()
        ours, theirs = make(normed())
        ours.load_state_dict(saved[0]), theirs.load_state_dict(saved[1])
    x = torch.randn(3, 4)
    assert_close(ours.eval()(x), theirs.eval()(x))


@each_kind
def test_each_kind_of_model(make):
    model, others = make(), [make(), make()]
    ema = EMA(model, decay=0.75, buffers="average")
    assert audit(model, ema.module).ok and not any(p.requires_grad for p in ema.parameters())
    for other in others:
        ema.update(other)
    half = (torch.float16, torch.bfloat16)
    wide = [
        {k: v.float() if getattr(v, "dtype", None) in half else v for k, v in state(m).items()}
        for m in reversed(others)
    ]
    before, average = state(model), state(ema.module)
    assert_close(average, mean(wide, [1, 3]))
    with ema.applied(model):
        assert_same(state(model), state(copy_into(make(), ema.module)))
    assert_same([state(model), state(ema.module)], [before, average])


def test_applied_undoes_what_the_block_did_also_after_an_exception():
    model = normed().bfloat16()
    ema = averaged(model)
    before, average = values(model), values(ema)
    addresses = [tensor.data_ptr() for tensor in tensors(model).values()]
    with pytest.raises(KeyError), ema.applied(nn.DataParallel(model)), ema.applied(model):
        model(torch.randn(5, 4).bfloat16())
        assert_same(ema, average)
        raise KeyError
    assert_same(model, before), assert_same(ema, average)
    assert [tensor.data_ptr() for tensor in tensors(model).values()] == addresses


def test_a_narrower_average_costs_the_model_no_bits():
    model = normed()
    ema = averaged(model, dtype=torch.bfloat16)
    before = values(model)
    with ema.applied(model):
        assert_same(model[0].weight, ema.module[0].weight.float())
    assert_same(model, before)


def test_a_model_that_does_not_fit_changes_nothing():
    ema, other = averaged(normed()), normed()
    other[3] = nn.Linear(6, 3)
    with refused(ema, r"3\.weight: shape"):
        ema.update(other)
    with refused(other, r"3\.weight: shape"), ema.applied(other):
        pass


def test_everything_works_under_inference_mode():
    model = normed()
    with torch.inference_mode():
        ema = EMA(model, decay=0.5)
        ema.update(model)
        with ema.applied(model):
            model.eval()(torch.randn(2, 4))
    train(model, torch.optim.SGD(model.parameters(), 0.1))
    ema.update(model)
    assert ema.n_averaged == 2


def reloaded(ema):
    file = io.BytesIO()
    torch.save(ema.state_dict(), file)
    fresh = EMA(normed(), decay=warm_up)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    return fresh


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, clone, reloaded, lambda ema: pickle.loads(pickle.dumps(ema))],
)
def test_a_copy_goes_on_with_the_warm_up(duplicate):
    model = normed()
    ema = EMA(model, decay=warm_up)
    for _ in range(2):
        ema.update(move(model))
    twin = duplicate(ema)
    move(model)
    twin.update(model), ema.update(model)
    assert_same(twin, ema)
    assert ema.n_averaged == 3


def test_a_snapshot_rolls_it_back():
    model = normed()
    ema = averaged(model)
    snapshot, before = Snapshot((model, ema)), values(ema)
    ema.update(move(model))
    snapshot.restore((model, ema))
    assert_same(ema, before)


def test_its_checkpoint_needs_no_fastclone(tmp_path):
    torch.save(averaged(tied()).state_dict(), tmp_path / "ema.pt")
    assert b"fastclone" not in (tmp_path / "ema.pt").read_bytes()
    assert torch.load(tmp_path / "ema.pt", weights_only=True)["n_averaged"] == 2


def test_it_follows_its_parent_module():
    model = normed()
    parent = Holder(model=model, ema=averaged(model)).double().eval()
    parent.ema.update(model)
    assert parent.ema(torch.ones(1, 4).double()).dtype == torch.float64
    assert parent.ema.n_averaged.dtype == torch.int64 and parent.ema.n_averaged == 3
    assert parent.train().ema.module.training


def test_a_model_may_hold_its_own_average():
    model = Holder(w=param(2))
    model.ema = averaged(model)
    expected = 0.7 * model.ema.module.w + 0.3 * move(model).w.detach()
    before = model.w.detach().clone()
    model.ema.update(model)
    with model.ema.applied(model):
        assert_close(model.w, expected)
    assert_same(model.w, before)


@pytest.mark.parametrize(
    ("drop", "count"),
    [
        ("3", 2),
        ("module.3", 2),
        ("*3.bias", 1),
        (nn.BatchNorm1d, 5),
        (frozen, 2),
        ("3.in_features", 0),
    ],
)
def test_what_is_dropped_is_left_alone(drop, count):
    model = normed()
    model[0].requires_grad_(False)
    ema = averaged(nn.DataParallel(model), drop=drop)
    before = values(model)
    with ema.applied(model):
        assert_same(model, before | values(ema.module))
    assert_same(model, before)
    assert len(tensors(model)) - len(tensors(ema.module)) == count


@pytest.mark.slow
@pytest.mark.parametrize("widens_kinds", [False, True])
def test_kinds_over_a_shared_bfloat16_base(widens_kinds):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"])
    base = cases.tiny_lm().bfloat16()
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=widens_kinds)
    ema = averaged(model, share=frozen)
    ema.decay = 0.999
    ema.update(model)
    for name, parameter in model.named_parameters():
        ours = ema.module.get_parameter(name)
        is_adapter = "lora_" in name
        assert (ours is not parameter, ours.dtype == torch.float32) == (is_adapter, is_adapter)
    before, version = values(model), base.lm_head.weight._version
    with ema.applied(model):
        assert_close(model(cases.TOKENS).logits, ema(cases.TOKENS).logits, atol=0.02, rtol=0)
    assert_same(model, before)
    assert base.lm_head.weight._version == version


def test_buffers_have_the_type_of_the_weights_that_they_go_with():
    base = nn.Sequential(normed().requires_grad_(False), nn.BatchNorm1d(2, affine=False))
    model = Holder(base=base, head=normed()).bfloat16().eval()
    ema, x = averaged(model, share=frozen), torch.randn(3, 4)
    assert_same(ema.module.base(x.bfloat16()), base(x.bfloat16()))
    assert ema.module.head(x).dtype == torch.float32
    assert (
        EMA(model, decay=0.9, share=frozen, buffers="average").module.base[1].running_var.itemsize
        == 4
    )


def test_applied_copies_nothing_that_hangs_on_a_parameter():
    model = normed()
    ema = averaged(model)
    model[0].weight.batches = (batch for batch in ())
    with ema.applied(model):
        assert_same(model, ema.module)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_packed_weights_are_copied_once_and_must_then_stay_equal(kind):
    make, x = QUANTIZED[kind]
    model, other = make(), make()
    ema, before = EMA(model, decay=0.5), model(x)
    ema.update(other), ema.update(other)
    with pytest.raises(CloneError, match=r"cannot be averaged.*skip="):
        ema.update(model)
    with ema.applied(model):
        assert_same(model(x), other(x))
    assert_same(model(x), before)
    assert ema.n_averaged == 2


def test_only_every_nth_call_averages():
    model, seen = Holder(w=param(1)), []
    ema = EMA(model, decay=lambda count: seen.append(count) or 0.5, update_every=3)
    history = []
    for value in range(1, 8):
        nn.init.constant_(model.w, value)
        ema.update(model)
        history.append(ema.module.w.item())
    assert (history, seen, ema.n_averaged) == ([1, 1, 1, 2.5, 2.5, 2.5, 4.75], [3, 6], 7)


@pytest.mark.parametrize("skip", ["3", "module.3", "3.*", frozen])
def test_what_is_skipped_is_never_updated_and_never_applied(skip):
    model = normed()
    model[3].requires_grad_(False)
    start = values(model[3])
    ema = averaged(nn.DataParallel(model), skip=skip)
    nn.init.normal_(model[3].weight)
    ema.update(model)
    assert_same(ema.module[3], start)
    own = values(model)
    with ema.applied(model):
        assert_same(model[3].weight, own["3.weight"])
        assert_same(model[0], ema.module[0])
    assert_same(model, own)


def test_a_layer_that_was_skipped_as_frozen_is_averaged_once_it_is_not():
    model = normed()
    model[0].requires_grad_(False)
    ema = averaged(model, skip=frozen)
    before = ema.module[0].weight.clone()
    ema.update(move(model.requires_grad_(True)))
    assert_close(ema.module[0].weight, before.lerp(model[0].weight, 0.3))


@pytest.mark.parametrize("share", [frozen, "0"])
def test_a_shared_layer_that_is_unfrozen_is_not_passed_over(share):
    model = normed()
    model[0].requires_grad_(False)
    ema = averaged(model, share=share)
    model.requires_grad_(True)
    with refused(ema, r"'0\.weight'.*Make a new EMA"):
        ema.update(model)
    new = EMA(model, decay=0.7)
    new.load_state_dict(ema.state_dict())
    before = new.module[0].weight.clone()
    new.update(move(model))
    assert_close(new.module[0].weight, before.lerp(model[0].weight, 0.3))


@pytest.mark.slow
def test_torchao_weights_in_half_precision():
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(32, 32)).bfloat16()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    x = torch.randn(2, 32).bfloat16()
    ema, before = EMA(model, decay=0.5), model(x)
    ema.update(model), ema.update(model)
    with ema.applied(model):
        assert_same(model(x), before)
    assert_same(model(x), before)


@pytest.mark.slow
def test_compiled_models_and_steps():
    model, x = normed().eval(), torch.randn(3, 4)
    compiled = torch.compile(model, backend="eager")
    compiled(x)
    ema = averaged(compiled)
    assert list(ema.module.state_dict()) == list(model.state_dict())

    @torch.compile(backend="eager")
    def step():
        ema.update(compiled)
        with ema.applied(compiled):
            return compiled(x)

    for _ in range(2):
        before = values(move(model))
        assert_same(step(), ema(x))
        assert_same(model, before)
    assert ema.n_averaged == 4


@pytest.mark.gpu
def test_no_update_waits_for_the_device_after_a_move_or_a_load():
    model = normed()
    ema = averaged(model)
    saved = clone(ema.state_dict())
    model.cuda()
    for change in (ema.cuda, lambda: ema.load_state_dict(saved)):
        change()
        torch.cuda.set_sync_debug_mode("error")
        try:
            ema.update(model), ema.update(model)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert ema.n_averaged == 4


def test_an_update_has_no_temporary_near_the_size_of_the_model():
    model = Holder(w=param(2048, 2048, dtype=torch.bfloat16))
    ema = EMA(model, decay=0.5)
    assert peak_bytes(lambda: [ema.update(model) for _ in range(2)]) < ema.module.w.nbytes / 3


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"model": {}}, TypeError),
        ({"decay": 1.5}, ValueError),
        ({"decay": "0.9"}, TypeError),
        ({"buffers": True}, ValueError),
        ({"update_every": 0}, ValueError),
        ({"update_every": 1.5}, TypeError),
        ({"skip": "nothing"}, ValueError),
        ({"dtype": torch.int8}, ValueError),
        ({"share": "nothing"}, ValueError),
    ],
)
def test_bad_arguments(options, error):
    with pytest.raises(error, match=next(iter(options))):
        EMA(**{"model": normed(), "decay": 0.5, **options})


def test_a_bad_decay_from_a_function_changes_nothing():
    model = normed()
    ema = averaged(model)
    ema.decay, before = float, values(ema)
    with pytest.raises(ValueError, match="decay"):
        ema.update(model)
    assert_same(ema, before)


def test_shared_memory_holds_the_count_too():
    assert all(t.is_shared() for t in tensors(EMA(normed(), decay=0.5, share_memory=True)).values())
