// The schedules of a kernel that chooses keys. Free of MLIR.
//
// Its tiles have `blockM` keys as rows, which its instances share out in bands, and `blockN` pairs
// of a query and a head as columns, which it multiplies in `parts`. So a thread adds a query's
// heads up in its own registers.
#pragma once

#include "compiler/choose/Spec.h"

namespace attnc {

struct SelectionProblem {
  int keySize = 0;
  int heads = 1;            ///< that are added up
  int heldValues = 0;       ///< that each column keeps in registers, such as its head's weight
  std::int64_t queries = 0; ///< likely, in a batch
  int elementBytes = 2;
  bool dequantized = false; ///< queries or keys
};

/// How a tile's columns are shared out among queries.
struct QueryColumns {
  QueryColumns(int heads, int columns);

  /// Queries whose columns alternate in pairs: 4, so that each lies in one lane of a row, or 1.
  int together = 1;
  int width = 0;  ///< of such a group
  int groups = 0; ///< 0 where the columns are no whole number of them

  [[nodiscard]] int queries() const { return together * groups; }
};

inline int paddedKeySize(const SelectionProblem& problem) {
  return roundUp(problem.keySize, problem.elementBytes == 1 ? 32 : 16);
}

/// Of each matmul but the last, which takes the rest.
inline int partColumns(const Schedule& s) {
  return roundUp((s.blockN + s.parts - 1) / s.parts, 16);
}

/// Why a schedule can't run, or nothing.
std::optional<std::string> faultOf(const SelectionProblem& problem, const Schedule& s,
                                   const Gpu& gpu);

/// The family that has the fixed fields, and else the GPU's own.
Family familyOf(const SelectionProblem& problem, const Gpu& gpu, const FixedFields& fixed);

/// The first schedule that fits and has the fixed fields. Throws Error if there is none.
Schedule chooseSchedule(const SelectionProblem& problem, const Gpu& gpu, const FixedFields& fixed);

} // namespace attnc
