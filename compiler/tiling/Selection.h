// attn.selection as kernels.
#pragma once

#include "compiler/Gpu.h"
#include "dialect/attn/Attn.h"

namespace attnc {

/// Replaces the op, and gives the GPU that it is scheduled for. Null after a report.
const Gpu* tileSelectionOp(attn::SelectionOp op);

} // namespace attnc
