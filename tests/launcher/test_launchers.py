"""Emitted launchers on the mock driver. Clang builds them, with their kernels as host code."""

import re
import shutil
from pathlib import Path

import pytest
from switch import environment
from translate import as_host_code

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CLANG = shutil.which("clang++-22") or shutil.which("clang++")
FLAGS = ["-std=c++17", f"-I{ROOT}", f"-I{HERE / 'cudart'}", "-fPIC"]
WARNINGS = ["-Wall", "-Wextra", "-Wno-missing-field-initializers", "-Werror"]
DENSE = ["--causal", "--head-dim", "64"]
GRAPHS = {
    "dense": DENSE,
    "awkward": [HERE / "awkward.mlir"],
    "packed_backward": ["--varlen", "--causal", "--kv-heads", "4", "--backward"],
    "paged": ["--decode", "--page-size", "16", "--append", "--key-weights"],  # of both families
    "fp8": ["--fp8", "--window", "100,0"],
    "backward_l4": ["--gradients", "q,k,v,sinks", "--sinks", "--dtype", "f16"],
}


@pytest.fixture(scope="module")
def mock_runtime(build_dir):
    """The linker's flags for it."""
    if not (build_dir / "tests/bin/compare-launchers").exists():
        pytest.skip("needs the mock runtime, which is built with the C++ tests")
    mock = build_dir / "tests/mock"
    libraries = [mock / "libmock_cudart.so", mock / "libcuda.so.1"]
    libraries.append(build_dir / "tests/simulator/libattnc_simulator.so")
    return [*libraries, *(f"-Wl,-rpath,{library.parent}" for library in libraries)]


def for_the_host(cuda):
    """The launcher, with no change but to its kernels' own text, which never runs."""
    end = re.search(r"^\} // namespace \w+::kernels$", cuda, re.MULTILINE).end()
    target = int(re.search(r"-arch=sm_(\d+)", cuda)[1])
    kernels = as_host_code(f"#define __CUDA_ARCH_FEAT_SM{target}_ALL\n{cuda[:end]}", CLANG, target)
    assert "IS_TARGET" in cuda and "{\n  __trap();\n}" not in kernels
    pragma = "#pragma clang diagnostic"
    quiet = f'{pragma} push\n{pragma} ignored "-Weverything"\n{pragma} ignored "-Wnarrowing"'
    return f"#include <math.h>\n{quiet}\n{kernels}\n{pragma} pop\n{cuda[end:]}"


def build(run, emit, folder, name, flags):
    emit(folder, *flags, "--launcher", "--name", name, "-o", f"{name}.cu")
    code = for_the_host((folder / f"{name}.cu").read_text())
    run(folder, CLANG, *FLAGS, *WARNINGS, "-c", "-xc++", "-", "-o", f"{name}.o", input=code)


@pytest.fixture(scope="module")
def launchers(run, emit, mock_runtime, tmp_path_factory):
    """A folder with all of them in one library, which a file of plain C joins."""
    folder = tmp_path_factory.mktemp("launchers")
    glue = ""
    for name, graph in GRAPHS.items():
        flags = ["--gpu", "l4" if name.endswith("_l4") else "h100", *graph]
        build(run, emit, folder, name, flags)
        emit(folder, *flags, "--format", "plan", "-o", f"{name}.json")
        glue += f'#include "{name}.h"\n'
        glue += f"void {name}_start({name}_arguments* all) {{ *all = {name}_defaults(); }}\n"
    c = ["-xc", "-std=c99", "-pedantic", "-fPIC", "-I.", *WARNINGS]
    run(folder, CLANG, *c, "-c", "-", "-o", "glue.o", input=glue)
    objects = ["glue.o", *(f"{name}.o" for name in GRAPHS)]
    run(folder, CLANG, "-shared", "-Wl,-z,defs", *objects, *mock_runtime, "-o", "launchers.so")
    return folder


@pytest.mark.parametrize(
    ("cases", "variables"),
    [("~[.]", {}), ("[first]", {}), ("[small]", {"MOCK_CARD": "Small,90,8,48,50,2619"})],
)
def test_against_the_library(run, launchers, build_dir, cases, variables):
    printed = run(launchers, build_dir / "tests/bin/compare-launchers", cases, **variables)
    assert "All tests passed" in printed


def test_the_graphs_cover_all_that_a_plan_holds(launchers):
    plans = "".join(path.read_text() for path in launchers.glob("*.json"))
    kinds = {"int32", "float32", "view", "tensor_map", "workspace", "packed_map"}
    assert set(re.findall(r'"kind":"(\w+)"', plans)) == kinds
    for words in '"overlaps":true', '"updated":true', '"conditions"', "_merge", "_transpose":
        assert words in plans
    assert "namespace byWarps" in (launchers / "paged.cu").read_text()


def test_the_example_on_the_simulator(run, emit, mock_runtime, build_dir, tmp_path):
    flags = ["--gpu", "h100", *DENSE]
    simulated = environment(build_dir) | {"ATTNC_CACHE_SIZE": "0"}
    emit(tmp_path, *flags, "--format", "cubin", "-o", "attend.cubin", **simulated)
    build(run, emit, tmp_path, "attend", flags)
    sources = ["attend.o", *mock_runtime, "-xc++", ROOT / "examples/standalone.cu"]
    run(tmp_path, CLANG, *FLAGS, *WARNINGS, "-I.", "-rdynamic", *sources, "-o", "standalone")
    printed = run(tmp_path, "./standalone", MOCK_CUBIN="attend.cubin", **simulated)
    assert printed == "25600 of 25600 elements are right\n"
