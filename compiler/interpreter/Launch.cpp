#include "compiler/interpreter/Launch.h"

#include "compiler/interpreter/Instance.h"

using namespace mlir;

namespace attnc::interpreter {
namespace {

void runCta(tile::KernelOp kernel, CtaState cta, const Scope& host) {
  Instance together(kernel, cta, host);
  together.run();
  for (tile::RoleOp role : kernel.getOps<tile::RoleOp>())
    for (int64_t number = 0; number < static_cast<int64_t>(role.getCount()); ++number)
      cta.instances.push_back(std::make_unique<Instance>(role, number, cta, together.scope()));

  // Arriving at a barrier isn't an advance, but the last instance to arrive goes straight through.
  for (bool advanced = true; advanced;) {
    advanced = false;
    for (const auto& instance : cta.instances) advanced |= instance->run();
  }

  std::string waits;
  for (const auto& instance : cta.instances)
    if (Operation* op = instance->next())
      waits +=
          fmt::format("\n{}: note: '{}' in {} {}", placeOf(op), op->getName().getStringRef().str(),
                      instance->who(), instance->describeWait());
  if (!waits.empty()) throw errorAt(kernel, "reaches a deadlock" + waits);
  for (const auto& instance : cta.instances) instance->checkEnd();
}

} // namespace

void launch(tile::KernelOp kernel, const Scope& host) {
  if (!kernel.getGrid()) {
    TileTask(*kernel.getBody(), host).run();
    return;
  }
  const int64_t grid = host.integer(kernel.getGrid());
  if (grid < 0) throw Fault("has a grid of {} CTAs", grid);
  DenseMap<Value, WorkCounter> counters;
  for (int64_t index = 0; index < grid; ++index) runCta(kernel, {index, counters}, host);
  for (const auto& [counter, taken] : counters)
    if (taken.count != taken.total)
      throw errorAt(taken.latest,
                    fmt::format("takes {} of {} work indices; a launch must take all or none",
                                taken.count, taken.total));
}

} // namespace attnc::interpreter
