// Packed sequences, as a backward pass sees them. An attention reads and writes them spread out, a
// batch for each, through gathers and scatters. Every tensor that is stored stays packed, so memory
// doesn't grow with the batch. No two sequences may overlap.
#pragma once

#include "compiler/gradient/Tape.h"

namespace attnc::gradient {

class Sequences {
public:
  /// The rows of a batch.
  using Length = std::function<Value(Builder&, Value batch)>;

  /// Those of a dense tensor, for which each method changes nothing.
  Sequences() = default;
  /// Those that an attention's operand is gathered from. Refuses any other gather.
  static Sequences ofOperand(Value operand, Length length);
  /// Those that a fused op's results are scattered to.
  static Sequences ofResults(mlir::Operation* op);

  explicit operator bool() const { return mover_ != nullptr; }
  [[nodiscard]] const Length& length() const { return length_; }

  /// The packed form of a fused op's result, or of an attention's operand.
  static Value stored(Value tensor);

  /// These two take tensors of any heads and width, or null. Spare rows become zeros.
  [[nodiscard]] Value spread(Builder& host, Value packed) const;
  [[nodiscard]] Value pack(Builder& host, Value spread) const;

  /// The element of a packed tensor, by spread indices. Past a sequence's end it is zero, since
  /// a neighbour's may be NaN.
  [[nodiscard]] Value read(Builder& b, Value packed, mlir::ValueRange at) const;

private:
  Sequences(mlir::Operation* mover, attn::TensorType spread, attn::TensorType packed,
            Length length);

  mlir::Operation* mover_ = nullptr;
  attn::TensorType spread_, packed_;
  Length length_;
};

} // namespace attnc::gradient
