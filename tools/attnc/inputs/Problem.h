// What `attnc run` computes: a graph, with sizes and scalars, and where its inputs come from.
#pragma once

#include "tools/attnc/flags/GraphSource.h"
#include "tools/attnc/inputs/Requests.h"
#include "tools/attnc/inputs/Safetensors.h"

#include <memory>

namespace attnc::cli {

class Problem {
public:
  /// One, or one for each kind of a model's layers. Reads and checks everything but the tensors'
  /// contents, and so allocates little.
  static std::vector<Problem> allOf(const RunOptions& options);

  [[nodiscard]] const GraphSource& source() const { return source_; }
  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] const Signature& signature() const { return program_.signature(); }
  [[nodiscard]] const std::vector<double>& scalars() const { return scalars_; }
  [[nodiscard]] const SymbolValues& symbols() const { return symbols_; }
  /// One for each tensor of the signature.
  [[nodiscard]] const std::vector<Shape>& shapes() const { return shapes_; }

  /// Loaded, or drawn at random. Refuses a standard graph's wrong offsets, lengths or pages.
  [[nodiscard]] std::vector<HostTensor> makeInputs() const;
  [[nodiscard]] std::vector<HostTensor> makeOutputs() const;

private:
  using File = std::shared_ptr<const SafetensorsFile>;
  Problem(const RunOptions& options, File file, GraphSource source);
  void checkTables(std::vector<HostTensor>& inputs) const;

  File file_;
  std::uint64_t seed_;
  GraphSource source_;
  Program program_;
  SymbolValues symbols_{};
  std::optional<RandomRequests> requests_;
  std::vector<Shape> shapes_;
  std::vector<double> scalars_;
};

} // namespace attnc::cli
