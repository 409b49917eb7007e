"""The cache holds code: it is private, and nothing is taken from where others can write."""

import grp
import os
import pwd
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

SMALL = ("--head-dim", 16, "--heads", 2, "--seq", 64)
EMIT = ("emit", "--gpu", "a100", *SMALL)
TUNE = ("tune", *SMALL, "--candidates", 2, "--seconds", 0.01)
NOBODY = 65534

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def cache(cli):
    """With one entry."""
    cli(*EMIT)
    return Path(os.environ["ATTNC_CACHE_DIR"])


def inodes(folder):
    return {file.name: file.stat().st_ino for file in folder.iterdir()}


def assert_unused(cli, folder, says):
    """An entry that is read gets a new time."""
    for file in folder.iterdir():
        os.utime(file, (1, 1))
    before = inodes(folder)
    notes = cli(*EMIT, "--format", "ptx").stderr
    assert notes.count("attnc: note:") == 1
    for report in (notes, cli("doctor").stdout):
        assert all(words in report for words in [*says, "isn't used", "ATTNC_CACHE_DIR"]), report
    assert inodes(folder) == before
    assert all(file.stat().st_mtime == 1 for file in folder.iterdir())


@pytest.mark.parametrize(("umask", "tuning"), [(0, None), (0o002, "a/b/c/d/t.json"), (0o277, None)])
def test_all_is_private_under_any_umask(cli, mock_driver, monkeypatch, umask, tuning):
    monkeypatch.setenv("ATTNC_CACHE_DIR", "a/b/c/")
    if tuning:
        monkeypatch.setenv("ATTNC_TUNING", tuning)
    cli(*TUNE, umask=umask)
    cli(*EMIT, "--format", "ptx", "--line-info", umask=umask)
    paths = list(Path().rglob("*"))
    assert {path.suffix for path in paths} == {"", ".attnc", ".cu", ".json", ".lock"}
    for path in paths:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


def test_a_folder_that_everyone_can_write(cli, cache):
    cache.chmod(0o777)
    assert_unused(cli, cache, ["every user can write", f"chmod 700 {cache}"])
    cache.chmod(0o700)
    assert not cli(*EMIT).stderr


def test_a_sticky_folder_is_no_cache_but_may_hold_one(cli, cache, monkeypatch):
    cache.chmod(0o1777)
    assert_unused(cli, cache, ["every user can write"])
    assert "chmod" not in cli(*EMIT).stderr
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(cache / "mine"))
    assert not cli(*EMIT).stderr
    assert inodes(cache / "mine")


def test_a_link_counts_as_its_target(cli, cache, monkeypatch):
    Path("link").symlink_to(cache)
    monkeypatch.setenv("ATTNC_CACHE_DIR", "link")
    assert not cli(*EMIT).stderr
    cache.chmod(0o707)
    assert_unused(cli, cache, ["every user can write"])


@as_root
def test_a_folder_of_another_user(cli, cache):
    os.chown(cache, NOBODY, -1)
    assert_unused(cli, cache, ["another user"])


@as_root
@pytest.mark.parametrize("group", [0, NOBODY])
def test_a_folder_that_a_group_can_write(cli, cache, group):
    os.chown(cache, -1, group)
    cache.chmod(0o775)
    assert_unused(cli, cache, ["its group", "chmod 700"])


def test_a_group_of_one_is_no_other_user(cli, monkeypatch):
    """So a cache that was made under a umask of 002 still serves."""
    users = [user for user in pwd.getpwall() if os.geteuid() in (0, user.pw_uid) and user.pw_gid]
    groups = {(group.gr_name, group.gr_gid) for group in grp.getgrall() if not group.gr_mem}
    user = next((user for user in users if (user.pw_name, user.pw_gid) in groups), None)
    if user is None:
        pytest.skip("needs a user with a group of their own")
    with tempfile.TemporaryDirectory() as home:
        cli.program = shutil.copy(cli.program, home)  # to where that user can reach it
        os.chown(home, user.pw_uid, user.pw_gid)
        monkeypatch.setenv("ATTNC_CACHE_DIR", f"{home}/cache")
        as_user = {"user": user.pw_uid, "group": user.pw_gid, "cwd": home}
        cli(*EMIT, **as_user)
        (entry,) = Path(home, "cache").iterdir()
        entry.parent.chmod(0o775)
        entry.chmod(0o664)
        before = inodes(entry.parent)
        assert not cli(*EMIT, **as_user).stderr
        assert inodes(entry.parent) == before


@pytest.mark.parametrize("fault", ["writable", "linked", pytest.param("foreign", marks=as_root)])
def test_an_entry_that_others_could_have_written_is_made_anew(cli, cache, fault):
    (entry,) = cache.iterdir()
    if fault == "writable":
        entry.chmod(0o666)
    elif fault == "linked":
        entry.symlink_to(entry.rename(Path("elsewhere").absolute()))
    else:
        os.chown(entry, NOBODY, -1)
    cli(*EMIT)
    status = entry.lstat()
    assert (status.st_mode, status.st_uid) == (stat.S_IFREG | 0o600, os.geteuid())


def test_a_tuning_file_that_others_can_write(cli, cache, mock_driver):
    cli(*TUNE)
    (cache / "tuning.json").chmod(0o666)
    notes = cli("bundle", *SMALL, "--gpu", "h100", "-o", "b").stderr
    assert "tuning.json is ignored" in notes and "tuned schedules" not in notes


def test_a_tuning_file_in_a_shared_folder_must_be_named(cli, cache, mock_driver, monkeypatch):
    cli(*TUNE)
    cache.chmod(0o777)
    bundle = ("bundle", *SMALL, "--gpu", "h100", "-o", "b")
    assert "tuned schedules" not in cli(*bundle).stderr
    cli.refuses(*TUNE, says="can't keep a winner.*every user can write")
    monkeypatch.setenv("ATTNC_TUNING", str(cache / "tuning.json"))
    assert "tuned schedules" in cli(*bundle).stderr
