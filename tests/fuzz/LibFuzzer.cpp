// libFuzzer's entry points, for the target that ATTNC_FUZZ_TARGET names. They need no corpus: the
// mutator starts from the target's seeds.
#include "tests/fuzz/Mutator.h"

using namespace attnc::fuzz;

namespace {

const Target& target() {
  static const Target made = ATTNC_FUZZ_TARGET();
  return made;
}

} // namespace

extern "C" {

/// MLIR's prebuilt libraries don't unpoison what the allocators in their headers poison here.
[[gnu::visibility("default")]] const char* __asan_default_options() {
  return "allow_user_poisoning=0";
}

std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t capacity);

int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  target().accepts({data, size});
  return 0;
}

[[gnu::visibility("default")]] std::size_t
LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t capacity, unsigned seed) {
  static const Mutator mutator(target());
  std::mt19937_64 random(seed);
  if (random() % 8 == 0) return LLVMFuzzerMutate(data, size, capacity);
  const std::vector<std::string>& seeds = target().seeds;
  const std::string_view start =
      random() % 3 == 0 ? seeds[random() % seeds.size()] : std::string_view(data, size);
  return mutator.mutate(start, random).copy(data, capacity);
}
}
