// How a pass gives up on a graph from deep inside. It catches this itself, and reports it.
#pragma once

#include <mlir/IR/Location.h>

#include <string>

namespace attnc {

struct Refusal {
  mlir::Location location;
  std::string reason;
};

} // namespace attnc
