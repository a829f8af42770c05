"""`audit` finds each way in which a copy stays tied to its source."""

import copy
import weakref

import pytest
import torch
from torch import nn

import fastclone
from tests.support import cases
from tests.support.cases import Net, X
from tests.support.clones import holding, kinds

DEEPCOPY_FAULTS = {
    "lambda_over_self": ("reference", "penalty"),
    "wrapped_forward": ("reference", "forward"),
    "compiled_forward": ("reference", "forward"),
    "compiled_in_place": ("missing", "_compiled_call_impl"),
    "torchscript": ("autograd", "a.weight"),
    "fx_graph_module": ("missing", "stage"),
    "parametrized_then_removed": ("shared", ""),
    "parameter_attributes": ("missing", "a.weight.lr_scale"),
    "parameter_grad_hook": ("missing", "a.weight"),
    "tied_by_storage": ("untied", "b.weight"),
    "getattr_wrapper": ("missing", "inner"),
    "dynamic_quantized": ("shared", "a._packed_params._packed_params"),
}


@pytest.mark.parametrize(("name", "finding"), DEEPCOPY_FAULTS.items(), ids=DEEPCOPY_FAULTS)
def test_the_faults_of_deepcopy(name, finding):
    with cases.built(name) as source:
        assert finding in kinds(fastclone.audit(source, copy.deepcopy(source)))


@pytest.mark.parametrize("build", [Net, nn.ReLU, lambda: {"w": X}, lambda: [Net()]])
def test_a_shallow_copy_or_none_at_all(build):
    source = build()
    for other in (copy.copy(source), source):
        assert {kind for kind, _ in kinds(fastclone.audit(source, other))} == {"shared"}


def quantized_per_channel():
    return torch.quantize_per_channel(
        X, torch.ones(3).double(), torch.zeros(3).long(), 0, torch.qint8
    )


@pytest.mark.parametrize(
    ("make", "tie"),
    [
        (X.clone, lambda t: t[1:].t()),
        (X.clone, lambda t: torch.from_dlpack(t)),
        (X.to_sparse, torch.detach),
        (X.to_sparse_csr, torch.detach),
        (quantized_per_channel, copy.deepcopy),
    ],
)
def test_shared_memory(make, tie):
    tensor = make()
    assert kinds(fastclone.audit([tensor], [tie(tensor)])) == {("shared", "0")}


@pytest.mark.parametrize("derive", [torch.clone, torch.Tensor.to_sparse, lambda t: t[:0] * 2])
def test_autograd_history(derive):
    weight = nn.Parameter(X.clone())
    assert kinds(fastclone.audit([weight], [derive(weight)])) == {("autograd", "0")}


def test_weak_references_broken_ties_and_lost_parts():
    net = Net()
    net.b.weight, net.a.owner = net.a.weight, weakref.ref(net)
    made = copy.deepcopy(net)
    made.b.weight = nn.Parameter(made.a.weight.detach().clone())
    del made.b.bias
    expected = {("reference", "a.owner"), ("untied", "b.weight"), ("missing", "b.bias")}
    assert kinds(fastclone.audit(net, made)) == expected


def test_an_rnn_whose_weak_references_lead_to_the_source():
    rnn = nn.RNN(2, 2, bias=False)
    made = copy.deepcopy(rnn)
    assert fastclone.audit(rnn, made).findings == []
    made._flat_weight_refs[1] = rnn._flat_weight_refs[1]
    assert kinds(fastclone.audit(rnn, made)) == {("reference", "_flat_weight_refs.1")}


def test_entries_are_paired_by_their_keys_and_not_by_order():
    net = Net()
    net.members = set(net.parameters())
    net.weights = {net.a: net.a.weight, net.b: net.b.weight}
    made = copy.deepcopy(net)
    made.weights = dict(reversed(made.weights.items()))
    assert fastclone.audit(net, made).findings == []
    made.weights[made.b] = made.b.weight.detach()
    assert kinds(fastclone.audit(net, made)) == {("untied", "weights.values().1")}


def test_a_trained_copy_passes():
    net = Net()
    made = copy.deepcopy(net)
    made(X).sum().backward()
    torch.optim.SGD(made.parameters(), 0.1).step()
    report = fastclone.audit(net, made)
    assert report and report.ok and report.findings == [] and str(report).startswith("ok")


def test_paths_are_selectors_for_the_sharing_that_is_intended():
    net = Net()
    made = fastclone.clone(net, share=["a", "b.bias"])
    paths = [finding.path for finding in fastclone.audit(net, made).findings]
    assert paths == ["a", "b.bias"] and fastclone.audit(net, made, share=paths).ok
    assert kinds(fastclone.audit(net, made, share="a")) == {("shared", "b.bias")}


def test_the_table_is_short():
    source = holding(**{f"t{i}": torch.ones(1) for i in range(50)})
    report = fastclone.audit(source, copy.copy(source))
    lines = str(report).splitlines()
    assert not report and lines[0].split() == ["kind", "path", "detail"]
    assert len(lines) == 22 and lines[-1] == f"... and {len(report.findings) - 20} more"


@pytest.mark.parametrize(
    ("source", "made", "path"),
    [
        (Net(), None, ""),
        (None, Net(), ""),
        (nn.ReLU(), {}, ""),
        (X, [X.clone()], ""),
        ((nn.ReLU(), nn.ReLU()), (nn.ReLU(),), "1"),
        ({"w": X}, {}, "w"),
    ],
)
def test_what_is_no_copy_at_all(source, made, path):
    assert ("missing", path) in kinds(fastclone.audit(source, made))
