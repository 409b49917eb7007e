attnc_add_test(compiler_tests
  SOURCES Attention.cpp Generated.cpp GraphWriter.cpp Harness.cpp RandomGraph.cpp RandomMask.cpp
          Serving.cpp ServingGraph.cpp Term.cpp FusedTest.cpp FusionTest.cpp GradientTest.cpp
          GraphTest.cpp HeadSplitsTest.cpp LayoutTest.cpp MaskTest.cpp ScalarTest.cpp
          ScheduledTest.cpp ServingTest.cpp SpecTest.cpp SplitsTest.cpp StagesTest.cpp TiledTest.cpp
          TileHeightTest.cpp
  LIBRARIES attnc_runtime attnc_llvm)
target_compile_options(compiler_tests PRIVATE ${ATTNC_PASS_OPTIONS})
target_compile_definitions(compiler_tests PRIVATE ATTNC_LIBRARY_DIR="${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")
