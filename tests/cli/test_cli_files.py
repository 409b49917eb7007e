"""Output files appear whole or not at all."""

import os
import pty
import resource
from pathlib import Path

import pytest


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))


def test_a_file_is_replaced_and_keeps_its_mode(cli):
    path = Path("g.mlir")
    path.write_text("old")
    path.chmod(0o600)
    cli("graph", "-o", path)
    assert path.read_text() == cli("graph").stdout
    assert path.stat().st_mode & 0o777 == 0o600
    assert os.listdir() == ["g.mlir"]


def test_a_link_is_followed(cli):
    Path("link").symlink_to("real")
    cli("graph", "-o", "link")
    assert Path("link").is_symlink()
    assert Path("real").read_text() == cli("graph").stdout


def test_a_failed_write_keeps_the_old_file(cli):
    Path("g.mlir").write_text("old")
    cli.refuses("graph", "-o", "g.mlir", says="can't write g.mlir", preexec_fn=limit_file_size)
    assert Path("g.mlir").read_text() == "old"
    assert os.listdir() == ["g.mlir"]


def test_a_failed_compile_keeps_the_old_file(cli):
    Path("k.cu").write_text("old")
    cli.refuses("emit", "-", "--gpu", "h100", "-o", "k.cu", input="nonsense", says="<stdin>:1:")
    assert Path("k.cu").read_text() == "old"


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_standard_output(cli, name):
    graph = cli("graph").stdout
    assert cli("graph", "-o", name).stdout == graph
    Path("log").write_text("first\n")
    with open("log", "a") as log:
        cli("graph", "-o", name, stdout=log)
    assert Path("log").read_text() == "first\n" + graph


def test_a_fifo_is_written_in_place(cli):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        cli("graph", "-o", "pipe")
        assert reader.read() == cli("graph").stdout
    assert Path("pipe").is_fifo()


def test_a_full_standard_output(cli):
    with open("full", "w") as full:
        cli.refuses("graph", stdout=full, says="standard output", preexec_fn=limit_file_size)


@pytest.mark.parametrize(
    ("path", "says"), [("no/where", "folder doesn't exist"), (".", "is a folder"), ("", "empty")]
)
def test_paths_that_cannot_be_written(cli, path, says):
    cli.refuses("graph", "-o", path, says=says)


@pytest.mark.parametrize("line", ["emit --gpu h100 --format cubin", "run -o -"])
def test_no_binary_on_a_terminal(cli, line):
    ours, theirs = pty.openpty()
    with os.fdopen(ours), os.fdopen(theirs, "w") as terminal:
        cli.refuses(*line.split(), stdout=terminal, says="terminal; add -o")
