// The schedules that are worth timing. Free of MLIR.
#pragma once

#include "compiler/Gpu.h"

#include <string>
#include <string_view>
#include <vector>

namespace attnc {

struct Shortlist {
  /// Whole, as LoweringOptions::schedule takes them. The default comes first.
  std::vector<std::string> schedules;
  /// The graph is batch-invariant, so all should give the default's bits.
  bool keepsBits = false;
};

/// Up to `count`: cheap by the cost model, but unlike each other. All but the default have the
/// fields in `fixed`. There are none for IR with no attention left to schedule. Throws Error.
Shortlist shortlist(std::string_view text, std::string_view fileName, const Gpu& gpu,
                    const std::string& fixed, std::size_t count);

} // namespace attnc
