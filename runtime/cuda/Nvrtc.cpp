#include "runtime/cuda/Nvrtc.h"

#include "compiler/Gpu.h"
#include "runtime/Environment.h"
#include "runtime/cuda/Device.h"
#include "runtime/cuda/NvrtcSearch.h"
#include "runtime/cuda/SharedLibrary.h"

#include <llvm/ADT/ScopeExit.h>
#include <llvm/ADT/StringExtras.h>

#include <map>
#include <mutex>
#include <vector>

namespace attnc {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxLogInError = 2000; // later errors mostly follow from the first
constexpr int kInvalidOption = 5;            // nvrtcResult
constexpr const char* kRemedy = "install the CUDA toolkit (12.4 or newer) or `pip install "
                                "nvidia-cuda-nvrtc`, or set ATTNC_NVRTC "
                                "to the path of libnvrtc.so.13 or libnvrtc.so.12";

/// With the NVRTC that suits this machine's driver, if it has one.
std::string remedy() {
  try {
    const int driver = driverVersion();
    return fmt::format("{}. The driver supports CUDA {}{}", kRemedy, versionText(driver),
                       driver < 13000 ? ", so take NVRTC 12: nvidia-cuda-nvrtc-cu12" : "");
  } catch (const Error&) {
    return kRemedy;
  }
}

using Handle = void*;

/// One of a program's outputs.
struct Output {
  int (*size)(Handle, std::size_t*) = nullptr;
  int (*copy)(Handle, char*) = nullptr;

  [[nodiscard]] std::string bytes(Handle program) const {
    std::size_t count = 0;
    if (size(program, &count) != 0 || count == 0) return {};
    std::string result(count, '\0');
    return copy(program, result.data()) == 0 ? result : std::string();
  }

  [[nodiscard]] std::string text(Handle program) const {
    std::string result = bytes(program);
    if (result.ends_with('\0')) result.pop_back();
    return result;
  }
};

struct Nvrtc {
  NvrtcInfo info;
  std::string fingerprint;
  const char* (*errorString)(int) = nullptr;
  int (*create)(Handle*, const char* source, const char* name, int headerCount,
                const char* const* headers, const char* const* headerNames) = nullptr;
  int (*destroy)(Handle*) = nullptr;
  int (*compile)(Handle, int optionCount, const char* const* options) = nullptr;
  Output log;
  Output ptx;
  Output cubin;
};

std::string pathToLoad(int capability) {
  if (const auto found = findNvrtc(capability)) return found->string();
  if (const std::string_view chosen = environment("ATTNC_NVRTC"); !chosen.empty())
    throw Error(Error::Kind::Unavailable,
                fmt::format("ATTNC_NVRTC is '{}', but NVRTC is not there; {}", chosen, remedy()));
  for (const char* name : kNvrtcNames) // the loader's own cache knows further folders
    if (dlopen(name, RTLD_NOW | RTLD_LOCAL) != nullptr) return name;
  throw Error(Error::Kind::Unavailable,
              fmt::format("NVRTC, which compiles the kernels, was not found; {}", remedy()));
}

/// NVRTC opens its builtins by name alone, which finds them only if they are loaded already or on
/// the loader's path.
void loadBuiltins(const NvrtcInfo& info) {
  const std::string name = fmt::format("libnvrtc-builtins.so.{}.{}", info.major, info.minor);
  std::error_code ignored;
  for (const fs::path& library : {fs::path(info.path), fs::canonical(info.path, ignored)})
    if (dlopen((library.parent_path() / name).c_str(), RTLD_NOW | RTLD_LOCAL) != nullptr) return;
}

Nvrtc loadNvrtc(const std::string& path) {
  const SharedLibrary library(path, kRemedy);
  Nvrtc api;
  int (*version)(int*, int*) = nullptr;
  library.find("nvrtcVersion", version);
  version(&api.info.major, &api.info.minor);
  api.info.path = libraryHolding(reinterpret_cast<void*>(version));
  if (api.info.version() < kOldestNvrtc)
    throw Error(
        Error::Kind::Unavailable,
        fmt::format(
            "{} is NVRTC {}.{}, which is too old: attnc needs {} or newer, since this one {}; {}",
            api.info.path, api.info.major, api.info.minor, versionText(kOldestNvrtc),
            api.info.version() <= 12000 ? "can't compile the backward pass"
                                        : "serializes the matmuls of the backward pass",
            remedy()));
  library.find("nvrtcGetErrorString", api.errorString);
  library.find("nvrtcCreateProgram", api.create);
  library.find("nvrtcDestroyProgram", api.destroy);
  library.find("nvrtcCompileProgram", api.compile);
  library.find("nvrtcGetProgramLogSize", api.log.size);
  library.find("nvrtcGetProgramLog", api.log.copy);
  library.find("nvrtcGetPTXSize", api.ptx.size);
  library.find("nvrtcGetPTX", api.ptx.copy);
  library.find("nvrtcGetCUBINSize", api.cubin.size);
  library.find("nvrtcGetCUBIN", api.cubin.copy);
  loadBuiltins(api.info);
  api.fingerprint = fingerprintOf(api.info.path);
  return api;
}

const Nvrtc& nvrtc(int capability) {
  static std::mutex mutex;
  static auto* loaded = new std::map<std::string, Nvrtc>; // a thread may compile during the exit
  const std::string path = pathToLoad(capability);
  const std::scoped_lock lock(mutex);
  if (!loaded->contains(path)) loaded->emplace(path, loadNvrtc(path));
  return loaded->at(path);
}

} // namespace

NvrtcInfo nvrtcInfo(int capability) { return nvrtc(capability).info; }

std::vector<std::string> slowdownsIn(const std::string& log) {
  std::vector<std::string> lines;
  for (const llvm::StringRef line : llvm::split(log, '\n'))
    if (line.contains("(C75")) lines.push_back(line.substr(line.find("(C75")).str());
  return lines;
}

Binary runNvrtc(const std::string& cuda, int capability, const std::string& sourceName) {
  const Nvrtc& api = nvrtc(capability);
  const std::string architecture = "--gpu-architecture=" + architectureName(capability);
  std::vector<const char*> options{architecture.c_str(), "--std=c++17", "--ptxas-options=-v"};
  const std::pair version(api.info.major, api.info.minor);
  // NVRTC's own cache would start the driver, and a hit in it has no log.
  if (version >= std::pair(12, 9)) options.push_back("--no-cache");
  if (!sourceName.empty()) options.push_back("--generate-line-info");

  Handle program = nullptr;
  // A relative name would put the working folder into the cubin.
  const std::string name = sourceName.empty() ? "attnc.cu" : "/attnc/" + sourceName;
  if (const int result = api.create(&program, cuda.c_str(), name.c_str(), 0, nullptr, nullptr))
    throw Error(Error::Kind::Device, fmt::format("NVRTC failed: {}", api.errorString(result)));
  const llvm::scope_exit cleanup([&] { api.destroy(&program); });
  const int result = api.compile(program, static_cast<int>(options.size()), options.data());
  Binary binary{
      .log = api.log.text(program), .maker = api.fingerprint, .version = api.info.version()};
  if (const int first = firstNvrtcFor(capability); result == kInvalidOption)
    throw Error(Error::Kind::Unavailable,
                fmt::format("NVRTC {}.{} can't compile for {}; install one that can{}\n{}",
                            version.first, version.second, architectureName(capability),
                            first != 0 ? ", such as " + versionText(first) : "", binary.log));
  if (result == 0) {
    binary.ptx = api.ptx.text(program);
    binary.cubin = api.cubin.bytes(program);
  }
  if (binary.cubin.empty())
    throw Error(Error::Kind::Device,
                fmt::format("NVRTC {}.{} failed on the emitted CUDA ({}):\n{}", version.first,
                            version.second, api.errorString(result),
                            binary.log.substr(0, kMaxLogInError)));
  return binary;
}

} // namespace attnc
