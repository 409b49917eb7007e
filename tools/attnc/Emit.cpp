// `attnc emit` and `attnc graph`.
#include "tools/attnc/Commands.h"
#include "tools/attnc/Compilation.h"
#include "tools/attnc/Files.h"
#include "tools/attnc/Messages.h"

namespace attnc::cli {
namespace {

GraphSource sourceOf(const GraphOptions& options) {
  if (!options.file) return buildStandardGraph(withModel(options), kSizesToCompile);
  refuseFlagsBesideFile(options, /*whenRunning=*/false);
  return readGraph(*options.file);
}

Target targetOf(const std::string& gpu) {
  try {
    return resolveTarget(gpu);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::Unavailable) throw;
    refuse("no GPU was named, and none here can be used; add --gpu NAME, such as --gpu h100 "
           "(`attnc gpus` lists the names, and `attnc doctor` says what this machine lacks)");
  }
}

} // namespace

void emitCommand(const EmitOptions& options) {
  checkOutput(options.output, /*binary=*/options.format == Format::Cubin);
  const GraphSource source = sourceOf(options.graph);
  const Target target = targetOf(options.compile.gpu);
  Compilation compilation(source, options.compile);
  if (options.format == Format::Cuda) {
    writeOutput(options.output, compilation.emit(target)->cuda);
  } else {
    const auto binary = compilation.compile(target).binary;
    writeOutput(options.output, options.format == Format::Ptx ? binary->ptx : binary->cubin);
  }
}

void graphCommand(const GraphOptions& options, const std::string& output) {
  checkOutput(output, /*binary=*/false);
  writeOutput(output, sourceOf(options).text);
}

} // namespace attnc::cli
