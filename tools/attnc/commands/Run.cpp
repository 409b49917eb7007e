// `attnc run`.
#include "runtime/cuda/Device.h"
#include "tools/attnc/commands/Check.h"
#include "tools/attnc/commands/Commands.h"
#include "tools/attnc/commands/Compilation.h"
#include "tools/attnc/inputs/Files.h"
#include "tools/attnc/measure/Execution.h"
#include "tools/attnc/report/Messages.h"

#include <algorithm>

namespace attnc::cli {
namespace {

/// Fusion skips roundings, and a number near a tie then gets the next code.
std::optional<double> toleranceOf(const RunOptions& options) {
  constexpr double kForInt8 = 2e-2;
  return options.tolerance || !options.graph.direct.hasInt8Products ? options.tolerance : kForInt8;
}

bool runsOnGpu(const RunOptions& options) {
  if (options.device == Device::Auto) return !options.stage && hasDevice();
  if (options.device == Device::Cpu) return false;
  if (options.stage) refuse("--stage is for the interpreter; drop it, or --device cuda");
  return true;
}

/// The GPU whose schedules the interpreter runs.
const Gpu& interpretedGpu(const std::string& name) {
  const Gpu* requested = requestedGpu(name);
  if (requested != nullptr) return *requested;
  return hasDevice() ? *targetForDevice(0).gpu : findGpu("h100");
}

Stage interpretedStage(const RunOptions& options, const Problem& problem) {
  const Stage stage = options.stage.value_or(Stage::Scheduled);
  if (const Stage given = problem.program().stage(); stage < given)
    refuse("{} is at stage {} already; give a --stage from there up, or an earlier dump",
           problem.source().name, static_cast<int>(given));
  if (stage < Stage::Tiled && !options.compile.schedule.empty())
    refuse("stage {} has no blocks or schedule yet; drop those flags, or use --stage 3 or 4",
           static_cast<int>(stage));
  return stage;
}

Program lowered(Compilation& compilation, Stage stage, const Gpu& gpu, const RunOptions& options) {
  Program program = compilation.lower(stage, gpu);
  // A dump may have no pass left that holds it to --gpu. The emitter always does.
  if (stage == Stage::Scheduled && requestedGpu(options.compile.gpu) != nullptr)
    std::ignore = program.emit(gpu);
  return program;
}

/// The unfused graph to check against, where that isn't the graph being run.
std::optional<Program> separateReference(const RunOptions& options, const Problem& problem) {
  if (!options.reference && problem.program().stage() == Stage::Graph) return std::nullopt;
  const std::filesystem::path sibling =
      std::filesystem::path(problem.source().name).replace_filename(kInputDump);
  if (std::error_code error; !options.reference && !std::filesystem::exists(sibling, error))
    refuse(
        "--check needs the unfused graph, and {} is past that stage; give it with --reference FILE",
        problem.source().name);
  const GraphSource source = readGraph(options.reference.value_or(sibling));
  Program reference = Program::parse(source.text, source.name);
  if (reference.stage() != Stage::Graph)
    refuse("{} is not an unfused graph; give one with --reference FILE", source.name);
  const auto sameNames = [](const auto& ours, const auto& theirs) {
    return std::ranges::equal(ours, theirs, [](const auto& a, const auto& b) {
      return a.name == b.name && a.type == b.type;
    });
  };
  if (!sameNames(problem.signature().tensors, reference.signature().tensors) ||
      !sameNames(problem.signature().scalars, reference.signature().scalars))
    refuse(
        "{} and {} have different inputs or outputs; give a matching graph with --reference FILE",
        problem.source().name, source.name);
  return reference;
}

/// Returns the outputs, then the updated inputs, and appends to the report. `passed` becomes false
/// if --check finds the result wrong.
std::vector<HostTensor> run(const RunOptions& options, const Problem& problem, std::string& report,
                            bool& passed) {
  const bool onGpu = runsOnGpu(options);
  const Target target = onGpu ? targetForDevice(0, options.compile.gpu)
                              : Target{&interpretedGpu(options.compile.gpu)};
  const Stage stage = interpretedStage(options, problem);
  const std::optional<Program> reference =
      options.check ? separateReference(options, problem) : std::nullopt;
  refuseIfTooLarge(problem, options, onGpu);
  if (options.compile.lineInfo && !onGpu)
    refuse("--line-info is for a GPU's kernels, and this run is on the interpreter; drop it");

  Compilation compilation(problem.source(), options.compile);
  std::vector<HostTensor> inputs = problem.makeInputs();
  const std::vector<HostTensor> before =
      options.check ? updatedAmong(inputs, problem.signature()) : std::vector<HostTensor>();
  std::vector<HostTensor> outputs =
      onGpu ? launch(compilation.supply(target, requestedGpu(options.compile.gpu) != nullptr),
                     problem, inputs)
            : interpret(lowered(compilation, stage, *target.gpu, options), problem, inputs);

  const bool scheduledHere = stage >= Stage::Tiled && problem.program().stage() < Stage::Tiled;
  report += fmt::format("ran @{} on {}{}\n", problem.signature().name,
                        onGpu ? deviceInfo(0).name
                              : fmt::format("the interpreter at stage {}", static_cast<int>(stage)),
                        scheduledHere ? fmt::format(", scheduled for {}", target.gpu->name) : "");
  for (const HostTensor& input : inputs) report += fmt::format("  {}\n", input.describe());
  if (!options.check)
    for (const HostTensor& output : outputs) report += fmt::format("  {}\n", output.describe());
  std::ranges::move(updatedAmong(inputs, problem.signature()), std::back_inserter(outputs));
  if (options.check)
    passed &= check(reference ? *reference : problem.program(), problem, std::move(inputs), before,
                    outputs, toleranceOf(options), report);
  return outputs;
}

} // namespace

bool runCommand(const RunOptions& options) {
  if (options.output) checkOutput(*options.output, /*binary=*/true);
  const std::vector<Problem> problems = Problem::allOf(options);
  std::vector<HostTensor> outputs;
  std::string report;
  bool passed = true;
  for (const Problem& problem : problems) {
    for (HostTensor& output : run(options, problem, report, passed)) {
      if (problems.size() > 1) output.name = problem.signature().name + "." + output.name;
      outputs.push_back(std::move(output));
    }
  }

  if (options.output) writeSafetensors(*options.output, outputs);
  if (options.output && isStandardOutput(*options.output))
    std::fputs(report.c_str(), stderr);
  else
    writeOutput("-", report);
  return passed;
}

} // namespace attnc::cli
