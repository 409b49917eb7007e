#include "compiler/Gpu.h"

#include "compiler/Error.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>

namespace attnc {
namespace {

constexpr int kKiB = 1024;
constexpr int kOldestCapability = 80;
constexpr int kRegisters = 65536;

// The first GPU of each capability stands for its architecture.
constexpr std::array<Gpu, 10> kGpus{{
    {"a100", 80, Family::Ampere, 163 * kKiB, 164 * kKiB, kRegisters, 108, 40, 2039, 312, 1410},
    {"a10", 86, Family::Ampere, 99 * kKiB, 100 * kKiB, kRegisters, 72, 6, 600, 125, 1695},
    {"rtx3090", 86, Family::Ampere, 99 * kKiB, 100 * kKiB, kRegisters, 82, 6, 936, 71, 1695},
    {"l4", 89, Family::Ampere, 99 * kKiB, 100 * kKiB, kRegisters, 58, 48, 300, 121, 2040},
    {"l40s", 89, Family::Ampere, 99 * kKiB, 100 * kKiB, kRegisters, 142, 96, 864, 362, 2520},
    {"rtx4090", 89, Family::Ampere, 99 * kKiB, 100 * kKiB, kRegisters, 128, 72, 1008, 165, 2520},
    {"h100", 90, Family::Hopper, 227 * kKiB, 228 * kKiB, kRegisters, 132, 50, 3350, 989, 1830},
    {"h200", 90, Family::Hopper, 227 * kKiB, 228 * kKiB, kRegisters, 132, 60, 4800, 989, 1830},
    {"b200", 100, Family::Ampere, 227 * kKiB, 228 * kKiB, kRegisters, 148, 126, 8000, 2250, 1856},
    {"rtx5090", 120, Family::Ampere, 99 * kKiB, 100 * kKiB, kRegisters, 170, 96, 1792, 209, 2407},
}};

/// Lower case, letters and digits only.
std::string simplified(std::string_view text) {
  std::string result;
  for (const unsigned char c : text)
    if (std::isalnum(c) != 0) result += static_cast<char>(std::tolower(c));
  return result;
}

/// The capability that a name spells or that an older GPU has, else 0.
int capabilityOf(std::string_view name) {
  constexpr std::array<std::pair<std::string_view, int>, 5> kOlder{
      {{"k80", 37}, {"p100", 60}, {"v100", 70}, {"t4", 75}, {"rtx2080", 75}}};
  for (const auto& [older, capability] : kOlder)
    if (name == older) return capability;
  for (const std::string_view prefix : {"sm", "compute"})
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  if (name.ends_with('a')) name.remove_suffix(1);
  int capability = 0;
  const auto parsed = std::from_chars(name.begin(), name.end(), capability);
  return parsed.ptr == name.end() && capability >= 10 ? capability : 0;
}

std::string knownNames() {
  std::string names;
  for (const Gpu& gpu : kGpus) names += fmt::format("{}, ", gpu.name);
  return names + "or an architecture such as sm_90";
}

[[noreturn]] void refuseAsTooOld(Error::Kind kind, std::string_view name, int capability) {
  throw Error(kind, fmt::format("GPU '{}' (sm_{}) is too old: attnc needs sm_80 or newer; use {}",
                                name, capability, knownNames()));
}

} // namespace

std::span<const Gpu> knownGpus() { return kGpus; }

const Gpu& findGpu(std::string_view name) {
  std::string key = simplified(name);
  for (const std::string_view brand : {"nvidia", "geforce"})
    if (key.starts_with(brand)) key.erase(0, brand.size());
  const int capability = capabilityOf(key);
  for (const Gpu& gpu : kGpus)
    if (gpu.name == key || gpu.capability == capability) return gpu;
  if (capability != 0 && capability < kOldestCapability)
    refuseAsTooOld(Error::Kind::InvalidArgument, name, capability);
  throw Error(Error::Kind::InvalidArgument,
              fmt::format("unknown GPU '{}'; use {}", name.substr(0, 64), knownNames()));
}

const Gpu& gpuForDevice(std::string_view deviceName, int capability) {
  if (capability < kOldestCapability)
    refuseAsTooOld(Error::Kind::Unavailable, deviceName, capability);
  const std::string key = simplified(deviceName);
  const Gpu* best = nullptr;
  for (const Gpu& gpu : kGpus) {
    if (gpu.capability != capability) continue;
    if (best == nullptr || key.find(gpu.name) != std::string::npos) best = &gpu;
  }
  // An unlisted architecture gets the smallest budgets, which every GPU since Ampere has.
  return best != nullptr ? *best : findGpu("a10");
}

std::string architectureName(int capability) {
  return fmt::format("sm_{}{}", capability, capability == 90 ? "a" : "");
}

} // namespace attnc
