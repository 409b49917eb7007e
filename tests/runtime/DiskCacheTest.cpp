#include "runtime/cache/DiskCache.h"

#include "runtime/Notice.h"
#include "tests/runtime/Processes.h"
#include "tests/runtime/Support.h"

#include <csignal>
#include <fstream>

using namespace attnc;
using namespace attnc::test;
using namespace std::chrono_literals;
namespace fs = std::filesystem;

namespace {

struct Cache : PrivateCache {
  [[nodiscard]] fs::path fileOf(const std::string& which) const {
    return folder / (which + ".attnc");
  }
  [[nodiscard]] std::vector<fs::path> files() const {
    return {fs::directory_iterator(folder), fs::directory_iterator()};
  }
  static void age(const fs::path& file, std::chrono::seconds by) {
    fs::last_write_time(file, fs::file_time_type::clock::now() - by);
  }

  DiskCache cache{folder, 1 << 20};
  std::string key = DiskCache::keyOf({"key"});
  std::string payload = std::string("line\n\0", 6) + std::string(100'000, 'p');
};

/// Whether two failed stores give one notice, with `reason` in it.
bool warnsOnce(const DiskCache& cache, const std::string& payload, const char* reason) {
  std::vector<std::string> notices;
  setNoticeHandler([&](const std::string& message) { notices.push_back(message); });
  for (const char* name : {"a", "b"}) cache.store(DiskCache::keyOf({name}), "entry", payload);
  return notices.size() == 1 && notices[0].find(reason) != std::string::npos;
}

} // namespace

TEST_CASE_METHOD(Cache, "an entry is stored, listed and loaded") {
  CHECK(!cache.load(key));
  CHECK(!cache.writeProblem());
  cache.store(key, "what it is\nand more", payload);
  CHECK(cache.load(key) == payload);
  REQUIRE(cache.list().size() == 1);
  CHECK(cache.list()[0].key == key);
  CHECK(cache.list()[0].description == "what it is");
  CHECK(files().size() == 1);
}

TEST_CASE("a key depends on where its parts divide") {
  CHECK(DiskCache::keyOf({"ab", "c"}) != DiskCache::keyOf({"a", "bc"}));
}

TEST_CASE_METHOD(Cache, "a damaged entry is a miss, and can be replaced") {
  cache.store(key, "entry", payload);
  SECTION("truncated") { fs::resize_file(fileOf(key), GENERATE(0, 5, 47, 50'000)); }
  SECTION("altered") { std::fstream(fileOf(key)).seekp(GENERATE(12, 20, 48, 50'000)) << '#'; }
  SECTION("another key's") {
    const std::string other = DiskCache::keyOf({"other"});
    cache.store(other, "entry", "something else");
    fs::rename(fileOf(other), fileOf(key));
  }
  CHECK(!cache.load(key));
  CHECK(cache.list().size() == 1);
  cache.store(key, "entry", payload);
  CHECK(cache.load(key) == payload);
}

TEST_CASE_METHOD(Cache, "eight processes racing on an entry only ever see it whole") {
  std::vector<pid_t> children;
  children.reserve(8);
  for (char writer = 'a'; writer < 'a' + 8; ++writer)
    children.push_back(startChild([&] {
      for (int round = 0; round < 25; ++round) {
        cache.store(key, "entry", std::string(100'000, writer));
        const std::string seen = cache.load(key).value();
        if (seen != std::string(100'000, seen[0])) return false;
      }
      return true;
    }));
  for (const pid_t child : children) CHECK(statusOf(child) == 0);
  CHECK(files().size() == 1);
}

TEST_CASE_METHOD(Cache, "a process killed mid-write spoils nothing, and is cleaned up after") {
  cache.store(key, "entry", "earlier");
  const int status = runChild([&] {
    std::signal(SIGXFSZ, SIG_DFL);
    limitFileSize(payload.size() / 2);
    cache.store(key, "entry", payload);
    return true;
  });
  REQUIRE(WIFSIGNALED(status));
  CHECK(cache.load(key) == "earlier");
  CHECK(cache.list().size() == 1);
  cache.store(key, "entry", payload);
  CHECK(files().size() == 2); // the writer might still be at work
  for (const fs::path& file : files()) age(file, 1h);
  cache.store(key, "entry", payload);
  CHECK(files() == std::vector{fileOf(key)});
}

TEST_CASE_METHOD(Cache, "a full disk gets one notice, and no partial file") {
  CHECK(runChild([&] {
          std::signal(SIGXFSZ, SIG_IGN);
          limitFileSize(1000);
          return warnsOnce(cache, payload, "File too large");
        }) == 0);
  CHECK(files().empty());
}

TEST_CASE_METHOD(Cache, "a read-only folder gets one notice, and still serves its entries") {
  cache.store(key, "entry", payload);
  fs::permissions(fileOf(key), fs::perms(0444));
  fs::permissions(folder, fs::perms(0555));
  CHECK(runChild([&] {
          constexpr uid_t kNobody = 65534;
          if (geteuid() == 0 && setuid(kNobody) != 0) return false; // root may write anywhere
          return warnsOnce(cache, payload, "Permission denied") && cache.writeProblem() &&
                 cache.load(key) == payload;
        }) == 0);
  fs::permissions(folder, fs::perms::owner_all);
}

TEST_CASE_METHOD(Cache, "past its capacity the cache drops what was used longest ago") {
  const DiskCache small(folder, 250'000);
  const std::array keys{DiskCache::keyOf({"0"}), DiskCache::keyOf({"1"}), DiskCache::keyOf({"2"})};
  for (int n = 0; n < 2; ++n) {
    small.store(keys[n], "entry", payload);
    age(fileOf(keys[n]), 100s - n * 10s);
  }
  REQUIRE(small.load(keys[0]));
  small.store(keys[2], "entry", payload);
  small.store(key, "larger than the cache", std::string(300'000, 'x'));
  CHECK(small.load(keys[0]));
  CHECK(!small.load(keys[1]));
  CHECK(small.load(keys[2]));
  CHECK(!small.load(key));
}

TEST_CASE_METHOD(Cache, "evicting and clearing leave other files alone") {
  for (const std::string& name : {std::string("notes.attnc"), key + ".txt", key})
    std::ofstream(folder / name) << payload;
  DiskCache(folder, 1000).store(key, "entry", "small");
  CHECK(cache.clear() == 1);
  CHECK(files().size() == 3);
}

TEST_CASE("the environment gives the folder") {
  const ScopedVariable home("HOME", "/home/user");
  const ScopedVariable unset("ATTNC_CACHE_DIR", "");
  const ScopedVariable relative("XDG_CACHE_HOME", "relative");
  CHECK(DiskCache::fromEnvironment().folder().string() == "/home/user/.cache/attnc");
  const ScopedVariable xdg("XDG_CACHE_HOME", "/xdg");
  CHECK(DiskCache::fromEnvironment().folder().string() == "/xdg/attnc");
  const ScopedVariable chosen("ATTNC_CACHE_DIR", "/chosen");
  CHECK(DiskCache::fromEnvironment().folder().string() == "/chosen");
}

TEST_CASE("the environment gives the capacity") {
  const auto capacity = [](const char* text) {
    const ScopedVariable variable("ATTNC_CACHE_SIZE", text);
    return DiskCache::fromEnvironment().capacity();
  };
  CHECK(capacity(nullptr) == DiskCache::kDefaultCapacity);
  CHECK(capacity("1234") == 1234);
  CHECK(capacity("500m") == 500 << 20);
  CHECK(capacity("2 GiB") == 2ULL << 30);
  CHECK_REFUSED(capacity(GENERATE("lots", "-1", "1.5G", "1kk", "99999999999G")),
                "ATTNC_CACHE_SIZE");
}
