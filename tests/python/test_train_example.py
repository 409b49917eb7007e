"""examples/train.py."""

import runpy
from pathlib import Path

import pytest

MAIN = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train.py"))["main"]
SMALL = ["--device=cpu", "--steps=40", "--batch=4", "--length=32", "--layers=1", "--heads=1"]
SMALL += ["--size=32"]


def assert_learns(capsys, arguments):
    MAIN(arguments)
    _, first, *_, last = (line.split() for line in capsys.readouterr().out.splitlines())
    assert float(last[1]) < 0.7 * float(first[1])


def test_a_small_model_learns(capsys):
    assert_learns(capsys, SMALL)


def test_the_full_model_learns(cuda, capsys):
    assert_learns(capsys, [])


def test_it_fails_if_the_table_gets_no_gradient(monkeypatch):
    def frozen(attention):
        return lambda q, k, v, table: attention(q, k, v, table.detach())

    monkeypatch.setitem(MAIN.__globals__, "fuse", frozen)
    with pytest.raises(SystemExit, match="parted"):
        MAIN(SMALL)
