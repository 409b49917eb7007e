"""The walk-through's commands run, and its excerpts are in what they give."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/walkthrough.md").read_text()
FILES = {
    "Stage 1": "00-input.mlir",
    "Stage 2": "03-choose-schedule.mlir",
    "Stage 3": "04-tile-attention.mlir",
    "Stage 4": "06-assign-shared-memory.mlir",
    "CUDA": "07-kernel.cu",
}


def blocks(section):
    return re.findall(r"```\w*\n(.*?)```", PAGE.split(f"\n## {section}")[1].split("\n## ")[0], re.S)


def assert_excerpt(excerpt, whole):
    """Its parts between the cuts come in order. Lines may break elsewhere."""
    rest = " ".join(whole.split())
    for part in re.split(r"\.\.\.|\n", excerpt):
        part = " ".join(part.split())
        assert part in rest
        rest = rest[rest.index(part) + len(part) :]


@pytest.fixture
def dumps(cli):
    for command in re.search(r"```sh\n(.*?)```", PAGE, re.S)[1].splitlines():
        cli(*shlex.split(command)[1:])
    return Path("dumps")


@pytest.mark.parametrize("section", FILES)
def test_an_excerpt_is_in_its_dump(dumps, section):
    [excerpt] = blocks(section)
    assert_excerpt(excerpt, (dumps / FILES[section]).read_text())


def test_the_edits_give_what_is_shown(dumps, build_dir, monkeypatch):
    monkeypatch.setenv("PATH", str(build_dir / "bin"), prepend=":")
    shown = blocks("Editing a dump")
    for commands, output in zip(shown[::2], shown[1::2], strict=True):
        result = subprocess.run(commands, shell=True, capture_output=True, text=True)
        assert_excerpt(output, result.stdout + result.stderr)
