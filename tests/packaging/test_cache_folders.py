"""Where binaries are kept, and which folders are trusted."""

import os
import shutil
from pathlib import Path

import pytest
from sandbox import Sandbox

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


def test_with_no_safe_folder_the_warning_names_the_override(box):
    for name in ("home", "tmp"):
        (box.root / name).chmod(0o777)
    out, err = box.run("print(load())")
    assert out == "None"
    assert "other users can write there" in err
    assert "FASTCLONE_CACHE_DIR" in err
