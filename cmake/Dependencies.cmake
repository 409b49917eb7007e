# Finds what a build needs, and names all that is missing at once.
# Set MLIR_DIR to use another MLIR than Debian's.

find_package(MLIR QUIET CONFIG HINTS /usr/lib/llvm-22/lib/cmake/mlir)
find_package(fmt QUIET CONFIG)
find_package(CLI11 QUIET CONFIG)

set(missing "")
foreach(package MLIR fmt CLI11)
  if(NOT ${package}_FOUND)
    list(APPEND missing ${package})
  endif()
endforeach()
if(missing)
  list(JOIN missing ", " missing)
  message(FATAL_ERROR
    "Building attnc needs MLIR 22, fmt and CLI11. Not found: ${missing}. On Debian 12 or 13, run:\n"
    "  apt-get install clang-22 lld-22 libmlir-22-dev mlir-22-tools llvm-22-dev libfmt-dev "
    "libcli11-dev\n"
    "Elsewhere, run `tools/dev dist`, which fetches them and makes a wheel and an archive that "
    "need none of them, or set MLIR_DIR to the folder of MLIRConfig.cmake.")
endif()
if(NOT LLVM_VERSION_MAJOR EQUAL 22)
  message(WARNING "attnc is written for MLIR 22, but ${MLIR_DIR} is MLIR ${LLVM_PACKAGE_VERSION}. "
                  "If the build fails, install MLIR 22 and set MLIR_DIR.")
endif()
