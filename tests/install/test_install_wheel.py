"""The wheel, installed in a virtual environment that holds nothing else."""

import importlib.util
import platform
import re
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-index", "--no-deps"]


@pytest.fixture(scope="module")
def wheel(run, root, build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(
        *PIP,
        "wheel",
        *OFFLINE,
        "--no-build-isolation",
        "-w",
        folder,
        root,
        ATTNC_PREBUILT=build_dir,
    )
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def home(run, wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    run(*PIP, "--python", folder / "bin/python", "install", *OFFLINE, wheel)
    return folder


def lend(folder, *packages):
    """A folder for PYTHONPATH, with only these of the tests' own packages."""
    for name in packages:
        (source,) = importlib.util.find_spec(name).submodule_search_locations
        (folder / name).symlink_to(source)
    return folder


def test_it_is_small_typed_and_for_any_python(wheel, root, version):
    assert wheel.name == f"attnc-{version}-py310-none-linux_{platform.machine()}.whl"
    assert wheel.stat().st_size < 20e6
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
        metadata = archive.read(f"attnc-{version}.dist-info/METADATA").decode()
    sources = {str(path.relative_to(root / "python")) for path in root.glob("python/**/*.py")}
    assert held == sources | {"attnc/py.typed", "attnc/bin/attnc", "attnc/lib/libattnc.so"}
    assert "Requires-Python: >=3.10\n" in metadata
    requirements = re.findall(r"(?m)^Requires-Dist: (.*)", metadata)
    assert requirements and all("extra ==" in line for line in requirements)


def test_it_needs_no_llvm(home, check_stands_alone):
    (package,) = home.glob("lib/*/site-packages/attnc")
    check_stands_alone(package / "lib/libattnc.so")
    check_stands_alone(package / "bin/attnc")


def test_the_command(run, home, version):
    attnc = home / "bin/attnc"
    assert version in run(attnc, "--version")
    assert version in run(home / "bin/python", "-m", "attnc", "--version")
    run(attnc, "run", "--device", "cpu", "--heads", 2, "--seq", 40, "--causal", "--check")
    assert "--nonsense" in run(attnc, "emit", "--nonsense", fails=True)


def test_the_package_without_torch(run, home, root, version, tmp_path):
    python = home / "bin/python"
    printed = run(python, "-c", "import attnc; print(attnc.__version__, attnc.__file__)")
    assert printed.startswith(f"{version} {home}")
    assert "No module named 'torch'" in run(python, "-c", "import attnc.torch", fails=True)
    printed = run(python, root / "examples/arrays.py", PYTHONPATH=lend(tmp_path, "numpy"))
    assert "numpy on cpu: (1, 8, 200, 64) float16" in printed


def test_the_package_with_torch(run, home):
    code = """if True:
        import torch, attnc.torch
        x = torch.randn(1, 2, 9, 8, dtype=torch.float16)
        ours = attnc.torch.scaled_dot_product_attention(x, x, x)
        theirs = torch.nn.functional.scaled_dot_product_attention(x, x, x)
        torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0)
        print(attnc.__file__)
    """
    assert str(home) in run(
        home / "bin/python", "-c", code, PYTHONPATH=sysconfig.get_path("purelib")
    )


def test_the_command_finds_nvrtc_in_nvidias_package(run, home, tmp_path):
    packages = Path(sysconfig.get_path("purelib"))
    if not any(packages.glob("nvidia/*/lib/libnvrtc.so.*")):
        pytest.skip("needs NVIDIA's NVRTC package")
    if any(Path("/usr/local/cuda").glob("lib*/libnvrtc.so.*")):
        pytest.skip("the toolkit's NVRTC comes first")
    variables = {"PYTHONPATH": lend(tmp_path, "nvidia"), "CUDA_HOME": "", "CUDA_PATH": ""}
    flags = ["--gpu", "a100", "--head-dim", 16, "--format", "ptx"]
    assert ".target sm_80" in run(home / "bin/attnc", "emit", *flags, **variables)


def test_a_folder_that_is_not_built_is_refused(run, root, tmp_path):
    command = [*PIP, "wheel", *OFFLINE, "--no-build-isolation", "-w", tmp_path, root]
    printed = " ".join(run(*command, fails=True, ATTNC_PREBUILT=tmp_path).split())
    assert "Run `tools/dev build` first" in printed
