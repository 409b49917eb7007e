#include "runtime/tune/Tuned.h"

#include "compiler/Refuse.h"
#include "runtime/Notice.h"
#include "runtime/cache/BuildId.h"
#include "runtime/tune/TuningFile.h"

namespace attnc {
namespace {

void noticeUnused(const KernelRequest& request, std::string_view why) {
  noticeOnce(fmt::format("'{}' gets its default schedule, and not the one in {}: {}; tune it again",
                         describe(request), TuningFile::fromEnvironment().path().string(),
                         printable(why.substr(0, why.find('\n')), 400)));
}

} // namespace

std::optional<std::string> tunedSchedule(const KernelRequest& request, const Target& target) {
  if (!request.schedule.empty()) return std::nullopt;
  const std::optional<Winner> winner = TuningFile::fromEnvironment().find(request, target);
  if (!winner) return std::nullopt;
  if (!winner->compiler || *winner->compiler == compilerBuildId()) return winner->schedule;
  noticeUnused(request,
               "the graph is batch-invariant, and another build of attnc checked its bits");
  return std::nullopt;
}

Compiled compileTuned(const KernelRequest& request, CompileRequest& compilation) {
  const std::optional<std::string> schedule = tunedSchedule(request, compilation.target);
  if (!schedule) return compile(compilation);
  try {
    CompileRequest tuned = compilation;
    tuned.schedule = *schedule;
    Compiled compiled = compile(tuned);
    compilation.schedule = *schedule;
    return compiled;
  } catch (const Error& error) {
    Compiled compiled = compile(compilation); // if this fails too, the winner isn't to blame
    noticeUnused(request, error.what());
    return compiled;
  }
}

std::optional<Compiled> findTuned(const KernelRequest& request, const CompileRequest& compilation) {
  const std::optional<std::string> schedule = tunedSchedule(request, compilation.target);
  if (!schedule) return findCompiled(compilation);
  CompileRequest tuned = compilation;
  tuned.schedule = *schedule;
  if (std::optional<Compiled> compiled = findCompiled(tuned)) return compiled;
  std::optional<Compiled> compiled = findCompiled(compilation);
  if (compiled) noticeUnused(request, "no cache holds that kernel, and compiling is turned off");
  return compiled;
}

} // namespace attnc
