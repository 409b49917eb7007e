# For pip, whose user has no command line to choose on: the compiler and linker that CI tests,
# unless CC or CXX names another.

if(NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CC} AND NOT DEFINED ENV{CXX})
  find_program(ATTNC_CLANG clang-22)
  find_program(ATTNC_CLANGXX clang++-22)
  find_program(ATTNC_LLD ld.lld-22)
  if(ATTNC_CLANG AND ATTNC_CLANGXX)
    set(CMAKE_C_COMPILER ${ATTNC_CLANG})
    set(CMAKE_CXX_COMPILER ${ATTNC_CLANGXX})
    if(ATTNC_LLD)
      set(CMAKE_EXE_LINKER_FLAGS_INIT -fuse-ld=lld-22)
      set(CMAKE_SHARED_LINKER_FLAGS_INIT -fuse-ld=lld-22)
    endif()
  endif()
endif()
