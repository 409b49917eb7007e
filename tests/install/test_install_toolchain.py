"""How tools/dev chooses a compiler and MLIR."""

import os

import pytest


@pytest.fixture
def dev(run, root, tmp_path):
    def dev(*arguments, **variables):
        defaults = {"ATTNC_BUILD_DIR": tmp_path, "ATTNC_TOOLCHAIN": ""}
        return run(root / "tools/dev", *arguments, **defaults | variables)

    return dev


def test_a_wrong_choice_is_refused(dev, tmp_path):
    assert "use system or conda" in dev("build", ATTNC_TOOLCHAIN="nix", fails=True)
    assert "unset MLIR_DIR" in dev("build", ATTNC_TOOLCHAIN="conda", MLIR_DIR="/", fails=True)
    assert "lint needs Debian 12 or 13" in dev("lint", ATTNC_TOOLCHAIN="conda", fails=True)
    assert not any(tmp_path.iterdir())


def test_a_folder_keeps_its_toolchain(dev, tmp_path):
    (tmp_path / "build.ninja").touch()
    (tmp_path / "CMakeCache.txt").write_text("CMAKE_CXX_COMPILER:FILEPATH=/usr/bin/c++\n")
    printed = dev("build", ATTNC_TOOLCHAIN="conda", fails=True)
    assert "was configured with the system toolchain" in printed


def test_a_sysroot_that_is_not_one_is_refused(run, root, setting, tmp_path):
    same = ("C_COMPILER", "CXX_COMPILER", "MAKE_PROGRAM", "PREFIX_PATH")
    settings = [f"-DCMAKE_{name}={setting('CMAKE_' + name)}" for name in same]
    settings += ["-G", setting("CMAKE_GENERATOR"), f"-DMLIR_DIR={setting('MLIR_DIR')}"]
    settings += [f"-DATTNC_SYSROOT={tmp_path}"]
    printed = run("cmake", "-S", root, "-B", tmp_path, *settings, fails=True)
    assert "lacks glibc or libstdc++.a" in " ".join(printed.split())


@pytest.mark.skipif(
    "ATTNC_TEST_OLDEST_PYTHON" not in os.environ, reason="`tools/dev test-dist` runs this"
)
def test_conda_forge_gives_a_compiler_tablegen_and_headers(dev, tmp_path):
    """A whole build would double the time of the tests, so this is one file that includes MLIR."""
    target = "dialect/CMakeFiles/attnc_dialect.dir/attn/GraphOp.cpp.o"
    dev("build", target, ATTNC_TOOLCHAIN="conda")
    assert b"conda-forge" in (tmp_path / target).read_bytes()  # the compiler signs its objects
    assert "/usr/lib/llvm" not in (tmp_path / "build.ninja").read_text()
