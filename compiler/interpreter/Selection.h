// The meaning of choosing keys, at every stage.
#pragma once

#include "compiler/interpreter/Scope.h"

namespace attnc::interpreter {

/// The values and the indices that `attn.top_k` gives.
std::array<Array, 2> topK(const Array& scores, std::int64_t count, bool sorted);
/// The last value of each row's sorted top `rank`.
Array kthRanked(const Array& scores, std::int64_t rank);

/// A tile.store_scores, tile.select, tile.store_selected or tile.store_kth.
void runSelectionOp(mlir::Operation* op, const Scope& scope);

} // namespace attnc::interpreter
