"""Which of a release's binaries a torch is given. check_wheel.py does this with real torches."""

import shutil
from pathlib import Path

import pytest
from sandbox import Sandbox, write

pytestmark = pytest.mark.packaging

HEADERS = {"c10/core/TensorImpl.h": "a", "ATen/Config.h": "b", "pybind11/pybind11.h": "c"}
CUDA = {
    "ATen/Config.h": "d",
    "ATen/cuda/CUDAConfig.h": "e",
    "c10/cuda/macros.h": "f",
    "THC/a.h": "g",
}
# Prints each binary that the process tries to open, whether or not that works.
OPENED = """
    def report(event, arguments):
        if event == "import" and arguments[0] == "fastclone._C":
            print(arguments[1])
    sys.addaudithook(report)
    load()
"""


def install(box, version="2.13.0+cpu", headers=HEADERS, size=1, newline="\r\n", **facts):
    """Replaces the mock torch with a wheel of it, as an installer records one."""
    box.install_torch(version=version, **facts)
    library(box).write_bytes(bytes(size))
    libraries = sorted(box.torch.glob("lib/*"))
    lines = [
        "torch/__init__.py,sha256=h,1",
        *(f"torch/include/{name},sha256={checksum},1" for name, checksum in headers.items()),
        *(f"torch/lib/{path.name},sha256=i,{path.stat().st_size}" for path in libraries),
    ]
    write(record(box), "".join(line + newline for line in lines))


def library(box):
    return box.torch / "lib/libtorch_python.mock"  # under a name that the linker passes over


def record(box):
    return box.site / "torch-0.dist-info/RECORD"


def pack(box):
    """Builds a binary for the present torch, and moves it to where a release has it."""
    code = "from fastclone._native import cache; print(cache.release_key()); print(load().__file__)"
    key, binary = box.run(code)[0].splitlines()
    folder = box.package / "_prebuilt" / key
    folder.mkdir(parents=True)
    return Path(shutil.move(binary, folder))


def opened(box):
    return set(map(Path, box.run(OPENED, CXX="absent++")[0].splitlines()))


@pytest.fixture
def box(tmp_path):
    sandbox = Sandbox(tmp_path)
    install(sandbox)
    yield sandbox
    sandbox.close()


def test_each_release_gets_its_own_binary_in_every_build_of_it(box):
    first = pack(box)
    install(box, "2.14.1+cu130", HEADERS | CUDA, size=2, commit="def")
    second = pack(box)
    assert opened(box) == {second}
    install(box, "2.14.1", commit="def")
    assert opened(box) == {second}
    # As another installer lists the files.
    install(box, "2.13.0+cu126", dict(reversed((HEADERS | CUDA).items())), size=3, newline="\n")
    assert opened(box) == {first}


MISFITS = {
    "another release": lambda box: install(box, "2.13.1+cpu"),
    "a build from source": lambda box: install(box, "2.13.0a0+gitabc"),
    "another commit": lambda box: install(box, commit="Unknown"),
    "another C++ ABI": lambda box: install(box, abi=False),
    "a patched header": lambda box: install(box, headers=HEADERS | {"c10/core/TensorImpl.h": "z"}),
    "no header on record": lambda box: install(box, headers={}),
    "a replaced library": lambda box: library(box).write_bytes(bytes(2)),
    "no record": lambda box: record(box).unlink(),
    "an unreadable record": lambda box: record(box).unlink() or record(box).mkdir(),
    "a record that is no text": lambda box: record(box).write_bytes(b"\xff\0"),
}


def test_no_other_torch_opens_it(box):
    packed = pack(box)
    for name, change in MISFITS.items():
        assert opened(box) == {packed}
        change(box)
        assert opened(box) == set(), name
        shutil.rmtree(record(box).parent)
        install(box)


def test_another_torch_and_other_flags_build_at_first_use(box):
    pack(box)
    assert box.run(FASTCLONE_CXXFLAGS="-O1")[0] == "42"
    install(box, "2.14.1+cpu")
    assert box.run()[0] == "42"
    assert box.builds == 3


def test_a_packed_binary_that_was_rewritten_is_not_opened(box):
    packed = pack(box)
    packed.write_bytes(packed.read_bytes() + b"\0")
    assert opened(box) == set()
    assert box.run()[0] == "42"


def test_a_stale_record_does_not_hide_the_true_one(box):
    packed = pack(box)
    for name in ("torch-+.dist-info", "torch-9.dist-info"):
        write(box.site / name / "RECORD", record(box).read_text().replace(",1", ",2"))
    assert opened(box) == {packed}


def test_a_binary_built_at_first_use_serves_only_that_build(box):
    box.run()
    install(box, "2.13.0+cu130", HEADERS | CUDA, size=2)
    assert opened(box) == set()
