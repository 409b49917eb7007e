"""Which NVRTC is taken, and that each supported one compiles the kernels at full speed."""

import os
import re
import resource
import shutil
import subprocess
from pathlib import Path

import pytest

# `tools/dev test` fetches the oldest that is supported, and the one that PyTorch 2.8 installs.
OLDER = [path for path in os.environ.get("ATTNC_TEST_OLDEST_NVRTC", "").split(":") if path]

SAMPLE = {
    "forward": "--causal",
    "variants": "--head-dim 64 --softcap 30 --window 99,0 --sinks --mask j%2==0",
    "folded-mask": "--mask j%16<8",
    "backward-dq-warpgroup": "--backward --lse --causal --schedule loop=dkdvdq-warpgroup",
    "backward-whole": "--backward --lse --head-dim 64 --softcap 30",
    "backward-dkdv-split": "--backward --lse --head-dim 192",
    "backward-apart": "--backward --lse --head-dim 64 --deterministic",
    "paged": "--head-dim 64 --page-size 16 --causal",
    "decode": "--head-dim 64 --decode --kv-heads 4 --page-size 16 --kv-dtype fp8",
    "latent": "--decode --latent --heads 128",
    "fp8": "--fp8 --causal",
    "int8": "--head-dim 64 --int8-qk",
    "ampere": "--gpu a100 --head-dim 64 --causal",
    "ampere-backward": "--gpu l4 --head-dim 32 --backward --lse",
    "indexer": str(Path(__file__).parents[1] / "lit/Inputs/indexer.mlir"),
}


@pytest.fixture(
    params=["default", *OLDER], ids=lambda path: (re.findall(r"\d+\.\d+\.\d+", path) or [path])[-1]
)
def nvrtc(request, monkeypatch):
    if request.param != "default":
        monkeypatch.setenv("ATTNC_NVRTC", request.param)


@pytest.mark.parametrize("case", SAMPLE)
def test_ptxas_gives_up_no_speed(cli, nvrtc, case, monkeypatch):
    monkeypatch.setenv("ATTNC_GPU", "h100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = cli("emit", *SAMPLE[case].split(), "--format", "cubin", "-o", "kernel")
    assert Path("kernel").read_bytes().startswith(b"\x7fELF")
    assert "(C75" not in result.stderr


def test_a_root_and_a_quotient_in_a_score_compile_fast(cli):
    def seconds(*flags):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        cli("emit", "--gpu", "h100", "--backward", "--lse", *flags, "--format", "cubin", "-o", "k")
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before

    assert seconds("--score", "s / sqrt(1 + abs(i - j))") < 3 * seconds("--score", "s")


def stand_in(folder, version, log=""):
    """An NVRTC of that version, laid out as on PyPI, whose cubins and logs say what we like."""
    major, minor = version.split(".")
    outputs = {"ProgramLog": log, "PTX": f"made by {version}", "CUBIN": "cubin"}
    source = f"int nvrtcVersion(int* a, int* b) {{ *a = {major}; *b = {minor}; return 0; }}"
    for name in ("GetErrorString", "CreateProgram", "DestroyProgram", "CompileProgram"):
        source += f"int nvrtc{name}() {{ return 0; }}"
    for name, text in outputs.items():
        source += f"int nvrtcGet{name}Size(void* p, long* n) {{ *n = {len(text) + 1}; return 0; }}"
        source += (
            f'int nvrtcGet{name}(void* p, char* s) {{ __builtin_strcpy(s, "{text}"); return 0; }}'
        )
    folder = Path(folder).absolute()
    folder.mkdir(parents=True)
    (folder / f"libnvrtc-builtins.so.{version}").touch()
    compiler = shutil.which("clang-22") or shutil.which("cc") or pytest.skip("needs a C compiler")
    command = [compiler, "-xc", "-", "-shared", "-fPIC", "-o", folder / f"libnvrtc.so.{major}"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder


def maker(cli, gpu="a100"):
    ptx = cli("emit", "--gpu", gpu, "--head-dim", 16, "--format", "ptx").stdout
    return ptx.removeprefix("made by ")


def search(monkeypatch, *folders):
    monkeypatch.delenv("ATTNC_NVRTC", raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", os.pathsep.join(map(str, folders)))


def test_a_warning_of_ptxas_is_shown_from_the_cache_too(cli, monkeypatch):
    log = "ptxas info    : (C7515) wgmma.mma_async instructions are serialized"
    monkeypatch.setenv("ATTNC_NVRTC", str(stand_in("nvrtc", "12.8", log)))
    for _ in range(2):
        assert "(C7515) wgmma" in cli("emit", "--gpu", "h100", "--format", "ptx").stderr


@pytest.mark.parametrize(("version", "why"), [("12.0", "can't compile"), ("12.3", "serializes")])
def test_an_old_nvrtc_is_refused(cli, monkeypatch, version, why):
    monkeypatch.setenv("ATTNC_NVRTC", str(stand_in("nvrtc", version)))
    says = [f"NVRTC {version}, which is too old", f"needs 12.4.*{why}.*backward", "pip install"]
    cli.refuses("emit", "--gpu", "h100", "--format", "ptx", says=says)


def test_the_newest_that_the_driver_runs(cli, mock_driver, monkeypatch):
    folders = [stand_in(version, version) for version in ("12.0", "12.6", "13.19", "12.19")]
    search(monkeypatch, mock_driver, *folders)
    assert maker(cli) == "13.19"
    monkeypatch.setenv("MOCK_DRIVER_VERSION", "12040")
    assert maker(cli) == "12.19"
    assert "NVRTC   ok       12.19" in cli("doctor").stdout
    assert maker(cli, "sm_110") == "13.19"  # no NVRTC 12 knows it
    monkeypatch.setenv("ATTNC_NVRTC", str(folders[1]))
    assert maker(cli) == "12.6"


def test_a_toolkits_version_is_in_its_links(cli, mock_driver, monkeypatch):
    toolkit = stand_in("cuda/lib64", "12.19")
    (toolkit / "libnvrtc-builtins.so.12.19").unlink()
    (toolkit / "libnvrtc.so.12").rename(toolkit / "libnvrtc.so.12.19.41")
    (toolkit / "libnvrtc.so.12").symlink_to("libnvrtc.so.12.19.41")
    search(monkeypatch, mock_driver, stand_in("pypi", "12.18"), toolkit)
    monkeypatch.setenv("MOCK_DRIVER_VERSION", "12040")
    assert maker(cli) == "12.19"
