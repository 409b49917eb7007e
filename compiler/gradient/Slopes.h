// What each score of an attention adds to a gradient. With s = q . k, t = dO . v, x = score(s) and
// w = weight(s), a variable u of those regions has
//
//     softmax:  du = P ((w t - D) x'(u) + t w'(u)),   P = exp(x - LSE),  D = dO . O - dLSE
//     sum:      du = (t + dSum) x'(u)
#pragma once

#include "compiler/gradient/Sequences.h"

namespace attnc::gradient {

/// Each method takes the arguments of a pass's score: `s`, any `t`, and the forward's four indices.
struct Slopes {
  attn::AttentionOp op;
  Sequences results;
  Value lse;    ///< null for a sum
  Value offset; ///< D for a softmax, and dSum for a sum
  Value totals; ///< of P over each row, by which it is then divided unless it is 0; mostly null
  bool distrustsLse = false; ///< nothing corrects one that has lost its digits

  /// P, before that.
  Value share(Builder& b, mlir::ValueRange x) const;
  /// What multiplies a value in the forward pass.
  Value weight(Builder& b, mlir::ValueRange x) const;
  /// du, for a look-up.
  Value byLookup(Builder& b, mlir::ValueRange x, attn::LookupOp lookup) const;
  /// ds, less a factor that is the same for all scores, and so is applied to their sum.
  Value byProduct(Builder& b, mlir::ValueRange x) const;
  /// That factor, from any `s` and indices.
  Value factor(Builder& b, mlir::ValueRange x) const;
};

/// `lse`, made finite where a row has no visible key.
Value floored(Builder& b, Value lse);

} // namespace attnc::gradient
