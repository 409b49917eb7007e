// `attnc gpus`, `attnc cache` and `attnc doctor`.
#include "compiler/choose/Fields.h"
#include "runtime/Target.h"
#include "runtime/cache/DiskCache.h"
#include "runtime/cuda/Device.h"
#include "runtime/cuda/Nvrtc.h"
#include "tools/attnc/commands/Commands.h"
#include "tools/attnc/inputs/Files.h"
#include "tools/attnc/report/Messages.h"

#include <fmt/chrono.h>
#include <fmt/ranges.h>

#include <ctime>

namespace attnc::cli {
namespace {

std::string_view familyName(const Gpu& gpu) {
  return fieldOf<&Schedule::family>().words[static_cast<int>(gpu.family)];
}

std::string entryCount(std::size_t count) {
  return fmt::format("{} {}", count, count == 1 ? "entry" : "entries");
}

DiskCache openCache() {
  DiskCache cache = DiskCache::fromEnvironment();
  if (cache.folder().empty()) refuse("there is no cache folder; set ATTNC_CACHE_DIR or HOME");
  return cache;
}

std::string usageOf(const DiskCache& cache, const std::vector<DiskCache::Entry>& entries) {
  std::uint64_t bytes = 0;
  for (const DiskCache::Entry& entry : entries) bytes += entry.bytes;
  return fmt::format("{}, {} of {}, in {}", entryCount(entries.size()), formatBytes(bytes),
                     formatBytes(cache.capacity()), cache.folder().string());
}

std::string describeDriver() { return "supports CUDA " + versionText(driverVersion()); }

std::string describeNvrtc() {
  const NvrtcInfo nvrtc = nvrtcInfo(hasDevice() ? deviceInfo(0).capability : 0);
  if (const auto mismatch = hasDevice() ? driverMismatch(nvrtc.version()) : std::nullopt)
    refuse("{} doesn't suit the driver: {}", nvrtc.path, *mismatch);
  return fmt::format("{}.{}, at {}", nvrtc.major, nvrtc.minor, nvrtc.path);
}

std::string describeDevices() {
  std::vector<std::string> devices;
  for (int device = 0; device < deviceCount(); ++device) {
    const DeviceInfo info = deviceInfo(device);
    devices.push_back(fmt::format("{} (sm_{}, {} SMs, {}), scheduled as {}", info.name,
                                  info.capability, info.processors, formatBytes(info.memoryBytes),
                                  targetForDevice(device).gpu->name));
  }
  return fmt::to_string(fmt::join(devices, "; "));
}

std::string describeCache() {
  const DiskCache cache = openCache();
  if (const auto problem = cache.trustProblem()) refuse("{}", *problem);
  if (const auto problem = cache.writeProblem())
    refuse("can't write in {}: {}; set ATTNC_CACHE_DIR to a folder that you can write",
           cache.folder().string(), *problem);
  return usageOf(cache, cache.list());
}

struct Part {
  std::string_view name;
  std::string (*describe)(); ///< throws Error, which says what to do
  std::string_view without;  ///< what that leaves
};

constexpr std::array<Part, 4> kParts{{
    {"driver", describeDriver, "Until then, `attnc emit --gpu NAME` works."},
    {"NVRTC", describeNvrtc,
     "Until then, `attnc emit` writes CUDA but no PTX or cubin, and nothing runs on a GPU."},
    {"GPU", describeDevices, "Until then, `attnc run --device cpu` uses the interpreter."},
    {"cache", describeCache, "Until then, each process compiles its kernels anew."},
}};

} // namespace

void gpusCommand() {
  constexpr std::string_view kRow = "{:<9}{:<8}{:<8}{:>4}{:>15}{:>9}{:>7}{:>9}\n";
  std::string table =
      fmt::format(kRow, "name", "arch", "family", "SMs", "shared/block", "L2", "GB/s", "TFLOP/s");
  for (const Gpu& gpu : knownGpus())
    table += fmt::format(kRow, gpu.name, architectureName(gpu.capability), familyName(gpu),
                         gpu.processors, formatBytes(gpu.sharedPerBlock),
                         fmt::format("{} MiB", gpu.l2MiB), gpu.gigabytesPerSecond, gpu.teraflops);
  writeOutput(
      "-", table +
               "\n--gpu takes a name, any architecture from sm_80 up, or auto for the GPU in this "
               "machine.\n`attnc doctor` gives the name, with its own limits, of a card that isn't "
               "listed.\n");
}

void doctorCommand() {
  std::string report = fmt::format("attnc {}\n", ATTNC_VERSION);
  for (const Part& part : kParts) {
    try {
      report += fmt::format("{:<8}{:<9}{}\n", part.name, "ok", part.describe());
    } catch (const Error& error) {
      report += fmt::format("{:<8}{:<9}{}\n{:17}{}\n", part.name, "missing", error.what(), "",
                            part.without);
    }
  }
  try {
    if (const Gpu* gpu = requestedGpu(""))
      report += fmt::format("ATTNC_GPU asks for the schedules of {}\n", gpu->name);
  } catch (const Error& error) {
    report += fmt::format("{}\n", error.what());
  }
  writeOutput("-", report);
}

void cacheListCommand() {
  const DiskCache cache = openCache();
  const std::vector<DiskCache::Entry> entries = cache.list();
  std::string table;
  for (const DiskCache::Entry& entry : entries) {
    const std::time_t used = entry.lastUsed;
    std::tm local{};
    localtime_r(&used, &local);
    table += fmt::format("{:.12}  {:%F %R}  {:>10}  {}\n", entry.key, local,
                         formatBytes(entry.bytes), printable(entry.description, 200));
  }
  writeOutput("-", table + usageOf(cache, entries) + "\n");
}

void cacheClearCommand() {
  const DiskCache cache = openCache();
  writeOutput(
      "-", fmt::format("removed {} from {}\n", entryCount(cache.clear()), cache.folder().string()));
}

void cachePathCommand() { writeOutput("-", openCache().folder().string() + "\n"); }

} // namespace attnc::cli
