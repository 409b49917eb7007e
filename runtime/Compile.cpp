// Two kinds of entry are cached: a request's CUDA and plan, and that CUDA's PTX and cubin.
#include "runtime/Compile.h"

#include "runtime/Archive.h"
#include "runtime/Binding.h"
#include "runtime/BuildId.h"
#include "runtime/DiskCache.h"
#include "runtime/MemoryCache.h"
#include "runtime/NvrtcSearch.h"

#include <fmt/format.h>

namespace attnc {
namespace {

/// Never destroyed, since a thread may still be compiling when the process exits.
template <typename Value> MemoryCache<Value>& memoryCache() {
  static auto* cache = new MemoryCache<Value>;
  return *cache;
}

template <typename Value> std::optional<Value> load(const DiskCache& disk, const std::string& key) {
  const std::optional<std::string> bytes = disk.load(key);
  Value value;
  if (bytes && restore(*bytes, value)) return value;
  return std::nullopt;
}

/// A line for `attnc cache list`.
std::string describe(std::string_view kind, std::string_view target, const Signature& signature) {
  std::string text = fmt::format("{} for {}: {}", kind, target, signature.name.substr(0, 64));
  if (!signature.tensors.empty()) text += " on " + declarationOf(signature, 0);
  return text;
}

EmittedCode runCompiler(const CompileRequest& request) {
  Program program = Program::parse(request.text, request.fileName);
  program.lower(Stage::Scheduled, {request.target.gpu, request.schedule, request.afterPass});
  return program.emit(*request.target.gpu);
}

/// Where no NVRTC can be found, any one's result is better than none.
bool isFromPresentNvrtc(const Binary& binary) {
  const auto library = findNvrtc();
  return !library || fingerprintOf(*library) == binary.maker;
}

std::shared_ptr<const Binary> assemble(const EmittedCode& code, int capability) {
  const std::string architecture = architectureName(capability);
  const std::string key = DiskCache::keyOf({"binary", nvrtcBuildId(), architecture, code.cuda});
  return memoryCache<Binary>().get(key, [&] {
    const DiskCache disk = DiskCache::fromEnvironment();
    if (auto stored = load<Binary>(disk, key); stored && isFromPresentNvrtc(*stored))
      return std::move(*stored);
    Binary binary = runNvrtc(code.cuda, capability);
    disk.store(key, describe("cubin", architecture, code.plan.signature), archive(binary));
    return binary;
  });
}

} // namespace

std::shared_ptr<const EmittedCode> emitCode(const CompileRequest& request) {
  const std::string_view gpu = request.target.gpu->name;
  const std::string key =
      DiskCache::keyOf({"code", compilerBuildId(), gpu, request.schedule, request.text});
  const auto make = [&] {
    const DiskCache disk = DiskCache::fromEnvironment();
    if (!request.afterPass)
      if (auto stored = load<EmittedCode>(disk, key)) return std::move(*stored);
    EmittedCode code = runCompiler(request);
    disk.store(key, describe("CUDA", gpu, code.plan.signature), archive(code));
    return code;
  };
  if (request.afterPass) return std::make_shared<const EmittedCode>(make());
  return memoryCache<EmittedCode>().get(key, make);
}

Compiled compile(const CompileRequest& request) {
  std::shared_ptr<const EmittedCode> code = emitCode(request);
  std::shared_ptr<const Binary> binary = assemble(*code, request.target.capability);
  return {request.target, std::move(code), std::move(binary)};
}

} // namespace attnc
