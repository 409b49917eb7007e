"""Installs one of tools/dev's sets of packages from conda-forge. It needs no conda, and no root."""

import argparse
import asyncio
import os
import re
from pathlib import Path

import rattler

CHANNELS = ["conda-forge"]
LLVM = "22.1.0"
GCC = "15"  # its libstdc++ is linked in, so it may not be older than the build's own headers

SYSROOT = [
    "sysroot_linux-64=2.28",
    f"libgcc-devel_linux-64={GCC}",
    f"libstdcxx-devel_linux-64={GCC}",
]
SETS = {
    # What portable binaries are linked against; see cmake/Portable.cmake.
    "sysroot": SYSROOT,
    # All that a build needs, with MLIR.
    "toolchain": [
        *SYSROOT,
        *(f"{name}={LLVM}" for name in ("clangxx", "lld", "llvmdev")),
        *("cli11=2", "cmake>=3.25", "fmt=12", "ninja"),
    ],
    # The oldest Python that is supported. It runs on the sysroot's glibc.
    "python": ["libstdcxx", "numpy", "python=3.10"],
}


async def install(name: str, folder: Path) -> None:
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(CHANNELS, SETS[name], virtual_packages=machine)
    if name == "toolchain":
        # attnc links MLIR statically, so it does without libmlir22, the package of shared libraries
        # that this one depends on. Its other dependencies are llvmdev's.
        found = await rattler.Gateway().query(
            CHANNELS, ["linux-64"], [f"mlir={LLVM}"], recursive=False
        )
        records.append(max(mlir for group in found for mlir in group))
    await rattler.install(records, folder, show_progress=False)
    if name == "toolchain":
        # MLIR's CMake package insists that each library exists, used or not.
        targets = (folder / "lib/cmake/mlir/MLIRTargets-release.cmake").read_text()
        for library in set(re.findall(r"/(lib/lib\w+\.so[.0-9]*)", targets)):
            if not (folder / library).exists():
                (folder / library).touch()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SETS)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    asyncio.run(install(arguments.name, arguments.folder))
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
