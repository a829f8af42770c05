"""Tensors and Parameters of every layout and kind, with torch's quirks."""

import contextlib
import copy
import random

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import fastclone
from tests.support.parity import COPIERS, each, having, same_copy, same_error, same_outcome

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def parameter(tensor):
    return nn.Parameter(tensor, tensor.is_floating_point() and not tensor.is_inference())


either_class = pytest.mark.parametrize("wrap", [lambda t: t, parameter], ids=["tensor", "param"])


def made_in_inference_mode():
    with torch.inference_mode():
        return torch.randn(3)


def from_numpy():
    return torch.from_numpy(pytest.importorskip("numpy").arange(6.0))


ORDINARY = {
    "matrix": lambda: torch.randn(3, 4),
    "scalar": lambda: torch.tensor(2.5),
    "scalar at an offset": lambda: torch.randn(5)[3],
    "transposed": lambda: torch.randn(3, 4).t(),
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "odd stride on a unit dimension": lambda: torch.randn(6).as_strided((2, 1, 3), (3, 77, 1)),
    "empty": lambda: torch.empty(0),
    "empty with strides": lambda: torch.empty_strided((2, 0, 3), (1, 9, 4)),
    "empty slice": lambda: torch.randn(8)[5:5],
    "strided": lambda: torch.randn(6, 8)[::2, 1::3],
    "strided and permuted": lambda: torch.randn(4, 6, 8).permute(2, 0, 1)[::2],
    "expanded": lambda: torch.randn(1, 4).expand(3, 4),
    "overlapping": lambda: torch.randn(10).unfold(0, 4, 2),
    "small window": lambda: torch.randn(1000)[500:504],
    "storage of odd length": lambda: torch.arange(11, dtype=torch.uint8)[:8].view(torch.int32),
    "payloads of NaN": lambda: torch.tensor([0x7F800001, -1], dtype=torch.int32).view(torch.float),
    "many dimensions": lambda: torch.randn([2] * 9).transpose(0, 8),
    "large": lambda: torch.randn(1100, 1001),
    "large and strided": lambda: torch.randn(700, 1001)[:, ::2],
    "inference": made_in_inference_mode,
    "shared memory": lambda: torch.randn(5).share_memory_(),
    "numpy": from_numpy,
    "buffer": lambda: torch.frombuffer(bytearray(range(16)), dtype=torch.int16),
}


@either_class
@each(ORDINARY)
def test_ordinary_layouts(build, wrap, either_path, native_calls):
    source = wrap(build())
    with native_calls(1):
        same_copy(source, copiers=[fastclone.deepcopy])
    same_copy(source)


@either_class
def test_random_views_of_one_storage(wrap, either_path):
    draw = random.Random(0)
    for _ in range(25):
        base, views = torch.randn(400), []
        for _ in range(6):
            rank = draw.randrange(5)
            sizes = [draw.choice([0, 1, 1, 2, 2, 3, 3]) for _ in range(rank)]
            strides = [draw.choice([0, 1, 1, 2, 3, 6, 9, 20]) for _ in range(rank)]
            views.append(wrap(base.as_strided(sizes, strides, draw.choice([0, 0, 7]))))
        same_copy(views, copiers=[fastclone.deepcopy])


DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)


@either_class
@pytest.mark.parametrize("dtype", [d for d in DTYPES if not str(d).startswith("torch.q")], ids=str)
def test_every_dtype(dtype, wrap, either_path):
    raw = torch.randint(0, 2 if dtype == torch.bool else 256, (4, 32), dtype=torch.uint8)
    same_outcome([wrap(raw.view(dtype)), wrap(raw.view(dtype)[::2])], copiers=COPIERS[:1])


def per_channel():
    scales, zeros = torch.tensor([0.1, 0.2]), torch.tensor([0, 1])
    return torch.quantize_per_channel(torch.randn(2, 3), scales, zeros, 0, torch.qint8)


def named():
    if not hasattr(torch.Tensor, "refine_names"):
        pytest.skip("this torch has no named tensors")
    return torch.randn(2, 3).refine_names("row", "column")


class Bare(torch.Tensor):
    pass


class Complete(torch.Tensor):
    def new_empty(self, *args, **kwargs):
        return super().new_empty(*args, **kwargs).as_subclass(Complete)


class Positional(nn.Parameter):
    def __new__(cls, data, flag):
        return having(super().__new__(cls, data, False), flag=flag)


SPECIAL = {
    "conjugated": lambda: torch.randn(4, dtype=torch.cfloat)[1:].conj(),
    "negated": lambda: torch.randn(4, dtype=torch.cfloat).conj().imag,
    "meta": lambda: torch.empty(4, 6, device="meta")[:, ::2],
    "coo": lambda: torch.eye(3).to_sparse(),
    "csr": lambda: torch.eye(3).to_sparse_csr(),
    "bsr": lambda: torch.eye(4).to_sparse_bsr((2, 2)),
    "nested": lambda: torch.nested.nested_tensor([torch.randn(2), torch.randn(3)]),
    "quantized": lambda: torch.quantize_per_tensor(torch.randn(4), 0.1, 2, torch.quint8),
    "quantized per channel": per_channel,
    "quantized to four bits": lambda: torch.quantize_per_tensor(
        torch.rand(4), 0.1, 0, torch.quint4x2
    ),
    "named": named,
    "subclass": lambda: torch.randn(3).as_subclass(Bare),
    "subclass with new_empty": lambda: having(torch.randn(3).as_subclass(Complete), unit=["m"]),
    "wrapper subclass": lambda: TwoTensor(torch.randn(3), torch.randn(3)),
}


@either_class
@each(SPECIAL)
def test_special_kinds_beside_an_ordinary_tensor(build, wrap):
    same_outcome([torch.randn(2), wrap(build())])


@either_class
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_mkldnn(wrap):
    same_outcome(wrap(torch.randn(2, 2).to_mkldnn()))


def test_jagged():
    source = torch.nested.nested_tensor([torch.randn(2), torch.randn(3)], layout=torch.jagged)
    expected, actual = copy.deepcopy(source), fastclone.deepcopy(source)
    # Each copy has a ragged size of its own, so no two of them are alike as wholes.
    assert type(actual) is type(expected)
    assert torch.equal(actual.values(), expected.values())
    assert torch.equal(actual.offsets(), expected.offsets())
    assert actual.values().data_ptr() != source.values().data_ptr()


def with_hooks(tensor):
    tensor.register_hook(torch.neg)
    tensor.register_post_accumulate_grad_hook(print)
    return tensor


def holding_itself(tensor):
    return having(tensor, me=tensor)


def gradient_listed(first):
    def build(tensor):
        tensor.grad = torch.randn(3)
        return [tensor.grad, tensor] if first else [tensor, tensor.grad]

    return build


def with_grad_dtype(tensor, grad=None):
    if not hasattr(tensor, "grad_dtype"):
        pytest.skip("this torch has no grad_dtype")
    return having(tensor, grad_dtype=torch.double, grad=grad)


def sharing_attributes(tensor):
    other = torch.randn(2)
    other.__dict__ = vars(having(tensor, tags=[1]))
    return [tensor, other, vars(tensor)]


def viewed_without_grad(tensor):
    with torch.no_grad():
        return [tensor[1:], tensor]


STATE = {
    "gradient": lambda t: having(t, grad=torch.randn(3)),
    "gradient met before": gradient_listed(first=True),
    "gradient met after": gradient_listed(first=False),
    "non-leaf gradient": lambda t: having(t, grad=t * 2),
    "sparse gradient": lambda t: having(t, grad=torch.ones(3).to_sparse()),
    "attributes": lambda t: having(t, tags=["a"], partner=torch.randn(2)),
    "uncopyable attribute": lambda t: having(t, pending=(i for i in ())),
    "shared attributes": sharing_attributes,
    "itself as an attribute": holding_itself,
    "own copy hook": lambda t: having(t, __deepcopy__=lambda memo: "replaced"),
    "hooks": with_hooks,
    "grad_dtype": with_grad_dtype,
    "gradient of another dtype": lambda t: with_grad_dtype(t, torch.randn(3, dtype=torch.double)),
    "frozen": lambda t: t.requires_grad_(False),
    "non-leaf": lambda t: t.requires_grad_(False).mul_(torch.randn(3, requires_grad=True)),
    "twice": lambda t: [t, {"again": t}],
    "as a key": lambda t: {t: t},
    "beside its data": lambda t: [t, t.data, t.detach()[1:]],
    "view made without grad": viewed_without_grad,
    "storage met before": lambda t: [t.untyped_storage(), t],
    "storage met after": lambda t: [t, t.untyped_storage()],
    "typed storage": lambda t: [t, t.storage()],
}


@either_class
@each(STATE)
def test_what_a_tensor_carries(build, wrap):
    same_outcome(build(wrap(torch.randn(3, requires_grad=True))))


@either_class
def test_views_of_one_storage(wrap, either_path):
    base = torch.randn(4, 4)
    views = [base[1], base, base.t(), base.view(torch.int32), base.view(torch.uint8)[2:], base[:]]
    same_copy([wrap(view) for view in views])


def test_a_storage_that_batched_and_unbatched_views_share():
    base = torch.randn(6, dtype=torch.cfloat)
    graded = having(base[2:], grad=torch.ones(4, dtype=torch.cfloat))
    views = [base[:3], graded, base.conj(), base[1:].as_subclass(Complete), base]
    same_copy(views)
    same_copy(views[1:] + views[:1])


OTHERS = {
    "buffer": lambda: nn.Buffer(torch.randn(3), persistent=False),
    "parameter subclass": lambda: Positional(torch.randn(2), "custom"),
    "lazy parameter": lambda: nn.UninitializedParameter(dtype=torch.double),
    "lazy buffer": lambda: nn.UninitializedBuffer(),
}


@each(OTHERS)
def test_other_classes(build):
    same_outcome(build())


@either_class
def test_a_mapped_file(wrap, tmp_path):
    torch.save(torch.randn(9), tmp_path / "t.pt")
    same_copy(wrap(torch.load(tmp_path / "t.pt", mmap=True)))


@either_class
def test_a_copy_on_write_source_stays_lazy(wrap, either_path):
    source = wrap(torch._lazy_clone(torch.randn(40_000)))
    actual = same_copy(source)
    assert torch._C._is_cow_tensor(source)
    assert not torch._C._is_cow_tensor(actual)


@contextlib.contextmanager
def default_dtype(dtype):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


AMBIENT = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "default device": lambda: torch.device("meta"),
    "default dtype": lambda: default_dtype(torch.double),
}


@each(AMBIENT)
def test_ambient_modes(build, either_path, native_calls):
    source = [nn.BatchNorm1d(3), made_in_inference_mode(), torch.randn(4, 4).t()[1:]]
    source.append(torch.randn(2, requires_grad=True))
    with native_calls(1):
        same_copy(source, build, copiers=[fastclone.deepcopy])


def test_a_non_leaf_raises_even_without_grad():
    same_error(torch.randn(2, requires_grad=True) * 2, torch.no_grad)


class Child(nn.Parameter):
    pass


@pytest.mark.parametrize("cls", [nn.Parameter, Child])
@pytest.mark.parametrize("nbytes", [0, 8])
@pytest.mark.parametrize("copier", COPIERS)
def test_a_freed_parameter_raises_where_torch_would_crash(copier, nbytes, cls):
    layer = having(nn.Linear(4, 4), weight=cls(torch.randn(4, 4)))
    layer.weight.untyped_storage().resize_(nbytes)
    with pytest.raises(RuntimeError, match="freed"):
        copier(layer)


def test_a_freed_parameter_with_its_own_hook_is_left_to_it():
    class Offloaded(nn.Parameter):
        def __deepcopy__(self, memo):
            return Offloaded(torch.zeros(self.shape))

    source = Offloaded(torch.randn(4))
    source.untyped_storage().resize_(0)
    for copier in COPIERS:
        assert copier(source).tolist() == [0] * 4


def test_a_freed_tensor_comes_back_as_from_torch():
    source = torch.randn(4, 4)
    source.untyped_storage().resize_(0)

    def outcome(copier):
        try:
            result = copier(source)
        except RuntimeError:
            return None
        return result.shape, result.untyped_storage().nbytes()  # The values are undefined.

    assert outcome(fastclone.deepcopy) == outcome(copy.deepcopy)
