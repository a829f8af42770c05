"""When the Triton kernel runs: its check, what turns it off, and captures."""

import copy
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import fastclone
from fastclone import EMA, ema_update
from fastclone._write.kernel import launch, self_check
from tests import simulator
from tests.gpu import kit
from tests.gpu.kit import halved, model
from tests.support import triton_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernel")]

# With no cache, and from before the simulator takes its place.
IMPORT_PROGRAM = launch.program.__wrapped__


def test_its_first_use_on_each_gpu_checks_it_once(jobs, checking):
    assert "yes (checked on no GPU yet)" in str(fastclone.info())
    target, state = torch.zeros(5, device="cuda"), torch.cuda.get_rng_state
    before = torch.get_rng_state() if simulator.is_installed() else state()
    with kit.no_synchronisation(), torch.inference_mode():
        ema_update(target, torch.ones_like(target), decay=0.5)
        assert torch.cuda.get_sync_debug_mode() == 2
    assert torch.equal(torch.get_rng_state() if simulator.is_installed() else state(), before)
    halved()
    assert len(jobs) == len(self_check.USUAL_CASES) + 2
    assert fastclone.info().triton and fastclone.info().triton_checked == ("cuda:0",)


@pytest.mark.simulated
def test_the_check_is_one_wait(second_gpu, checking):
    target, source = (torch.zeros(5, device=second_gpu) for _ in range(2))
    with simulator.counting() as counts:
        ema_update(target, source, decay=0.5)
    assert counts.waits == 1 and "cuda:1" in fastclone.info().triton_checked


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("job", ["lerp", "mean", "copy", "swap"])
def test_the_check_passes_for_every_pair_of_types(job):
    same = [(job, dtype, dtype) for dtype in (*FLOATS, torch.bool, torch.int64)]
    pairs = [(job, to, source) for to in FLOATS for source in FLOATS]
    self_check.run(0, {"swap": same, "copy": same + pairs}.get(job, pairs))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_no_pair_of_types_runs_unchecked(monkeypatch, checking, dtype):
    def run(table, arguments, constants, run=launch.run):
        is_wrong = constants is launch.constants("lerp", dtype, dtype)
        run(*(FAULTS["another weight"] if is_wrong else lambda *a: a)(table, arguments, constants))

    monkeypatch.setattr(self_check, "USUAL_CASES", [])
    monkeypatch.setattr(launch, "run", run)
    target, source = (torch.full((5,), n, dtype=dtype, device="cuda") for n in (0, 1))
    fastclone.swap(target.clone(), source.clone())
    assert fastclone.info().triton_checked == ("cuda:0",)
    with pytest.warns(RuntimeWarning, match="differs from torch's"):
        ema_update(target, source, decay=0.75)
    assert target.tolist() == [0.25] * 5


def with_cell(row, column, change):
    """A fault in a table of the check."""

    def corrupt(table, arguments, constants):
        table.cells[table.rows + row * (arguments[0] + 4) + column].add_(change)
        return table, arguments, constants

    return corrupt


FAULTS = {
    "an overrun": with_cell(1, 0, 1),
    "a missed element": with_cell(1, 0, -1),
    "another weight": lambda table, a, constants: (table, (*a[:3], a[4], a[3]), constants),
    "no last block": lambda table, *rest: (table._replace(blocks=table.blocks - 1), *rest),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_mismatch_turns_it_off(monkeypatch, fault, checking):
    run = mock.Mock(side_effect=lambda *args, run=launch.run: run(*FAULTS[fault](*args)))
    monkeypatch.setattr(launch, "run", run)
    monkeypatch.setattr(self_check, "USUAL_CASES", [])
    with pytest.warns(RuntimeWarning, match="differs from torch's"):
        halved()
    halved()
    assert run.call_count == 1
    assert not fastclone.info().triton and "differs" in fastclone.info().triton_problem


@pytest.mark.usefixtures("either_lister")
def test_a_compiler_that_fails_turns_it_off(monkeypatch, jobs, checking):
    error = RuntimeError("in this line\nFailed to find C compiler")
    monkeypatch.setattr(launch, "constants", mock.Mock(side_effect=error))
    with pytest.warns(RuntimeWarning, match="RuntimeError: Failed to find C compiler"):
        halved()
    assert not jobs and "C compiler" in str(fastclone.info())


@pytest.mark.usefixtures("either_lister")
@pytest.mark.parametrize("cause", ["FASTCLONE_DISABLE_TRITON", "imported", "interpreter"])
def test_where_it_cannot_serve_torchs_operators_do_in_silence(monkeypatch, jobs, cause):
    if cause == "imported":
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, "fastclone._write.kernel.program", raising=False)
        monkeypatch.setattr(launch, "program", IMPORT_PROGRAM)
    elif cause == "interpreter":
        monkeypatch.setattr(launch, "program", triton_kernel.interpreted_program)
    else:
        monkeypatch.setenv(cause, "1")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        halved()
    assert not jobs and not fastclone.info().triton and cause in fastclone.info().triton_problem


def capturing():
    return mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True)


@pytest.mark.usefixtures("either_lister")
def test_a_capture_takes_torchs_operators(jobs):
    with capturing():
        halved()
    assert not jobs
    halved()
    assert jobs == ["lerp"]


@pytest.mark.usefixtures("either_lister")
def test_a_captured_16_bit_update_needs_a_warm_up():
    target, source = model(torch.bfloat16), model(torch.bfloat16)
    before = kit.values(target)
    with capturing(), pytest.raises(RuntimeError, match="Warm up"):
        ema_update(target, source, decay=0.9)
    kit.assert_holds(target, before)


@pytest.mark.parametrize(
    ("options", "updates"),
    [({}, 0), ({"update_every": 2}, 1), ({"decay": lambda count: count / (count + 9)}, 1)],
)
def test_a_capture_of_an_update_that_depends_on_the_count_is_refused(options, updates):
    net = model()
    ema = EMA(net, **{"decay": 0.9} | options)
    for _ in range(updates):
        ema.update(net)
    with capturing(), pytest.raises(RuntimeError, match="every replay"):
        ema.update(net)
    assert ema.n_averaged == updates


@pytest.mark.parametrize("warms_up_by", ["kernel", "operators"])
def test_the_same_captured_operators_round_otherwise_each_time(monkeypatch, warms_up_by, checking):
    """Copies of one EMA make the very same calls, as replays do."""
    monkeypatch.setattr(self_check, "USUAL_CASES", [])
    monkeypatch.setenv("FASTCLONE_DISABLE_TRITON", str(int(warms_up_by == "operators")))
    first, net = (nn.Linear(30, 30, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    ema = EMA(net, decay=0.9, dtype=torch.bfloat16)
    ema.update(first)
    ema.update(net)

    def updated():
        (again := copy.deepcopy(ema)).update(net)
        return again.module.weight

    assert torch.equal(updated(), updated())
    with capturing():
        assert (updated() != updated()).float().mean() > 0.15


@pytest.mark.real_gpu("graphs")
def test_replays_of_a_16_bit_update_have_fresh_noise(checking):
    target = torch.ones(1 << 16, dtype=torch.bfloat16, device="cuda")
    source = torch.full_like(target, 1.04, dtype=torch.float32)
    ema_update(target, source, decay=0.98)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ema_update(target, source, decay=0.98)
    for _ in range(19):
        graph.replay()
    assert target.float().mean().item() == pytest.approx(1.04 - 0.04 * 0.98**20, abs=1e-3)
    assert (target > 1).float().mean() > 0.7
