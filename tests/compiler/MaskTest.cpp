// The interval analysis, against brute force: it hides no visible key, shows no hidden one, and
// loads no tile that it can know to be hidden.
#include "tests/compiler/Generated.h"
#include "tests/compiler/RandomMask.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

using namespace attnc;
using namespace attnc::test;

namespace {

constexpr int64_t kWidth = 8;

/// Attention in which every visible key has the same weight. Values are small whole numbers, so a
/// row's sums are exact, and are a checksum of its visible keys. Where `group` heads share their
/// keys, those are gathered, so that the heads can be packed and the keys split.
struct Census : Generated {
  Census(std::string title, Random& random, const std::map<std::string, int64_t>& symbols,
         const MaskRule& rule, int64_t group = 1)
      : keys(symbols.at("N")), rowsPerMatrix(group * symbols.at("M")),
        isSoftmax(group > 1 || !random.oneIn(4)) {
    GraphWriter writer(symbols);
    const std::string width = std::to_string(kWidth);
    const Node q = writer.input("q", {"B", fmt::format("{}*H", group), "M", width}, DType::F16,
                                [](int64_t) { return 0; });
    const Node k = writer.input("k", {"B", "H", "N", width}, DType::F16, [](int64_t) { return 1; });
    const Node v =
        writer.input("v", k.shape, DType::F16, [&](int64_t) { return random.between(1, 255); });
    auto shared = [&](const Node& rows) {
      auto same = [](const Indices& at) { return Terms{at.b, at.h, at.i}; };
      return group == 1 ? rows : writer.repeatHeads(writer.gather(rows, rows.shape, same), group);
    };
    Node scores = writer.matmul(q, shared(k), true);
    if (!isSoftmax) scores = writer.map({scores}, [](const Terms& x) { return x[0] + 1; });
    const Masked masked = applyMask(writer, random, scores, rule, isSoftmax ? -kInf : 0);
    visible = visibleKeys(writer, masked);
    name = std::move(title);
    graph = writer.finish(
        writer.matmul(isSoftmax ? writer.softmax(masked.scores) : masked.scores, shared(v)));
    call = writer.call();
  }

  void requireRows(const Values& out, int64_t begin, int64_t end) const {
    const Values& values = call.inputs.at("v");
    for (int64_t row = begin; row < end; ++row)
      for (int64_t c = 0; c < kWidth; ++c) {
        double sum = 0;
        for (const int64_t j : visible[row])
          sum += values[(row / rowsPerMatrix * keys + j) * kWidth + c];
        const double divisor =
            isSoftmax ? std::max<double>(static_cast<double>(visible[row].size()), 1) : 1;
        if (!(std::abs(out[row * kWidth + c] * divisor - sum) < 0.25))
          FAIL("row " << row << ", which sees " << visible[row].size() << " keys, has "
                      << out[row * kWidth + c] << " for " << sum / divisor);
      }
  }

  void requireExact(const Program& program) const {
    requireRows(run(program, call).at("out"), 0, std::ssize(visible));
  }

  /// Whether some rows are neither empty nor full.
  [[nodiscard]] bool isMixed() const {
    return std::ranges::any_of(
        visible, [&](const auto& row) { return !row.empty() && std::ssize(row) < keys; });
  }

  int64_t keys, rowsPerMatrix;
  bool isSoftmax;
  std::vector<std::vector<int64_t>> visible;
};

/// Draws masks until one doesn't overflow. Most that hide all or nothing are passed over too.
Census randomCensus(int seed, Random& random, int64_t group = 1) {
  const std::map<std::string, int64_t> symbols{{"B", random.pick({1, 1, 2})},
                                               {"H", random.pick({1, 1, 2})},
                                               {"M", random.between(1, 300 / group)},
                                               {"N", random.between(1, 500)}};
  while (true) {
    try {
      Census census(fmt::format("mask-{}{}", group > 1 ? "packed-" : "", seed), random, symbols,
                    randomCondition, group);
      if (census.isMixed() || random.oneIn(8)) return census;
    } catch (const Overflow&) {
      continue;
    }
  }
}

} // namespace

TEST_CASE("a random mask shows exactly its visible keys", "[masks]") {
  const int seed = GENERATE(range(firstSeed(), endSeed(40)));
  CAPTURE(seed);
  Random random(seed);
  const Census census = randomCensus(seed, random);
  census.save();
  census.requireExact(Program::parse(census.graph, census.name));
  census.forEachStage([&](const Program& program) { census.requireExact(program); },
                      random.pick({"", "blockN=32", "blockM=64,blockN=32", "blockM=64,blockN=64"}));
}

TEST_CASE("a random mask shows exactly its visible keys to packed heads, in KV splits",
          "[splits]") {
  const int seed = GENERATE(range(firstSeed(), endSeed(16)));
  CAPTURE(seed);
  Random random(seed);
  const Census census = randomCensus(seed, random, random.pick({2, 3, 8}));
  census.save();
  census.forEachStage(
      [&](const Program& program) { census.requireExact(program); },
      random.pick({"packedHeads=1,splits=1", "packedHeads=1,splits=5,splitBlocks=1,splitFill=0",
                   "packedHeads=0,splits=3,splitBlocks=1,blockN=32"}),
      {"h100", "a100"});
}

TEST_CASE("hidden tiles are never loaded", "[skipping]") {
  constexpr int64_t kRows = 128, kKeys = 64, kLength = 5 * kRows;
  const int seed = GENERATE(range(firstSeed(), endSeed(1)));
  for (const auto& [name, rule] : familiarMasks()) {
    DYNAMIC_SECTION(name << " with seed " << seed) {
      Random random(seed * 100 + static_cast<int>(std::distance(familiarMasks().begin(),
                                                                familiarMasks().find(name))));
      const Census census(fmt::format("{}-{}", name, seed), random,
                          {{"B", 1}, {"H", 1}, {"M", kLength}, {"N", kLength}}, rule);
      census.save();

      // A weight of zero times NaN is NaN, so each call shows what one item of rows loads.
      std::vector<Call> calls;
      int64_t hiddenTiles = 0;
      for (int64_t first = 0; first < kLength; first += kRows) {
        std::set<int64_t> needed;
        for (int64_t row = first; row < first + kRows; ++row)
          for (const int64_t j : census.visible[row]) needed.insert(j / kKeys);
        hiddenTiles += kLength / kKeys - std::ssize(needed);
        NamedValues& inputs = calls.emplace_back(census.call).inputs;
        for (int64_t n = 0; n < kLength * kWidth; ++n)
          if (!needed.contains(n / kWidth / kKeys)) inputs.at("k")[n] = inputs.at("v")[n] = kNan;
      }
      REQUIRE(hiddenTiles > 0);

      census.forEachStage(
          [&](const Program& program) {
            if (program.stage() == Stage::Fused) return census.requireExact(program);
            for (int64_t item = 0; item < std::ssize(calls); ++item)
              census.requireRows(run(program, calls[item]).at("out"), item * kRows,
                                 (item + 1) * kRows);
          },
          fmt::format("blockM={},blockN={}", kRows, kKeys));
    }
  }
}
