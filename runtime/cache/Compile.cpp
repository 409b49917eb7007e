// Two kinds of entry are cached: a request's CUDA and plan, and that CUDA's PTX and cubin.
#include "runtime/cache/Compile.h"

#include "runtime/cache/Archive.h"
#include "runtime/cache/BuildId.h"
#include "runtime/cache/DiskCache.h"
#include "runtime/cache/MemoryCache.h"
#include "runtime/cuda/NvrtcSearch.h"
#include "runtime/launch/Binding.h"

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
  program.lower(Stage::Scheduled, {request.target.gpu, request.schedule, request.afterPass,
                                   request.skipsUnusedFields});
  return program.emit(*request.target.gpu);
}

/// Where no NVRTC can be found, any one's result is better than none.
bool isFromPresentNvrtc(const Binary& binary, int capability) {
  const auto library = findNvrtc(capability);
  return !library || fingerprintOf(*library) == binary.maker;
}

struct NotCached : std::exception {};

/// One request's way through the caches.
struct Lookup {
  const CompileRequest& request;
  bool mayCompile = true;
  Event::Kind origin = Event::Kind::MemoryHit;

  template <typename Value> Value fromDisk(Value stored) {
    if (origin == Event::Kind::MemoryHit) origin = Event::Kind::DiskHit;
    return stored;
  }

  void startCompiling() {
    if (!mayCompile) throw NotCached();
    origin = Event::Kind::Compile;
  }

  std::shared_ptr<const EmittedCode> emit() {
    const std::string_view gpu = request.target.gpu->name;
    const std::string key =
        DiskCache::keyOf({request.skipsUnusedFields ? "stored code" : "code", compilerBuildId(),
                          gpu, request.schedule, request.text});
    const auto make = [&] {
      const DiskCache disk = DiskCache::fromEnvironment();
      if (!request.afterPass)
        if (auto stored = load<EmittedCode>(disk, key)) return fromDisk(std::move(*stored));
      startCompiling();
      EmittedCode code = runCompiler(request);
      disk.store(key, describe("CUDA", gpu, code.plan.signature), archive(code));
      return code;
    };
    if (request.afterPass) return std::make_shared<const EmittedCode>(make());
    return memoryCache<EmittedCode>().get(key, make);
  }

  std::shared_ptr<const Binary> assemble(const EmittedCode& code) {
    const int capability = request.target.capability;
    const std::string architecture = architectureName(capability);
    const std::string key = DiskCache::keyOf(
        {request.lineInfo ? "lines" : "binary", nvrtcBuildId(), architecture, code.cuda});
    return memoryCache<Binary>().get(key, [&] {
      const DiskCache disk = DiskCache::fromEnvironment();
      const std::string sourceName = request.lineInfo ? disk.storeSource(code.cuda) : "";
      if (auto stored = load<Binary>(disk, key); stored && isFromPresentNvrtc(*stored, capability))
        return fromDisk(std::move(*stored));
      startCompiling();
      Binary binary = runNvrtc(code.cuda, capability, sourceName);
      disk.store(key, describe("cubin", architecture, code.plan.signature), archive(binary));
      return binary;
    });
  }

  Compiled run() {
    std::shared_ptr<const EmittedCode> code = emit();
    std::shared_ptr<const Binary> binary = assemble(*code);
    return {request.target, std::move(code), std::move(binary), origin};
  }
};

} // namespace

std::shared_ptr<const EmittedCode> emitCode(const CompileRequest& request) {
  return Lookup{request}.emit();
}

Compiled compile(const CompileRequest& request) { return Lookup{request}.run(); }

std::optional<Compiled> findCompiled(const CompileRequest& request) {
  try {
    return Lookup{.request = request, .mayCompile = false}.run();
  } catch (const NotCached&) {
    return std::nullopt;
  }
}

} // namespace attnc
