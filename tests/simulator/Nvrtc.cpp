// A stand-in for libnvrtc, whose cubins are for the simulator. translate.py does the work.
#include "tests/simulator/Simulator.h"

#include <fmt/format.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace {

namespace fs = std::filesystem;

constexpr int kCompilationFailed = 6; // nvrtcResult

struct Program {
  std::string source, log, cubin;
};

std::string contentsOf(const fs::path& file) {
  return (std::ostringstream() << std::ifstream(file).rdbuf()).str();
}

int copy(const std::string& from, char* to) { return from.copy(to, from.size()), 0; }

} // namespace

#pragma GCC visibility push(default)
extern "C" {

int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, 0; }
const char* nvrtcGetErrorString(int) { return "the simulator can't translate it"; }

int nvrtcCreateProgram(Program** program, const char* source, const char*, int, const char* const*,
                       const char* const*) {
  *program = new Program{source};
  return 0;
}
int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }

/// The first option is the architecture.
int nvrtcCompileProgram(Program* program, int, const char* const* options) {
  std::string name = fs::temp_directory_path() / "attnc-simulator-XXXXXX";
  const fs::path folder = mkdtemp(name.data());
  std::ofstream(folder / "kernels.cu") << program->source;
  const std::string command = fmt::format("cd '{}' && {} {} kernels.cu kernels.so >log 2>&1", name,
                                          ATTNC_TRANSLATE, options[0]);
  const bool compiled = std::system(command.c_str()) == 0; // NOLINT(bugprone-command-processor)
  program->log = contentsOf(folder / "log");
  const std::string library = contentsOf(folder / "kernels.so");
  const std::uint64_t size = library.size();
  program->cubin =
      fmt::format("{}{}{}", sim::kImageMark,
                  std::string_view(reinterpret_cast<const char*>(&size), sizeof size), library);
  fs::remove_all(folder);
  return compiled ? 0 : kCompilationFailed;
}

int nvrtcGetProgramLogSize(Program* program, size_t* size) {
  return *size = program->log.size(), 0;
}
int nvrtcGetProgramLog(Program* program, char* log) { return copy(program->log, log); }
int nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->cubin.size(), 0; }
int nvrtcGetCUBIN(Program* program, char* cubin) { return copy(program->cubin, cubin); }
int nvrtcGetPTXSize(Program*, size_t* size) { return *size = 0, 0; }
int nvrtcGetPTX(Program*, char*) { return 0; }
}
#pragma GCC visibility pop
