// From the C API's options to the builders'. Throws Error for a value that no enum has.
#pragma once

#include "compiler/frontend/standard/StandardGraph.h"

#include <attnc/attnc.h>

namespace attnc::api {

StandardGraph readOptions(const attnc_attention_options* given);
MergeGraph readOptions(const attnc_merge_options* given);
WriteGraph readOptions(const attnc_write_options* given);

} // namespace attnc::api
