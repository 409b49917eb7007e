"""`cmake --install` and CPack's archive, as a C or C++ program's build sees them."""

import re
import shlex
import shutil

import pytest


@pytest.fixture(scope="module")
def prefix(run, build_dir, tmp_path_factory):
    """Moved after it was installed."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", build_dir, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def compilers(setting):
    return {"CC": setting("CMAKE_C_COMPILER"), "CXX": setting("CMAKE_CXX_COMPILER")}


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()}


def test_the_library_has_a_soname_and_needs_no_llvm(run, prefix, version, check_stands_alone):
    (library,) = prefix.rglob("libattnc.so")
    assert library.resolve().name == f"libattnc.so.{version}"
    assert f"soname: [libattnc.so.{version.split('.')[0]}]" in run("readelf", "--dynamic", library)
    check_stands_alone(library)
    check_stands_alone(prefix / "bin/attnc")
    check_stands_alone(prefix / "bin/attnc-opt")
    assert version in run(prefix / "bin/attnc", "--version")
    assert "--fuse-attention" in run(prefix / "bin/attnc-opt", "--help")


def test_the_examples_build_with_find_package(run, prefix, root, compilers, tmp_path):
    shutil.copytree(root / "examples", tmp_path / "examples")
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("MLIR", "LLVM", "fmt")]
    folders = ["-S", tmp_path / "examples", "-B", tmp_path / "build"]
    run("cmake", *folders, f"-DCMAKE_PREFIX_PATH={prefix}", *hidden, **compilers)
    commands = run("cmake", "--build", tmp_path / "build", "--parallel", 2, "--verbose")
    assert str(prefix) in commands and str(root / "runtime") not in commands
    assert "are 2, 3 and 6" in run(tmp_path / "build/attnc-attend")
    assert "on the interpreter:" in run(tmp_path / "build/attnc-embed", CUDA_VISIBLE_DEVICES="")


def test_find_package_checks_the_version(run, prefix, version, compilers, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(user C)\n"
        "find_package(attnc ${WANTED} REQUIRED)\n"
    )
    configure = ["cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}"]
    run(*configure, f"-DWANTED={version}", **compilers)
    assert f"version: {version}" in run(*configure, "-DWANTED=99", fails=True, **compilers)


def test_the_archive_serves_pkg_config(run, build_dir, prefix, root, version, compilers, tmp_path):
    run("cpack", "--config", build_dir / "CPackConfig.cmake", "-B", tmp_path)
    (archive,) = tmp_path.glob(f"attnc-{version}-linux-*.tar.gz")
    run("tar", "-xf", archive, "-C", tmp_path)
    unpacked = tmp_path / archive.name.removesuffix(".tar.gz")
    assert files_in(unpacked) == files_in(prefix)

    folder = next(unpacked.rglob("attnc.pc")).parent
    assert run("pkg-config", "--modversion", "attnc", PKG_CONFIG_PATH=folder) == f"{version}\n"
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "attnc", PKG_CONFIG_PATH=folder))
    run(compilers["CC"], root / "examples/attend.c", *flags, "-o", tmp_path / "attend")
    printed = run(tmp_path / "attend", LD_LIBRARY_PATH=folder.parent)
    assert printed == f"attnc {version}: the running means of 2, 4 and 12 are 2, 3 and 6\n"


def test_a_build_without_mlir_says_what_to_install(run, root, compilers, tmp_path):
    hidden = "-DCMAKE_DISABLE_FIND_PACKAGE_MLIR=ON"
    printed = run("cmake", "-S", root, "-B", tmp_path, hidden, fails=True, **compilers)
    assert re.search(r"Not found: MLIR\..*libmlir-22-dev.*MLIR_DIR", " ".join(printed.split()))
