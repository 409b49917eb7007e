"""`attnc emit --backward`."""

import re
from pathlib import Path

import pytest

BACKWARD = ("emit", "--backward", "--head-dim", 64, "--heads", 4, "--kv-heads", 2, "--causal")


@pytest.mark.parametrize("gpu", ["h100", "l4"])
def test_it_compiles_and_its_dumps_go_back_in(cli, gpu):
    cuda = cli(*BACKWARD, "--lse", "--gpu", gpu, "--dump-dir", "dumps").stdout
    assert re.findall(r"//   input  (\w+):", cuda) == [
        "q",
        "k",
        "v",
        "out",
        "lse",
        "d_out",
        "d_lse",
    ]
    assert re.findall(r"//   output (\w+):", cuda) == ["d_q", "d_k", "d_v"]
    *stages, _, ptx = sorted(Path("dumps").iterdir())
    assert "mma.sync" in ptx.read_text()
    for file in stages:
        assert cli("emit", file, "--gpu", gpu).stdout == cuda, file
    cli.refuses("emit", stages[0], "--backward", "--gpu", gpu, says="second derivatives")
    cli.refuses("emit", stages[-1], "--backward", "--gpu", gpu, says="already tiled")


def test_a_saved_lse_spares_a_pass(cli):
    with_lse, without = (cli(*BACKWARD, "--gpu", "h100", *x).stdout for x in (["--lse"], []))
    assert without.count("__launch_bounds__") == with_lse.count("__launch_bounds__") + 1


def test_what_has_no_backward_pass(cli):
    cli.refuses(*BACKWARD, "--gpu", "h100", "--page-size", 16, says="caches")
    Path("g.mlir").write_text(cli("graph").stdout.replace("%k:", "%x:").replace("%k ", "%x "))
    cli.refuses("emit", "g.mlir", "--backward", "--gpu", "h100", says="no input named 'k'")
