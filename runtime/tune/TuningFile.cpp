#include "runtime/tune/TuningFile.h"

#include "runtime/Environment.h"
#include "runtime/Notice.h"
#include "runtime/bundle/Codec.h"
#include "runtime/bundle/RequestJson.h"
#include "runtime/bundle/StoredSchedule.h"
#include "runtime/cache/DiskCache.h"
#include "runtime/cache/Privacy.h"
#include "runtime/tune/LockedFile.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FormatVariadic.h>
#include <llvm/Support/MemoryBuffer.h>

#include <sys/stat.h>

#include <mutex>

namespace attnc {
namespace {

namespace fs = std::filesystem;
using llvm::json::Object;
using llvm::json::Value;

constexpr std::uintmax_t kMaxBytes = std::uintmax_t{256} << 20;

struct Schema {
  static void fields(Winner& winner, const auto& visit) {
    visit("gpu", winner.gpu), visit("capability", winner.capability);
    visit("schedule", winner.schedule), visit("compiler", winner.compiler);
    visit("device", winner.device), visit("attnc", winner.maker);
    visit("seconds", winner.seconds), visit("default_seconds", winner.defaultSeconds);
  }
};

Value jsonOf(const Winner& winner) {
  Value json = Codec<Schema>::encode(winner);
  (*json.getAsObject())["request"] = parseJsonObject(lineOf(winner.request));
  return json;
}

/// Throws Error with the reason alone.
Winner winnerIn(const Value& json) {
  const Object* given = json.getAsObject();
  for (const char* name : {"request", "gpu", "capability", "schedule"})
    if (given == nullptr || given->get(name) == nullptr) refuse("it has no '{}'", name);
  Object fields = *given;
  Winner winner{parseRequest(jsonText(*fields.get("request")))};
  fields.erase("request");
  Codec<Schema>::decodeFields(fields, winner);
  return winner;
}

struct Contents {
  enum class State : std::uint8_t { Sound, Damaged, Untouchable } state = State::Sound;
  std::string problem;
  Object json{{"format", TuningFile::kFormat}, {"winners", llvm::json::Array()}};

  llvm::json::Array& winners() { return *json.getArray("winners"); }
};

void upgradeToFormat2(Object& json) {
  json["format"] = 2;
  for (Value& entry : *json.getArray("winners"))
    if (Object* winner = entry.getAsObject())
      if (const std::optional<llvm::StringRef> schedule = winner->getString("schedule"))
        (*winner)["schedule"] = upgradedSchedule(*schedule);
}

Contents contentsOf(const fs::path& path) {
  using enum Contents::State;
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (status.type() == fs::file_type::not_found) return {};
  if (!fs::is_regular_file(status))
    return {Untouchable, error ? error.message() : "it is not a file"};
  if (fs::file_size(path, error) > kMaxBytes) return {Untouchable, "it is too large to be one"};
  const auto file = llvm::MemoryBuffer::getFile(path.string(), /*IsText=*/false,
                                                /*RequiresNullTerminator=*/false,
                                                /*IsVolatile=*/true);
  if (!file) return {Untouchable, file.getError().message()};
  llvm::StringRef text = (*file)->getBuffer();
  text.consume_front("\xEF\xBB\xBF");
  try {
    Object json = parseJsonObject(text);
    const std::int64_t format = json.getInteger("format").value_or(0);
    if (format > TuningFile::kFormat)
      return {Untouchable, fmt::format("it has format {}, which is newer than the format {} that "
                                       "this attnc reads",
                                       format, TuningFile::kFormat)};
    if (format < 1 || json.getArray("winners") == nullptr)
      refuse("it lacks a 'format' or a list of 'winners'");
    if (format == 1) upgradeToFormat2(json);
    return {.json = std::move(json)};
  } catch (const Error& fault) {
    return {Damaged, fault.what()};
  }
}

/// One version of a file, read once.
struct Index {
  std::string version;
  std::vector<std::pair<std::string, Winner>> byKey;
};

Index indexOf(const fs::path& path, std::string version, std::string& warning) {
  Index index{std::move(version)};
  Contents contents = contentsOf(path);
  if (!contents.problem.empty())
    warning = fmt::format(
        "ignoring the tuning file {}: {}; kernels get their default schedules. {}", path.string(),
        contents.problem,
        contents.state == Contents::State::Damaged ? "Mend it, or tune again, which moves it aside"
                                                   : "Set ATTNC_TUNING to another file, or to off");
  for (std::size_t number = 0; const Value& entry : contents.winners()) {
    ++number;
    try {
      Winner winner = winnerIn(entry);
      index.byKey.emplace_back(keyOf(winner.request), std::move(winner));
    } catch (const Error& error) {
      if (warning.empty())
        warning = fmt::format("ignoring winner {} in the tuning file {}, and any like it: {}; mend "
                              "or delete it, or update attnc if a newer one wrote it",
                              number, path.string(), error.what());
    }
  }
  return index;
}

/// Null where there is no file.
std::shared_ptr<const Index> currentIndex(const fs::path& path) {
  struct stat status{};
  if (path.empty() || ::stat(path.c_str(), &status) != 0) return nullptr;
  const std::string version =
      fmt::format("{} {} {} {}.{}", path.string(), status.st_ino, status.st_size,
                  status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
  static std::mutex mutex;
  static auto* latest = new std::shared_ptr<const Index>; // a thread may compile during the exit
  std::string warning;
  std::unique_lock lock(mutex);
  if (!*latest || (*latest)->version != version)
    *latest = std::make_shared<const Index>(indexOf(path, version, warning));
  std::shared_ptr<const Index> index = *latest;
  lock.unlock();
  if (!warning.empty()) noticeOnce(warning);
  return index;
}

bool isPrivate(const fs::path& path) {
  struct stat status{};
  const auto others =
      ::stat(path.c_str(), &status) == 0 ? otherWriters(path, status) : std::nullopt;
  if (others)
    noticeOnce(fmt::format("{} is ignored, since {}; make it yours alone, or name it in "
                           "ATTNC_TUNING",
                           path.string(), *others));
  return !others;
}

bool isReplacedBy(const Value& entry, const Winner& winner) {
  try {
    const Winner old = winnerIn(entry);
    return old.gpu == winner.gpu && old.capability == winner.capability &&
           keyOf(old.request) == keyOf(winner.request) &&
           hintDistance(old.request, winner.request) == 0;
  } catch (const Error&) {
    return false;
  }
}

bool liesIn(const fs::path& path, const fs::path& folder) {
  std::error_code error;
  const fs::path way = fs::relative(fs::absolute(path, error), fs::absolute(folder, error), error);
  return !folder.empty() && !way.empty() && *way.begin() != "..";
}

/// Format 1 began by filing every card under one of ten names: that of its architecture which its
/// own name contains, else the first of its architecture, else a10. Such winners still serve it.
std::string_view firstNameOf(const Target& target) {
  std::string device = llvm::StringRef(target.device).lower();
  std::erase_if(device, [](char c) { return !llvm::isAlnum(c); });
  std::string_view best;
  for (const std::string_view name :
       {"a100", "a10", "rtx3090", "l4", "l40s", "rtx4090", "h100", "h200", "b200", "rtx5090"})
    if (findGpu(name).capability == target.capability &&
        (best.empty() || device.find(name) != std::string::npos))
      best = name;
  return best.empty() ? "a10" : best;
}

} // namespace

template <typename Change> void TuningFile::withContents(const Change& change) const {
  if (path_.empty())
    refuse("there is nowhere to keep a winner, since ATTNC_TUNING is off or there is no cache "
           "folder; set ATTNC_TUNING to a file, or ask for a dry run");
  try {
    const DiskCache cache = DiskCache::fromEnvironment();
    const std::optional<std::string> distrust = cache.trustProblem();
    if (distrust && isDefault_) refuse("{}", *distrust);
    const auto readable = [&] {
      Contents contents = contentsOf(path_);
      if (contents.state == Contents::State::Untouchable) refuse("{}", contents.problem);
      return contents;
    };
    readable(); // so that no lock appears beside what isn't ours
    const LockedFile file(path_, /*isPrivate=*/!distrust && liesIn(path_, cache.folder()));
    Contents contents = readable();
    change(file, contents);
  } catch (const Error& error) {
    refuse("can't keep a winner in {}: {}; set ATTNC_TUNING to another file, or ask for a dry run",
           path_.string(), error.what());
  }
}

TuningFile TuningFile::fromEnvironment() {
  const std::string_view named = environment("ATTNC_TUNING");
  if (!named.empty()) return TuningFile(named == "off" ? "" : named);
  const fs::path folder = DiskCache::fromEnvironment().folder();
  TuningFile file(folder.empty() ? "" : folder / "tuning.json");
  file.isDefault_ = true;
  return file;
}

std::optional<Winner> TuningFile::find(const KernelRequest& request, const Target& target) const {
  if (isDefault_ && !(DiskCache::fromEnvironment().isTrusted() && isPrivate(path_)))
    return std::nullopt;
  const std::shared_ptr<const Index> index = currentIndex(path_);
  if (!index || index->byKey.empty()) return std::nullopt;
  const std::string wanted = keyOf(request);
  const std::string_view own = target.gpu->name;
  const std::string_view former = target.device.empty() ? own : firstNameOf(target);
  const auto rankOf = [&](const Winner& winner) {
    return std::pair(winner.gpu != own, hintDistance(winner.request, request));
  };
  const Winner* best = nullptr;
  for (const auto& [key, winner] : index->byKey) {
    if (key != wanted || winner.capability != target.capability ||
        (winner.gpu != own && winner.gpu != former))
      continue;
    if (best == nullptr || rankOf(winner) <= rankOf(*best)) best = &winner;
  }
  return best != nullptr ? std::optional(*best) : std::nullopt;
}

void TuningFile::checkWritable() const {
  withContents([](const LockedFile& file, Contents&) { file.checkReplaceable(); });
}

void TuningFile::store(const Winner& winner) const {
  std::string warning;
  withContents([&](const LockedFile& file, Contents& contents) {
    if (contents.state == Contents::State::Damaged)
      warning =
          fmt::format("the damaged tuning file is now {}", file.moveAside(".damaged").string());
    llvm::json::Array winners;
    for (Value& entry : contents.winners())
      if (!isReplacedBy(entry, winner)) winners.push_back(std::move(entry));
    winners.push_back(jsonOf(winner));
    contents.winners() = std::move(winners);
    file.replace(llvm::formatv("{0:2}\n", Value(std::move(contents.json))).str());
  });
  if (!warning.empty()) notice(warning);
}

} // namespace attnc
