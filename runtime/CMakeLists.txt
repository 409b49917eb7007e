# Cached kernels are keyed by a hash of the sources that made them.
file(GLOB_RECURSE compiler_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     ${PROJECT_SOURCE_DIR}/compiler/* ${PROJECT_SOURCE_DIR}/dialect/*
     ${PROJECT_SOURCE_DIR}/templates/*)
set(nvrtc_sources runtime/cache/Archive.cpp runtime/cuda/Nvrtc.cpp runtime/cuda/Nvrtc.h)
list(APPEND compiler_sources runtime/PlanFields.h)
set(hashed ${compiler_sources} ${nvrtc_sources})
list(TRANSFORM hashed PREPEND ${PROJECT_SOURCE_DIR}/)
set(build_id ${CMAKE_CURRENT_BINARY_DIR}/BuildId.cpp)
add_custom_command(
  OUTPUT ${build_id}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${build_id}
          "-DCOMPILER=${compiler_sources}" "-DNVRTC=${nvrtc_sources}"
          -P ${CMAKE_CURRENT_SOURCE_DIR}/cache/BuildId.cmake
  DEPENDS cache/BuildId.cmake ${hashed}
  COMMENT "Hashing the compiler's sources"
  VERBATIM)

add_library(attnc_runtime STATIC
  Json.cpp Monitor.cpp Notice.cpp Supply.cpp Target.cpp
  bundle/Bundle.cpp bundle/PlanJson.cpp bundle/Request.cpp bundle/RequestJson.cpp
  bundle/StoredSchedule.cpp
  cache/Archive.cpp cache/Compile.cpp cache/DiskCache.cpp cache/Privacy.cpp
  cuda/Device.cpp cuda/Driver.cpp cuda/Failure.cpp cuda/Nvrtc.cpp cuda/NvrtcSearch.cpp cuda/Nvtx.cpp
  launch/Binding.cpp launch/Calculator.cpp launch/Executable.cpp launch/Launch.cpp
  launch/Launcher.cpp launch/LoadedPlan.cpp launch/RequestCheck.cpp launch/Views.cpp
  tune/Comparison.cpp tune/LockedFile.cpp tune/Rotation.cpp tune/Track.cpp tune/Tuned.cpp
  tune/Tuner.cpp tune/TuningFile.cpp
  ${build_id})
set_source_files_properties(tune/Tuner.cpp PROPERTIES
                            COMPILE_DEFINITIONS ATTNC_VERSION="${PROJECT_VERSION}")
target_link_libraries(attnc_runtime PUBLIC attnc_base attnc_compiler attnc_frontend
                      PRIVATE attnc_llvm ${CMAKE_DL_LIBS})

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
