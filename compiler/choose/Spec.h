// What an instruction family knows of its own schedules: which to try, which it can run, and what
// they take. Free of MLIR.
#pragma once

#include "compiler/HeadSplits.h"
#include "compiler/choose/Search.h"

namespace attnc {

class FamilySpec {
public:
  FamilySpec() = default;
  FamilySpec(const FamilySpec&) = delete;
  FamilySpec& operator=(const FamilySpec&) = delete;
  virtual ~FamilySpec() = default;

  /// Tries values of a few fields, and derives the others.
  virtual void search(const Problem& problem, Search& search) const = 0;
  /// Why the family has no such kernel, or null.
  [[nodiscard]] virtual const char* fault(const Problem& problem, const Schedule& s) const = 0;
  /// What the kernel will declare, but that a gradient may not need all of rowStatisticsBytes.
  [[nodiscard]] virtual int sharedBytes(const Problem& problem, const Schedule& s) const = 0;
  /// Registers that each thread needs for tiles, and those that it can have without spilling.
  [[nodiscard]] virtual int tileRegisters(const Problem& problem, const Schedule& s) const = 0;
  [[nodiscard]] virtual int registerBudget(const Problem& problem, const Schedule& s,
                                           const Gpu& gpu) const = 0;
};

const FamilySpec& specOf(Family family);

/// Bytes in shared memory of one block of each operand, and of a work item's.
struct OperandBytes {
  OperandBytes(const Problem& problem, const Schedule& s);
  int query, dpQuery;
  int keys, values, dpKeys;
};

/// Of a matrix of 16-bit elements, which lies in panels of 64 columns.
constexpr int matrixBytes(int rows, int columns) { return rows * roundUp(columns, 64) * 2; }

/// Registers of a thread for the tiles of a warp's 16 rows. `weights` are those that outlive the
/// scores, and `codes` wait to be converted.
int forwardRegisters(const Problem& problem, const Schedule& s, int weights, int codes);
int gradientRegisters(const Problem& problem, const Schedule& s);

/// The shared memory that one CTA may have.
int sharedRoom(const Schedule& s, const Gpu& gpu);

/// Why a schedule can't run on a GPU. The later a reason is checked, the closer it came.
struct Rejection {
  enum class Kind : std::uint8_t { Shape, SharedMemory, Registers } kind;
  int excess = 0;
  std::string reason;
};
std::optional<Rejection> rejectionOf(const Problem& problem, const Schedule& s, const Gpu& gpu);

inline HeadSplitRule headSplitRule(const Problem& problem, const Schedule& s, const Gpu& gpu) {
  return {.group = problem.invariant ? 1 : problem.summedHeads,
          .blockM = s.blockM,
          .ctas = gpu.processors * s.resident,
          .triangular = problem.triangular,
          .packed = problem.ragged,
          .mayDrift = s.loop == Loop::DkDvDqWarpgroup && problem.triangular && !problem.sliding &&
                      !problem.ragged && problem.keySize > 64 && problem.summedHeads >= 4 &&
                      !problem.invariant};
}

} // namespace attnc
