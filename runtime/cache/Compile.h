// From IR to a cubin, through the memory cache and the disk cache. Thread-safe; throws Error.
#pragma once

#include "compiler/Compiler.h"
#include "runtime/Monitor.h"
#include "runtime/Target.h"
#include "runtime/cuda/Nvrtc.h"

#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace attnc {

struct CompileRequest {
  std::string_view text; ///< IR of any stage
  std::string_view fileName = "graph";
  Target target;
  std::string schedule; ///< as in LoweringOptions
  /// If set, the passes run even where the cache has their result.
  decltype(LoweringOptions::afterPass) afterPass;
  bool lineInfo = false;          ///< also writes the CUDA into the cache's `sources` folder
  bool skipsUnusedFields = false; ///< as in LoweringOptions
};

struct Compiled {
  Target target;
  std::shared_ptr<const EmittedCode> code;   ///< the CUDA and the plan
  std::shared_ptr<const Binary> binary;      ///< the PTX, the cubin and the log
  Event::Kind origin = Event::Kind::Compile; ///< of the half that cost more
};

/// The CUDA and the plan. Needs no NVRTC.
std::shared_ptr<const EmittedCode> emitCode(const CompileRequest& request);

/// emitCode, then NVRTC. Requests that emit the same CUDA share one Binary.
Compiled compile(const CompileRequest& request);

/// What compile() would give, if the caches hold all of it.
std::optional<Compiled> findCompiled(const CompileRequest& request);

} // namespace attnc
