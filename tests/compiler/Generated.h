// What every test does with a generated graph.
#pragma once

#include "tests/compiler/Harness.h"

#include <functional>

namespace attnc::test {

struct Generated {
  std::string name;
  std::string graph;
  Call call;
  NamedValues updated; ///< what the inputs that the graph writes to must come to hold

  /// If ATTNC_TEST_GRAPHS names a folder, writes `NAME.mlir` and its inputs, `NAME.safetensors`,
  /// there, as `attnc run` takes them.
  void save() const;

  /// Calls `check` with stage 2, and with stages 3 and 4 for each GPU, each read back from its
  /// text. Every pass's dump must parse too, and stage 4 must give code.
  void forEachStage(const std::function<void(const Program&)>& check,
                    const std::string& schedule = "",
                    const std::vector<std::string>& gpus = {"h100", "a100", "l4"}) const;
};

} // namespace attnc::test
