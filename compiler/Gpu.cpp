#include "compiler/Gpu.h"

#include "compiler/Error.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>
#include <mutex>
#include <vector>

namespace attnc {
namespace {

constexpr int kKiB = 1024;
constexpr int kOldestCapability = 80;
constexpr int kRegisters = 65536;

// The first GPU of each capability stands for its architecture.
constexpr std::array<Gpu, 15> kGpus{{
    {"a100", 80, Family::Ampere, 163 * kKiB, 164 * kKiB, kRegisters, 108, 40, 2039, 312, 1410},
    {"a10", 86, Family::Ampere, 99 * kKiB, 100 * kKiB, kRegisters, 72, 6, 600, 125, 1695},
    {"a40", 86, Family::Ampere, 99 * kKiB, 100 * kKiB, kRegisters, 84, 6, 696, 150, 1740},
    {"rtx3090", 86, Family::Ampere, 99 * kKiB, 100 * kKiB, kRegisters, 82, 6, 936, 71, 1695},
    {"l4", 89, Family::Ampere, 99 * kKiB, 100 * kKiB, kRegisters, 58, 48, 300, 121, 2040},
    {"l40s", 89, Family::Ampere, 99 * kKiB, 100 * kKiB, kRegisters, 142, 96, 864, 362, 2520},
    {"rtx4090", 89, Family::Ampere, 99 * kKiB, 100 * kKiB, kRegisters, 128, 72, 1008, 165, 2520},
    {"h100", 90, Family::Hopper, 227 * kKiB, 228 * kKiB, kRegisters, 132, 50, 3350, 989, 1830},
    {"h200", 90, Family::Hopper, 227 * kKiB, 228 * kKiB, kRegisters, 132, 60, 4800, 989, 1830},
    {"gh200", 90, Family::Hopper, 227 * kKiB, 228 * kKiB, kRegisters, 132, 60, 4000, 989, 1830},
    {"h800", 90, Family::Hopper, 227 * kKiB, 228 * kKiB, kRegisters, 132, 50, 3350, 989, 1830},
    {"h20", 90, Family::Hopper, 227 * kKiB, 228 * kKiB, kRegisters, 78, 60, 4000, 148, 1830},
    {"b200", 100, Family::Ampere, 227 * kKiB, 228 * kKiB, kRegisters, 148, 126, 8000, 2250, 1856},
    {"b300", 103, Family::Ampere, 227 * kKiB, 228 * kKiB, kRegisters, 148, 126, 8000, 2250, 1856},
    {"rtx5090", 120, Family::Ampere, 99 * kKiB, 100 * kKiB, kRegisters, 170, 96, 1792, 209, 2407},
}};

/// What a name may say of a card after its colons.
struct Limit {
  std::string_view name;
  int Gpu::* member;
  int unit, least, most;
};

constexpr std::array<Limit, 5> kLimits{{
    {"sms", &Gpu::processors, 1, 1, 4096},
    {"l2", &Gpu::l2MiB, 1, 1, 4096},
    {"gbs", &Gpu::gigabytesPerSecond, 1, 1, 99999},
    {"smem", &Gpu::sharedPerBlock, kKiB, 48, 1023},
    {"regs", &Gpu::registersPerProcessor, 1, 32768, 262144},
}};

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> parts;
  for (std::size_t start = 0; start <= text.size(); start += parts.back().size() + 1)
    parts.push_back(text.substr(start, text.find_first_of(separators, start) - start));
  return parts;
}

/// 0 for any other text.
int numberIn(std::string_view text) {
  int number = 0;
  return std::from_chars(text.begin(), text.end(), number).ptr == text.end() ? number : 0;
}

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
  int end = 200; // a larger number on its own is a card's, as 4090 is
  for (const std::string_view prefix : {"sm", "compute"})
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size()), end = 1000;
  if (name.ends_with('a') || name.ends_with('f')) name.remove_suffix(1);
  const int capability = numberIn(name);
  return capability >= 10 && capability < end ? capability : 0;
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

const Gpu& kept(const std::string& name, const Gpu& gpu) {
  static std::mutex mutex;
  static auto* gpus = new std::map<std::string, Gpu>; // a thread may compile during the exit
  const std::scoped_lock lock(mutex);
  const auto [entry, isNew] = gpus->try_emplace(name, gpu);
  if (isNew) entry->second.name = entry->first;
  return entry->second;
}

/// An architecture with no listed card has the shared memory of its kin, or else the least that any
/// since Ampere has.
const Gpu& gpuOfArchitecture(int capability) {
  const auto first = [](int wanted) { return std::ranges::find(kGpus, wanted, &Gpu::capability); };
  if (first(capability) != kGpus.end()) return *first(capability);
  Gpu gpu = *first(capability == 87                         ? 80
                   : capability == 101 || capability == 110 ? 100
                   : capability < 100                       ? 86
                                                            : 120);
  gpu.capability = capability;
  return kept(fmt::format("sm_{}", capability), gpu);
}

const Gpu& gpuNamed(std::string_view name) {
  std::string key = simplified(name);
  for (const std::string_view brand : {"nvidia", "geforce"})
    if (key.starts_with(brand)) key.erase(0, brand.size());
  if (const auto* listed = std::ranges::find(kGpus, key, &Gpu::name); listed != kGpus.end())
    return *listed;
  const int capability = capabilityOf(key);
  if (capability >= kOldestCapability) return gpuOfArchitecture(capability);
  if (capability != 0) refuseAsTooOld(Error::Kind::InvalidArgument, name, capability);
  throw Error(Error::Kind::InvalidArgument,
              fmt::format("unknown GPU '{}'; use {}", name.substr(0, 64), knownNames()));
}

void readLimit(Gpu& gpu, std::string_view text) {
  const std::vector<std::string_view> sides = split(text, "=");
  const auto* limit = std::ranges::find(kLimits, simplified(sides[0]), &Limit::name);
  if (limit == kLimits.end() || sides.size() != 2)
    throw Error(
        Error::Kind::InvalidArgument,
        fmt::format("a GPU has no limit '{}'; after each colon write sms=, l2= (MiB), gbs=, "
                    "smem= (KiB for a block) or regs= (for an SM), and a number",
                    text.substr(0, 64)));
  const int value = numberIn(sides[1]);
  if (value < limit->least || value > limit->most)
    throw Error(Error::Kind::InvalidArgument,
                fmt::format("a GPU's {} must be a whole number from {} to {}, not '{}'",
                            limit->name, limit->least, limit->most, sides[1].substr(0, 64)));
  gpu.*limit->member = value * limit->unit;
}

} // namespace

std::span<const Gpu> knownGpus() { return kGpus; }

const Gpu& findGpu(std::string_view name) {
  const std::vector<std::string_view> parts = split(name, ":");
  Gpu own;
  const Gpu& like = gpuNamed(parts[0]);
  for (const std::string_view limit : std::span(parts).subspan(1)) readLimit(own, limit);
  return withLimits(like, own);
}

const Gpu* listedCard(std::string_view deviceName, int capability) {
  if (capability < kOldestCapability)
    refuseAsTooOld(Error::Kind::Unavailable, deviceName, capability);
  std::string previous;
  for (const std::string_view part : split(deviceName, " -")) {
    const std::string word = simplified(part);
    for (const Gpu& gpu : kGpus)
      if (gpu.capability == capability && (gpu.name == word || gpu.name == previous + word))
        return &gpu;
    previous = word;
  }
  return nullptr;
}

const Gpu& withLimits(const Gpu& like, const Gpu& own) {
  Gpu gpu = like;
  std::string limits;
  for (const Limit& limit : kLimits) {
    const int value = std::clamp(own.*limit.member / limit.unit, limit.least, limit.most);
    if (own.*limit.member == 0 || value * limit.unit == like.*limit.member) continue;
    gpu.*limit.member = value * limit.unit;
    limits += fmt::format(":{}={}", limit.name, value);
  }
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): it is a listed GPU
  if (limits.empty()) return like;
  gpu.sharedPerProcessor = gpu.sharedPerBlock + kKiB; // the driver keeps 1 KiB for each CTA
  const double share = static_cast<double>(gpu.processors) / like.processors;
  gpu.teraflops = std::max(1, static_cast<int>(std::lround(like.teraflops * share)));
  const bool standsForAll = &like == &gpuOfArchitecture(like.capability);
  return kept((standsForAll ? fmt::format("sm_{}", like.capability) : std::string(like.name)) +
                  limits,
              gpu);
}

std::string architectureName(int capability) {
  return fmt::format("sm_{}{}", capability, capability == 90 ? "a" : "");
}

} // namespace attnc
