find_package(CLI11 REQUIRED CONFIG)

# The readers of the user's files, which are also fuzzed.
add_library(attnc_readers STATIC
  inputs/Files.cpp inputs/HostTensor.cpp inputs/Safetensors.cpp
  model/ModelAttention.cpp model/ModelChosenKeys.cpp model/ModelConfig.cpp model/ModelFamilies.cpp
  model/ModelLayers.cpp)
target_link_libraries(attnc_readers PUBLIC attnc_runtime attnc_llvm)

file(READ model/families.txt families)
file(CONFIGURE OUTPUT families.inc CONTENT "R\"list(@families@)list\"" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS model/families.txt)
target_include_directories(attnc_readers PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
set_source_files_properties(model/ModelFamilies.cpp PROPERTIES COMPILE_OPTIONS -Wno-overlength-strings)

# An emitted launcher holds these files, in this order. So they are C++17, and take from other
# libraries only what Support.cuh has.
set(standalone
  tools/attnc/launcher/Support.cuh
  compiler/Error.h compiler/Refuse.h compiler/Signature.h compiler/Plan.h compiler/Condition.h
  compiler/Condition.cpp runtime/cuda/Driver.h runtime/cuda/Failure.cpp
  runtime/launch/Binding.h runtime/launch/Binding.cpp runtime/launch/Calculator.h
  runtime/launch/Calculator.cpp runtime/launch/Views.h runtime/launch/Views.cpp
  runtime/launch/Launch.h runtime/launch/Launch.cpp
  tools/attnc/launcher/Entry.cuh)
list(TRANSFORM standalone PREPEND ${PROJECT_SOURCE_DIR}/)
set(embed ${CMAKE_CURRENT_SOURCE_DIR}/launcher/Embed.cmake)
add_custom_command(
  OUTPUT Embedded.cpp
  COMMAND ${CMAKE_COMMAND} "-DFILES=${standalone}" -DOUTPUT=Embedded.cpp -P ${embed}
  DEPENDS ${standalone} ${embed}
  VERBATIM)

add_executable(attnc-cli
  Main.cpp
  commands/Bench.cpp commands/Bundle.cpp commands/BundleRequests.cpp commands/Check.cpp
  commands/Compilation.cpp commands/Emit.cpp commands/Explain.cpp commands/Reports.cpp
  commands/Run.cpp commands/Tune.cpp
  flags/GraphSource.cpp flags/Options.cpp flags/RunArguments.cpp flags/ServingOptions.cpp
  flags/StoredOptions.cpp
  inputs/Problem.cpp inputs/RandomInputs.cpp inputs/Requests.cpp
  launcher/Header.cpp launcher/Source.cpp ${CMAKE_CURRENT_BINARY_DIR}/Embedded.cpp
  measure/Call.cpp measure/Diagnosis.cpp measure/EnergyMeter.cpp measure/Execution.cpp
  measure/Statistics.cpp measure/Supervisor.cpp measure/Timing.cpp measure/Work.cpp
  model/ModelOptions.cpp
  report/BenchReport.cpp report/DocumentHtml.cpp report/DocumentText.cpp report/ExplainJson.cpp
  report/ExplainReport.cpp report/LineDiff.cpp report/TuneReport.cpp)
set_target_properties(attnc-cli PROPERTIES OUTPUT_NAME attnc)
target_compile_definitions(attnc-cli PRIVATE ATTNC_VERSION="${PROJECT_VERSION}")
target_link_libraries(attnc-cli PRIVATE attnc_readers CLI11::CLI11)
