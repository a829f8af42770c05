"""The quick looks at many tensors agree with a slow look at each, on this torch."""

import itertools

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastclone._internals import sieves


class Subclass(torch.Tensor):
    pass


def test_only_an_ordinary_tensor_that_fills_its_storage_is_whole():
    with torch.inference_mode():
        inference = torch.ones(2)
    whole = [torch.ones(2, 3), nn.Parameter(torch.ones(2)), torch.ones(6).view(2, 3)]
    others = [
        torch.ones(4)[1:],
        torch.ones(4)[:3],
        torch.ones(2, 3).t(),
        torch.ones(2, dtype=torch.cfloat).conj(),
        torch.ones(2, device="meta"),
        torch.ones(2).to_sparse(),
        torch.ones(2).as_subclass(Subclass),
        inference,
        None,
    ]
    found = sieves.whole_storages(others + whole)
    assert all(storage is None for storage in found[: len(others)])
    assert [s.data_ptr() for s in found[len(others) :]] == [t.data_ptr() for t in whole]


def test_nothing_is_whole_while_operators_are_observed():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    tensor = torch.ones(2)
    for mode in (Watching(), torch.overrides.BaseTorchFunctionMode()):
        with mode:
            assert sieves.whole_storages([tensor])[0] is None


def test_tensors_that_share_memory_are_found_in_any_company():
    memory, flat = bytearray(64), torch.ones(8)
    left, middle, right = (
        torch.frombuffer(memory, dtype=torch.uint8, offset=at, count=32) for at in (0, 16, 32)
    )
    tensors = [
        left,
        middle,
        right,
        flat,
        flat[:4],
        flat[2:],
        flat[3:],
        torch.ones(3),
        torch.ones(0),
    ]

    def addresses(tensor):
        return set(range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes))

    for chosen in itertools.permutations(tensors, 3):
        found = sieves.may_overlap(chosen)
        for a, b in itertools.combinations(range(3), 2):
            assert addresses(chosen[a]).isdisjoint(addresses(chosen[b])) or {a, b} <= found
    assert sieves.may_overlap([left, right, flat]) == set()
