// One graph's way through the compiler, with the files that --dump-dir asks for.
#pragma once

#include "runtime/cache/Compile.h"
#include "tools/attnc/flags/GraphSource.h"

#include <filesystem>
#include <set>

namespace attnc::cli {

/// The first file of a dump: the graph as it was given.
inline constexpr std::string_view kInputDump = "00-input.mlir";

/// resolveTarget, with the way out in terms of flags.
Target targetOf(const std::string& gpu);

class Compilation {
public:
  /// `source` must outlive it. A kind of layer dumps into a folder of its name.
  Compilation(const GraphSource& source, const CompileOptions& options);

  /// Up to `stage`, for the interpreter.
  Program lower(Stage stage, const Gpu& gpu);

  /// CUDA alone, which needs no NVRTC.
  std::shared_ptr<const EmittedCode> emit(const Target& target);

  /// CUDA, PTX and the cubin.
  Compiled compile(const Target& target);

  /// As an application gets it: from a bundle, if one holds it.
  Compiled supply(const Target& target, bool isGpuNamed);

private:
  CompileRequest requestFor(const Target& target);
  void dump(std::string_view name, std::string_view text);
  void dumpCode(const EmittedCode& code, const Target& target);
  void noteStaleDumps() const;

  const GraphSource& source_;
  std::string schedule_;
  std::optional<std::filesystem::path> folder_;
  bool lineInfo_;
  std::set<std::string> dumped_;
};

} // namespace attnc::cli
