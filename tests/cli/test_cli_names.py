"""A graph may use any name: those of the templates, of CUDA and of C++ too."""

import re
from pathlib import Path

import pytest

TEMPLATES = Path(__file__).parents[2] / "templates"
OTHERS = """
and asm assert alloca auto bitand break case catch char class co_await compl concept const_cast
consteval constinit cudaStreamLegacy decltype default delete do double enum errno explicit export
friend goto linux long main mutable namespace new noexcept not NULL nullptr offsetof operator or
private protected public register requires short signed static stdin switch this throw try typedef
typeid typeof union unix virtual warpSize wchar_t while xor __CUDA_ARCH__ INFINITY NAN _ __ _1 a.b
"""

GRAPHS = {
    "forward": "--gpu h100 --alibi --score sqrt(abs(s))+exp(s)+log(s*s+1) --mask j%3==0",
    "backward": "--gpu h100 --backward --lse --schedule loop=dkdvdq|dkdvdq-warpgroup",
    "paged": "--gpu a100 --decode --page-size 16 --append --kv-dtype int8",
    "narrow": "--gpu h100 --fp8",
}


def words_in(code):
    return set(re.findall(r"\b[A-Za-z_]\w*", re.sub(r"//.*", "", code)))


@pytest.mark.parametrize("flags", GRAPHS.values(), ids=GRAPHS)
def test_values_named_after_every_word(cli, flags):
    """Each is declared where a role starts, and so would hide that word from all of it."""
    cli("emit", *flags.split(), "--head-dim", 64, "--dump-dir", "dump")
    steps = {path.name[3:]: path.read_text() for path in Path("dump").iterdir()}
    words = words_in(steps["kernel.cu"]) | set(OTHERS.split())
    words |= {word for path in TEMPLATES.iterdir() for word in words_in(path.read_text())}
    assert {"tabulate", "fabsf", "UNROLL"} < words
    values = "%one_7777 = arith.constant 1 : i32\n" + "".join(
        f"%{word}_8888 = arith.addi %one_7777, %one_7777 : i32\n" for word in sorted(words)
    )
    graph, roles = re.subn(
        r"tile\.role .*\n.*\n", lambda role: role[0] + values, steps["assign-shared-memory.mlir"]
    )
    assert roles
    gpu = flags.split()[:2]
    assert cli("emit", "-", *gpu, input=graph).stdout.count(" = 1 + 1;") == roles * len(words)
    assert cli("emit", "-", *gpu, "--format", "ptx", input=graph).stdout == steps["kernel.ptx"]


@pytest.mark.parametrize(
    "names",
    [
        "tabulate addToTiled writeTiles fastExp2 warpSize map filled uniform int",
        "copy16 class threadIdx lookUp min max unix bf16 kRoleWarps",
    ],
)
def test_the_names_of_a_signature(cli, names):
    graph = cli("graph", "--head-dim", 64, "--causal", "--alibi", "--lse").stdout
    usual = ["attention", "q", "k", "v", "slopes", "scale", "out", "M", "N"]
    renamed = dict(zip(usual, names.split(), strict=True))
    graph = re.sub(r"(?<![.\w])\w+\b(?!\.)", lambda word: renamed.get(word[0], word[0]), graph)
    gradients = ",".join(renamed[name] for name in "qkv")
    command = ("emit", "-", "--gpu", "h100", "--gradients", gradients, "--format", "ptx")
    assert (
        f".entry attnc_{renamed['attention']}Backward_kernel" in cli(*command, input=graph).stdout
    )


def test_names_that_hide_nothing_stay_as_they_are(cli):
    graph = cli("graph", "--alibi").stdout.replace("%slopes", "%row")
    assert "const View<float, 1> row," in cli("emit", "-", "--gpu", "h100", input=graph).stdout
