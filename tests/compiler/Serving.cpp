#include "tests/compiler/Serving.h"

#include "tests/compiler/Random.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace attnc::test {
namespace {

/// From 0 to 255.
int noise(std::initializer_list<int64_t> indices) {
  uint64_t state = 0;
  for (const int64_t index : indices) {
    state = (state + static_cast<uint64_t>(index) + 1) * 0x9e3779b97f4a7c15;
    state ^= state >> 29;
  }
  return static_cast<int>(state * 0xbf58476d1ce4e5b9 >> 56);
}

bool sees(const Serving& serving, const Request& request, int64_t i, int64_t j) {
  const int64_t past = request.keys - request.queries;
  if (serving.causal && j > past + i) return false;
  if (serving.window && j < past + i - *serving.window) return false;
  constexpr int64_t kLast = Serving::kTreeSize - 1;
  return !serving.tree || j < past ||
         Serving::inTree(request, std::min(i, kLast), std::min(j - past, kLast));
}

std::vector<Values> cachedRows(const Serving& serving, const Request& request, Role role,
                               int64_t head) {
  std::vector<Values> rows(serving.heldKeys(request), Values(serving.widthOf(role)));
  for (int64_t j = 0; j < std::ssize(rows); ++j)
    for (int64_t c = 0; c < serving.widthOf(role) && !serving.isStray(j / serving.pageSize); ++c) {
      const double exact =
          serving.code(request, role, head, j, c) * serving.scale(request, role, head, j, c);
      rows[j][c] = serving.scales > Scales::Head ? roundTo(serving.type, exact) : exact;
    }
  return rows;
}

/// Writes one query's output, and gives its LSE.
double attend(const Serving& serving, const Request& request, int64_t head, int64_t i,
              const std::vector<Values>& keys, const std::vector<Values>& values, double* out) {
  Values query(serving.keySize);
  for (int64_t c = 0; c < serving.keySize; ++c)
    query[c] = serving.code(request, Role::Query, head, i, c) / std::sqrt(serving.keySize);
  std::fill_n(out, serving.valueSize, 0);
  double sum = 0;
  for (int64_t j = 0; j < std::ssize(keys); ++j) {
    if (!sees(serving, request, i, j)) continue;
    const double weight =
        std::exp(std::inner_product(query.begin(), query.end(), keys[j].begin(), 0.0));
    sum += weight;
    for (int64_t c = 0; c < serving.valueSize; ++c) out[c] += weight * values[j][c];
  }
  const double total = sum + (serving.sinks ? std::exp(Serving::sink(head)) : 0);
  for (int64_t c = 0; c < serving.valueSize && total != 0; ++c) out[c] /= total;
  return std::log(sum);
}

void chooseFormat(Serving& serving, Random& random) {
  if (random.oneIn(2)) return;
  serving.codes = random.pick({DType::E4M3, DType::E5M2, DType::I8, DType::U8, DType::U8});
  serving.bits = serving.codes == DType::U8 ? random.pick({4, 6}) : 8;
  serving.scales = random.pick({Scales::Head, Scales::Token, Scales::Group});
}

void chooseRequests(Serving& serving, Random& random) {
  const auto usual = random.pick<int64_t>({1, 1, 1, 4, 9, 70});
  for (int64_t n = random.between(1, 5); n > 0; --n) {
    const int64_t queries =
        serving.packedQueries ? random.pick<int64_t>({0, 1, 1, 3, 2 * usual}) : usual;
    const auto past = random.pick<int64_t>({0, 64, random.between(1, 40), random.between(1, 700)});
    const bool lacksOwn = !serving.appends && random.oneIn(4);
    serving.requests.push_back(
        {queries, past + (lacksOwn ? 0 : queries), static_cast<int>(random.between(0, 1 << 20))});
  }
}

} // namespace

Serving Serving::random(int seed) {
  Random random(seed);
  Serving serving;
  serving.type = random.pick({DType::F16, DType::BF16});
  serving.keySize = serving.valueSize = random.pick({32, 64, 64, 96, 128});
  serving.latent = serving.keySize == 96 && random.oneIn(2);
  if (serving.latent || random.oneIn(8)) serving.valueSize = 64;
  serving.heads = random.between(1, 2);
  serving.group = random.pick({1, 4, 7});
  serving.layout = random.pick({KeyLayout::Paged, KeyLayout::Paged, KeyLayout::Paged,
                                KeyLayout::Unpaged, KeyLayout::Packed});
  serving.pageSize = random.pick({1, 3, 16, 48, 64, 256});
  chooseFormat(serving, random);
  serving.appends = serving.layout != KeyLayout::Packed && random.oneIn(4);
  serving.packedQueries = random.oneIn(2);
  serving.causal = !random.oneIn(5);
  if (serving.causal && random.oneIn(3)) serving.window = random.pick({0, 17, 200});
  serving.tree = random.oneIn(5);
  serving.sinks = random.oneIn(4);
  serving.returnsLse = random.oneIn(2);
  serving.batchInvariant = random.oneIn(8);
  serving.strayPages = serving.layout == KeyLayout::Paged && random.oneIn(8);
  chooseRequests(serving, random);
  return serving;
}

std::string Serving::describe() const {
  constexpr std::array kLayouts{"paged", "unpaged", "packed"};
  constexpr std::array kScales{"no", "head", "token", "group"};
  std::string text = fmt::format(
      "{} {}/{}, {}x{} heads, {} keys ({}) of {} ({} bits, {} scales), window {}", nameOf(type),
      keySize, valueSize, group, heads, kLayouts[static_cast<int>(layout)], pageSize,
      nameOf(codes.value_or(type)), bits, kScales[static_cast<int>(scales)], window.value_or(-1));
  for (const auto& [name, holds] : {std::pair{"latent", latent},
                                    {"appends", appends},
                                    {"packed queries", packedQueries},
                                    {"causal", causal},
                                    {"tree", tree},
                                    {"sinks", sinks},
                                    {"LSE", returnsLse},
                                    {"invariant", batchInvariant},
                                    {"stray pages", strayPages}})
    if (holds) text += fmt::format(", {}", name);
  for (const Request& request : requests)
    text += fmt::format(", {} on {}", request.queries, request.keys);
  return text;
}

int64_t Serving::queryRows() const {
  if (!packedQueries) return requests.front().queries;
  int64_t rows = kSpareRows;
  for (const Request& request : requests) rows += request.queries;
  return rows;
}

int64_t Serving::heldKeys(const Request& request) const {
  return std::clamp<int64_t>(request.keys, 0, capacity.value_or(kMaxSize));
}

double Serving::code(const Request& request, Role role, int64_t head, int64_t row,
                     int64_t column) const {
  const int byte = noise({request.seed, static_cast<int>(role), head, row, column});
  const double number = (byte - 128) / 64.0;
  if (role == Role::Query || !codes) return number;
  if (codes == DType::I8 || codes == DType::U8) return (byte >> (8 - bits)) - (1 << (bits - 1));
  return roundTo(*codes, number);
}

double Serving::scale(const Request& request, Role role, int64_t head, int64_t row,
                      int64_t column) const {
  if (scales == Scales::None) return 1;
  const int byte =
      noise({request.seed, static_cast<int>(role), head, scales == Scales::Head ? 0 : row,
             scales == Scales::Group ? column / kGroupSize : 0, 1});
  const bool isInteger = codes == DType::I8 || codes == DType::U8;
  return std::ldexp(8 + byte % 16, isInteger ? -2 - bits : -4);
}

bool Serving::inTree(const Request& request, int64_t i, int64_t j) {
  return noise({request.seed, i, j}) % 3 != 0;
}

NamedValues Serving::reference() const {
  const int64_t rows = queryRows(), batches = packedQueries ? 1 : std::ssize(requests);
  Values lse(batches * group * heads * rows, kNan), out(lse.size() * valueSize, kNan);
  int64_t start = 0;
  for (const Request& request : requests) {
    for (int64_t shared = 0; shared < heads; ++shared) {
      const std::vector<Values> keys = cachedRows(*this, request, Role::Key, shared);
      const std::vector<Values> values =
          latent ? keys : cachedRows(*this, request, Role::Value, shared);
      for (int64_t head = shared * group; head < (shared + 1) * group; ++head)
        for (int64_t i = 0; i < request.queries; ++i) {
          const int64_t row = start + head * rows + i;
          lse[row] = attend(*this, request, head, i, keys, values, &out[row * valueSize]);
        }
    }
    start += packedQueries ? request.queries : group * heads * rows;
  }
  NamedValues results{{"out", out}};
  if (returnsLse) results["lse"] = lse;
  return results;
}

void Serving::requireClose(const NamedValues& actual, const NamedValues& expected) const {
  for (const auto& [name, wanted] : expected) {
    CAPTURE(name);
    Values given = actual.at(name), written = wanted;
    REQUIRE(given.size() == written.size());
    for (size_t n = 0; n < given.size(); ++n)
      if (std::isnan(given[n]) && std::isnan(written[n])) given[n] = written[n] = 0;
    requireRowsClose(given, written, name == "out" ? valueSize : 1,
                     type == DType::F16 ? 0x1p-9 : 0x1p-6);
  }
}

} // namespace attnc::test
