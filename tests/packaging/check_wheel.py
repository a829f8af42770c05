"""The wheel that WHEEL names, with real torches in new environments: `make test-wheel`.

Not named test_*, so that no other run collects it: each environment takes minutes and gigabytes.
"""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from sandbox import REPOSITORY, run

from scripts.wheels import TORCHES, python_with, tag

WHEEL = Path(os.environ["WHEEL"]).absolute()
OTHER_TORCH = os.environ.get("OTHER_TORCH") or "2.12.1"
BEHAVIOUR = ["tests/deepcopy", "tests/clone", "tests/inplace", "tests/update", "tests/snapshot"]

FIRST_COPY = """
import json, sys, warnings
warnings.filterwarnings("ignore", "Failed to initialize NumPy")
opened = set()

def note(event, arguments):
    if event == "import" and arguments[0] == "fastclone._C":
        opened.add(arguments[1])

sys.addaudithook(note)
import fastclone, torch

model = torch.nn.Linear(2048, 2048)
copy = fastclone.deepcopy(model)
assert torch.equal(copy.weight, model.weight) and copy.weight.data_ptr() != model.weight.data_ptr()
print(json.dumps({"opened": sorted(opened), "binary": fastclone.info().binary}))
"""


def first_copy(python, home, has_compiler):
    """The binary in use, each that the process tried to open, and what it told the user."""
    tools = {} if has_compiler else {"CXX": None, "PATH": home}
    folders = {"FASTCLONE_CACHE_DIR": home / "cache", "TMPDIR": home}
    result = run(python, "-I", "-c", FIRST_COPY, cwd=home, **tools, **folders)
    report = json.loads(result.stdout)
    return report["binary"], report["opened"], result.stderr


def test_it_holds_a_binary_for_each_torch_and_no_other_library():
    with zipfile.ZipFile(WHEEL) as archive:
        paths = [Path(name) for name in archive.namelist()]
    libraries = [path for path in paths if {".so", ".dylib"} & set(path.suffixes)]
    held = [path.parent.name.partition("-")[0] for path in libraries]
    assert sorted(held) == sorted({f"torch{version}" for version in TORCHES})
    assert ("-manylinux" if sys.platform == "linux" else "-macosx") in WHEEL.name


@pytest.mark.parametrize("build", ["+cpu", ""], ids=["cpu", "default"])
@pytest.mark.parametrize("version", TORCHES)
def test_a_packed_torch_needs_no_compiler(tmp_path, version, build):
    requirement = f"torch==={version}{build}"  # `==` would take any build
    offered = run(sys.executable, "-m", "pip", "index", "versions", "torch", cwd=tmp_path).stdout
    if build and version + build not in offered:
        pytest.skip(f"pip's indexes have no {requirement}")
    with python_with(requirement, WHEEL) as python:
        binary, opened, messages = first_copy(python, tmp_path, has_compiler=False)
        assert messages == ""
        assert opened == [binary]
        assert f"/site-packages/fastclone/_prebuilt/torch{version}-" in binary

        # Away from the checkout, whose own package would be imported.
        for folder in ("tests", "docs"):
            shutil.copytree(REPOSITORY / folder, tmp_path / folder)
        for file in ("pyproject.toml", "README.md"):
            shutil.copy(REPOSITORY / file, tmp_path)
        run(python, "-m", "pip", "install", f"{WHEEL}[test]", cwd=tmp_path)
        suite = [python, "-m", "pytest", "-q", "-m", "not (slow or soak)", *BEHAVIOUR]
        settings = {"FASTCLONE_CACHE_DIR": tmp_path / "cache", "TMPDIR": tmp_path}
        print(run(*suite, cwd=tmp_path, **settings).stdout.splitlines()[-1])
        assert not (tmp_path / "cache").exists()


def assert_builds_at_first_use(python, home):
    binary, opened, messages = first_copy(python, home, has_compiler=False)
    assert (binary, opened) == (None, [])
    assert "no C++ compiler was found" in messages

    binary, opened, messages = first_copy(python, home, has_compiler=True)
    assert "compiling once" in messages
    assert opened == [binary]
    assert Path(binary).is_relative_to(home / "cache")


def test_another_torch_opens_none_and_builds_at_first_use(tmp_path):
    assert OTHER_TORCH not in TORCHES, "set OTHER_TORCH to a version that is not packed"
    with python_with(f"torch=={OTHER_TORCH}", WHEEL) as python:
        assert_builds_at_first_use(python, tmp_path)


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_condas_build_of_a_packed_version_opens_none_and_builds_at_first_use(tmp_path):
    prefix = tmp_path / "conda"
    packages = ["python={}.{}".format(*sys.version_info), "pip", f"pytorch={TORCHES[0]}=cpu_*"]
    try:
        run(
            "micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", *packages, cwd=tmp_path
        )
        run(prefix / "bin/python", "-m", "pip", "install", WHEEL, cwd=tmp_path)
        assert_builds_at_first_use(prefix / "bin/python", tmp_path)
    finally:
        shutil.rmtree(prefix, ignore_errors=True)


@pytest.mark.skipif(sys.platform != "linux", reason="auditwheel is for Linux")
def test_tagging_refuses_a_wheel_whose_binary_would_be_rewritten(tmp_path, monkeypatch):
    (tmp_path / "extra.cpp").write_text("int extra() { return 1; }")
    run("c++", "-shared", "-fPIC", "extra.cpp", "-o", "libextra.so", cwd=tmp_path)
    with zipfile.ZipFile(WHEEL) as archive:
        archive.extractall(tmp_path / "tree")
    binary = next((tmp_path / "tree").rglob("*.so"))
    run("patchelf", "--add-needed", "libextra.so", binary, cwd=tmp_path)
    wheel = Path(shutil.make_archive(tmp_path / "wheel", "zip", tmp_path / "tree"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(SystemExit, match=rf"{binary.name}.*libextra"):
        tag(wheel.rename(tmp_path / WHEEL.name), tmp_path / "dist")
    assert not list((tmp_path / "dist").iterdir())


def test_a_folder_with_no_binary_makes_no_wheel(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path]
    with pytest.raises(AssertionError, match="holds no binary"):
        run(*build, cwd=REPOSITORY, FASTCLONE_BINARIES=tmp_path)
