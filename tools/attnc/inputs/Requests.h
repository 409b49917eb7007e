// The requests of a serving graph: the inputs that describe them, and random ones to run it on.
#pragma once

#include "tools/attnc/inputs/HostTensor.h"

namespace attnc::cli {

/// The symbols of a graph whose inputs have the standard graph's names. Each is -1 where the graph
/// lacks that feature.
struct RequestSymbols {
  explicit RequestSymbols(const Signature& signature);

  int batch = -1;         ///< if there is any table of offsets or lengths
  int queries = -1;       ///< q's
  int packedQueries = -1; ///< the same, with query_starts
  int keys = -1;          ///< k's, or the pages of a request
  int packedKeys = -1;    ///< the same, with key_starts and a batch of one
  int pool = -1;          ///< pages
  int newKeys = -1;       ///< k_new's
  std::int64_t pageSize = 1;
  bool hasCache = false;
};

/// The first request is the longest, and the others are drawn.
class RandomRequests {
public:
  /// In `values`, a packed length is that of the longest request. `keys` is too, if it is given.
  RandomRequests(const RequestSymbols& symbols, const SymbolValues& values,
                 std::optional<std::int64_t> keys, std::uint64_t seed);

  /// Makes packed lengths the sums of all requests'.
  void resize(SymbolValues& values) const;

  /// Fills `table` if it is one of offsets, lengths or pages.
  void fill(HostTensor& table, std::mt19937_64& random) const;

private:
  [[nodiscard]] std::int64_t draw(std::int64_t request, std::int64_t least, std::int64_t most,
                                  int salt) const;
  [[nodiscard]] std::int64_t queriesOf(std::int64_t request) const;
  [[nodiscard]] std::int64_t keysOf(std::int64_t request) const; ///< with the appended ones
  [[nodiscard]] std::int64_t heldBy(std::int64_t request) const; ///< before those
  [[nodiscard]] std::vector<std::int32_t> pageTable(std::int64_t width,
                                                    std::mt19937_64& random) const;

  RequestSymbols symbols_;
  SymbolValues values_;
  std::int64_t longestKeys_;
  std::uint64_t seed_;
};

/// The entries of the i32 input `name`, which must be there.
std::vector<std::int32_t> integersOf(const std::vector<HostTensor>& inputs,
                                     const std::string& name);

/// The starts and ends of the requests' packed queries, or of their keys: `kind` is "query" or
/// "key".
std::vector<std::pair<std::int64_t, std::int64_t>> spansOf(const std::vector<HostTensor>& inputs,
                                                           const std::string& kind);

/// Zeroes the rows of packed outputs that belong to no request, which a kernel leaves undefined.
void clearUnownedRows(const Signature& signature, const std::vector<HostTensor>& inputs,
                      std::vector<HostTensor>& outputs);

} // namespace attnc::cli
