# Cached kernels are keyed by a hash of the sources that made them.
file(GLOB_RECURSE compiler_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     ${PROJECT_SOURCE_DIR}/compiler/* ${PROJECT_SOURCE_DIR}/dialect/*
     ${PROJECT_SOURCE_DIR}/templates/*)
set(nvrtc_sources runtime/Archive.cpp runtime/Nvrtc.cpp runtime/Nvrtc.h)
set(hashed ${compiler_sources} ${nvrtc_sources})
list(TRANSFORM hashed PREPEND ${PROJECT_SOURCE_DIR}/)
set(build_id ${CMAKE_CURRENT_BINARY_DIR}/BuildId.cpp)
add_custom_command(
  OUTPUT ${build_id}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${build_id}
          "-DCOMPILER=${compiler_sources}" "-DNVRTC=${nvrtc_sources}"
          -P ${CMAKE_CURRENT_SOURCE_DIR}/BuildId.cmake
  DEPENDS BuildId.cmake ${hashed}
  COMMENT "Hashing the compiler's sources"
  VERBATIM)

add_library(attnc_formula STATIC
  formula/Arithmetic.cpp formula/Formula.cpp formula/Tokens.cpp formula/Vocabulary.cpp)
target_link_libraries(attnc_formula PUBLIC attnc_base PRIVATE attnc_llvm)

add_library(attnc_runtime STATIC
  Archive.cpp Binding.cpp Compile.cpp Device.cpp DiskCache.cpp Driver.cpp Calculator.cpp
  Executable.cpp Launcher.cpp LoadedPlan.cpp Notice.cpp Nvrtc.cpp NvrtcSearch.cpp RequestCheck.cpp
  Privacy.cpp StandardGraph.cpp Target.cpp Views.cpp graph/Checks.cpp graph/Formats.cpp graph/Inputs.cpp graph/Layouts.cpp
  graph/Merge.cpp graph/Narrow.cpp graph/Ops.cpp graph/Region.cpp graph/Rotary.cpp graph/Scores.cpp ${build_id}
  Json.cpp Monitor.cpp Nvtx.cpp bundle/Bundle.cpp bundle/PlanJson.cpp bundle/Request.cpp
  bundle/RequestJson.cpp bundle/Supply.cpp Comparison.cpp tune/LockedFile.cpp tune/Rotation.cpp
  tune/Track.cpp tune/Tuned.cpp tune/Tuner.cpp tune/TuningFile.cpp)
set_source_files_properties(tune/Tuner.cpp PROPERTIES
                            COMPILE_DEFINITIONS ATTNC_VERSION="${PROJECT_VERSION}")
target_link_libraries(attnc_runtime PUBLIC attnc_base attnc_compiler
                      PRIVATE attnc_formula attnc_llvm ${CMAKE_DL_LIBS})

add_library(attnc SHARED api/Boundary.cpp api/Deployment.cpp api/Graphs.cpp api/Kernels.cpp
  api/Options.cpp api/Tuning.cpp)
target_include_directories(attnc PUBLIC include)
target_compile_definitions(attnc PRIVATE ATTNC_VERSION="${PROJECT_VERSION}")
target_link_libraries(attnc PRIVATE attnc_runtime attnc_llvm)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/api/Exports.map)
set_target_properties(attnc PROPERTIES LINK_DEPENDS ${exports})
# nodelete: loaded kernels and thread-local messages outlive a dlclose.
target_link_options(attnc PRIVATE LINKER:--version-script=${exports} LINKER:--exclude-libs,ALL
                    LINKER:-z,nodelete $<$<CONFIG:Release,MinSizeRel>:LINKER:--strip-all>)

include(CheckLinkerFlag)
set(CMAKE_REQUIRED_LINK_OPTIONS ${CMAKE_SHARED_LINKER_FLAGS})
separate_arguments(CMAKE_REQUIRED_LINK_OPTIONS)
check_linker_flag(CXX LINKER:--icf=all ATTNC_LINKER_FOLDS_CODE)
if(ATTNC_LINKER_FOLDS_CODE)
  target_link_options(attnc PRIVATE LINKER:--icf=all)
endif()
