#include "tests/compiler/Generated.h"

#include "runtime/Environment.h"

#include <fmt/format.h>
#include <llvm/Support/JSON.h>
#include <llvm/Support/raw_ostream.h>

#include <filesystem>
#include <fstream>

namespace attnc::test {
namespace {

void writeSafetensors(const std::filesystem::path& path, const Signature& signature,
                      const Call& call) {
  constexpr std::array kTypeNames{"F16",  "BF16",    "F32",     "I32", "I64",
                                  "BOOL", "F8_E4M3", "F8_E5M2", "I8",  "U8"};
  llvm::json::Object entries;
  std::string data;
  auto append = [](std::string& bytes, uint64_t bits, int count) {
    for (int n = 0; n < count; ++n) bytes += static_cast<char>(bits >> (8 * n));
  };
  for (const Signature::Tensor& tensor : signature.tensors) {
    if (tensor.isOutput) continue;
    llvm::json::Array shape;
    for (const Extent& extent : tensor.shape)
      shape.push_back(
          extent.factor *
          (extent.symbol < 0 ? 1 : call.symbols.at(signature.symbols[extent.symbol].name)));
    const size_t start = data.size();
    for (const double value : call.inputs.at(tensor.name))
      append(data, encode(tensor.type, value), byteSize(tensor.type));
    entries[tensor.name] =
        llvm::json::Object{{"dtype", kTypeNames[static_cast<int>(tensor.type)]},
                           {"shape", std::move(shape)},
                           {"data_offsets", llvm::json::Array{start, data.size()}}};
  }
  std::string length, header;
  llvm::raw_string_ostream(header) << llvm::json::Value(std::move(entries));
  append(length, header.size(), sizeof(uint64_t));
  REQUIRE((std::ofstream(path, std::ios::binary) << length << header << data).good());
}

} // namespace

void Generated::save() const {
  const std::filesystem::path folder = environment("ATTNC_TEST_GRAPHS");
  if (folder.empty()) return;
  std::filesystem::create_directories(folder);
  REQUIRE((std::ofstream(folder / (name + ".mlir")) << graph).good());
  writeSafetensors(folder / (name + ".safetensors"), Program::parse(graph, name).signature(), call);
}

void Generated::forEachStage(const std::function<void(const Program&)>& check,
                             const std::string& schedule,
                             const std::vector<std::string>& gpus) const {
  for (const std::string& gpu : gpus) {
    Program program = Program::parse(graph, name + ".mlir");
    LoweringOptions options{&findGpu(gpu), "", [&](std::string_view pass, std::string_view ir) {
                              Program::parse(ir, fmt::format("{}-{}-{}.mlir", name, gpu, pass));
                            }};
    for (const Stage stage : {Stage::Fused, Stage::Tiled, Stage::Scheduled}) {
      CAPTURE(gpu, stage, schedule);
      options.schedule = stage == Stage::Tiled ? schedule : "";
      program.lower(stage, options);
      REQUIRE(program.stage() == stage);
      if (stage != Stage::Fused || gpu == gpus.front())
        check(Program::parse(program.print(), "dump.mlir"));
    }
    REQUIRE(!program.emit(*options.gpu).cuda.empty());
  }
}

} // namespace attnc::test
