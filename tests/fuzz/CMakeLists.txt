add_library(attnc_fuzz STATIC FileTargets.cpp Mutator.cpp Targets.cpp)
target_link_libraries(attnc_fuzz PUBLIC attnc_readers attnc_mock_driver)

attnc_add_test(fuzz-test SOURCES SeededTest.cpp LIBRARIES attnc_fuzz)

# Without ATTNC_FUZZ these are left out of the build, and clang-tidy still finds their flags.
foreach(target formula graph bundle list cache tuning safetensors config)
  add_executable(fuzz-${target} LibFuzzer.cpp)
  target_compile_definitions(fuzz-${target} PRIVATE ATTNC_FUZZ_TARGET=${target}Target)
  target_link_libraries(fuzz-${target} PRIVATE attnc_fuzz)
  target_link_options(fuzz-${target} PRIVATE -fsanitize=fuzzer)
  set_target_properties(fuzz-${target} PROPERTIES
    EXCLUDE_FROM_ALL $<NOT:$<BOOL:${ATTNC_FUZZ}>>
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endforeach()
