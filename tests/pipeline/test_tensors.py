"""Ties, subclasses, hooks and layouts."""

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import fastclone
from tests.support.cases import Net, X
from tests.support.cases.parameters import ScaledParameter
from tests.support.clones import checked_clone, holding, storage

TIES = {
    "transposed": lambda flat: [flat.view(4, 6), flat.view(4, 6).t()],
    "side by side": lambda flat: [flat[:8].view(2, 4), flat[8:]],
    "overlapping": lambda flat: [flat[2:10], flat[6::2], flat],
    "expanded": lambda flat: [flat[:3].expand(2, 3), flat],
    "empty": lambda flat: [flat[5:5], flat[3:]],
}
MOVES = [{}, {"dtype": torch.bfloat16}, {"device": "meta"}, {"share_memory": True}]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("options", MOVES, ids=str)
@pytest.mark.parametrize("views", TIES.values(), ids=TIES)
def test_views_stay_views_of_one_new_storage(views, options, device):
    source = [nn.Parameter(view) for view in views(torch.arange(24.0, device=device))]
    made = checked_clone(source, **options)
    assert len({storage(view) for view in made} - {storage(source[0])}) == 1
    for old, new in zip(source, made, strict=True):
        assert type(new) is nn.Parameter and new.is_leaf and new.requires_grad
        assert (new.shape, new.stride()) == (old.shape, old.stride())
        assert new.storage_offset() == old.storage_offset()
        assert new.is_meta or torch.equal(new, old.to(new.dtype))


def test_views_of_other_types_and_signs():
    base = torch.randn(4, dtype=torch.complex64)
    source = [base, base.conj(), base.conj().imag, torch.view_as_real(base).view(torch.int32)]
    made = checked_clone(source)
    for tensors in (source, made):
        tensors[0].mul_(2)
    assert all(map(torch.equal, source, made))


def test_only_the_viewed_part_of_a_large_storage_is_copied():
    big = torch.arange(100_000.0)
    assert checked_clone(big[50:54]).untyped_storage().nbytes() == 16
    first, second = checked_clone([big[5001:5005], big[5003:5009]])
    assert first.untyped_storage().nbytes() < 1000 and torch.equal(second, big[5003:5009])
    first.zero_()
    assert second[:3].tolist() == [0, 0, 5005]


def test_parameters_in_a_flat_buffer_follow_it():
    net = Net()
    net.flat = nn.utils.parameters_to_vector(net.parameters()).detach()
    nn.utils.vector_to_parameters(net.flat, net.parameters())
    made = checked_clone(net)
    made.flat.zero_()
    assert not made(X).any() and net(X).any()


@pytest.mark.parametrize("grads", [True, False])
def test_gradients_that_the_model_holds_as_views_stay_tied(grads):
    net = Net()
    net.flat = torch.zeros(8)
    net.views = net.a.bias.grad, net.b.bias.grad = net.flat.chunk(2)
    made = checked_clone(net, grads=grads)
    assert storage(made.views[1]) == storage(made.flat)
    assert made.b.bias.grad is (made.views[1] if grads else None)


def test_non_leaves_are_detached_wherever_they_are():
    net = Net()
    hidden = net.a(X)
    hidden.retain_grad()
    hidden.register_hook(torch.zeros_like)
    net.cache = {"kv": [(hidden, hidden[0])]}
    net.state = nn.Buffer(hidden.detach())
    net.posterior = torch.distributions.Normal(hidden, 1.0)
    made = checked_clone(net)
    key, value = made.cache["kv"][0]
    assert torch.equal(key, hidden) and not key.requires_grad and made.posterior.loc is key
    assert storage(key) == storage(value) == storage(made.state)


@pytest.mark.parametrize("options", MOVES, ids=str)
def test_views_whose_history_an_optimizer_step_made_stale(options):
    net = Net()
    net.halves = net.a.weight.chunk(2)
    with torch.no_grad():
        net.row = net.a.weight[0]
        net.a.weight.add_(1)
    made = checked_clone(net, **options)
    assert storage(made.halves[1]) == storage(made.row) == storage(made.a.weight)
    made.halves[1].sum().backward()
    assert made.a.weight.grad is not None and net.a.weight.grad is None


LAYOUTS = {
    "coo": lambda t: t.to_sparse(),
    "uncoalesced": lambda t: torch.sparse_coo_tensor([[0, 0], [1, 1]], [1.0, 2.0], t.shape),
    "csr": lambda t: t.to_sparse_csr(),
    "csc": lambda t: t.to_sparse_csc(),
    "bsr": lambda t: t.to_sparse_bsr(2),
}


@pytest.mark.parametrize("dtype", [None, torch.float64])
@pytest.mark.parametrize("wrap", [nn.Parameter, lambda t: t], ids=["parameter", "tensor"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_sparse(layout, wrap, dtype):
    source = wrap(layout(torch.eye(4)))
    made, expected = checked_clone(source, dtype=dtype), source.to_dense()
    assert (type(made), made.layout) == (type(source), source.layout) and made.is_leaf
    assert made.requires_grad == source.requires_grad
    torch.testing.assert_close(made.to_dense(), expected.to(dtype))
    (made._values() if made.is_sparse else made.detach().values()).zero_()
    assert torch.equal(source.to_dense(), expected)


@pytest.mark.parametrize("dtype", [None, torch.float64])
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested(layout, dtype):
    rows = [torch.ones(2, 3), torch.ones(4, 3)]
    source = torch.nested.nested_tensor(rows, layout=layout)
    made = checked_clone(source, dtype=dtype)
    made.mul_(2)
    torch.testing.assert_close((made + made.sin() * 0).unbind(), [2 * r.to(dtype) for r in rows])
    torch.testing.assert_close(source.unbind(), rows)


def test_jagged_tensors_that_could_be_added_still_can():
    first = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)
    one, two = checked_clone([first, first * 2])
    assert (one + two + first).values().eq(4).all()


def test_quantized_tensors_have_their_own_scales():
    scales, zeros = torch.tensor([0.1, 0.2, 0.3]).double(), torch.zeros(3, dtype=torch.long)
    source = [
        torch.quantize_per_channel(X, scales, zeros, 0, torch.qint8),
        torch.quantize_per_tensor(X, 0.1, 1, torch.quint4x2),
    ]
    made = checked_clone(source, dtype=torch.float16)
    assert all(
        torch.equal(a.dequantize(), b.dequantize()) for a, b in zip(source, made, strict=True)
    )
    assert storage(made[0].q_per_channel_scales()) != storage(source[0].q_per_channel_scales())


class Tagged(torch.Tensor):
    __slots__ = ("slot",)


@pytest.mark.parametrize("options", MOVES, ids=str)
def test_subclasses_keep_their_class_and_state(options):
    tagged = torch.ones(3).as_subclass(Tagged)
    tagged.slot, tagged.itself = [1], tagged
    scaled = ScaledParameter(torch.ones(2), True, scale=torch.tensor(0.5))
    source = holding(tagged=nn.Parameter(tagged), plain=tagged, scaled=scaled)
    made = checked_clone(source, **options)
    assert type(made.tagged) is type(made.plain) is Tagged and type(made.scaled) is ScaledParameter
    assert isinstance(made.tagged, nn.Parameter) and made.tagged.requires_grad
    assert made.plain.itself is made.plain and made.plain.slot == [1]
    assert made.scaled.dtype == made.plain.dtype == options.get("dtype", torch.float32)
    assert made.scaled.scale.dtype == torch.float32


@pytest.mark.parametrize("options", MOVES, ids=str)
def test_wrapper_subclasses(options):
    source = nn.Parameter(TwoTensor(torch.ones(2), torch.zeros(2)))
    source.note = ["kept"]
    made = checked_clone(source, **options)
    assert type(made) is TwoTensor and isinstance(made, nn.Parameter) and made.note == ["kept"]
    assert made.requires_grad and made.is_leaf
    assert made.dtype == made.a.dtype == options.get("dtype", torch.float32)
    assert made.device.type == made.b.device.type == options.get("device", "cpu")
    assert made.a.is_meta or made.a.is_shared() == ("share_memory" in options)


def test_a_wrappers_gradient_joins_the_batch(native_calls):
    source = nn.Parameter(TwoTensor(torch.ones(2), torch.ones(2)))
    source.grad = source.detach() * 2
    with native_calls(1):
        made = checked_clone(source, grads=True)
    assert made.grad.b.tolist() == [2, 2]


def test_gradient_hooks_hold_the_copy_and_can_be_removed_from_it():
    net = Net()
    net.mask = nn.Buffer(torch.ones(4))
    net.handle = net.b.bias.register_hook(lambda grad: grad * net.mask)
    made = checked_clone(net)
    made.mask.zero_()
    made(X).sum().backward()
    assert not made.b.bias.grad.any()
    made.handle.remove()
    made(X).sum().backward()
    assert made.b.bias.grad.all() and len(net.b.bias._backward_hooks) == 1


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs a newer torch")
def test_a_gradient_type_is_kept():
    source = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    source.grad_dtype = torch.float32
    source.sum().backward()
    made = checked_clone(source, grads=True, dtype=torch.float16)
    assert made.grad_dtype == made.grad.dtype == torch.float32


@pytest.mark.parametrize("tie", [False, True])
def test_a_freed_storage_is_refused(tie):
    net = Net()
    net.view = net.b.weight.detach() if tie else None
    net.b.weight.untyped_storage().resize_(0)
    with pytest.raises(fastclone.CloneError, match="freed") as caught:
        fastclone.clone(net)
    assert caught.value.path in ("b.weight", "view")
