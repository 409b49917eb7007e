// `attnc explain`.
#include "tools/attnc/commands/Explain.h"

#include "compiler/cost/CostModel.h"
#include "tools/attnc/commands/Commands.h"
#include "tools/attnc/commands/Compilation.h"
#include "tools/attnc/inputs/Files.h"
#include "tools/attnc/report/Messages.h"

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Regex.h>

#include <algorithm>

namespace attnc::cli {
namespace {

/// The first number that `pattern` captures in what ptxas says of a kernel.
std::optional<int> fromLog(llvm::StringRef log, const std::string& kernel, const char* pattern) {
  const llvm::StringRef own = log.split(fmt::format("Function properties for {}\n", kernel))
                                  .second.split("Compiling entry function")
                                  .first;
  llvm::SmallVector<llvm::StringRef> match;
  int value = 0;
  if (!llvm::Regex(pattern).match(own, &match) || match[1].getAsInteger(10, value))
    return std::nullopt;
  return value;
}

Findings examine(const GraphSource& source, const ExplainOptions& options, const Target& target) {
  Findings findings{.source = source.name,
                    .mask = options.graph.direct.maskFormula,
                    .score = options.graph.direct.scoreFormula,
                    .gpu = target.gpu};
  const std::string schedule = scheduleText(options.compile);
  std::string log;
  try {
    log = Compilation(source, options.compile).compile(target).binary->log;
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::Unavailable) throw;
    findings.notCompiled = error.what();
  }
  const auto code = emitCode({source.text, source.name, target, schedule});
  findings.graph = code->plan.signature.name;
  findings.kernels = usageOf(code->plan, log);
  findings.explanation = explain(source.text, source.name, *target.gpu, schedule);
  return findings;
}

} // namespace

std::vector<KernelUsage> usageOf(const Plan& plan, const std::string& log) {
  std::vector<KernelUsage> kernels;
  kernels.reserve(plan.steps.size());
  for (const Step& step : plan.steps)
    kernels.push_back({step.kernel, step.threads, step.sharedBytes,
                       fromLog(log, step.kernel, "Used ([0-9]+) registers"),
                       fromLog(log, step.kernel, "([0-9]+) bytes spill stores"),
                       fromLog(log, step.kernel, "([0-9]+) bytes spill loads")});
  return kernels;
}

std::vector<CandidateGroup> groupsOf(const AttentionFacts& facts) {
  std::map<std::pair<int, int>, CandidateGroup> byBlocks;
  for (const Candidate& candidate : facts.candidates) {
    const std::pair blocks(candidate.schedule.blockM, candidate.schedule.blockN);
    CandidateGroup& group = byBlocks.try_emplace(blocks, CandidateGroup{candidate}).first->second;
    if (candidate.beats(group.best)) group.best = candidate;
    if (candidate.schedule == facts.schedule)
      group.isChosen = true;
    else
      ++(!candidate.rejection                                         ? group.slower
         : candidate.rejection->kind == Rejection::Kind::Shape        ? group.misshapen
         : candidate.rejection->kind == Rejection::Kind::SharedMemory ? group.tooMuchShared
                                                                      : group.tooManyRegisters);
  }
  std::vector<CandidateGroup> groups;
  groups.reserve(byBlocks.size());
  for (const auto& entry : byBlocks) groups.push_back(entry.second);
  std::ranges::sort(groups, [](const CandidateGroup& a, const CandidateGroup& b) {
    return a.isChosen != b.isChosen ? a.isChosen : a.best.beats(b.best);
  });
  return groups;
}

Times::Times(const AttentionFacts& facts, const Gpu& gpu)
    : arithmetic(facts.flops / (peakTeraflops(facts.problem, gpu) * 1e12)),
      memory(facts.bytes / (gpu.gigabytesPerSecond * 1e9)) {}

double bytesOf(const std::vector<Traffic>& ops) {
  double bytes = 0;
  for (const Traffic& op : ops) bytes += op.bytes;
  return bytes;
}

void explainCommand(const ExplainOptions& options) {
  if (options.html) checkOutput(*options.html, /*binary=*/false);
  if (options.json && options.html && isStandardOutput(*options.html))
    refuse("--json and --html can't share standard output; give --html a file");
  if (options.ir && (options.json || options.html))
    refuse("--ir is for the text, and --json and --html always hold the IR; drop it");
  std::vector<GraphSource> sources = sourcesOf(options.graph);
  for (GraphSource& source : sources) {
    if (!options.backward.isWanted()) break;
    source.text =
        textOf({source.text, gradientNames(options.backward), options.backward.deterministic},
               source.name);
    source.name = "<backward>";
  }
  const Target target = targetOf(options.compile.gpu);
  std::vector<Findings> all;
  document::Document report;
  for (const GraphSource& source : sources)
    appendTo(report, all.emplace_back(examine(source, options, target)));
  if (options.html) writeOutput(*options.html, asHtml(report));
  if (options.json)
    writeOutput("-", asJson(all));
  else if (!options.html)
    writeOutput("-", asText(report, options.ir));
}

} // namespace attnc::cli
