// Where the rows of gathered and scattered tensors lie, as scalar code.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

struct Place {
  Value batch, head, row;
  [[nodiscard]] Values values() const { return {batch, head, row}; }
};

/// Whether a tensor is a gather or a dequantization, which kernels read through.
inline bool isView(Value tensor) {
  return llvm::isa_and_present<attn::GatherOp, attn::DequantizeOp>(tensor.getDefiningOp());
}

inline bool isGather(Value tensor) { return tensor && tensor.getDefiningOp<attn::GatherOp>(); }

/// Whether a tensor is an `attn.gather` of chosen rows, or a view of one.
inline bool isChosen(Value tensor) {
  auto gather = tensor ? tensor.getDefiningOp<attn::GatherOp>() : nullptr;
  return gather && (gather.getChosen() || isChosen(gather.getSource()));
}

/// Whether a view reads codes as 16-bit numbers.
inline bool isDequantized(Value tensor) { return static_cast<bool>(tile::codeOf(tensor)); }

/// Whether a view reads codes, or looks rows up one by one, as through a page table.
bool isSlowToFind(Value tensor);

/// What a gather's or scatter's region gives for `at`.
Place placeIn(Builder& b, mlir::Operation* mover, Place at);

/// Whether a gather or scatter has row i of batch b at (0, h, start(b) + i) of `packed`.
bool packs(mlir::Operation* mover, attn::TensorType packed);

/// The rows of a batch that a scatter takes, from none to all.
Value lengthIn(Builder& b, attn::ScatterOp scatter, Value batch);

/// The scatters that take an op's results, if each has a length and nothing else uses a result.
llvm::SmallVector<attn::ScatterOp> raggedUsers(mlir::Operation* op);

Value isInside(Builder& b, Place place, attn::TensorType type);

/// `place`, or one that lies outside any tensor.
Place onlyIf(Builder& b, Value condition, Place place);

Value makeGather(Builder& b, llvm::StringRef name, Value source, attn::TensorType type,
                 llvm::function_ref<Place(Place)> find);

/// The longest run that divides `rows`, of which every aligned one is consecutive rows of the
/// source.
int64_t runOf(attn::GatherOp gather, int64_t rows);

} // namespace attnc
