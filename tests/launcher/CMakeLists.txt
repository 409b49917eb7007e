add_library(attnc_mock_runtime SHARED MockRuntime.cpp)
target_link_libraries(attnc_mock_runtime PRIVATE attnc_base attnc_mock_driver ${CMAKE_DL_LIBS})
set_target_properties(attnc_mock_runtime PROPERTIES
  OUTPUT_NAME mock_cudart LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/mock)

# test_launchers.py runs this, on launchers that it has emitted and built.
add_executable(compare-launchers Comparison.cpp)
target_link_libraries(compare-launchers
  PRIVATE attnc_catch attnc_runtime attnc_llvm attnc_mock_runtime attnc_mock_driver)
target_compile_options(compare-launchers PRIVATE -O0)
set_target_properties(compare-launchers PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
