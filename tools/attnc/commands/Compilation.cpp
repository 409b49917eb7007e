#include "tools/attnc/commands/Compilation.h"

#include "runtime/Environment.h"
#include "runtime/Supply.h"
#include "tools/attnc/inputs/Files.h"
#include "tools/attnc/report/Messages.h"

#include <fmt/ranges.h>
#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Regex.h>

namespace attnc::cli {
namespace {

namespace fs = std::filesystem;

bool isDumpName(const fs::path& path) {
  static const llvm::Regex pattern(R"(^[0-9][0-9]-.*\.(mlir|cu|ptx)$)");
  return pattern.match(path.filename().string());
}

} // namespace

Target targetOf(const std::string& gpu) {
  try {
    return resolveTarget(gpu);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::Unavailable) throw;
    refuse("no GPU was named, and none here can be used; add --gpu NAME, such as --gpu h100 "
           "(`attnc gpus` lists the names, and `attnc doctor` says what this machine lacks)");
  }
}

Compilation::Compilation(const GraphSource& source, const CompileOptions& options)
    : source_(source), schedule_(scheduleText(options)), folder_(options.dumpFolder),
      lineInfo_(options.lineInfo || isSwitchedOn("ATTNC_LINE_INFO")) {
  if (!folder_) return;
  if (source.kind) *folder_ /= *source.kind;
  std::error_code error;
  const fs::path input = fs::canonical(source.name, error);
  if (isDumpName(input) && input.filename() != kInputDump &&
      fs::equivalent(input.parent_path(), *folder_, error))
    refuse(
        "{} lies in the dump folder, where new dumps could overwrite it; give another --dump-dir",
        source.name);
  fs::create_directories(*folder_, error);
  if (error)
    refuse("can't create the folder '{}': {}; give another --dump-dir", folder_->string(),
           error.message());
  dump("input.mlir", source.text);
}

CompileRequest Compilation::requestFor(const Target& target) {
  CompileRequest request{source_.text, source_.name, target, schedule_};
  if (folder_)
    request.afterPass = [this](std::string_view pass, std::string_view ir) {
      dump(fmt::format("{}.mlir", pass), ir);
    };
  return request;
}

Program Compilation::lower(Stage stage, const Gpu& gpu) {
  Program program = Program::parse(source_.text, source_.name);
  program.lower(stage, {&gpu, schedule_, requestFor({}).afterPass});
  if (folder_) noteStaleDumps();
  return program;
}

std::shared_ptr<const EmittedCode> Compilation::emit(const Target& target) {
  auto code = emitCode(requestFor(target));
  if (folder_) dumpCode(*code, target);
  return code;
}

Compiled Compilation::compile(const Target& target) {
  if (folder_) emit(target); // so that the CUDA is there to read even if NVRTC refuses it
  return attnc::compile({source_.text, source_.name, target, schedule_, {}, lineInfo_});
}

Compiled Compilation::supply(const Target& target, bool isGpuNamed) {
  if (folder_) return compile(target); // so that the dump is of the kernel that runs
  KernelRequest request = source_.request();
  request.schedule = schedule_;
  return attnc::supply(request, {source_.text, source_.name, target, schedule_, {}, lineInfo_},
                       isGpuNamed);
}

void Compilation::dump(std::string_view name, std::string_view text) {
  const std::string numbered = fmt::format("{:02}-{}", dumped_.size(), name);
  writeOutput((*folder_ / numbered).string(), text);
  dumped_.insert(numbered);
}

void Compilation::dumpCode(const EmittedCode& code, const Target& target) {
  dump("kernel.cu", code.cuda);
  try {
    dump("kernel.ptx", attnc::compile({source_.text, source_.name, target, schedule_}).binary->ptx);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::Unavailable) throw;
    note(fmt::format("the dump has no PTX: {}", error.what()));
  }
  noteStaleDumps();
}

void Compilation::noteStaleDumps() const {
  std::set<std::string> stale;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(*folder_, error))
    if (const std::string name = entry.path().filename();
        isDumpName(name) && !dumped_.contains(name))
      stale.insert(printable(name));
  if (!stale.empty())
    note(fmt::format("{} also holds files of an earlier dump: {}", folder_->string(),
                     fmt::join(stale, ", ")));
}

} // namespace attnc::cli
