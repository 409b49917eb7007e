// A graph's interface in the MLIR-free form that plans and callers use.
#pragma once

#include "compiler/Signature.h"
#include "dialect/attn/Attn.h"

namespace attnc {

Signature signatureOf(attn::GraphOp graph);

DType dtypeOf(mlir::Type elementType);

/// Where an input of the graph stands in Signature::tensors or Signature::scalars.
int signatureIndexOf(mlir::BlockArgument input);

} // namespace attnc
