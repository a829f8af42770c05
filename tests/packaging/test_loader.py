"""First use: building once, rebuilding when needed, and going on without a compiler."""

import os
import shutil
import signal
import sys

import pytest
from sandbox import Sandbox, edit, finish, wait_for, write

pytestmark = pytest.mark.packaging

# Announces that this process found no binary and is about to wait for the lock.
WAITER = """
    from fastclone._native import build as _build
    acquire = _build._acquire
    _build._acquire = lambda lock: open(f"waiting-{os.getpid()}", "w").close() or acquire(lock)
    print(getattr(load(), "answer", None))
"""


@pytest.fixture
def box(tmp_path):
    sandbox = Sandbox(tmp_path)
    yield sandbox
    sandbox.close()


def test_first_use_says_so_in_one_line_and_later_ones_import_no_build_code(box):
    out, err = box.run()
    assert out == "42"
    assert len(err.splitlines()) == 1
    assert "compiling" in err

    code = "print(load().__name__, load() is load(), 'fastclone._native.build' in sys.modules)"
    assert box.run(code, CXX="missing") == ("fastclone._C True False", "")


@pytest.mark.parametrize("change", [{"version": "2.14.0"}, {"commit": "def"}, {"abi": False}])
def test_each_torch_has_a_binary_of_its_own(box, change):
    first, _ = box.run(command="build")
    box.install_torch(**change)
    assert box.run(command="build")[0] != first
    box.install_torch()
    assert box.run(command="build")[0] == first
    assert box.builds == 2


def test_a_free_threaded_python_has_a_binary_of_its_own(box):
    code = """
        from fastclone._native import cache
        for flags in ("", "t"):
            sys.abiflags, cache.EXTENSION_SUFFIXES = flags, [f".cpython-314{flags}-linux.so"]
            print(cache.key())
    """
    keys = [key.split("-")[-2:] for key in box.run(code)[0].splitlines()]
    (python, checksum), (other_python, other_checksum) = keys
    assert other_python == f"{python}t" and other_checksum != checksum


def test_changed_sources_recipe_and_flags_rebuild(box):
    box.run()
    edit(box.sources / "answer.h", "42", "NUMBER + 1")
    assert box.run(FASTCLONE_CXXFLAGS="-DNUMBER=1")[0] == "2"
    assert box.run(FASTCLONE_CXXFLAGS="'-DNUMBER=3 * 2'")[0] == "7"
    edit(box.package / "_native/compiler.py", "-O3", "-O1")
    box.run(FASTCLONE_CXXFLAGS="-DNUMBER=1")
    assert box.builds == 4


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:5000], lambda data: data[:4096].ljust(len(data), b"\0")],
    ids=["empty", "truncated", "zeroed"],
)
def test_a_corrupt_binary_is_rebuilt(box, damage):
    box.run()
    box.binary().write_bytes(damage(box.binary().read_bytes()))
    assert box.run()[0] == "42"
    assert box.run() == ("42", "")


def test_a_whole_binary_that_does_not_load_is_replaced(box):
    box.run()
    foreign = box.run("from fastclone._native.cache import file_name; print(file_name(b'other'))")[
        0
    ]
    box.binary().rename(box.binary().with_name(foreign)).write_bytes(b"other")
    assert box.run()[0] == "42"
    assert box.binary().name != foreign


def test_a_killed_build_blocks_nobody_and_leaves_nothing(box):
    builder = box.start_held_build()
    builder.kill()  # its compiler lives on, and must not hold the lock
    successor = box.start()
    wait_for(lambda: box.builds == 2)
    box.release()
    assert finish(successor)[0] == "42"
    assert {path.name for path in box.binary().parent.iterdir()} == {"lock", box.binary().name}


def test_a_stopped_builder_is_waited_for_only_so_long(box):
    builder = box.start_held_build()
    builder.send_signal(signal.SIGSTOP)
    box.release()
    code = (
        "from fastclone._native import build as _build; _build.MAX_WAIT = 0.3; print(load().answer)"
    )
    assert box.run(code)[0] == "42"
    builder.send_signal(signal.SIGCONT)
    assert finish(builder)[0] == "42"


def test_a_file_system_without_locks_still_builds(box):
    code = """
        import errno, fcntl
        def refuse(*arguments):
            raise OSError(errno.ENOLCK, "no locks")
        fcntl.lockf = refuse
        print(load().answer)
    """
    assert box.run(code)[0] == "42"


@pytest.mark.parametrize("answer", ["42", "None"], ids=["success", "failure"])
def test_eight_processes_build_once(box, answer):
    if answer == "None":
        write(box.sources / "broken.cpp", "#error broken")
    box.hold.touch()
    processes = [box.start(WAITER) for _ in range(8)]
    wait_for(lambda: len(list(box.root.glob("waiting-*"))) == 8)
    box.release()
    results = [finish(process) for process in processes]
    assert [out for out, _ in results] == [answer] * 8
    assert sum("compiling" in err for _, err in results) == box.builds == 1


def test_threads_all_get_the_one_module(box):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        modules = set(ThreadPoolExecutor(8).map(lambda _: load(), range(8)))
        print([module.answer for module in modules])
    """
    assert box.run(code)[0] == "[42]"
    assert box.builds == 1


def test_a_call_from_inside_the_load_gets_none(box):
    code = """
        from fastclone._native import cache as _cache
        key = _cache.key
        _cache.key = lambda: print(load()) or key()
        print(load().answer)
    """
    assert box.run(code)[0].split() == ["None", "42"]


def fork_during_a_build(box, child, parent=""):
    """What the two processes print, each running its line once a thread has begun to build."""
    code = f"""
        import threading, time
        threading.Thread(target=load).start()
        while not os.path.exists("builds"):
            time.sleep(0.02)
        if os.fork() == 0:
            {child}
        os.wait()
        {parent}
    """
    return finish(box.start_held_build(code))[0]


def test_a_child_forked_during_a_build_gets_the_module(box):
    child = "os.unlink('hold'); print(load().answer, flush=True); os._exit(0)"
    assert fork_during_a_build(box, child) == "42"
    assert box.builds == 1


def test_a_child_that_exits_during_a_build_does_not_disturb_it(box):
    assert fork_during_a_build(box, "sys.exit()", "os.unlink('hold'); print(load().answer)") == "42"


def test_an_interrupted_build_can_be_tried_again(box):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            load()
        except KeyboardInterrupt:
            os.unlink("hold")
            print("again", load().answer)
    """
    process = box.start_held_build(code)
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process)[0] == "again 42"


def test_no_compiler_is_one_warning_with_the_fixing_command(box):
    code = "import warnings; warnings.simplefilter('always'); print(load(), load())"
    out, err = box.run(code, CXX=None, PATH=box.root / "nowhere")
    assert out == "None None"
    assert err.count("RuntimeWarning") == 1
    assert "apt install g++" in err
    assert f"{sys.executable} -m fastclone build" in err
    assert box.run()[0] == "42"


def test_require_native_raises_at_every_call_and_builds_once(box):
    write(box.sources / "broken.cpp", "#error the reason")
    code = """
        for _ in range(2):
            try:
                load()
            except RuntimeError as error:
                print("the reason" in str(error))
    """
    assert box.run(code, FASTCLONE_REQUIRE_NATIVE=1)[0].split() == ["True", "True"]
    assert box.builds == 1


def test_disable_native_is_silent_and_wins(box):
    both = {"FASTCLONE_DISABLE_NATIVE": 1, "FASTCLONE_REQUIRE_NATIVE": 1}
    assert box.run("print(load())", **both) == ("None", "")
    assert box.run(FASTCLONE_DISABLE_NATIVE=0)[0] == "42"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"FASTCLONE_CXXFLAGS": "-include absent.h"}, "absent.h"),
        ({"FASTCLONE_CXXFLAGS": "'"}, "FASTCLONE_CXXFLAGS cannot be parsed"),
        ({"FASTCLONE_CXXFLAGS": "-DPyInit__C=other"}, "does not load"),
        ({"CXX": "absent++"}, "CXX names 'absent++'"),
    ],
)
def test_the_build_command_fails_with_the_cause(box, variables, message):
    out, err = box.run(command="build", status=1, **variables)
    assert out == ""
    assert message in err
    assert "Traceback" not in err


def test_the_info_command_reports_with_and_without_the_module(box):
    out, _ = box.run(command="info", CXX="absent++")
    assert "native      no (CXX names 'absent++'" in out
    out, _ = box.run(command="info")
    for row in ("torch       2.13.0", "native      yes", "threads     3", "huge pages  never"):
        assert row in out.splitlines()
    assert str(box.binary()) in out


def test_builds_in_an_awkward_path_with_no_tool_but_the_compilers_own(tmp_path):
    box = Sandbox(tmp_path / "a $b é")
    tools = tmp_path / "tools"
    tools.mkdir()
    for tool in ("as", "ld"):
        (tools / tool).symlink_to(shutil.which(tool))
    assert box.run(PATH=tools)[0] == "42"


def test_a_first_use_while_the_interpreter_exits_still_builds(box):
    assert box.run("import atexit; atexit.register(lambda: print(load().answer))")[0] == "42"


def test_long_complaints_about_both_units_are_all_reported(box):
    # Each is more than a pipe holds.
    write(box.sources / "broken.cpp", f"#error {'x' * 70_000} in the core")
    write(box.sources / "python/bindings.cpp", f"#error {'x' * 70_000} in the bindings")
    _, err = box.run(command="build", status=1)
    assert "in the core" in err
    assert "in the bindings" in err


def test_headers_under_the_prefix_are_found(box):
    site = box.root / "prefix/lib/python3/site-packages"
    site.mkdir(parents=True)
    (box.torch / "include").rename(box.root / "prefix/include")
    box.torch.rename(site / "torch")
    write(box.sources / "uses.cpp", "#include <ATen/ATen.h>\n#include <pybind11/pybind11.h>\n")
    assert box.run(PYTHONPATH=f"{box.site}:{site}")[0] == "42"
