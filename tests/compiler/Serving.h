// Attention over a cache, as an inference engine calls it: the data, a graph and a plain reference.
#pragma once

#include "tests/compiler/Generated.h"

#include <optional>

namespace attnc::test {

/// Its numbers depend on its seed alone, so they are the same in any batch.
struct Request {
  std::int64_t queries = 1;
  std::int64_t keys = 0; ///< the new ones included
  int seed = 0;
};

enum class KeyLayout : std::uint8_t { Paged, Unpaged, Packed };
enum class Scales : std::uint8_t { None, Head, Token, Group };
enum class Role : std::uint8_t { Query, Key, Value };

struct Serving {
  DType type = DType::BF16;
  std::int64_t keySize = 64, valueSize = 64;
  bool latent = false; ///< the values are the keys' leading columns
  std::int64_t heads = 1, group = 1;

  KeyLayout layout = KeyLayout::Paged;
  std::int64_t pageSize = 16;
  std::optional<DType> codes; ///< none where the cache holds `type`
  int bits = 8;
  Scales scales = Scales::None;
  bool appends = false;

  bool packedQueries = false; ///< or else every request has as many queries
  bool causal = true;
  std::optional<std::int64_t> window; ///< keys before a query's own
  bool tree = false;                  ///< a table says which of the newest keys a query sees
  bool sinks = false, returnsLse = true, batchInvariant = false;
  std::optional<std::int64_t> queryHint;

  std::vector<Request> requests;
  bool strayPages = false;              ///< every third page number is outside the pool
  std::optional<std::int64_t> capacity; ///< of a request's pages, which its length may pass

  static Serving random(int seed);
  [[nodiscard]] std::string describe() const;

  /// `unused` fills each slot of the cache that no query may read.
  [[nodiscard]] Generated generate(double unused) const;
  /// The outputs, with NaN where nothing is written, by plain loops in double.
  [[nodiscard]] NamedValues reference() const;
  void requireClose(const NamedValues& actual, const NamedValues& expected) const;

  // ---- The numbers, which the graph's inputs and the reference share ----

  static constexpr std::int64_t kGroupSize = 32, kTreeSize = 8, kSpareRows = 3;

  [[nodiscard]] std::int64_t widthOf(Role role) const {
    return role == Role::Value ? valueSize : keySize;
  }
  /// Rows of the query tensor, in a batch and head.
  [[nodiscard]] std::int64_t queryRows() const;
  /// Keys that the cache has room for, and that lie below the request's length.
  [[nodiscard]] std::int64_t heldKeys(const Request& request) const;
  [[nodiscard]] bool isStray(std::int64_t entry) const { return strayPages && entry % 3 == 1; }

  /// A query's element, or an element of the cache before any scale.
  [[nodiscard]] double code(const Request& request, Role role, std::int64_t head, std::int64_t row,
                            std::int64_t column) const;
  [[nodiscard]] double scale(const Request& request, Role role, std::int64_t head, std::int64_t row,
                             std::int64_t column) const;
  [[nodiscard]] static bool inTree(const Request& request, std::int64_t i, std::int64_t j);
  [[nodiscard]] static double sink(std::int64_t head) { return static_cast<double>(head % 5); }
};

} // namespace attnc::test
