// Masks that are written as a large finite number, such as -1e9 or finfo.min, or given as a table
// of floats. They hide a key only beside a score that is far higher: a row with none weighs them
// all.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

/// The value of its score region whose exponential an op's weights are a multiple of, if a finite
/// mask may be part of that. Otherwise null.
Value maskedExponentOf(attn::AttentionOp op);

/// Whether a look-up reads an input of floats that has an element for each key, and is the same for
/// all heads. That is likelier a mask than a bias, and cheap to summarize beside its use.
bool readsFloatMask(attn::LookupOp lookup);

/// Whether a value is a large negative constant, or a scalar input that may be.
bool mayBeFill(Value value);

/// Whether all of a row's scores may be so low, as under a bias of -1e9, that its LSE has no bits
/// left for the count of its keys. Its P then doesn't add up to 1.
bool mayHideByBias(mlir::Region& score);

/// Moves a condition to the mask where it makes scores the least float, and each row is sure to
/// have a key that it spares. Says whether it did.
bool hardenMask(attn::AttentionOp op);

} // namespace attnc
