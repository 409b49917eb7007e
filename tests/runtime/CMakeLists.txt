# A test that links this gets it when the runtime opens libcuda.so.1, with a GPU or without.
add_library(attnc_mock_driver SHARED MockDriver.cpp)
target_link_libraries(attnc_mock_driver PRIVATE attnc_base attnc_simulator)
target_link_options(attnc_mock_driver INTERFACE LINKER:--no-as-needed)
set_target_properties(attnc_mock_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/mock)

add_library(attnc_mock_nvml SHARED MockNvml.cpp)
target_link_libraries(attnc_mock_nvml PRIVATE attnc_base attnc_mock_driver)
set_target_properties(attnc_mock_nvml PROPERTIES
  OUTPUT_NAME nvidia-ml SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/mock)

attnc_add_test(runtime-test
  SOURCES BindingTest.cpp BundleTest.cpp CompileTest.cpp DeviceTest.cpp DiskCacheTest.cpp
          FormulaTest.cpp HeadersTest.cpp LauncherTest.cpp PlanTest.cpp ServingGraphTest.cpp
          StandardGraphTest.cpp
  LIBRARIES attnc_runtime attnc_llvm attnc_mock_driver)
target_include_directories(runtime-test PRIVATE ${PROJECT_SOURCE_DIR}/runtime/include)
target_compile_definitions(runtime-test
                           PRIVATE ATTNC_LIBRARY_DIR="${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")
find_path(ATTNC_CUDA_HEADERS cuda.h HINTS $ENV{CUDA_HOME}/include /usr/local/cuda/include)
if(ATTNC_CUDA_HEADERS)
  target_include_directories(runtime-test SYSTEM PRIVATE ${ATTNC_CUDA_HEADERS})
endif()

attnc_add_test(api-test SOURCES ApiTest.cpp ServingApiTest.cpp TuningTest.cpp
               LIBRARIES attnc attnc_mock_driver)

# Bundles stay loaded, so each of these runs in a child of a process that has used nothing.
attnc_add_test(deployment-test SOURCES DeploymentTest.cpp LIBRARIES attnc attnc_mock_driver)
target_compile_definitions(deployment-test PRIVATE ATTNC_MOCK="$<TARGET_FILE:attnc_mock_driver>"
                           ATTNC_SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/samples")

foreach(test runtime-test api-test deployment-test)
  target_compile_options(${test} PRIVATE -O0) # they build three times as fast
endforeach()

add_test(NAME library-exports-and-size
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:attnc>
          -DHEADER=${PROJECT_SOURCE_DIR}/runtime/include/attnc/attnc.h
          -DLIMIT=$<$<CONFIG:Release>:15000000> -P ${CMAKE_CURRENT_SOURCE_DIR}/CheckLibrary.cmake)
