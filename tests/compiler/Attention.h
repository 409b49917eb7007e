// Attention problems for tests: as a graph, and as plain C++ that shares nothing with attnc.
#pragma once

#include "tests/compiler/Harness.h"

#include <functional>

namespace attnc::test {

struct Lengths {
  std::int64_t queries = 0, keys = 0;
};

struct Position {
  std::int64_t b, h, i, j;
  Lengths lengths;
};

struct Mask {
  std::string name;
  std::string text; ///< defines %visible from %b, %h, %i, %j, %M and %N; empty for no mask
  std::function<bool(Position)> visible;
};

struct Score {
  std::string text; ///< defines %score from %scaled, %h, %i and %j; empty for plain scaling
  std::function<double(double scaled, Position)> apply;
};

/// Looks among `allMasks()`.
const Mask& maskNamed(std::string_view name);
const std::vector<Mask>& allMasks();
/// A soft cap, plus a bias by distance and head.
Score cappedAndBiased();

struct Attention {
  DType type = DType::BF16;
  std::int64_t keySize = 64, valueSize = 64;
  std::int64_t keyGroup = 1, valueGroup = 1; ///< the larger is a multiple of the smaller
  std::int64_t batches = 1, groups = 1;      ///< the symbols B and H
  double scale = 0.125;
  bool returnsLse = true;
  Mask mask = maskNamed("none");
  Score score;

  [[nodiscard]] std::string graph() const;
  [[nodiscard]] Call randomCall(Lengths lengths) const;
  /// In double, with no rounding.
  [[nodiscard]] NamedValues expected(const Call& call) const;
  /// Holds each row of `out` to `roundings` roundings of the type, and `lse` to f32's accuracy.
  void requireClose(const NamedValues& actual, const NamedValues& expected, double roundings) const;
};

} // namespace attnc::test
