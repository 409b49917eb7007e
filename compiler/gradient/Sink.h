// A sink is one more key, whose score is the same for a whole row and whose value is zero. With
// T = log(exp(LSE) + exp(sink)) in the LSE's place, the gradients of a plain softmax hold as they
// are, from the output that the forward returned. The sink's own is -exp(sink - T) delta, so it
// needs no pass over the scores.
#pragma once

#include "compiler/gradient/Sequences.h"

namespace attnc::gradient {

class SinkKey {
public:
  /// If the op's epilogue only gives a sink its share, the graph returns the output, and the LSE
  /// goes nowhere but into a returned T.
  static std::optional<SinkKey> of(attn::AttentionOp op);

  /// The op that works out the T which the graph returns, or null. Its gradient is the attention's.
  [[nodiscard]] attn::RowsOp returnedTotal() const { return total_; }
  /// T, from the stored `lse` of the keys.
  [[nodiscard]] Value totalFrom(Builder& host, Value lse) const;
  /// Gives the tables that the sink reads their gradients. Both tensors are stored ones.
  void addGradients(Tape& tape, Value total, Value delta) const;

private:
  SinkKey(attn::AttentionOp op, Value score) : op_(op), score_(score) {}

  /// The epilogue at a row.
  Inlined epilogueAt(Builder& b, mlir::ValueRange at) const;

  attn::AttentionOp op_;
  Value score_; ///< of the epilogue
  attn::RowsOp total_;
};

} // namespace attnc::gradient
