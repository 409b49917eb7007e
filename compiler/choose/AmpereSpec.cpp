#include "compiler/choose/AmpereSpec.h"

#include "dialect/tile/Codes.h"

#include <bit>

namespace attnc {
namespace {

using Values = std::vector<int>;

/// Kept codes are summed in another order, which would change a row's bits.
bool canKeepCodes(const Problem& problem, const Schedule& s) {
  auto fits = [](Problem::Codes codes, int columns) {
    return codes.bits != 0 && tile::isReadInStretches(codes.bits, codes.group, columns);
  };
  return !problem.invariant && fits(problem.keyCodes, problem.keySize) &&
         (problem.valueSize == 0 || (paddedValueSize(problem, s) == problem.valueSize &&
                                     fits(problem.valueCodes, problem.valueSize / s.columnSplits)));
}

class AmpereSpec : public FamilySpec {
public:
  void search(const Problem& problem, Search& search) const override {
    // Where memory sets the speed, many small CTAs share an SM, and short code matters most.
    const bool streams = problem.isMemoryBound();
    const bool waits = problem.gradient && problem.isTiny();
    search.tries<&Schedule::blockM>(streams ? Values{16, 32} : Values{128, 64, 32, 16});
    // Converting kept codes takes many warps to hide, and blocks of 16 pay too much for their
    // softmax.
    const bool converts = streams && !problem.sharesValues && canKeepCodes(problem, Schedule());
    const bool isTight = problem.dequantized && problem.valueSize > kMaxProductColumns;
    search.triesBlocksOfKeys(converts ? Values{32} : Values{128, 64, 32, 16},
                             /*invariant=*/isTight ? 32 : 64);
    search.tries<&Schedule::stages>(problem.gradient ? Values{2} : Values{1, 2});
    if (!search.fixed().has<&Schedule::stages>()) search.tries<&Schedule::spareSlot>({0, 1});
    search.tries<&Schedule::bandRows>(streams || waits ? Values{16} : Values{16, 32});
    search.tries<&Schedule::queryInRegisters>({0, 1});
    if (!problem.gradient)
      search.tries<&Schedule::lazyMaximum>(
          streams || problem.weighted || problem.invariant ? Values{0} : Values{1, 0});
    Values resident = streams ? Values{1, 2, 3, 4, 6, 8} : Values{1, 2, 3};
    if (converts || waits) resident.push_back(converts ? 12 : 4);
    search.tries<&Schedule::resident>(resident);
    search.triesLoops(problem.gradient ? std::vector{Loop::Gradient, Loop::DkDv, Loop::DkDvDq}
                                       : std::vector{Loop::Forward});

    search.derives<&Schedule::keepsCodes>(
        [&](const Schedule& s) { return streams && canKeepCodes(problem, s) ? 1 : 0; });
    search.tries<&Schedule::readsOnce>({streams && !problem.chosen ? 1 : 0});
    search.derivesWorkItems(/*leastKeys=*/64);
  }

  [[nodiscard]] const char* fault(const Problem& problem, const Schedule& s) const override {
    if (problem.floatKeys) return "only Hopper multiplies e4m3";
    if (needsWarpgroups(s.loop)) return "that loop needs Hopper's warpgroups";
    if (problem.gradient && s.stages < 2)
      return "a gradient holds its keys for an iteration, so it needs two stages";
    if ((s.keepsCodes != 0 || s.readsOnce != 0) && !problem.cached)
      return "keepsCodes and readsOnce are for gathered keys";
    if (s.keepsCodes != 0 && !canKeepCodes(problem, s))
      return "keepsCodes=1 needs codes of which an eighth of a row is whole pairs of bytes with "
             "one scale, and no batch invariance";
    if (exchangedTiles(s) > 0 && s.parts > 1) return "weights that warps share come in one part";
    if (s.splitsWeights() && s.blockN < 32) return "two warps can't share a block of 16 keys";
    if (s.bandRows > 32 || s.blockM % s.bandRows != 0) return "a warp takes 16 or 32 queries";
    if (s.instances() > 16 || !std::has_single_bit<unsigned>(s.instances()))
      return "a CTA has 1, 2, 4, 8 or 16 warps";
    if (s.queryBuffers > 1 || s.storeColumns > 0)
      return "queryBuffers and storeColumns need Hopper";
    return nullptr;
  }

  [[nodiscard]] int sharedBytes(const Problem& problem, const Schedule& s) const override {
    const OperandBytes bytes(problem, s);
    const int streams = 1 + (bytes.values != 0 ? 1 : 0) + (bytes.dpKeys != 0 ? 1 : 0);
    return bytes.query + bytes.dpQuery + exchangedTiles(s) * matrixBytes(s.blockM, s.blockN) +
           lockstepSlots(s, streams, convertsCodes(problem, s)) *
               std::max({bytes.keys, bytes.values, bytes.dpKeys});
  }

  [[nodiscard]] int tileRegisters(const Problem& problem, const Schedule& s) const override {
    // Weights that go on to shared memory needn't be held.
    const int held = exchangedTiles(s) > 0 || problem.floats ? 0 : s.blockN / 2;
    if (problem.gradient) return s.bandRows / 16 * (gradientRegisters(problem, s) + held);
    // The textbook softmax makes P in place; otherwise the scores outlive it.
    const int weights = s.lazyMaximum == 0 ? 0 : s.blockN / (problem.floats ? 2 : 4);
    // Codes of keys and of values wait in registers for an iteration.
    const int each = s.blockN * paddedKeySize(problem, s) / 128 / s.instances();
    const int codes = convertsCodes(problem, s) ? 2 * std::min(each, 32) : 0;
    return s.bandRows / 16 * forwardRegisters(problem, s, weights, codes);
  }

  // What is left over serves indices, addresses, softmax state and B fragments. A gradient of
  // many small CTAs waits for memory, and can afford a few spills.
  [[nodiscard]] int registerBudget(const Problem& problem, const Schedule& s,
                                   const Gpu& gpu) const override {
    const int each = gpu.registersPerProcessor / (32 * s.instances() * s.resident) / 8 * 8;
    const int rest = problem.gradient && each <= 128 ? 32
                     : s.splitsWeights()             ? 48
                     : s.keepsCodes != 0             ? 48
                     : exchangedTiles(s) > 0         ? 64
                                                     : 72;
    return std::min(each, 256) - rest;
  }
};

} // namespace

const FamilySpec& ampereSpec() {
  static const auto* spec = new AmpereSpec; // a thread may compile during the exit
  return *spec;
}

int exchangedTiles(const Schedule& schedule) {
  return schedule.splitsWeights() ? 2 : schedule.loop == Loop::DkDvDq ? 1 : 0;
}

int lockstepSlots(const Schedule& schedule, int streams, bool converts) {
  return converts ? 2 : std::max(2, streams * schedule.stages + schedule.spareSlot);
}

} // namespace attnc
