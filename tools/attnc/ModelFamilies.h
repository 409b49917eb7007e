// What `transformers` knows of a model from its `model_type`, and so leaves out of its config.
#pragma once

#include <llvm/Support/JSON.h>

namespace attnc::cli {

/// Adds the fields that the config's `model_type` implies, where it has none of that name.
void addImpliedFields(llvm::json::Object& config);

} // namespace attnc::cli
