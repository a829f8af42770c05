"""The benchmark runs, and would notice a wrong copy. Nothing here asserts a timing."""

import copy
import sys
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from bench import chart, lookalikes, models, results, tables
from bench.__main__ import main
from bench.checks import DECAY, WrongCopy, check_average, check_copy, check_data, spoil
from bench.copiers import WARM_HEAP
from bench.harness import Config, Contender, Row, interleave
from bench.suites import SUITES
from bench.worker import in_fresh_process

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's own accounts")
needs_lightning = pytest.mark.skipif(not find_spec("lightning"), reason="needs Lightning")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCLONE_REQUIRE_NATIVE", "1")  # `main` sets it too; this undoes that.

    def run(*arguments):
        main([*arguments, "--quick", "--json", str(tmp_path / "results.json")])
        return results.load(tmp_path / "results.json")

    return run


@pytest.mark.native
@pytest.mark.smoke
@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        (["plain"], 6),
        (["clone"], 23 if find_spec("peft") else 22),
        (["inplace"], 16),
        (["averaging"], 6),
        pytest.param(["callbacks"], 4, marks=needs_lightning),
        (["snapshot"], 6),
        (["kinds"], 20),
        (["fallback", "--only", "modules"], 4),
        (["accelerator", "--only", "7B"], 2),
        pytest.param(["one-thread", "no-huge-pages", "--only", "MLP"], 2, marks=linux),
        pytest.param(["memory", "--only", "MLP"], 1, marks=linux),
        pytest.param(["growth", "--only", "modules"], 1, marks=linux),
        pytest.param(["sharded"], 1, marks=linux),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_suite_runs(run, arguments, rows):
    report = run(*arguments)
    assert len(report["rows"]) == rows
    assert all(row["name"] in tables.markdown(report) for row in report["rows"])


@pytest.mark.native
@pytest.mark.smoke
def test_a_peer_has_its_rows_if_it_is_installed(run):
    rows = {"timm": 2, "diffusers": 2, "ema_pytorch": 2, "tensordict": 4, "flwr": 2}
    report = run("peers", "averaging", "--only", "BERT", "--only", "ResNet")
    assert len(report["rows"]) == 2 + sum(n for name, n in rows.items() if find_spec(name))


@linux
@pytest.mark.native
@pytest.mark.smoke
def test_first_and_repeated_copies_give_a_chart(run):
    report = run("deepcopy", "loop", "--only", "mlp", "--only", "modules", "--rounds", "2")
    assert len(report["rows"]) == 4
    for row in report["rows"]:
        assert {results.SUBJECT, results.STANDARD, results.LIMIT} <= row["figures"].keys()
        assert all(len(figure["samples"]) == 2 for figure in row["figures"].values())
    assert {WARM_HEAP, results.USED_LIMIT} <= report["rows"][-1]["figures"].keys()
    words = set(ElementTree.fromstring(chart.draw(report)).itertext())
    assert {models.MLP, models.MANY, "First copy", "In a loop"} <= words


@pytest.mark.parametrize("arguments", [["nonsense"], ["--rounds", "0"], ["--device", "nonsense"]])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


@pytest.mark.native
@pytest.mark.parametrize(
    ("error", "kept", "words"),
    [
        (WrongCopy, ["first", "last"], "FAILED plain: bad"),
        (KeyboardInterrupt, ["first"], "missing"),
    ],
)
def test_a_row_that_fails_fails_the_run_and_loses_no_other(
    run, tmp_path, monkeypatch, error, kept, words
):
    def good():
        return {results.SUBJECT: results.figure("seconds", 1)}, []

    def bad():
        raise error

    rows = [Row("first", good), Row("bad", bad), Row("last", good)]
    monkeypatch.setitem(SUITES, "plain", lambda config: rows)
    monkeypatch.setattr("bench.harness.notes", notes := [])
    monkeypatch.setattr("bench.__main__.notes", notes)
    with pytest.raises(SystemExit, match=words):
        run("plain")
    report = results.load(tmp_path / "results.json")
    assert [row["name"] for row in report["rows"]] == kept
    assert words in report["notes"][-1]


def test_contenders_alternate_and_every_sample_is_checked():
    checked = []
    contenders = {name: Contender(lambda name=name: name, checked.append) for name in "ab"}
    interleave(contenders, Config(rounds=2))
    assert checked == ["a", "b", "b", "a"]


def test_targets_compare_best_times():
    figures = {
        results.SUBJECT: results.figure("seconds", 9, 1),
        "rival": results.figure("seconds", 4, 5),
    }
    assert results.speed_targets(figures, {"rival": 4})[0]["met"]
    assert not results.speed_targets(figures, {"rival": 4.1})[0]["met"]


@pytest.mark.slow
def test_a_workers_failure_reaches_the_caller():
    with pytest.raises(RuntimeError, match="WrongCopy"):
        in_fresh_process(check_data, [1], [2])


@pytest.mark.parametrize("name", [models.RESNET, models.BERT, models.LLAMA, models.LLAMA_7B])
def test_lookalikes_are_the_size_of_the_real_models(name, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(models, "materialize", lambda skeleton, device: skeleton())
    with torch.device("meta"):
        real = models.build_anew(name, Config())
        monkeypatch.setattr(
            models, "_library", lambda key, shape: lookalikes.BY_ARCHITECTURE[key](**shape)
        )
        plain = models.build_anew(name, Config())
    assert models.nbytes(plain) == pytest.approx(models.nbytes(real), rel=0.01)


@pytest.fixture
def source():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.ReLU())
    model[2].weight = model[0].weight
    return model


FAULTS = {
    "a wrong value": lambda new, old: new[0].weight.data[-1, -1].add_(1e-6),
    "a wrong buffer": lambda new, old: new[1].num_batches_tracked.add_(1),
    "a wrong type": lambda new, old: new.double(),
    "frozen": lambda new, old: new.requires_grad_(False),
    "a wrong mode": lambda new, old: new.eval(),
    "a missing module": lambda new, old: new.pop(3),
    "a broken tie": lambda new, old: setattr(new[2], "weight", copy.deepcopy(new[0].weight)),
    "a shared parameter": lambda new, old: setattr(new[0], "bias", old[0].bias),
    "shared memory": lambda new, old: setattr(new[0].bias, "data", old[0].bias.data),
    "a shared module": lambda new, old: setattr(new, "3", old[3]),
    "shared hooks": lambda new, old: setattr(new, "_forward_hooks", old._forward_hooks),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_copy_is_rejected(source, fault):
    copied = copy.deepcopy(source)
    check_copy(source, copied)
    FAULTS[fault](copied, source)
    with pytest.raises(WrongCopy):
        Contender(lambda: copied, lambda result: check_copy(source, result))()


def test_copies_tied_to_each_other_are_rejected(source):
    with pytest.raises(WrongCopy, match="shared"):
        check_copy(source, *[copy.deepcopy(source)] * 2)


def test_options_must_have_taken_effect(source):
    check_copy(source, copy.deepcopy(source).bfloat16(), dtype=torch.bfloat16)
    for option in ({"dtype": torch.bfloat16}, {"shared": ["0.bias"]}):
        with pytest.raises(WrongCopy):
            check_copy(source, copy.deepcopy(source), **option)


def test_only_one_step_of_the_average_passes():
    target, source = torch.empty(8), torch.linspace(-0.1, 0.1, 8)
    spoil([target])
    with pytest.raises(WrongCopy):
        check_average([target], [source])
    check_average([target.lerp_(source, 1 - DECAY)], [source])
    with pytest.raises(WrongCopy):
        check_average([target.lerp_(source, 1 - DECAY)], [source])


def test_wrong_or_shallow_data_is_rejected():
    data = {"rows": ([1], [2])}
    check_data(data, copy.deepcopy(data))
    for wrong in (data, copy.copy(data), {"rows": ([1], [3])}):
        with pytest.raises(WrongCopy):
            check_data(data, wrong)
