find_package(CLI11 REQUIRED CONFIG)

add_executable(attnc-cli
  Check.cpp Comparison.cpp Compilation.cpp Emit.cpp Execution.cpp Files.cpp GraphSource.cpp
  HostTensor.cpp Json.cpp Main.cpp ModelConfig.cpp ModelFamilies.cpp ModelLayers.cpp
  ModelOptions.cpp Options.cpp Problem.cpp RandomInputs.cpp Reports.cpp Requests.cpp Run.cpp
  RunArguments.cpp Safetensors.cpp ServingOptions.cpp StoredOptions.cpp)
set_target_properties(attnc-cli PROPERTIES OUTPUT_NAME attnc)
target_compile_definitions(attnc-cli PRIVATE ATTNC_VERSION="${PROJECT_VERSION}")
target_link_libraries(attnc-cli PRIVATE attnc_runtime attnc_llvm CLI11::CLI11)
