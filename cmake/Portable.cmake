# With ATTNC_SYSROOT, the installed binaries run on glibc 2.28 and need no libstdc++, whatever the
# system that builds them. Only their link differs, so setting it recompiles none of attnc.

set(ATTNC_SYSROOT "" CACHE PATH
    "A conda environment with sysroot_linux-64, libgcc-devel_linux-64 and libstdcxx-devel_linux-64")

add_library(attnc_later_glibc STATIC EXCLUDE_FROM_ALL runtime/LaterGlibc.c)

function(attnc_link_portably)
  if(NOT ATTNC_SYSROOT)
    return()
  endif()
  set(glibc ${ATTNC_SYSROOT}/x86_64-conda-linux-gnu/sysroot)
  file(GLOB gcc ${ATTNC_SYSROOT}/lib/gcc/x86_64-conda-linux-gnu/*/libstdc++.a)
  if(NOT gcc OR NOT EXISTS ${glibc}/lib64/libc.so.6)
    message(FATAL_ERROR "ATTNC_SYSROOT is ${ATTNC_SYSROOT}, which lacks glibc or libstdc++.a. "
                        "Run `tools/dev dist`, which installs both, or pass -DATTNC_SYSROOT=.")
  endif()
  list(GET gcc -1 gcc)
  cmake_path(GET gcc PARENT_PATH gcc)
  foreach(target IN LISTS ARGN)
    # libgcc_s stays shared: a process can have only one unwinder. With -z defs, a function that
    # this glibc lacks fails the link, and not the user's program.
    target_link_options(${target} PRIVATE
      --sysroot=${glibc} -B${gcc} -B${glibc}/usr/lib64 -L${gcc} -L${glibc}/lib64
      -L${glibc}/usr/lib64 -static-libstdc++ -pthread LINKER:-z,defs
      $<$<CXX_COMPILER_ID:Clang>:--no-default-config> # conda's adds a run path
      LINKER:--whole-archive,$<TARGET_FILE:attnc_later_glibc>,--no-whole-archive)
    add_dependencies(${target} attnc_later_glibc)
    set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS $<TARGET_FILE:attnc_later_glibc>)
  endforeach()
endfunction()
