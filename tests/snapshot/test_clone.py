"""`Snapshot.clone` gives what `clone` would have given."""

import copy
import io
import pickle
import threading

import pytest
import torch
from torch import nn

import fastclone
from fastclone import Snapshot
from fastclone._pipeline import store
from tests.support.snapshots import large
from tests.support.updates import Holder, assert_same, normed, train, values

from ..support import cases, oracle

OPTIONS = [
    {},
    {"dtype": torch.bfloat16},
    {"dtype": torch.float64, "grads": True},
    {"requires_grad": False},
    {"grads": True},
    {"device": "cpu"},
    {"share": "0"},
    {"share": "0", "requires_grad": False},
    {"drop": "1"},
    {"drop": "note"},
]


@pytest.fixture
def always_mapped(monkeypatch):
    monkeypatch.setattr(store, "_SMALLEST_FILE", 1)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("make", [normed, large])
def test_each_option(make, options):
    source = make()
    source.note = "text"
    source(torch.randn(3, 4)).sum().backward()
    expected, snapshot = fastclone.clone(source, **options), Snapshot(source, **options)
    cases.common.nudge(source[-1])
    source[-1].weight.grad.zero_()
    source.eval()
    first = snapshot.clone()
    assert oracle.differences(source, expected, first) == []
    cases.common.nudge(first[-1])
    assert oracle.differences(source, expected, snapshot.clone()) == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(cases.CASES))
def test_hard_cases_fare_as_with_clone(name, always_mapped):
    verdict, detail = cases.run(name, lambda source: Snapshot(source).clone())
    assert verdict == "WORKS" or (verdict, detail) == cases.run(name, fastclone.clone)


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float64}], ids=str)
def test_layouts_and_ties(options, always_mapped):
    flat, other = torch.randn(24), torch.randn(4, 6)
    source = {
        "views": [nn.Parameter(flat[:12].view(3, 4)), nn.Parameter(flat[8:].view(4, 4).t())],
        "gaps": [other[:, :2], other[1:, 3:]],
        "channels_last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "strided": torch.randn(9)[1::2],
        "expanded": torch.randn(3).expand(2, 3),
        "conjugate": torch.randn(3, dtype=torch.cfloat).conj(),
        "odd": [torch.zeros(0), torch.tensor(True), torch.ones(2, device="meta")],
        "sparse": torch.eye(3).to_sparse(),
    }
    expected = fastclone.clone(source, **options)
    assert oracle.differences(source, expected, Snapshot(source, **options).clone()) == []


def test_any_object():
    assert Snapshot(None).clone() is None and Snapshot({"a": [1]}).clone() == {"a": [1]}
    tensor = torch.randn(1 << 19)
    assert torch.equal(Snapshot(tensor).clone(), tensor)


def test_closures_follow_each_copy():
    source = large().eval()
    source.total = lambda: source[2].bias.sum()
    snapshot = Snapshot(source)
    first, second = snapshot.clone(), snapshot.clone()
    first[2].bias.data.zero_()
    assert first.total() == 0 != second.total() == source.total()
    assert fastclone.audit(first, second).ok


def test_copies_train_as_eager_ones_do():
    source, results = large(), []
    with torch.inference_mode():
        mapped = Snapshot(source).clone()
    for model in (mapped, copy.deepcopy(source)):
        torch.manual_seed(1)
        train(model, torch.optim.Adam(model.parameters()), 2)
        results.append(values(model))
    assert_same(*results)


def test_copies_can_be_saved_and_copied_again():
    source, file = large(), io.BytesIO()
    mapped = Snapshot(source).clone()
    torch.save(mapped.state_dict(), file)
    assert len(file.getvalue()) < 1.1 * Snapshot(source).nbytes
    assert_same(torch.load(io.BytesIO(file.getvalue())), source.state_dict())
    mapped[2].weight.data.add_(1)
    for again in (copy.deepcopy(mapped), fastclone.clone(mapped), Snapshot(mapped).clone()):
        assert_same(again, mapped)


def test_share_memory_says_only_where_it_is_kept():
    source = large()
    snapshot = Snapshot(source, share_memory=True)
    first = snapshot.clone()
    assert not any(parameter.is_shared() for parameter in first.parameters())
    cases.common.nudge(first)
    assert_same(snapshot.clone(), source)


def test_a_device_for_one_copy():
    source = large()
    snapshot = Snapshot(source)
    assert all(parameter.is_meta for parameter in snapshot.clone(device="meta").parameters())
    assert_same(snapshot.clone(device="cpu"), source)


@pytest.mark.parametrize("make", [normed, large])
def test_nbytes(make):
    source = make()
    source.twin = source[0]
    assert Snapshot(source).nbytes == sum(
        t.nbytes for t in (*source.parameters(), *source.buffers())
    )
    assert Snapshot(source[0], share="bias").nbytes == source[0].weight.nbytes
    assert Snapshot(source[2:], dtype=torch.half).nbytes == Snapshot(source[2:]).nbytes / 2


def test_copies_outlive_a_closed_snapshot():
    source = large()
    with Snapshot(source) as snapshot:
        survivor = snapshot.clone()
        assert "Sequential" in repr(snapshot)
    snapshot.close()
    assert snapshot.nbytes == 0 and "closed" in repr(snapshot)
    for use in (
        snapshot.clone,
        lambda: snapshot.restore(source),
        lambda: fastclone.copy_into(source, snapshot),
        lambda: fastclone.ema_update(source, snapshot, decay=0.5),
    ):
        with pytest.raises(ValueError, match="closed"):
            use()
    snapshot = None
    assert_same(survivor, source)


def test_bad_arguments():
    with pytest.raises(TypeError, match="devise"):
        Snapshot(normed(), devise="cpu")
    with pytest.raises(ValueError, match="meta"):
        Snapshot(normed(), device="meta")
    with pytest.raises(ValueError, match="device"):
        Snapshot(normed()).clone(device="nowhere")
    with pytest.raises(TypeError, match=r"\.clone\(\)"):
        pickle.dumps(Snapshot(normed()))
    freed = large()
    freed[2].weight.untyped_storage().resize_(0)
    with pytest.raises(fastclone.CloneError, match=r"2\.weight"):
        Snapshot(freed)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: fastclone.clone(x, dtype=torch.half)])
def test_a_model_that_stores_a_snapshot(copier):
    model = Holder(net=large())
    model.best = Snapshot(model.net)
    twin = copier(model)
    model.best.close()
    assert_same(twin.best.clone(), model.net)


def test_threads_clone_at_once():
    source = large()
    snapshot, results = Snapshot(source), []

    def work():
        for _ in range(10):
            bias = snapshot.clone()[2].bias.data
            results.append(bias.add_(1))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(results, [source[2].bias + 1] * 40)
