attnc_add_test(compiler_tests
  SOURCES Attention.cpp Harness.cpp GraphTest.cpp ScalarTest.cpp ScheduledTest.cpp StagesTest.cpp
          TiledTest.cpp
  LIBRARIES attnc_compiler attnc_llvm)
target_compile_options(compiler_tests PRIVATE ${ATTNC_PASS_OPTIONS})
