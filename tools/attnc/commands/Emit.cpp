// `attnc emit` and `attnc graph`.
#include "runtime/Environment.h"
#include "runtime/bundle/PlanJson.h"
#include "runtime/cache/DiskCache.h"
#include "tools/attnc/commands/Commands.h"
#include "tools/attnc/commands/Compilation.h"
#include "tools/attnc/inputs/Files.h"
#include "tools/attnc/launcher/Header.h"
#include "tools/attnc/launcher/Source.h"
#include "tools/attnc/report/Messages.h"

#include <algorithm>
#include <filesystem>

namespace attnc::cli {
namespace {

void differentiate(GraphSource& source, const BackwardOptions& options) {
  source.text = textOf({source.text, gradientNames(options), options.deterministic}, source.name);
  source.name = "<backward>";
}

/// One graph's CUDA, fit to share a file with others. A namespace is not enough for the copying
/// kernels, which have C linkage and the same name for every graph.
std::string enclosed(const EmittedCode& code) {
  const std::string& name = code.plan.signature.name;
  std::string cuda = code.cuda;
  constexpr std::string_view kCopy = "attnc_copy";
  for (std::size_t at = 0; (at = cuda.find(kCopy, at)) != std::string::npos; at += kCopy.size())
    cuda.replace(at, kCopy.size(), fmt::format("attnc_{}_copy", name));
  return fmt::format("\nnamespace {0} {{\n\n{1}\n}} // namespace {0}\n", name, cuda);
}

std::string cudaOfAll(const std::vector<GraphSource>& sources, const CompileOptions& options,
                      const Target& target) {
  std::string cuda = "// Each kind of the model's layers has a namespace below, which opens with "
                     "how to launch it.\n";
  for (const GraphSource& source : sources)
    cuda += enclosed(*Compilation(source, options).emit(target));
  return cuda;
}

struct LauncherFiles {
  std::string name;
  std::string header; ///< its path
};

std::optional<LauncherFiles> launcherFilesOf(const EmitOptions& options) {
  if (!options.launcher) {
    if (options.name) refuse("--name names a launcher; add --launcher");
    return std::nullopt;
  }
  if (options.format != Format::Cuda)
    refuse("a launcher is CUDA source, so drop --format; --format plan without --launcher says "
           "how to launch PTX or a cubin");
  if (isStandardOutput(options.output))
    refuse("a launcher is two files, so it can't go to standard output; add -o NAME.cu");
  const std::filesystem::path output = options.output;
  const std::string name = options.name.value_or(output.stem().string());
  checkLauncherName(name);
  const std::string header = output.parent_path() / (name + ".h");
  checkOutput(header, /*binary=*/false);
  return LauncherFiles{name, header};
}

} // namespace

void emitCommand(const EmitOptions& options) {
  checkOutput(options.output, /*binary=*/options.format == Format::Cubin);
  if (options.compile.lineInfo &&
      (options.format == Format::Cuda || options.format == Format::Plan))
    refuse("--line-info is for compiled code; add --format ptx or --format cubin");
  const std::optional<LauncherFiles> launcher = launcherFilesOf(options);
  std::vector<GraphSource> sources = sourcesOf(options.graph);
  if (sources.size() > 1 && (launcher || options.format == Format::Plan))
    refuse("a {} is for one graph, and this model has {} kinds of layer; choose one with --layer",
           launcher ? "launcher" : "plan", sources.size());
  for (GraphSource& source : sources)
    if (options.backward.isWanted()) differentiate(source, options.backward);
  const Target target = targetOf(options.compile.gpu);
  const auto writeBinary = [&](const Binary& binary) {
    for (const std::string& slowdown : slowdownsIn(binary.log)) note("ptxas says: " + slowdown);
    writeOutput(options.output, options.format == Format::Ptx ? binary.ptx : binary.cubin);
  };
  if (sources.size() > 1) {
    const std::string cuda = cudaOfAll(sources, options.compile, target);
    if (options.format == Format::Cuda) return writeOutput(options.output, cuda);
    const bool lineInfo = options.compile.lineInfo || isSwitchedOn("ATTNC_LINE_INFO");
    return writeBinary(runNvrtc(cuda, target.capability,
                                lineInfo ? DiskCache::fromEnvironment().storeSource(cuda) : ""));
  }
  Compilation compilation(sources[0], options.compile);
  if (launcher) {
    const auto code = compilation.emit(target);
    return writeTogether(std::array{
        OutputFile{options.output, launcherSource(launcher->name, *code, target.capability)},
        OutputFile{launcher->header,
                   launcherHeader(launcher->name, code->plan.signature, target.capability)}});
  }
  if (options.format == Format::Plan)
    return writeOutput(options.output, jsonOf(compilation.emit(target)->plan) + "\n");
  if (options.format == Format::Cuda)
    return writeOutput(options.output, compilation.emit(target)->cuda);
  writeBinary(*compilation.compile(target).binary);
}

void graphCommand(const GraphOptions& options, const std::string& output) {
  checkOutput(output, /*binary=*/false);
  const std::vector<GraphSource> sources = sourcesOf(options);
  if (sources.size() > 1)
    note("a file to compile holds one graph: use --layer, or split this at `// -----`");
  std::string text;
  for (const GraphSource& source : sources)
    text += (text.empty() ? "" : "\n// -----\n\n") + source.text;
  writeOutput(output, text);
}

} // namespace attnc::cli
