#include "runtime/bundle/StoredSchedule.h"

#include "compiler/choose/Fields.h"
#include "compiler/choose/PerKernel.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringMap.h>

namespace attnc {
namespace {

using llvm::StringRef;

constexpr std::array<StringRef, 5> kRetired{"joins", "adder", "relay", "inOrder", "columnSplits"};

/// Whether a loop has the values that `given` has of the retired fields.
bool matches(Loop loop, const llvm::StringMap<int>& given) {
  const auto agrees = [&](StringRef name, int value) {
    return !given.contains(name) || given.lookup(name) == value;
  };
  if (!agrees("relay", loop == Loop::SharedP || loop == Loop::DkDvSplit ? 1 : 0)) return false;
  // A forward pass passed over `joins` and `adder`. Only Hopper's gradients were in order.
  if (!isBackward(loop)) return given.contains("relay") && agrees("inOrder", 0);
  return agrees("joins", fusedGradients(loop)) &&
         agrees("adder", loop == Loop::DkDvDqWarpgroup ? 1 : 0) &&
         (given.lookup("bandRows") != 64 || agrees("inOrder", 1));
}

std::string upgradedPart(const std::string& part, std::optional<bool> backward) {
  llvm::StringMap<int> given;
  std::vector<std::string> kept;
  for (const StringRef entry : llvm::split(part, ',')) {
    const StringRef name = entry.split('=').first.trim();
    int value = 0;
    const bool isNumber = llvm::to_integer(entry.split('=').second.trim(), value, 10);
    if (isNumber) given[name] = value;
    if (!name.empty() && !(isNumber && llvm::is_contained(kRetired, name)))
      kept.push_back(entry.str());
  }
  const auto isGiven = [&](StringRef name) { return given.contains(name); };
  if (llvm::none_of(kRetired, isGiven)) return part;

  const ScheduleField& field = fieldOf<&Schedule::loop>();
  std::vector<std::string> loops;
  for (int value = field.least; value <= field.most; ++value)
    if (const auto loop = static_cast<Loop>(value);
        matches(loop, given) && (!backward || *backward == isBackward(loop)))
      loops.push_back(field.spell(value));
  if (!loops.empty() && llvm::any_of(llvm::ArrayRef(kRetired).take_front(3), isGiven))
    kept.insert(kept.begin(), "loop=" + llvm::join(loops, "|"));
  return llvm::join(kept, ",");
}

} // namespace

std::string upgradedSchedule(std::string_view stored, std::optional<bool> backward) {
  std::vector<std::string> parts = partsOf(stored);
  for (std::string& part : parts) part = upgradedPart(part, backward);
  return joinParts(parts);
}

} // namespace attnc
