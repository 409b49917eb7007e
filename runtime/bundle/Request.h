// What an application asks for, in terms that outlast a release: a standard graph by its options,
// and not by the text that this release writes for them.
#pragma once

#include "compiler/frontend/standard/StandardGraph.h"

#include <string>
#include <variant>
#include <vector>

namespace attnc {

struct KernelRequest {
  /// IR, or a builder's options.
  std::variant<std::string, StandardGraph, MergeGraph, WriteGraph> graph;
  std::vector<std::string> gradients; ///< if any, the request is for their backward pass
  bool deterministic = false;
  std::string schedule; ///< as in LoweringOptions

  [[nodiscard]] const StandardGraph* standard() const { return std::get_if<StandardGraph>(&graph); }
};

/// An identifier that tells kernels apart in a profile: `bf16_d128_g4_causal`.
std::string nameOf(const StandardGraph& graph);

/// For people: the name, the gradients, the length classes and the schedule.
std::string describe(const KernelRequest& request);

/// The IR to compile. Runs MLIR for a backward pass. Throws Error.
std::string textOf(const KernelRequest& request, std::string_view fileName);

/// Equal for requests that one kernel serves: those that differ only in the defaults of their
/// scalars, and in hints of the same length classes.
std::string keyOf(const KernelRequest& request);

/// How far apart the hints are, of two requests with one key.
double hintDistance(const KernelRequest& a, const KernelRequest& b);

/// Gives the signature of a kernel with the request's key the request's own defaults.
void setDefaults(Signature& signature, const KernelRequest& request);

/// The graph at each pair of length classes.
std::vector<StandardGraph> atAllLengths(StandardGraph graph);

} // namespace attnc
