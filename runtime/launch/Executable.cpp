#include "runtime/launch/Executable.h"

#include "compiler/Refuse.h"
#include "runtime/Supply.h"
#include "runtime/launch/Launcher.h"

namespace attnc {
namespace {

class Interpreted final : public Executable {
public:
  explicit Interpreted(const Source& source)
      : program_(Program::parse(source.text, source.fileName)) {
    // The GPU decides only the sizes of the tiles.
    const Gpu* gpu = requestedGpu(source.gpu);
    program_.lower(Stage::Tiled,
                   {gpu != nullptr ? gpu : &findGpu("h100"), source.request.schedule});
    record(source.request);
  }

  [[nodiscard]] bool runsOnCpu() const override { return true; }
  [[nodiscard]] const Signature& signature() const override { return program_.signature(); }
  [[nodiscard]] std::size_t workspaceBytes(const Binding&) const override { return 0; }

  void run(int, const Binding& binding, void*, std::size_t, void* stream) const override {
    if (stream != nullptr) refuse("a kernel for the CPU runs on no stream; pass null");
    binding.checkAddresses();
    program_.interpret(binding.arguments());
  }

private:
  Program program_;
};

class Launched final : public Executable {
public:
  Launched(const Source& source, int device)
      : launcher_(supply(source.request,
                         {.text = source.text,
                          .fileName = source.fileName,
                          .target = targetForDevice(device, source.gpu),
                          .schedule = source.request.schedule,
                          .lineInfo = source.lineInfo},
                         requestedGpu(source.gpu) != nullptr)) {
    launcher_.load(device);
  }

  [[nodiscard]] bool runsOnCpu() const override { return false; }
  [[nodiscard]] const Signature& signature() const override { return launcher_.plan().signature; }
  [[nodiscard]] std::size_t workspaceBytes(const Binding& binding) const override {
    return launcher_.workspaceBytes(binding.arguments());
  }

  void run(int device, const Binding& binding, void* workspace, std::size_t workspaceBytes,
           void* stream) const override {
    binding.checkAddresses(workspace, workspaceBytes);
    launcher_.launch(device, binding.arguments(), workspace, workspaceBytes, stream);
  }

private:
  Launcher launcher_;
};

} // namespace

std::shared_ptr<const Executable> Executable::forCpu(const Source& source) {
  return std::make_shared<Interpreted>(source);
}

std::shared_ptr<const Executable> Executable::forDevice(const Source& source, int device) {
  return std::make_shared<Launched>(source, device);
}

} // namespace attnc
