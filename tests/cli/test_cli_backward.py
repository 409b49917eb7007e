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
    assert ("wgmma" if gpu == "h100" else "mma.sync") in ptx.read_text()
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


def parameters(cuda, role):
    return re.findall(rf"//   {role} +(\w+):", cuda)


def test_gradients_names_the_inputs(cli):
    flags = "emit", "--head-dim", 64, "--sinks", "--gpu", "h100", "--gradients"
    assert parameters(cli(*flags, "v, sinks").stdout, "output") == ["d_v", "d_sinks"]
    cli.refuses(*flags, "slopes", says="no input named 'slopes'")
    cli.refuses(*flags, "q,q", says="named twice")


def test_deterministic_changes_the_backward_pass_alone(cli):
    def emitted(*flags):
        common = "--head-dim", 64, "--lse", "--gpu", "h100"
        return [cli("emit", *common, *flags, *x).stdout for x in ([], ["--deterministic"])]

    joint, apart = emitted("--backward")
    assert joint != apart and parameters(joint, "output") == parameters(apart, "output")
    assert len(set(emitted())) == 1


def test_dropout(cli):
    cuda = cli(*BACKWARD, "--gpu", "h100", "--dropout", 0.1).stdout
    assert "seed" in parameters(cuda, "input") and "dropout" in parameters(cuda, "scalar")
    assert "attn.random" in cli("graph", "--dropout", 1).stdout
    assert cli("graph", "--dropout", 0).stdout == cli("graph").stdout
    cli.refuses("graph", "--dropout", 1.5, says="from 0 to 1")
