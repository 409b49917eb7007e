// What `attnc explain` finds out about one graph, and the two forms that it takes.
#pragma once

#include "compiler/explain/Explanation.h"
#include "tools/attnc/report/Document.h"

namespace attnc::cli {

/// Candidates with the same blocks, by the one that came closest.
struct CandidateGroup {
  Candidate best;
  int slower = 0, misshapen = 0, tooMuchShared = 0, tooManyRegisters = 0;
  bool isChosen = false;
};

/// The chosen group first, then the others that fit by their cost.
std::vector<CandidateGroup> groupsOf(const AttentionFacts& facts);

/// In seconds.
struct Times {
  Times(const AttentionFacts& facts, const Gpu& gpu);
  double arithmetic, memory;
};

struct KernelUsage {
  std::string name;
  int threads = 0, sharedBytes = 0;
  std::optional<int> registers, spillStores, spillLoads; ///< from NVRTC's log
};

/// Of each step. `log` is NVRTC's, and may be empty.
std::vector<KernelUsage> usageOf(const Plan& plan, const std::string& log);

struct Findings {
  std::string graph, source;
  std::optional<std::string> mask, score; ///< formulas
  const Gpu* gpu = nullptr;
  Explanation explanation;
  std::vector<KernelUsage> kernels;
  std::string notCompiled; ///< why, if there is no NVRTC
};

double bytesOf(const std::vector<Traffic>& ops);

void appendTo(document::Document& document, const Findings& findings);
std::string asJson(const std::vector<Findings>& all);

} // namespace attnc::cli
