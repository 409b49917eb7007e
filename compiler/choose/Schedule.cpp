#include "compiler/choose/Schedule.h"

#include "compiler/Error.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

namespace attnc {
namespace {

constexpr int kControlBytes = 32;     // for each slot of a ring with barriers
constexpr int kReservedShared = 1024; // that the driver takes from each block

int roundUp(int value, int step) { return (value + step - 1) / step * step; }

int matrixBytes(int rows, int columns) { return rows * roundUp(columns, 64) * 2; }

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

const ScheduleField& fieldNamed(std::string_view name) {
  std::string names;
  for (const ScheduleField& field : kScheduleFields) {
    if (field.name == name) return field;
    names += fmt::format("{}{}", names.empty() ? "" : ", ", field.name);
  }
  throw Error(Error::Kind::InvalidArgument,
              fmt::format("a schedule has no field '{}'; write name=value,... with {}",
                          name.substr(0, 64), names));
}

const char* hopperShapeFault(const Schedule& s) {
  if (s.blockM % 64 != 0) return "a warpgroup takes 64 queries";
  if (s.instances() > 4) return "a block has at most four consumer warpgroups";
  if (s.parts > 1 && s.stages < 2 && s.inOrder == 0) return "cutting P V in parts needs two stages";
  if (s.queryInRegisters != 0 && s.queryBuffers > 1) return "queries in registers need one buffer";
  if (s.resident > 1) return "a persistent block has its SM to itself";
  return nullptr;
}

const char* ampereShapeFault(const Schedule& s) {
  if (s.bandRows > 32 || s.blockM % s.bandRows != 0) return "a warp takes 16 or 32 queries";
  const int warps = s.instances();
  if (warps > 16 || (warps & (warps - 1)) != 0) return "a block has 1, 2, 4, 8 or 16 warps";
  if (s.queryBuffers > 1 || s.storeColumns > 0) return "queryBuffers and storeColumns need Hopper";
  return nullptr;
}

const char* gradientFault(const Problem& problem, const Schedule& s) {
  const bool hopper = s.family() == Family::Hopper;
  if ((s.inOrder != 0) != (problem.gradient && hopper))
    return "inOrder=1 is for gradients on Hopper";
  if (s.joins > problem.partners) return "there aren't so many gradients to join";
  if (s.adder != 0 && (s.joins < 2 || !problem.factored || problem.cached))
    return "adder=1 needs joins=2, unpacked sequences, and a score that only adds to the products";
  if (!problem.gradient) return nullptr;
  if (s.relay != 0 && (!problem.factored || problem.cached))
    return "relay=1 needs unpacked sequences, groups of up to 8 heads under one mask, and a score "
           "that only adds to the products";
  if (s.relay != 0 && (!hopper || s.joins != 1 || s.blockM != 64 || s.parts > 1 || s.stages < 2))
    return "a gradient's relay=1 takes joins=1, 64 rows on Hopper, one part and two stages";
  if (s.packedHeads != 0 || s.keepsCodes != 0 || problem.dequantized)
    return "a gradient takes no packed heads and no codes";
  if (s.joins > 0 && std::max(problem.keySize, problem.pairSize) > kMaxProductColumns)
    return "gradients of over 256 columns can't be joined";
  if (s.stages + (hopper ? s.spareSlot : 0) < 2)
    return "a gradient holds its keys for a round, so it needs two stages";
  if (hopper && (s.queryInRegisters != 0 || s.columnSplits > 1))
    return "a gradient on Hopper has its queries in shared memory, and at most 256 columns";
  const int width = paddedKeySize(problem, s);
  if (s.joins > 1 && (!hopper || s.blockM != 128 || s.blockN != 64 * s.parts ||
                      (s.parts == 1 ? width != 128 : width > 64)))
    return "joins=2 gives each of two warpgroups 64x64 sums: 64 keys at size 128, or 128 in two "
           "parts up to size 64";
  return nullptr;
}

const char* narrowFault(const Problem& problem, const Schedule& s) {
  if (problem.floatKeys && s.family() != Family::Hopper) return "only Hopper multiplies e4m3";
  if (problem.byteKeys && (s.packedHeads != 0 || s.splits > 1))
    return "8-bit queries take no packed heads and no split keys";
  if (problem.byteValues && (s.parts == 1 ? s.blockN % 32 : s.blockN % 128) != 0)
    return "e4m3 values come in multiples of 32 keys, or of 64 for each of two parts";
  return nullptr;
}

const char* shapeFault(const Problem& problem, const Schedule& s, Family family) {
  if (const char* fault = narrowFault(problem, s)) return fault;
  if ((problem.valueSize > kMaxProductColumns) != (s.columnSplits > 1))
    return "the output's columns are split exactly when there are over 256";
  if (const char* fault = gradientFault(problem, s)) return fault;
  if (problem.weighted && s.lazyMaximum != 0) return "work on the weights needs lazyMaximum=0";
  if (problem.valueSize == 0 && s.parts > 1) return "a pass without values has one part";
  if (s.blockN % (16 * s.parts) != 0) return "each part of a block has a multiple of 16 keys";
  if (s.storeColumns > roundUp(paddedValueSize(problem, s) / s.columnSplits, 64))
    return "storeColumns is wider than the output";
  const bool relays = s.relay != 0 && !problem.gradient;
  if (relays && !mayRelay(problem))
    return "relay=1 is for over 256 values that lead the keys, under a mask of bounds alone";
  if (relays &&
      (s.family() != Family::Hopper || s.bands() > 1 || s.parts > 1 || s.lazyMaximum != 0 ||
       s.queryInRegisters != 0 || s.queryBuffers > 1 || s.storeColumns != 0 || s.spareSlot != 0))
    return "relay=1 takes 64 queries on Hopper, in one buffer, with lazyMaximum=0 and no parts, "
           "staging or spare slot";
  if ((s.keepsCodes != 0 || s.readsOnce != 0) && (s.family() != Family::Ampere || !problem.cached))
    return "keepsCodes and readsOnce are for gathered keys, in bands of 16 or 32";
  if (s.keepsCodes != 0 &&
      (!problem.plainCodes || paddedValueSize(problem, s) % (s.columnSplits > 1 ? 256 : 1) != 0))
    return "keepsCodes=1 needs 8-bit keys and values with no scales by token, whose halves are "
           "whole panels";
  if (s.splits > 1 && !problem.mergeable)
    return "only a softmax with values, into tensors of its own, can have its keys split";
  if (s.splits > 1 && s.splitFill != 0 && problem.invariant)
    return "a batch-invariant graph needs splitFill=0";
  if (s.storeColumns > 0 && (problem.scattered || s.packedHeads != 0 || s.splits > 1))
    return "scattered, packed or split rows need storeColumns=0";
  return family == Family::Hopper && s.family() == family ? hopperShapeFault(s)
                                                          : ampereShapeFault(s);
}

/// Codes of keys and of values wait in registers for a round.
int codeRegisters(const Problem& problem, const Schedule& s) {
  const int each = s.blockN * paddedKeySize(problem, s) / 128 / s.instances();
  return convertsCodes(problem, s) ? 2 * std::min(each, 32) : 0;
}

} // namespace

void FixedFields::parse(std::string_view text) {
  while (!trimmed(text).empty()) {
    const std::string_view entry = text.substr(0, text.find(','));
    text.remove_prefix(std::min(entry.size() + 1, text.size()));
    const size_t equals = std::min(entry.find('='), entry.size());
    const ScheduleField& field = fieldNamed(trimmed(entry.substr(0, equals)));
    const std::string_view digits = trimmed(entry.substr(std::min(equals + 1, entry.size())));
    int value = -1;
    const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (parsed.ptr != digits.data() + digits.size() || value < field.least || value > field.most ||
        value % field.step != 0)
      throw Error(
          Error::Kind::InvalidArgument,
          fmt::format(
              "{} must be {} from {} to {}, not '{}'; leave it out to have it chosen", field.name,
              field.step > 1 ? fmt::format("a multiple of {}", field.step) : "a whole number",
              field.least, field.most, digits.substr(0, 64)));
    values_[&field - kScheduleFields.data()] = value;
  }
}

std::optional<int> FixedFields::get(int Schedule::* member) const {
  const auto* field = std::ranges::find(kScheduleFields, member, &ScheduleField::member);
  return values_[field - kScheduleFields.data()];
}

std::optional<Schedule> FixedFields::whole() const {
  Schedule schedule;
  for (const ScheduleField& field : kScheduleFields) {
    const std::optional<int> value = get(field.member);
    if (!value && !field.isOptional) return std::nullopt;
    if (value) schedule.*field.member = *value;
  }
  return schedule;
}

std::string toString(const Schedule& schedule, bool inFull) {
  std::string text;
  for (const ScheduleField& field : kScheduleFields)
    if (inFull || !field.isOptional || schedule.*field.member != Schedule().*field.member)
      text += fmt::format("{}{}={}", text.empty() ? "" : ",", field.name, schedule.*field.member);
  return text;
}

int paddedKeySize(const Problem& problem, const Schedule& schedule) {
  return std::max(roundUp(problem.keySize, problem.byteKeys ? 32 : 16),
                  readsKeysOnce(problem, schedule) ? paddedValueSize(problem, schedule) : 0);
}

int paddedValueSize(const Problem& problem, const Schedule& schedule) {
  return roundUp(problem.valueSize, schedule.columnSplits > 1 ? 64 * schedule.columnSplits : 16);
}

int paddedPairSize(const Problem& problem) { return roundUp(problem.pairSize, 16); }

double peakTeraflops(const Problem& problem, const Gpu& gpu) {
  const double narrow =
      (problem.byteKeys ? problem.keySize : 0) + (problem.byteValues ? problem.valueSize : 0);
  return gpu.teraflops / (1 - narrow / 2 / (problem.keySize + problem.valueSize));
}

bool mayRelay(const Problem& problem) {
  return problem.sharesValues && problem.valueSize > kMaxProductColumns && !problem.sparse &&
         !problem.gradient;
}

bool readsKeysOnce(const Problem& problem, const Schedule& schedule) {
  return problem.sharesValues &&
         (schedule.family() == Family::Ampere || schedule.relay != 0 || problem.gradient);
}

int lockstepSlots(const Schedule& schedule, int streams, bool converts) {
  return converts ? 2 : std::max(2, streams * schedule.stages + schedule.spareSlot);
}

int sharedBytes(const Problem& problem, const Schedule& s, Family family) {
  const int keyPairs = paddedKeySize(problem, s) / (problem.byteKeys ? 2 : 1);
  const int query = matrixBytes(s.blockM, keyPairs);
  const int perPair = s.keepsCodes != 0 ? 2 : 1; // elements in two bytes
  const int keys = matrixBytes(s.blockN, keyPairs / perPair);
  const int values = readsKeysOnce(problem, s) ? 0
                     : problem.byteValues
                         ? roundUp(matrixBytes(paddedValueSize(problem, s), s.blockN / 2), 1024)
                         : matrixBytes(s.blockN, paddedValueSize(problem, s) / perPair);
  if (family == Family::Ampere) {
    const int pairKeys = matrixBytes(s.blockN, problem.pairSize);
    const int streams = 1 + (values != 0 ? 1 : 0) + (pairKeys != 0 ? 1 : 0);
    return query + matrixBytes(s.blockM, problem.pairSize) +
           lockstepSlots(s, streams, convertsCodes(problem, s)) *
               std::max({keys, values, pairKeys});
  }
  if (s.inOrder != 0) {
    const int second = values + matrixBytes(s.blockN, problem.pairSize);
    const int shares = s.joins > 1 || s.relay != 0 ? kShareSlots * s.bands() : 0;
    const int slots = (problem.pairSize != 0 ? 2 : 1) * s.queryBuffers * s.bands() + s.stages +
                      s.spareSlot + (second != 0 ? s.stages : 0) + shares + kColumnSlots;
    return s.queryBuffers * (query + matrixBytes(s.blockM, problem.pairSize)) +
           (s.stages + s.spareSlot) * keys + s.stages * second +
           shares * matrixBytes(s.bandRows, s.blockN) +
           kColumnSlots * roundUp(4 * kMostColumnValues * s.blockN, 1024) +
           s.instances() * matrixBytes(s.bandRows, s.storeColumns) + slots * kControlBytes;
  }
  if (s.relay != 0) // the weights, and a factor for each row
    return query + s.stages * keys + roundUp(s.bandRows * (2 * s.blockN + 16), 1024) +
           (s.stages + 2) * kControlBytes;
  const int slots = values != 0 ? s.slots() : s.stages + s.spareSlot;
  return s.queryBuffers * query + s.stages * (keys + values) +
         s.spareSlot * (values != 0 ? values : keys) +
         s.instances() *
             matrixBytes(s.bandRows, problem.byteValues ? problem.valueSize : s.storeColumns) +
         (s.bands() * s.queryBuffers + slots) * kControlBytes;
}

int tileRegisters(const Problem& problem, const Schedule& s, Family family) {
  if (problem.gradient &&
      s.relay != 0) // one accumulator, one product, weights, and resident columns
    return std::max(paddedValueSize(problem, s), paddedPairSize(problem)) / 2 + s.blockN / 2 +
           s.blockN / 4 + kHeldColumns / 4;
  const int output =
      (paddedValueSize(problem, s) / s.columnSplits + (s.joins > 0 ? paddedPairSize(problem) : 0)) /
      2;
  if (problem.gradient) { // Its weights take the place of its products.
    const int products = problem.pairSize != 0 ? s.blockN : s.blockN / 2;
    const int query =
        s.queryInRegisters * (paddedKeySize(problem, s) + paddedPairSize(problem)) / 4;
    const int work = family == Family::Hopper ? 0 : s.blockN / 2;
    return (family == Family::Hopper ? 1 : s.bandRows / 16) *
           (output + products + query + work + (problem.valueSize == 0 ? s.blockN : 0));
  }
  // Beside the widest accumulator, ptxas has less freedom in placing the rest.
  const int query = s.queryInRegisters * (paddedKeySize(problem, s) / (problem.byteKeys ? 8 : 4) +
                                          (output >= 128 ? 8 : 0));
  // The textbook softmax on Ampere makes P in place; otherwise the scores outlive it.
  const int weights =
      family == Family::Ampere && s.lazyMaximum == 0 ? 0 : s.blockN / (problem.byteValues ? 8 : 4);
  // A wider epilogue may spill, which is outside the loop.
  const int epilogue = problem.epilogueRegisters * std::min(output, 64) / 8;
  const int work = std::max(problem.scoreRegisters * s.blockN / 16, epilogue - weights) +
                   (family == Family::Ampere ? codeRegisters(problem, s) : 0);
  return (family == Family::Hopper ? 1 : s.bandRows / 16) *
         (output + query + s.blockN / 2 + weights + work);
}

RoleRegisters roleRegisters(const Schedule& schedule, Needs needs) {
  if (schedule.adder != 0 && schedule.inOrder != 0) return {208, 32, 64};
  const int consumers = schedule.instances();
  constexpr std::array<RoleRegisters, 5> kTable{{{}, {}, {232, 40}, {160, 32}, {112, 32}}};
  if (consumers == 2 &&
      (needs == Needs::ForProducer || (schedule.inOrder != 0 && schedule.relay == 0)))
    return {224, 56};
  if (consumers == 2 && needs == Needs::ForConsumers) return {240, 24};
  return kTable[std::min(consumers, 4)];
}

int tileRegisterBudget(const Problem& problem, const Schedule& s, const Gpu& gpu) {
  // What is left over serves indices, addresses, softmax state and, on Ampere, B fragments.
  if (s.family() == Family::Hopper) {
    constexpr std::array kBudget{0, 208, 192, 128, 80};
    const bool isTight = problem.byteValues && problem.valueSize > kMostWithRoom &&
                         !problem.sparse && problem.scoreRegisters == 0;
    return kBudget[isTight && s.instances() == 2 ? 1 : s.instances()];
  }
  const int each = gpu.registersPerProcessor / (32 * s.instances() * s.resident) / 8 * 8;
  return std::min(each, 256) - 72;
}

std::optional<Misfit> misfitOf(const Problem& problem, const Schedule& s, const Gpu& gpu) {
  auto blocks = [&] {
    return fmt::format("blocks of {}x{} at head size {}", s.blockM, s.blockN,
                       std::max(problem.keySize, problem.valueSize));
  };
  if (const char* fault = shapeFault(problem, s, gpu.family))
    return Misfit{Misfit::Kind::Shape, 0,
                  fmt::format("{} can't run on the {}: {}", blocks(), gpu.name, fault)};
  const int bytes = sharedBytes(problem, s, s.family());
  const int room =
      std::min(gpu.sharedPerBlock, gpu.sharedPerProcessor / s.resident - kReservedShared);
  if (bytes > room)
    return Misfit{Misfit::Kind::SharedMemory, bytes - room,
                  fmt::format("{} in {} stage{} need {} KiB of shared memory; the {} has {} KiB",
                              blocks(), s.stages, s.stages > 1 ? "s" : "",
                              roundUp(bytes, 1024) / 1024, gpu.name, room / 1024)};
  const int registers = tileRegisters(problem, s, s.family()),
            budget = tileRegisterBudget(problem, s, gpu);
  if (registers > budget)
    return Misfit{Misfit::Kind::Registers, registers - budget,
                  fmt::format("{} need {} registers a thread for tiles; the {} has room for {}",
                              blocks(), registers, gpu.name, budget)};
  return std::nullopt;
}

} // namespace attnc
