// What holds in both families.
#include "compiler/choose/Spec.h"

#include "compiler/choose/AmpereSpec.h"
#include "compiler/choose/HopperSpec.h"

#include <fmt/format.h>

namespace attnc {
namespace {

constexpr int kReservedShared = 1024; // that the driver takes from each CTA

const char* gradientFault(const Problem& problem, const Schedule& s) {
  if (fusedGradients(s.loop) > problem.fusable) return "there aren't so many gradients to fuse";
  if (s.packedHeads != 0 || s.keepsCodes != 0 || problem.dequantized)
    return "a gradient takes no packed heads and no codes";
  if (s.loop != Loop::Gradient && std::max(problem.keySize, problem.dpSize) > kMaxProductColumns)
    return "gradients of over 256 columns can't be fused";
  return nullptr;
}

const char* shapeFault(const Problem& problem, const Schedule& s, const Gpu& gpu) {
  if (s.family == Family::Hopper && gpu.family != Family::Hopper)
    return "only a Hopper GPU has the warpgroups of family=hopper";
  if (problem.floats &&
      (s.family == Family::Hopper || s.queryInRegisters != 0 || exchangedTiles(s) > 0))
    return "f32 operands need family=ampere, queryInRegisters=0, and weights that stay in their "
           "warp";
  if (isBackward(s.loop) != problem.gradient)
    return problem.gradient ? "a gradient needs a backward loop" : "this is no gradient";
  if (!problem.canGather() && (s.packedHeads != 0 || s.splits > 1))
    return "8-bit queries on whole sequences take no packed heads and no split keys";
  if (const char* fault = problem.gradient ? gradientFault(problem, s) : nullptr) return fault;
  if (s.splits > 1 && !problem.mergeable)
    return "only a softmax with values, into tensors of its own, can have its keys split";
  if (problem.weighted && s.lazyMaximum != 0) return "work on the weights needs lazyMaximum=0";
  if (problem.valueSize == 0 && s.parts > 1) return "a pass without values has one part";
  if (s.blockN % (16 * s.parts) != 0) return "each part of a block has a multiple of 16 keys";
  return specOf(s.family).fault(problem, s);
}

int outputRegisters(const Problem& problem, const Schedule& s) {
  const int dv = fusedGradients(s.loop) > 0 ? paddedDpSize(problem, s) : 0;
  return (paddedValueSize(problem, s) + dv) / s.columnSplits / 2;
}

} // namespace

const FamilySpec& specOf(Family family) {
  return family == Family::Hopper ? hopperSpec() : ampereSpec();
}

OperandBytes::OperandBytes(const Problem& problem, const Schedule& s) {
  const int halves = problem.floats ? 2 : 1;
  const int keyPairs = halves * paddedKeySize(problem, s) / (problem.byteKeys ? 2 : 1);
  auto kept = [&](Problem::Codes codes) { return roundUp(s.blockN * codes.rowBytes, 1024); };
  query = matrixBytes(s.blockM, keyPairs);
  dpQuery = matrixBytes(s.blockM, halves * paddedDpSize(problem, s));
  keys = s.keepsCodes != 0 ? kept(problem.keyCodes) : matrixBytes(s.blockN, keyPairs);
  values = readsKeysOnce(problem, s) ? 0
           : s.keepsCodes != 0       ? kept(problem.valueCodes)
           : problem.byteValues
               ? roundUp(matrixBytes(paddedValueSize(problem, s), s.blockN / 2), 1024)
               : matrixBytes(s.blockN, halves * paddedValueSize(problem, s));
  dpKeys = matrixBytes(s.blockN, halves * paddedDpSize(problem, s));
}

int forwardRegisters(const Problem& problem, const Schedule& s, int weights, int codes) {
  const int output = outputRegisters(problem, s);
  // Beside the widest accumulator, ptxas has less freedom in placing the rest.
  const int query = s.queryInRegisters * (paddedKeySize(problem, s) / (problem.byteKeys ? 8 : 4) +
                                          (output >= 128 ? 8 : 0));
  // A wider epilogue may spill, which is outside the loop.
  const int epilogue = problem.epilogueRegisters * std::min(output, 64) / 8;
  const int work = std::max(problem.scoreRegisters * s.blockN / 16, epilogue - weights);
  return output + query + s.blockN / 2 + weights + work + codes;
}

// Its weights take the place of its products.
int gradientRegisters(const Problem& problem, const Schedule& s) {
  const int products = problem.dpSize != 0 && !s.splitsWeights() ? s.blockN : s.blockN / 2;
  const int held = paddedKeySize(problem, s) + (s.splitsWeights() ? 0 : paddedDpSize(problem, s));
  const int query = s.queryInRegisters * held / 4;
  const bool addsTerms = problem.valueSize == 0 || (problem.addsTerms && problem.fusable == 0);
  return outputRegisters(problem, s) + products + query + (addsTerms ? s.blockN : 0);
}

int sharedRoom(const Schedule& s, const Gpu& gpu) {
  return std::min(gpu.sharedPerBlock, gpu.sharedPerProcessor / s.resident - kReservedShared);
}

std::optional<Rejection> rejectionOf(const Problem& problem, const Schedule& s, const Gpu& gpu) {
  auto blocks = [&] {
    return fmt::format("blocks of {}x{} at head size {}", s.blockM, s.blockN,
                       std::max(problem.keySize, problem.valueSize));
  };
  if (const char* fault = shapeFault(problem, s, gpu))
    return Rejection{Rejection::Kind::Shape, 0,
                     fmt::format("{} can't run on the {}: {}", blocks(), gpu.name, fault)};
  const FamilySpec& spec = specOf(s.family);
  const int bytes = spec.sharedBytes(problem, s);
  const int room = sharedRoom(s, gpu);
  if (bytes > room)
    return Rejection{Rejection::Kind::SharedMemory, bytes - room,
                     fmt::format("{} in {} stage{} need {} KiB of shared memory; the {} has {} KiB",
                                 blocks(), s.stages, s.stages > 1 ? "s" : "",
                                 roundUp(bytes, 1024) / 1024, gpu.name, room / 1024)};
  const int registers = spec.tileRegisters(problem, s),
            budget = spec.registerBudget(problem, s, gpu);
  if (registers > budget)
    return Rejection{Rejection::Kind::Registers, registers - budget,
                     fmt::format("{} need {} registers a thread for tiles; the {} has room for {}",
                                 blocks(), registers, gpu.name, budget)};
  return std::nullopt;
}

} // namespace attnc
