// Compiles in child processes, so that each starts with an empty memory cache.
#include "runtime/cache/Compile.h"

#include "compiler/frontend/standard/StandardGraph.h"
#include "runtime/Notice.h"
#include "runtime/cache/Archive.h"
#include "runtime/cache/DiskCache.h"
#include "runtime/cuda/NvrtcSearch.h"
#include "tests/runtime/Processes.h"
#include "tests/runtime/Support.h"

#include <dlfcn.h>

#include <algorithm>
#include <fstream>

using namespace attnc;
using namespace attnc::test;
namespace fs = std::filesystem;

namespace {

struct Request : PrivateCache {
  Request() { addNvrtcFolder(ATTNC_LIBRARY_DIR "/nvrtc"); }

  [[nodiscard]] bool compiles() const {
    const Compiled compiled = compile(request);
    return compiled.binary->cubin.starts_with("\177ELF") &&
           compiled.binary->ptx.find(".target sm_80") != std::string::npos &&
           compiled.binary->log.find("registers") != std::string::npos;
  }

  [[nodiscard]] std::string keyOf(std::string_view kind) const {
    for (const DiskCache::Entry& entry : disk.list())
      if (entry.description.starts_with(kind)) return entry.key;
    return {};
  }

  DiskCache disk = DiskCache::fromEnvironment();
  std::string text = buildGraph({.headSize = 16, .queryLengthHint = 16, .keyLengthHint = 16});
  CompileRequest request{.text = text, .target = {&findGpu("a100"), 80}};
};

bool isNvrtcLoaded() {
  return std::ranges::any_of(
      kNvrtcNames, [](const char* name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD); });
}

} // namespace

TEST_CASE_METHOD(Request, "the disk cache spares NVRTC until its entry is damaged or foreign") {
  REQUIRE(runChild([&] { return compiles() && isNvrtcLoaded(); }) == 0);
  CHECK(disk.list().size() == 2);
  CHECK(runChild([&] { return compiles() && !isNvrtcLoaded(); }) == 0);

  request.text = text += "// another request for the same CUDA\n";
  CHECK(runChild([&] { return compiles() && !isNvrtcLoaded(); }) == 0);
  CHECK(disk.list().size() == 3);

  const std::string key = keyOf("cubin for sm_80");
  Binary binary;
  REQUIRE(restore(disk.load(key).value(), binary));
  binary.maker = "another NVRTC";
  disk.store(key, "cubin", archive(binary));
  CHECK(runChild([&] {
          const ScopedVariable missing("ATTNC_NVRTC", (folder / "missing").c_str());
          return compiles();
        }) == 0);
  CHECK(runChild([&] { return compiles() && isNvrtcLoaded(); }) == 0);

  fs::resize_file(folder / (key + ".attnc"), 1000);
  CHECK(runChild([&] { return compiles() && isNvrtcLoaded(); }) == 0);
  CHECK(disk.load(key));
}

TEST_CASE_METHOD(Request, "a stored request runs no pass, unless the passes are watched") {
  REQUIRE(runChild([&] { return !emitCode(request)->cuda.empty() && !isNvrtcLoaded(); }) == 0);
  disk.store(keyOf("CUDA for a100"), "CUDA", archive(EmittedCode{"planted"}));
  CHECK(runChild([&] { return emitCode(request)->cuda == "planted"; }) == 0);
  int passes = 0;
  request.afterPass = [&](std::string_view, std::string_view) { ++passes; };
  CHECK(runChild([&] { return emitCode(request)->cuda != "planted" && passes > 1; }) == 0);
}

TEST_CASE_METHOD(Request, "the GPU and the schedule are part of the key") {
  CHECK(runChild([&] {
          emitCode(request);
          request.target.gpu = &findGpu("l4");
          emitCode(request);
          request.schedule = "blockN=64";
          return emitCode(request) != nullptr;
        }) == 0);
  CHECK(disk.list().size() == 3);
}

TEST_CASE_METHOD(Request, "without a usable folder, kernels come from memory after one notice") {
  std::ofstream(folder / "file") << "in the way";
  const ScopedVariable blocked("ATTNC_CACHE_DIR", (folder / "file" / "cache").c_str());
  int notices = 0;
  const NoticeHandler count = [&](const std::string&) { ++notices; };
  CHECK(runChild([&] {
          setNoticeHandler(count);
          return compiles() && compile(request).binary == compile(request).binary && notices == 1;
        }) == 0);
}

TEST_CASE_METHOD(Request, "an ATTNC_NVRTC that is wrong is refused, not passed over") {
  std::ofstream(folder / "libnvrtc.so.12") << "not a library";
  const ScopedVariable missing("ATTNC_NVRTC", (folder / "missing").c_str());
  CHECK_REFUSED(nvrtcInfo(), "but NVRTC is not there");
  const ScopedVariable broken("ATTNC_NVRTC", folder.c_str());
  CHECK_REFUSED(nvrtcInfo(), "can't load " + (folder / "libnvrtc.so.12").string());
}
