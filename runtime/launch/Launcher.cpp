#include "runtime/launch/Launcher.h"

#include "runtime/launch/LoadedPlan.h"

#include <memory>
#include <tuple>
#include <utility>

namespace attnc {

Launcher::Launcher(Compiled compiled) : compiled_(std::move(compiled)), numbers_(plan()) {}

Launcher::~Launcher() {
  for (const std::atomic<const LoadedPlan*>& loaded : loaded_) delete loaded.load();
}

const LoadedPlan& Launcher::loadedOn(int device) const {
  const LoadedPlan* known = nullptr;
  if (device >= 0 && device < kMaxDevices) known = loaded_[device].load(std::memory_order_acquire);
  if (known != nullptr) return *known;
  auto fresh = std::make_unique<LoadedPlan>(compiled_, device); // refuses a device out of range
  return loaded_[device].compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

void Launcher::load(int device) const { std::ignore = loadedOn(device); }

std::size_t Launcher::workspaceBytes(const Arguments& arguments) const {
  return workspaceBytesOf(plan(), numbers_, arguments);
}

void Launcher::launch(int device, const Arguments& arguments, void* workspace,
                      std::size_t workspaceBytes, void* stream) const {
  const nvtx::Range range(profiler_, rangeName_.c_str());
  const LoadedPlan& loaded = loadedOn(device);
  const cuda::ContextScope scope(loaded.context);
  launchPlan(plan(), numbers_, loaded, arguments, workspace, workspaceBytes, stream);
}

} // namespace attnc
