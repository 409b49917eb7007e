find_package(CLI11 REQUIRED CONFIG)

# The readers of the user's files, which are also fuzzed.
add_library(attnc_readers STATIC
  Files.cpp HostTensor.cpp ModelAttention.cpp ModelConfig.cpp ModelFamilies.cpp ModelLayers.cpp
  Safetensors.cpp)
target_link_libraries(attnc_readers PUBLIC attnc_runtime attnc_llvm)

file(READ families.txt families)
file(CONFIGURE OUTPUT families.inc CONTENT "R\"list(@families@)list\"" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS families.txt)
target_include_directories(attnc_readers PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
set_source_files_properties(ModelFamilies.cpp PROPERTIES COMPILE_OPTIONS -Wno-overlength-strings)

add_executable(attnc-cli
  Bench.cpp BenchReport.cpp Bundle.cpp BundleRequests.cpp Call.cpp Check.cpp Compilation.cpp
  Diagnosis.cpp DocumentHtml.cpp DocumentText.cpp Emit.cpp EnergyMeter.cpp Execution.cpp
  Explain.cpp ExplainJson.cpp ExplainReport.cpp GraphSource.cpp LineDiff.cpp Main.cpp
  ModelOptions.cpp Options.cpp Problem.cpp RandomInputs.cpp Reports.cpp Requests.cpp Run.cpp
  RunArguments.cpp ServingOptions.cpp Statistics.cpp StoredOptions.cpp Timing.cpp Work.cpp
  Supervisor.cpp Tune.cpp TuneReport.cpp)
set_target_properties(attnc-cli PROPERTIES OUTPUT_NAME attnc)
target_compile_definitions(attnc-cli PRIVATE ATTNC_VERSION="${PROJECT_VERSION}")
target_link_libraries(attnc-cli PRIVATE attnc_readers CLI11::CLI11)
