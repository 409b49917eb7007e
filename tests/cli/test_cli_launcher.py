"""`attnc emit --launcher` and `--format plan`: files and refusals. tests/launcher runs them."""

import json
import os
import re
import resource
import signal
from pathlib import Path

import pytest

H100 = ("emit", "--gpu", "h100", "--head-dim", 64)
LAUNCHER = (*H100, "--launcher")


def files():
    return {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}


def test_the_files_and_their_names(cli, no_nvrtc):
    Path("src").mkdir()
    cli(*LAUNCHER, "-o", "src/attend.cu")
    cli(*LAUNCHER, "--name", "Other_2", "-o", "k-1.cu")
    written = files()
    assert set(written) == {"src/attend.cu", "src/attend.h", "k-1.cu", "Other_2.h"}
    assert "int attend(const attend_arguments* arguments," in written["src/attend.h"]
    assert re.search(r"attnc_view out; +// output \[B, H, M, 64\] bf16", written["Other_2.h"])


def test_the_kernels_are_those_of_plain_cuda(cli):
    cli(*LAUNCHER, "--backward", "-o", "k.cu")
    plain = cli(*H100, "--backward").stdout.partition("\n\n")[2].replace('extern "C" ', "")
    bodies = re.compile(r"#if IS_TARGET\n(.*?)#else\n  __trap\(\);\n#endif\n", re.DOTALL)
    kernels, count = bodies.subn(r"\1", files()["k.cu"])
    assert plain.replace("__CUDA_ARCH__", "900").rstrip() in kernels
    assert count == plain.count("__global__")


@pytest.mark.parametrize(
    ("name", "says"),
    [
        *((name, "C identifier") for name in ("", "2d", "a-b", "a b", "../a", "a\n#x", "naïve")),
        *((name, "reserves") for name in ("int", "class", "main", "__x", "_X", "errno")),
        *((name, "C library") for name in ("exp", "select")),
        ("attnc_launcher_k", "clash"),
        ("x" * 300, "longer than 200"),
    ],
)
def test_bad_names(cli, name, says):
    cli.refuses(*LAUNCHER, "--name", name, "-o", "k.cu", says=[says, "--name"])
    assert not files()


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--launcher -o my-kernel.cu", "'my-kernel'.*--name"),
        ("--launcher --name k", "standard output"),
        ("--launcher -o k.h", "two of the outputs"),
        ("--launcher --name k -o nowhere/k.cu", "folder doesn't exist"),
        ("--launcher --format ptx -o k.ptx", "drop --format"),
        ("--launcher --block-m 100 -o k.cu", "100"),
        ("--name k -o k.cu", "add --launcher"),
        ("--format plan --line-info -o k.json", "compiled code"),
    ],
)
def test_bad_flags(cli, line, says):
    cli.refuses(*H100, *line.split(), says=says)
    assert not files()


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink("k.cu", path)])
def test_no_source_is_replaced_without_its_header(cli, make):
    Path("k.cu").write_text("old")
    make("k.h")
    cli.refuses(*LAUNCHER, "-o", "k.cu", says=r"can't write k\.h")
    assert sorted(os.listdir()) == ["k.cu", "k.h"] and Path("k.cu").read_text() == "old"


def test_no_header_is_replaced_without_its_source(cli):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    cli(*LAUNCHER, "-o", "k.cu")
    before = files()
    cli.refuses(*LAUNCHER, "--lse", "-o", "k.cu", says=r"can't write k\.cu", preexec_fn=limit_files)
    assert files() == before


@pytest.mark.parametrize("flags", [["--launcher"], ["--format", "plan"]])
def test_one_kind_of_layer_at_a_time(cli, flags):
    config = {"model_type": "gemma2", "num_hidden_layers": 2, "num_attention_heads": 8}
    Path("config.json").write_text(json.dumps(config))
    command = ["emit", "--gpu", "h100", "--model", ".", *flags, "-o", "k.cu"]
    cli.refuses(*command, says="2 kinds of layer; choose one with --layer")
    assert set(files()) == {"config.json"}
    cli(*command, "--layer", "sliding")
    assert "window_left" in files()["k.cu"]


@pytest.mark.parametrize("name", [r"a\0A#error escaped\0A", r"a\22); escaped(); /* ??/ \5C"])
def test_a_graphs_name_stays_text(cli, name):
    graph = cli("graph").stdout.replace("@attention", f'@"{name}"')
    cli("emit", "--gpu", "h100", "-", "--launcher", "-o", "k.cu", input=graph)
    for text in files().values():
        assert "escaped" in text and "??" not in text
        code = re.sub(r'(?m)"(\\.|[^"\\\n])*"|//.*[^\\\n]$|attnc_\w+', "", text)
        assert "escaped" not in code


def test_the_plan_is_that_of_a_bundle_and_names_the_ptx(cli):
    flags = ["--gpu", "l4", "--head-dim", 64, "--seq", "8k", "--kv-seq", "8k"]
    Path("g.mlir").write_text(cli("graph", *flags[2:]).stdout)
    graph = ["g.mlir", *flags[:2]]
    text = cli("emit", *graph, "--format", "plan").stdout
    plan = json.loads(text)
    assert [tensor["name"] for tensor in plan["signature"]["tensors"]] == ["q", "k", "v", "out"]
    entries = re.findall(r"\.entry (\w+)", cli("emit", *graph, "--format", "ptx").stdout)
    assert {launch["kernel"] for launch in plan["steps"] + plan["stagings"]} == set(entries)
    cli("bundle", *graph, "-o", "k.bundle")
    assert text.strip().encode() in Path("k.bundle").read_bytes()
