// The identities by which a row of weights gets a streaming form.
#pragma once

#include "compiler/fusion/Expr.h"

namespace attnc::fusion {

/// A product of expressions, each of which may be inverted.
struct Factor {
  Expr value;
  bool inverted = false;
  bool operator==(const Factor&) const = default;
};
using Factors = llvm::SmallVector<Factor>;

/// Flattens *, / and negation. `condition ? x : 0` is x times a 1 or a 0.
Factors factorsOf(Pool& pool, Expr e);
/// Multiplies them out, less those that cancel.
Expr productOf(Pool& pool, Factors factors);

/// Whether `e` is the same for every key of a row.
inline bool isRowLevel(Expr e) { return !e->usesAny(kKey | kScores); }

/// `rest` plus the terms of `shift`, which are row-level and come from statistics.
struct Shifted {
  Expr rest = nullptr;
  Factors shift; ///< `inverted` means subtracted
};
Shifted splitShift(Pool& pool, Expr e);
Expr addShift(Pool& pool, Expr e, const Factors& shift);

/// Whether `e` provably keeps its value whatever its part `variable` is, as a softmax does when the
/// variable is subtracted from every score.
bool isInvariant(Expr e, Expr variable);

/// `e` is `hidden` wherever `mask` is false, and `rest` elsewhere. The mask doesn't use the scores.
struct Masked {
  Expr mask, rest;
};
Masked splitMask(Pool& pool, Expr e, float hidden);

/// `e` is `rest` where `holds` does or `rest` is minus infinity, and NaN elsewhere. `holds` is of
/// the batch and the key alone, or null if `e` isn't written so.
struct Checked {
  Expr holds, rest;
};
Checked splitCheck(Expr e);

} // namespace attnc::fusion
