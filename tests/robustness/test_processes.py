"""Forks, workers, exits and exhausted memory, each in a process of its own with a deadline."""

import pathlib
import subprocess
import sys
import textwrap

import pytest

import fastclone

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc"),
]

PRELUDE = """
import copy, gc, os, signal, sys, threading, time
import torch
from torch import nn

def network():
    return nn.Sequential(nn.Linear(2000, 1000), nn.Linear(100, 100))

def small_layers():
    return nn.Sequential(*(nn.Linear(100, 100) for _ in range(300)))

def same(a, b):
    # NumPy, because torch's own comparison would use its thread pool.
    pairs = zip(a.parameters(), b.parameters(), strict=True)
    return all((p.detach().numpy() == q.detach().numpy()).all() for p, q in pairs)

def in_child(work):
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0

torch.set_num_threads(2)
"""


@pytest.fixture
def run(tmp_path):
    def run(body):
        root = pathlib.Path(__file__).parents[2]
        script = tmp_path / "script.py"
        script.write_text(f"{PRELUDE}sys.path.insert(0, {str(root)!r})\n{textwrap.dedent(body)}")
        done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=240)
        assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr[-4000:]

    return run


PAUSES = {
    "import": "frame.f_code.co_name == '<module>' and '_pipeline' in frame.f_code.co_filename",
    "cached property": "frame.f_code.co_name == 'inert_functions'",
}


@pytest.mark.native
@pytest.mark.parametrize("is_there", PAUSES.values(), ids=PAUSES)
def test_a_fork_while_another_thread_could_hold_a_lock(run, is_there):
    run(f"""
        import fastclone
        source, arrived = nn.Linear(2, 2), threading.Event()
        def pause(frame, event, arg):
            if not arrived.is_set() and {is_there}:
                arrived.set()
                time.sleep(0.5)
        threading.settrace(pause)
        threading.Thread(target=lambda: fastclone.clone(source, drop=())).start()
        assert arrived.wait(120)
        in_child(lambda: same(fastclone.clone(source, drop=()), source))
        print("done")
    """)


@pytest.mark.native
def test_a_fork_during_a_copy(run):
    run("""
        import fastclone
        source, stop = network(), threading.Event()
        survivor = [fastclone.deepcopy(source)]
        def keep_copying():
            while not stop.is_set():
                fastclone.deepcopy(source), fastclone.clone(source)
        thread = threading.Thread(target=keep_copying)
        thread.start()
        def child():
            intact = same(survivor.pop(), source)
            return intact and gc.isenabled() and same(fastclone.clone(source), source)
        try:
            for _ in range(15):
                in_child(child)
        finally:
            stop.set()
        thread.join()
        assert same(survivor[0], source)
        print("done")
    """)


def test_a_child_that_is_the_first_to_import_fastclone(run):
    run("""
        import fastclone._native
        source = small_layers()
        torch.ones(1 << 20).sum()  # starts the thread pool
        def child():
            import fastclone
            return same(fastclone.deepcopy(source), source)
        in_child(child)
        print("done")
    """)


def test_small_tensors_do_not_start_the_pool_that_a_child_would_hang_on(run):
    run("""
        import fastclone
        source = small_layers()
        copied = fastclone.deepcopy(source)
        in_child(lambda: torch.ones(1 << 20).sum() == 1 << 20)
        assert same(copied, source)
        print("done")
    """)


def test_data_loader_workers_and_other_processes(run):
    run("""
        import fastclone
        import torch.multiprocessing as mp

        class Copies(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                made = snapshot.clone() if index % 2 else fastclone.deepcopy(inherited)
                weight = made[0].weight.detach()
                weight += index
                return weight

        def add_one(model):
            model[0].weight.detach().add_(1)

        if __name__ == "__main__":
            source = network()
            inherited, snapshot = fastclone.clone(source), fastclone.Snapshot(source)
            loader = torch.utils.data.DataLoader(
                Copies(), batch_size=None, num_workers=2, multiprocessing_context="fork"
            )
            for index, weight in enumerate(loader):
                assert torch.equal(weight, source[0].weight + index)
            for sent in (inherited, snapshot.clone()):
                process = mp.get_context("spawn").Process(target=add_one, args=(sent,))
                process.start()
                process.join()
                assert torch.equal(sent[0].weight, source[0].weight + 1)
            assert same(snapshot.clone(), source)
            print("done")
    """)


@pytest.mark.native
def test_exit_with_copies_alive_and_one_in_progress(run):
    run("""
        import atexit, fastclone
        source = network()
        snapshot = fastclone.Snapshot(source)
        alive = [fastclone.deepcopy(source), fastclone.clone(source), snapshot.clone()]
        alive.append(alive)
        started = threading.Event()
        class Slow:
            def __deepcopy__(self, memo):
                started.set()
                while True:
                    time.sleep(0.001)
        threading.Thread(target=fastclone.deepcopy, args=([source, [Slow()]],), daemon=True).start()
        started.wait()
        atexit.register(lambda: same(fastclone.deepcopy(source), source) and print("done"))
    """)


def test_exit_while_a_copy_frees_its_temporaries(run):
    run("""
        import fastclone
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.01)
        class Source:
            def __getstate__(self):
                return {"temporary": Slow()}
        def copy_forever():
            while True:
                fastclone.deepcopy(Source())
        fastclone.deepcopy(Source())
        for _ in range(4):
            threading.Thread(target=copy_forever, daemon=True).start()
        time.sleep(0.3)
        print("done")
    """)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python's own frames take C stack")
def test_deep_nesting_in_a_thread_with_a_small_stack(run):
    run("""
        import fastclone
        source, copies = [], []
        for _ in range(450):
            source = {"inner": source}
        fastclone.deepcopy(source)
        threading.stack_size(96 << 10)
        thread = threading.Thread(target=lambda: copies.append(fastclone.deepcopy(source)))
        thread.start()
        thread.join()
        assert copies == [source]
        print("done")
    """)


def test_running_out_of_memory(run):
    run("""
        import resource, fastclone
        source = nn.ParameterList(torch.ones(1 << 24) for _ in range(8))
        fastclone.clone(network()), fastclone.Snapshot(network()).clone()
        def address_space():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[0]) * resource.getpagesize()
        before = address_space()
        resource.setrlimit(resource.RLIMIT_AS, (before + (200 << 20), -1))
        for copier in (fastclone.deepcopy, fastclone.clone, fastclone.Snapshot):
            try:
                copier(source)
            except RuntimeError as error:
                assert "memory" in str(error)
            else:
                raise AssertionError("it should not have fitted")
            assert address_space() < before + (32 << 20)
        assert gc.isenabled() and all(p.min() == p.max() == 1 for p in source)
        print("done")
    """)


@pytest.mark.native
def test_kept_pages_through_a_fork_a_failed_allocation_and_exit(run):
    if fastclone.info().huge_pages == "unavailable":
        pytest.skip("nothing is mapped on this system")
    run("""
        import resource, fastclone
        os.environ["FASTCLONE_KEEP_SECONDS"] = "1000"
        def kept():
            return fastclone.info().cached_bytes
        def threads():
            return len(os.listdir("/proc/self/task"))
        def loop(source):
            return all(same(fastclone.deepcopy(source), source) for _ in range(3)) and kept() > 0

        torch.set_num_threads(1)
        source, before = network(), threads()
        fastclone.deepcopy(source)
        assert threads() == before
        survivor = fastclone.deepcopy(source)
        assert loop(source) and threads() == before + 1

        def child():
            assert kept() == 0 and loop(network())
            os.environ["FASTCLONE_KEEP_SECONDS"] = "0.1"
            fastclone.deepcopy(source)
            while kept() or threads() > 1:
                time.sleep(0.02)
            return same(survivor, source)
        in_child(child)
        assert kept() > 0 and same(survivor, source) and loop(source)

        # None fits into the kept pages, nor beside them. Only the first is large enough to be
        # mapped, and the second needs less for its data than for the tensors themselves.
        large = nn.ParameterList(torch.ones(1 << 20) for _ in range(32))
        shapes = (1, 33 << 20), (60_000, 1), (6000, 4000)
        for wanted in [[torch.ones(size) for _ in range(count)] for count, size in shapes]:
            assert loop(large)
            with open("/proc/self/statm") as file:
                used = int(file.read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (16 << 20), -1))
            copies = fastclone.deepcopy(wanted)
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
            assert kept() == 0 and all(map(torch.equal, copies, wanted))
            del copies
        # Exit must not wait for the timer.
        assert loop(source)
        print("done")
    """)


@pytest.mark.native
def test_each_python_allocation_failing_in_turn(run):
    pytest.importorskip("_testcapi")
    run("""
        import _testcapi, fastclone
        source = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        source.extra = [{"a": (1, [2])}, {3, 4}, nn.ReLU()]
        reference = fastclone.deepcopy(source)
        if sys.version_info >= (3, 12):
            # CPython itself crashes if it cannot allocate a function, as classifying a type does.
            for part in (source[1], source.extra, [True, None, 1, ""]):
                fastclone.deepcopy(part), fastclone.deepcopy(part, {})
        watched = [source, source[0], source[0].weight, source[1]._forward_hooks, source.extra]
        counts, failures = list(map(sys.getrefcount, watched)), 0
        for make_memo in (lambda: None, dict):
            for point in range(400):
                memo = make_memo()
                _testcapi.set_nomemory(point, point + 1)
                try:
                    fastclone.deepcopy(source[1], memo), fastclone.deepcopy(source.extra, memo)
                except MemoryError:
                    failures += 1
                finally:
                    _testcapi.remove_mem_hooks()
                assert gc.isenabled()
        del memo
        gc.collect()
        assert failures > 40 and same(source, reference)
        assert list(map(sys.getrefcount, watched)) == counts
        print("done")
    """)
