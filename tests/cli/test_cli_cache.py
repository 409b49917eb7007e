"""`attnc cache`, `attnc doctor`, and the disk cache as `emit` uses it."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

PTX = ("emit", "--gpu", "a100", "--head-dim", 32, "--format", "ptx")


def entries():
    """Each file of the cache, with its inode: one that is written again gets another."""
    files = Path(os.environ["ATTNC_CACHE_DIR"]).rglob("*")
    return {file: file.stat().st_ino for file in files if file.is_file()}


def test_path(cli, monkeypatch, tmp_path):
    assert cli("cache", "path").stdout == os.environ["ATTNC_CACHE_DIR"] + "\n"
    monkeypatch.delenv("ATTNC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cli("cache", "path").stdout == f"{tmp_path}/attnc\n"


def test_list_and_clear(cli):
    assert cli("cache", "list").stdout.startswith("0 entries")
    cli("emit", "--gpu", "a100")
    *rows, total = cli("cache", "list").stdout.splitlines()
    assert "a100" in rows[0]
    assert total.startswith(f"{len(rows)} entr")

    mine = Path(os.environ["ATTNC_CACHE_DIR"], "notes.txt")
    mine.write_text("mine")
    assert cli("cache", "clear").stdout.startswith(f"removed {len(rows)} entr")
    assert cli("cache", "list").stdout.startswith("0 entries")
    assert mine.read_text() == "mine"


def test_a_second_emit_writes_nothing(cli):
    ptx = cli(*PTX).stdout
    before = entries()
    assert before
    assert cli(*PTX).stdout == ptx
    assert entries() == before


@pytest.mark.parametrize("damage", [lambda b: b[:-100], lambda b: b[:-99] + b"?" * 99])
def test_a_damaged_entry_is_rebuilt(cli, damage):
    ptx = cli(*PTX).stdout
    damaged = {file: damage(file.read_bytes()) for file in entries()}
    for file, contents in damaged.items():
        file.write_bytes(contents)
    assert cli(*PTX).stdout == ptx
    assert all(file.read_bytes() != contents for file, contents in damaged.items())


def test_eight_processes_race(cli):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: cli(*PTX), range(8)))
    assert {(result.stdout, result.stderr) for result in results} == {(cli(*PTX).stdout, "")}


def test_a_cache_that_cannot_be_written(cli, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("ATTNC_CACHE_DIR", "file/cache")
    result = cli(*PTX)
    assert ".entry" in result.stdout
    assert result.stderr.count("attnc: note:") == 1
    assert re.search("cache +missing.*ATTNC_CACHE_DIR", cli("doctor").stdout)


def test_doctor_on_a_bare_machine(cli, no_gpu, no_nvrtc):
    report = cli("doctor").stdout
    assert re.search("^driver +(ok|missing)", report, re.MULTILINE)
    assert re.search("NVRTC +missing.*install", report)
    assert re.search("GPU +missing.*\n.*interpreter", report)
    assert re.search("cache +ok +0 entries", report)


def test_doctor_names_a_bad_variable(cli, monkeypatch):
    monkeypatch.setenv("ATTNC_GPU", "h1000")
    assert "ATTNC_GPU: unknown GPU" in cli("doctor").stdout


@pytest.mark.gpu
def test_doctor_with_a_gpu(cli):
    assert re.findall(r"^(\w+) +ok", cli("doctor").stdout, re.MULTILINE) == [
        "driver",
        "NVRTC",
        "GPU",
        "cache",
    ]
