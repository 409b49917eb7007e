// `attnc bundle`.
#include "runtime/bundle/Bundle.h"

#include "runtime/Environment.h"
#include "runtime/cuda/Device.h"
#include "runtime/tune/Tuned.h"
#include "runtime/tune/TuningFile.h"
#include "tools/attnc/commands/BundleRequests.h"
#include "tools/attnc/commands/Commands.h"
#include "tools/attnc/commands/Compilation.h"
#include "tools/attnc/inputs/Files.h"
#include "tools/attnc/report/Messages.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/ThreadPool.h>

#include <atomic>
#include <set>

namespace attnc::cli {
namespace {

std::vector<Target> targetsOf(const std::string& gpus) {
  llvm::SmallVector<llvm::StringRef> names;
  llvm::SplitString(gpus, names, ",\n");
  if (names.empty()) return {targetOf("")};
  std::vector<Target> targets;
  for (const llvm::StringRef name : names) targets.push_back(targetOf(name.trim().str()));
  return targets;
}

Compiled compileOne(const Wanted& wanted, const Target& target, bool lineInfo,
                    std::atomic<int>& tuned) {
  try {
    const std::string text = textOf(wanted.request, wanted.source);
    CompileRequest compilation{text, wanted.source, target, wanted.request.schedule, {}, lineInfo};
    compilation.skipsUnusedFields = wanted.isStored;
    Compiled compiled = compileTuned(wanted.request, compilation);
    if (compilation.schedule != wanted.request.schedule) ++tuned;
    return compiled;
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::Unavailable) throw;
    throw Error(error.kind(),
                fmt::format("{}\nnote: in the kernel '{}' for {}, from {}", error.what(),
                            describe(wanted.request), target.gpu->name, wanted.source));
  }
}

/// On all cores. The first failure stops the rest.
std::vector<BundledKernel> compileAll(const std::vector<Wanted>& all,
                                      const std::vector<Target>& targets, bool lineInfo) {
  std::vector<BundledKernel> kernels(all.size() * targets.size());
  std::vector<std::exception_ptr> failures(kernels.size());
  std::atomic<bool> hasFailed = false;
  std::atomic<int> tuned = 0;
  llvm::DefaultThreadPool pool;
  for (std::size_t index = 0; index < kernels.size(); ++index)
    pool.async([&, index] {
      if (hasFailed) return;
      const Wanted& wanted = all[index / targets.size()];
      try {
        kernels[index] = {wanted.request,
                          compileOne(wanted, targets[index % targets.size()], lineInfo, tuned),
                          lineInfo};
      } catch (...) {
        failures[index] = std::current_exception();
        hasFailed = true;
      }
    });
  pool.wait();
  for (const std::exception_ptr& failure : failures)
    if (failure) std::rethrow_exception(failure);
  if (tuned != 0)
    note(fmt::format("tuned schedules from {} serve {} of the kernels",
                     TuningFile::fromEnvironment().path().string(), tuned.load()));
  return kernels;
}

std::string counted(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string summaryOf(const Bundle& bundle) {
  std::set<const char*> cubins;
  for (const Bundle::Kernel& kernel : bundle.kernels()) cubins.insert(kernel.cubin.data());
  return fmt::format("{} in {}, {}; format {}, from attnc {}",
                     counted(bundle.kernels().size(), "kernel"), counted(cubins.size(), "cubin"),
                     formatBytes(bundle.size()), bundle.format(), bundle.maker());
}

} // namespace

void bundleCommand(const BundleOptions& options) {
  if (!options.output) refuse("a bundle is a file; add -o FILE, or --list FILE to read one");
  checkOutput(*options.output, /*binary=*/true);
  const std::vector<Wanted> all = wantedBy(options);
  const std::vector<Target> targets = targetsOf(options.compile.gpu);
  const bool lineInfo = options.compile.lineInfo || isSwitchedOn("ATTNC_LINE_INFO");
  const std::string bytes = writeBundle(compileAll(all, targets, lineInfo), ATTNC_VERSION);
  const Bundle written(bytes, *options.output);
  for (const Bundle::Kernel& kernel : written.kernels()) std::ignore = written.planOf(kernel);
  writeOutput(*options.output, bytes);
  note("bundled " + summaryOf(written));
}

void bundleListCommand(const std::string& path) {
  const std::shared_ptr<const Bundle> bundle = Bundle::read(path);
  constexpr std::string_view kRow = "{:<8} {:<8}{:<7}{:>11}  {}{}\n";
  std::string table = fmt::format(kRow, "gpu", "arch", "NVRTC", "cubin", "kernel", "");
  for (const Bundle::Kernel& kernel : bundle->kernels()) {
    std::ignore = bundle->planOf(kernel);
    table += fmt::format(kRow, kernel.gpu, architectureName(kernel.capability),
                         versionText(kernel.nvrtcVersion), formatBytes(kernel.cubin.size()),
                         describe(kernel.request), kernel.hasLineInfo ? ", with line info" : "");
  }
  writeOutput("-", table + summaryOf(*bundle) + "\n");
}

} // namespace attnc::cli
