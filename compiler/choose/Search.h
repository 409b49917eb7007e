// Lists the schedules that a family weighs for one problem. Free of MLIR.
#pragma once

#include "compiler/choose/Fields.h"

#include <functional>

namespace attnc {

/// A fixed field has its fixed value, whatever a spec would try or derive. Of candidates that cost
/// the same, the first wins, so values are given in order of preference.
class Search {
public:
  Search(const Problem& problem, Family family, const FixedFields& fixed);

  [[nodiscard]] const FixedFields& fixed() const { return fixed_; }

  /// Each candidate so far, with each of the values.
  template <auto Member> void tries(const std::vector<int>& values) {
    const ScheduleField& field = fieldOf<Member>();
    multiply(field, fixed_.has<Member>() ? fixed_.values(field) : values);
  }
  template <auto Member> void derives(const std::function<int(const Schedule&)>& rule) {
    for (Schedule& s : candidates_)
      s.*Member = fixed_.has<Member>() ? fixed_.values(fieldOf<Member>()).front() : rule(s);
  }
  /// The family's `usual` loops, or the fixed ones that the kernel could take.
  void triesLoops(const std::vector<Loop>& usual);
  /// The `usual` values of blockN. Where a row's bits must hold, the one value follows from the
  /// head size alone, and is at most `invariant`.
  void triesBlocksOfKeys(const std::vector<int>& usual, int invariant);
  /// Packed heads and KV splits. A split has at least `leastKeys`.
  void derivesWorkItems(int leastKeys);

  /// Fields that no call has named have their defaults.
  [[nodiscard]] const std::vector<Schedule>& candidates() const { return candidates_; }

private:
  void multiply(const ScheduleField& field, const std::vector<int>& values);

  const Problem& problem_;
  const FixedFields& fixed_;
  std::vector<Schedule> candidates_;
};

/// The fixed loops that are of the problem's kind, and fuse no more gradients than it has. A text
/// may hold for several kernels, so the others are meant for those.
std::vector<Loop> fixedLoopsFor(const Problem& problem, const FixedFields& fixed);

} // namespace attnc
