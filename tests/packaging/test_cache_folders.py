"""Where binaries are kept, and which folders are trusted."""

import os
import shutil
import struct
from pathlib import Path

import pytest
from sandbox import Sandbox, finish, write

pytestmark = pytest.mark.packaging

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
STRANGER = 54321


@pytest.fixture
def box(tmp_path):
    sandbox = Sandbox(tmp_path)
    yield sandbox
    sandbox.close()


def root_in_use(box, **variables):
    return Path(box.run(command="build", **variables)[0]).parents[1]


def test_the_override_comes_before_xdg_and_xdg_before_home(box):
    xdg, override = box.root / "xdg", box.root / "override"
    assert root_in_use(box, XDG_CACHE_HOME="relative/so/invalid") == box.cache
    assert root_in_use(box, XDG_CACHE_HOME=xdg) == xdg / "fastclone"
    assert root_in_use(box, XDG_CACHE_HOME=xdg, FASTCLONE_CACHE_DIR=override) == override


def test_a_read_only_install_and_home_build_once_in_the_temporary_folder(box):
    # Permissions do not stop root, but nobody can create a folder under a file.
    home = box.root / "c++"
    installed = [box.site, *box.site.rglob("*")]
    for path in installed:
        path.chmod(0o555)
    assert root_in_use(box, HOME=home) == box.temporary_cache
    assert box.run(HOME=home) == ("42", "")
    assert {box.site, *box.site.rglob("*")} == set(installed)


def test_a_binary_shipped_in_the_package_serves_only_its_own_torch(box):
    box.run()
    shipped = box.cache.rename(box.package / "_prebuilt")
    assert root_in_use(box, CXX="absent++") == shipped
    box.install_torch(version="2.14.0")
    assert root_in_use(box) == box.cache


@pytest.mark.parametrize(
    ("level", "mode"),
    [(0, 0o777), (1, 0o777), (1, 0o1777), (2, 0o777), (3, 0o777)],
    ids=["binary", "folder", "sticky folder", "cache", "above the cache"],
)
def test_a_binary_that_others_could_write_is_not_loaded(box, level, mode):
    box.run()
    [box.binary(), *box.binary().parents][level].chmod(mode)
    assert box.run("print(load())", CXX="absent++")[0] == "None"
    assert root_in_use(box) == (box.temporary_cache if level else box.cache)


@as_root
@pytest.mark.parametrize("owner", [(STRANGER, -1), (-1, STRANGER)], ids=["user", "group"])
def test_a_cache_of_another_user_or_group_is_not_loaded(box, owner):
    box.run()
    box.cache.chmod(0o775)
    assert root_in_use(box) == box.cache  # the owner's own group is harmless
    os.chown(box.cache, *owner)
    assert root_in_use(box) == box.temporary_cache


def test_a_link_into_an_open_folder_is_not_followed(box):
    box.run()
    public = box.root / "public"
    public.mkdir()
    public.chmod(0o777)
    box.cache.symlink_to(shutil.move(box.cache, public))
    assert root_in_use(box) == box.temporary_cache


def test_a_lax_umask_does_not_spoil_the_cache(box):
    box.run("os.umask(0); load()")
    assert root_in_use(box, CXX="absent++") == box.cache


def open_to_all(*folders, mode=0o777):
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(mode)


def open_all_inside(folder):
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o777)


def assert_builds_once_in(box, root, **variables):
    before = box.builds
    assert root_in_use(box, **variables) == root
    assert box.run(**variables) == ("42", "")
    assert box.builds == before + 1


@pytest.mark.parametrize("mode", [0o1777, 0o777, 0o2777], ids=oct)
def test_open_cache_and_temporary_folders_get_a_private_one(box, mode):
    open_to_all(box.cache)
    open_to_all(box.root / "tmp", mode=mode)
    assert_builds_once_in(box, box.temporary_cache, FASTCLONE_CACHE_DIR=box.cache)


def test_an_open_cache_serves_where_there_is_no_temporary_folder(box):
    # Root can write to /tmp whatever its mode, so this stands in for a read-only system.
    write(
        box.site / "sitecustomize.py",
        "import tempfile\ntempfile._candidate_tempdir_list = list",
    )
    open_to_all(box.cache)
    assert_builds_once_in(box, box.cache / box.temporary_cache.name)


@as_root
def test_an_open_cache_serves_where_a_stranger_has_the_temporary_one(box):
    open_to_all(box.cache)
    box.temporary_cache.mkdir()
    os.chown(box.temporary_cache, STRANGER, STRANGER)
    assert_builds_once_in(box, box.cache / box.temporary_cache.name)


def let_a_stranger_write(path):
    """As `setfacl -m u:54321:rwx` does."""
    entries = [(1, 7, -1), (2, 7, STRANGER), (4, 5, -1), (16, 7, -1), (32, 5, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("this file system has no ACLs")


@pytest.mark.parametrize("level", [0, 1, 2], ids=["binary", "folder", "cache"])
def test_a_binary_that_an_acl_lets_another_user_write_is_not_loaded(box, level):
    box.run()
    let_a_stranger_write([box.binary(), *box.binary().parents][level])
    assert box.run("print(load())", CXX="absent++")[0] == "None"


def test_a_binary_is_written_without_a_group_write_bit_and_refused_with_one(box):
    box.run("os.umask(0o002); load()")
    assert not box.binary().stat().st_mode & 0o022
    box.binary().chmod(0o775)
    assert box.run("print(load())", CXX="absent++")[0] == "None"


def test_a_private_folder_that_is_swapped_during_the_build_is_still_the_one_used(box):
    open_to_all(box.root / "home", box.root / "tmp")
    process = box.start_held_build("print(load().answer, load().__file__)")
    moved = box.temporary_cache.rename(box.root / "tmp/moved")
    shutil.copytree(moved, box.temporary_cache)
    box.release()
    answer, binary = finish(process)[0].split()
    assert answer == "42" and Path(binary).is_relative_to(moved)
    assert not list(box.temporary_cache.rglob("*.so"))


@pytest.mark.parametrize("level", [0, 1, 2], ids=["binary", "folder", "private folder"])
@pytest.mark.parametrize("fault", ["open", "link"])
def test_nothing_that_others_could_write_is_loaded_from_a_private_folder(box, level, fault):
    open_to_all(box.root / "home", box.root / "tmp")
    binary = Path(box.run(command="build")[0])
    path = [binary, *binary.parents][level]
    if fault == "open":
        path.chmod(0o777)
    else:
        open_to_all(box.root / "public")
        path.symlink_to(shutil.move(path, box.root / "public"))
    assert box.run("print(load())", CXX="absent++")[0] == "None"


def test_a_shipped_binary_is_trusted_as_far_as_the_code_beside_it(box):
    box.run()
    shipped = box.cache.rename(box.package / "_prebuilt")
    open_all_inside(shipped)
    assert box.run("print(load())", CXX="absent++")[0] == "None"
    open_all_inside(box.site)
    assert root_in_use(box, CXX="absent++") == shipped


def test_with_no_safe_folder_the_warning_names_the_override(box):
    # As on a mount that shows every folder as open.
    code = """
        os.umask(0)
        make = os.mkdir
        os.mkdir = lambda path, mode: make(path, 0o777)
        print(load())
    """
    out, err = box.run(code)
    assert out == "None"
    assert "other users can write there" in err
    assert "FASTCLONE_CACHE_DIR" in err
