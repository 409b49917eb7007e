// Lists of work.
#pragma once

#include "compiler/interpreter/Scope.h"

namespace attnc::interpreter {

using Entry = std::array<std::int64_t, tile::kListColumns>;

/// The rows after its first that a list says it has, as far as it can hold them.
std::int64_t lengthOfList(const Tensor& list);
/// Of the nearest row that the list has.
Entry entryOf(const Tensor& list, std::int64_t row);

/// What a region gives for each of `count` batches, or `least` if that is more.
std::vector<std::int64_t> ofEachBatch(mlir::Value count, mlir::Region& region, std::int64_t least,
                                      const Scope& scope);

/// The rows of the packed buffers that an op clears.
struct Coverage {
  static constexpr std::int64_t kNone = INT64_MAX;

  template <typename Op>
  Coverage(Op op, const Scope& scope)
      : counts(ofEachBatch(op.getBatches(), op.getRowCount(), 0, scope)),
        earliest(scope.tensor(op.getPacked().front()).view.sizes[attn::kRow], kNone) {
    const auto firsts = ofEachBatch(op.getBatches(), op.getFirstRow(), INT32_MIN, scope);
    auto at = [&](std::int64_t row) {
      return earliest.begin() + std::clamp<std::int64_t>(row, 0, std::ssize(earliest));
    };
    for (std::int64_t b = std::ssize(firsts); b-- > 0;)
      std::fill(at(firsts[b]), at(firsts[b] + counts[b]), b);
  }

  std::vector<std::int64_t> counts;   ///< of each batch
  std::vector<std::int64_t> earliest; ///< of the batches that cover each row
};

void fillRow(mlir::ValueRange packed, std::int64_t row, float value, const Scope& scope);

void scheduleTiles(tile::SchedulerOp op, const Scope& scope);
void split(tile::SplitOp op, const Scope& scope);
/// These two bind their results.
void plan(tile::PlanOp op, Scope& scope);
void readEntry(tile::EntryOp op, Scope& scope);

} // namespace attnc::interpreter
