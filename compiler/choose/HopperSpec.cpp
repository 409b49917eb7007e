#include "compiler/choose/HopperSpec.h"

namespace attnc {
namespace {

using Values = std::vector<int>;

constexpr int kControlBytes = 32; // for each slot of a ring with barriers

void searchForward(const Problem& problem, Search& search) {
  // Beside three consumers, a producer lacks the registers to gather, and packed sequences
  // are often short. Tables and sparse patterns mostly come in blocks of 64 or 128.
  const bool staysSmall = problem.cached || problem.ragged || problem.sparse;
  search.tries<&Schedule::blockM>(staysSmall ? Values{128, 64} : Values{128, 64, 192, 256});
  const bool seesFewKeys = problem.hasShortSequences() || problem.packsWindow();
  search.triesBlocksOfKeys(seesFewKeys           ? Values{64, 32, 16}
                           : !problem.byteValues ? Values{128, 64, 32, 16}
                           : problem.sparse      ? Values{128, 64, 32}
                                                 : Values{128, 96, 64, 32},
                           /*invariant=*/128);
  search.tries<&Schedule::stages>({1, 2, 3, 4, 8});
  if (!search.fixed().has<&Schedule::stages>()) search.tries<&Schedule::spareSlot>({0, 1});
  search.tries<&Schedule::parts>(problem.invariant || problem.dequantized ? Values{1}
                                                                          : Values{1, 2});
  search.tries<&Schedule::queryInRegisters>({0, 1});
  search.tries<&Schedule::queryBuffers>({1, 2});
  search.tries<&Schedule::storeColumns>({0, 64, 128});

  const std::vector<Loop> loops = fixedLoopsFor(problem, search.fixed());
  const bool isPlain = loops == std::vector{Loop::Forward};
  const bool isShared = loops == std::vector{Loop::SharedP};
  const bool sharesP = isShared || (problem.canShareP() && !isPlain);
  search.triesLoops({sharesP ? Loop::SharedP : Loop::Forward});
  search.tries<&Schedule::lazyMaximum>({problem.weighted || problem.invariant || sharesP ? 0 : 1});
  search.derivesWorkItems(/*leastKeys=*/256);
}

void searchGradient(const Problem& problem, Search& search) {
  // At narrow heads the softmax sets the speed, and a third consumer fills the others' gaps. A
  // fused dQ, which takes two, is faster still.
  const bool hasRoom = std::max(problem.keySize, problem.dpSize) <= 64 && problem.fusable < 2 &&
                       !problem.sparse && !problem.sliding && !problem.cached && !problem.biased;
  search.tries<&Schedule::blockM>(hasRoom ? Values{128, 64, 192} : Values{128, 64});
  // Above size 128, blocks of 128 seldom fit, and those of 64 leave shared memory the limit.
  search.tries<&Schedule::blockN>(problem.keySize > 128 && !problem.sparse
                                      ? Values{128, 96, 64, 32, 16}
                                      : Values{128, 64, 32, 16});
  search.tries<&Schedule::stages>({1, 2});
  if (!search.fixed().has<&Schedule::stages>()) search.tries<&Schedule::spareSlot>({0, 1});
  search.tries<&Schedule::parts>({1, 2});
  search.tries<&Schedule::queryBuffers>({1, 2});
  search.tries<&Schedule::storeColumns>({0, 64, 128});
  search.triesLoops(
      {Loop::Gradient, Loop::DkDv, Loop::DkDvDq, Loop::DkDvDqWarpgroup, Loop::DkDvSplit});
}

const char* forwardFault(const Problem& problem, const Schedule& s) {
  if (problem.byteValues && (s.parts == 1 ? s.blockN % 32 : s.blockN % 128) != 0)
    return "e4m3 values come in multiples of 32 keys, or of 64 for each of two parts";
  if (problem.byteValues && problem.cached && s.blockN > 128)
    return "gathered e4m3 values come in blocks of up to 128";
  if (s.loop == Loop::SharedP && !problem.canShareP())
    return "loop=shared-p is for over 256 values that lead the keys, under a mask of bounds alone";
  if (s.loop == Loop::SharedP &&
      (s.bands() > 1 || s.parts > 1 || s.lazyMaximum != 0 || s.queryInRegisters != 0 ||
       s.queryBuffers > 1 || s.storeColumns != 0 || s.spareSlot != 0))
    return "loop=shared-p takes 64 queries in one buffer, with lazyMaximum=0 and no parts, "
           "storeColumns or spare slot";
  if (s.parts > 1 && s.stages < 2) return "cutting P V in parts needs two stages";
  if (s.queryInRegisters != 0 && s.queryBuffers > 1) return "queries in registers need one buffer";
  return nullptr;
}

const char* gradientFault(const Problem& problem, const Schedule& s) {
  const int width = paddedKeySize(problem, s);
  if (fusedGradients(s.loop) > 1 && width > 128) return "dQ is fused only up to head size 128";
  if (s.loop == Loop::DkDvDq && width != 128 && width > 64)
    return "loop=dkdvdq shares dQ out evenly, so it needs a head size of 128, or up to 64";
  // These two make dS as P times a factor.
  if ((s.loop == Loop::DkDvDqWarpgroup || s.loop == Loop::DkDvSplit) &&
      (!problem.factored || problem.gathered))
    return "that loop needs one mask for each group of heads, and a score that only adds to the "
           "products";
  if (s.loop == Loop::DkDvSplit && (s.blockM != 64 || s.parts > 1 || s.stages < 2))
    return "loop=dkdv-split takes 64 rows, one part and two stages";
  if (s.stages + s.spareSlot < 2)
    return "a gradient holds its keys for an iteration, so it needs two stages";
  if (s.queryInRegisters != 0 || s.columnSplits > 1)
    return "a gradient on Hopper has its queries in shared memory, and at most 256 columns";
  if (fusedGradients(s.loop) > 1 &&
      (s.blockM != 128 || s.blockN != 64 * s.parts || ((s.parts == 1) != (width > 64))))
    return "a fused dQ comes as two sums of 64 rows: 64 keys above head size 64, and else 128 in "
           "two parts";
  return nullptr;
}

int gradientBytes(const Problem& problem, const Schedule& s) {
  const OperandBytes bytes(problem, s);
  const int second = bytes.values + bytes.dpKeys;
  const int dsSlots = fusedGradients(s.loop) > 1 ? kDsSlots * s.bands() : 0;
  const int slots = (problem.dpSize != 0 ? 2 : 1) * s.queryBuffers * s.bands() + s.stages +
                    s.spareSlot + (second != 0 ? s.stages : 0) + dsSlots;
  const int sharedP = s.loop == Loop::DkDvSplit ? 4 * s.bandRows * s.blockN + kControlBytes : 0;
  return s.queryBuffers * (bytes.query + bytes.dpQuery) + (s.stages + s.spareSlot) * bytes.keys +
         s.stages * second + dsSlots * matrixBytes(s.bandRows, s.blockN) + sharedP +
         rowStatisticsBytes(s) + s.instances() * matrixBytes(s.bandRows, s.storeColumns) +
         slots * kControlBytes;
}

class HopperSpec : public FamilySpec {
public:
  void search(const Problem& problem, Search& search) const override {
    search.tries<&Schedule::bandRows>({64});
    problem.gradient ? searchGradient(problem, search) : searchForward(problem, search);
  }

  [[nodiscard]] const char* fault(const Problem& problem, const Schedule& s) const override {
    if (s.bandRows != 64 || s.blockM % 64 != 0) return "a warpgroup takes 64 queries";
    if (const char* fault = (problem.gradient ? gradientFault : forwardFault)(problem, s))
      return fault;
    if (s.storeColumns > roundUp(paddedValueSize(problem, s) / s.columnSplits, 64))
      return "storeColumns is wider than the output";
    if (s.storeColumns > 0 && (problem.scattered || s.packedHeads != 0))
      return "scattered or packed rows need storeColumns=0";
    if (s.keepsCodes != 0 || s.readsOnce != 0) return "keepsCodes and readsOnce need family=ampere";
    if (s.instances() > 4) return "a CTA has at most four consumer warpgroups";
    if (s.resident > 1) return "a persistent CTA has its SM to itself";
    return nullptr;
  }

  [[nodiscard]] int sharedBytes(const Problem& problem, const Schedule& s) const override {
    if (problem.gradient) return gradientBytes(problem, s);
    const OperandBytes bytes(problem, s);
    if (s.loop == Loop::SharedP) // P, and a factor or two for each row
      return bytes.query + s.stages * bytes.keys +
             roundUp(s.bandRows * (2 * s.blockN + (problem.folds ? 32 : 16)), 1024) +
             (s.stages + 2) * kControlBytes;
    const int slots = bytes.values != 0 ? s.slots() : s.stages + s.spareSlot;
    return s.queryBuffers * bytes.query + s.stages * (bytes.keys + bytes.values) +
           s.spareSlot * (bytes.values != 0 ? bytes.values : bytes.keys) +
           s.instances() *
               matrixBytes(s.bandRows, problem.byteValues ? problem.valueSize : s.storeColumns) +
           (s.bands() * s.queryBuffers + slots) * kControlBytes;
  }

  [[nodiscard]] int tileRegisters(const Problem& problem, const Schedule& s) const override {
    if (s.loop == Loop::DkDvSplit) // one accumulator, one product, weights, and held columns
      return std::max(paddedValueSize(problem, s), paddedDpSize(problem, s)) / 2 + s.blockN / 2 +
             s.blockN / 4 + kHeldColumns / 4;
    return problem.gradient
               ? gradientRegisters(problem, s)
               : forwardRegisters(problem, s, s.blockN / (problem.byteValues ? 8 : 4), 0);
  }

  // What is left over serves indices, addresses and softmax state.
  [[nodiscard]] int registerBudget(const Problem& problem, const Schedule& s,
                                   const Gpu&) const override {
    constexpr std::array kBudget{0, 208, 192, 128, 80};
    constexpr int kBesideCodes = 176;
    if (problem.passesThrough() && s.instances() == 2) return kBesideCodes;
    const bool isTight = problem.byteValues && problem.valueSize > kMostWithRoom &&
                         !problem.sparse && problem.scoreRegisters == 0;
    return kBudget[isTight && s.instances() == 2 ? 1 : s.instances()];
  }
};

} // namespace

const FamilySpec& hopperSpec() {
  static const auto* spec = new HopperSpec; // a thread may compile during the exit
  return *spec;
}

int rowStatisticsBytes(const Schedule& schedule) {
  return kStatisticsSlots *
         (roundUp(4 * kMostRowStatistics * schedule.blockN, 1024) + kControlBytes);
}

RoleRegisters roleRegisters(const Schedule& schedule, Needs needs) {
  if (schedule.loop == Loop::DkDvDqWarpgroup) return {208, 32, 64};
  const int consumers = schedule.instances();
  constexpr std::array<RoleRegisters, 5> kTable{{{}, {}, {232, 40}, {160, 32}, {112, 32}}};
  const bool tabulates = isBackward(schedule.loop) && schedule.loop != Loop::DkDvSplit;
  if (consumers == 2 && needs == Needs::ForCodes) return {208, 88};
  if (consumers == 2 && (needs == Needs::ForProducer || tabulates)) return {224, 56};
  if (consumers == 2 && needs == Needs::ForConsumers) return {240, 24};
  return kTable[std::min(consumers, 4)];
}

} // namespace attnc
