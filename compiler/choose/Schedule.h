// Every decision about how one attention runs, and the budgets that it must meet. Free of MLIR.
#pragma once

#include "compiler/Gpu.h"

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace attnc {

/// All fields are integers, so that they print, parse and can be fixed alike.
struct Schedule {
  int blockM = 0;       ///< queries in a work item
  int blockN = 0;       ///< keys in a block
  int stages = 0;       ///< blocks of keys and of values in shared memory
  int spareSlot = 0;    ///< 1: one more buffer, for half a stage
  int bandRows = 0;     ///< queries of one warpgroup (Hopper) or warp (Ampere)
  int columnSplits = 1; ///< warpgroups or warps that share a band, each with part of the output
  int parts = 1;        ///< pieces into which P V is cut along the keys
  int queryInRegisters = 0;
  int queryBuffers = 1;
  int storeColumns = 0; ///< staged at a time for the copy engine; 0 stores from registers
  int lazyMaximum = 1;  ///< 1: the maximum is sought only in peaked rows
  int resident = 1;     ///< blocks that share an SM
  int relay = 0;        ///< 1: of two warpgroups that share a band, only one works out the weights
  int keepsCodes = 0;   ///< 1: 8-bit codes stay so in shared memory, and each warp widens them
  int readsOnce = 0;    ///< 1: gathered keys and values needn't stay in the L2 cache
  int packedHeads = 0;  ///< 1: the query heads that share their keys go in one tile
  int splits = 1;       ///< the most pieces into which a tile's keys are cut
  int splitBlocks = 1;  ///< the least blocks in a piece
  int splitFill = 0;    ///< pieces wanted, in percent of what runs at once; 0 cuts all alike
  int inOrder = 0; ///< 1: Hopper's consumers finish each round before the next, as gradients need
  int joins = 0; ///< other gradients in this kernel: 1 for its companion, 2 for the crossed one too
  int adder = 0; ///< 1: a further warpgroup takes the crossed products

  /// A Hopper GPU runs both.
  [[nodiscard]] Family family() const { return bandRows == 64 ? Family::Hopper : Family::Ampere; }

  [[nodiscard]] int bands() const { return blockM / bandRows; }
  [[nodiscard]] int instances() const { return bands() * (relay != 0 ? 2 : columnSplits); }
  [[nodiscard]] int slots() const { return 2 * stages + spareSlot; }
  bool operator==(const Schedule&) const = default;
};

struct ScheduleField {
  std::string_view name;
  int Schedule::* member;
  int least, most, step;
  bool isOptional = false; ///< may be left out of a whole schedule, and then has its default
};

inline constexpr std::array<ScheduleField, 22> kScheduleFields{{
    {"blockM", &Schedule::blockM, 16, 256, 16},
    {"blockN", &Schedule::blockN, 16, 256, 16},
    {"stages", &Schedule::stages, 1, 8, 1},
    {"spareSlot", &Schedule::spareSlot, 0, 1, 1},
    {"bandRows", &Schedule::bandRows, 16, 64, 16},
    {"columnSplits", &Schedule::columnSplits, 1, 2, 1},
    {"parts", &Schedule::parts, 1, 2, 1},
    {"queryInRegisters", &Schedule::queryInRegisters, 0, 1, 1},
    {"queryBuffers", &Schedule::queryBuffers, 1, 2, 1},
    {"storeColumns", &Schedule::storeColumns, 0, 256, 64},
    {"lazyMaximum", &Schedule::lazyMaximum, 0, 1, 1},
    {"resident", &Schedule::resident, 1, 16, 1},
    {"relay", &Schedule::relay, 0, 1, 1, true},
    {"keepsCodes", &Schedule::keepsCodes, 0, 1, 1, true},
    {"readsOnce", &Schedule::readsOnce, 0, 1, 1, true},
    {"packedHeads", &Schedule::packedHeads, 0, 1, 1, true},
    {"splits", &Schedule::splits, 1, 256, 1, true},
    {"splitBlocks", &Schedule::splitBlocks, 1, 4096, 1, true},
    {"splitFill", &Schedule::splitFill, 0, 1600, 1, true},
    {"inOrder", &Schedule::inOrder, 0, 1, 1, true},
    {"joins", &Schedule::joins, 0, 2, 1, true},
    {"adder", &Schedule::adder, 0, 1, 1, true},
}};

/// Values for some of a schedule's fields.
class FixedFields {
public:
  /// Adds `name=value,...`; a later value replaces an earlier one. Throws Error.
  void parse(std::string_view text);
  [[nodiscard]] std::optional<int> get(int Schedule::* member) const;
  /// The schedule, if every field has a value.
  [[nodiscard]] std::optional<Schedule> whole() const;

private:
  std::array<std::optional<int>, kScheduleFields.size()> values_;
};

/// What FixedFields::parse reads back. Unless `inFull`, it leaves out what it may.
std::string toString(const Schedule& schedule, bool inFull = false);

/// What the choice of a schedule depends on.
struct Problem {
  int keySize = 0, valueSize = 0; ///< no values where a pass only finds a statistic
  int pairSize = 0;               ///< of the second queries and keys, if there are any
  bool triangular = false; ///< a mask bounds each query's keys, so that about half are hidden
  bool sparse = false;     ///< blocks are tested one by one, and may be skipped
  bool weighted = false;   ///< weights are multiplied by a factor after the softmax
  /// Registers that the score function and mask need for each 16 keys of a block, and the epilogue
  /// for each 16 columns.
  int scoreRegisters = 0, epilogueRegisters = 0;
  double scoreCost = 1; ///< of one score, where a plain softmax's is 1
  /// Likely sizes. `heads` counts those of every batch.
  std::int64_t heads = 0, queries = 0, keys = 0;

  int group = 1;             ///< query heads that share their keys and values
  bool sharesValues = false; ///< the values are the keys' leading columns
  bool cached = false;       ///< the keys are gathered or dequantized
  bool packedKeys = false;   ///< they are whole sequences, end to end, and no cache
  bool dequantized = false;  ///< keys or values
  bool plainCodes = false;   ///< both are 8-bit codes with no scales of their own
  bool scattered = false;    ///< its output goes through a scatter
  bool ragged = false;       ///< all do, and only the device knows a batch's queries
  bool mergeable = false;    ///< pieces of the keys can be merged by their LSEs
  bool invariant = false;    ///< nothing may depend on the other batches

  bool byteKeys = false;   ///< queries and keys are multiplied as 8-bit codes
  bool floatKeys = false;  ///< which are e4m3
  bool byteValues = false; ///< so are weights and values

  bool gradient = false;
  int summedHeads = 1;   ///< of the keys, for each head of the queries
  int partners = 0;      ///< the most that `joins` can be
  bool factored = false; ///< its weights are its companion's, times a factor from the pair
  bool biased = false;   ///< its score takes more than the LSE and dO . O from tables and indices
};

/// Of one accumulator.
inline constexpr int kMaxProductColumns = 256;

/// Values that a gradient's kernel works out just once for each column of a block.
inline constexpr int kMostColumnValues = 4;
/// The depth of the rings for those, and for the weights that its consumers share.
inline constexpr int kColumnSlots = 2, kShareSlots = 2;
/// Of its resident operand, that each consumer of a gradient's relay keeps in registers.
inline constexpr int kHeldColumns = 64;

/// Columns of the tiles that hold queries and keys, and values and outputs.
int paddedKeySize(const Problem& problem, const Schedule& schedule);
int paddedValueSize(const Problem& problem, const Schedule& schedule);
int paddedPairSize(const Problem& problem);

/// The card's peak for the problem's products, of which those of 8 bits take half the time.
double peakTeraflops(const Problem& problem, const Gpu& gpu);

/// Whether a schedule with `relay` can take the problem.
bool mayRelay(const Problem& problem);

/// Whether one load serves as keys and as values.
bool readsKeysOnce(const Problem& problem, const Schedule& schedule);

/// Whether codes are converted on their way into shared memory.
inline bool convertsCodes(const Problem& problem, const Schedule& schedule) {
  return problem.dequantized && schedule.keepsCodes == 0;
}

/// Slots in the Ampere family's ring. Codes that are converted wait in registers, and need no more.
int lockstepSlots(const Schedule& schedule, int streams, bool converts);

/// Exactly what the kernel will declare, but that a gradient may not need its values by column.
int sharedBytes(const Problem& problem, const Schedule& schedule, Family family);

/// Registers that each thread needs for tiles, and those that it can have without spilling.
int tileRegisters(const Problem& problem, const Schedule& schedule, Family family);
int tileRegisterBudget(const Problem& problem, const Schedule& schedule, const Gpu& gpu);

/// Registers for each thread of Hopper's roles; 0 where they needn't trade.
struct RoleRegisters {
  int consumer = 0, producer = 0, adder = 0;
};
enum class Needs : std::uint8_t { Usual, ForProducer, ForConsumers };
RoleRegisters roleRegisters(const Schedule& schedule, Needs needs);

/// Beside more columns of e4m3 values, two consumers take all the registers that they can.
inline constexpr int kMostWithRoom = 192;

/// Why a schedule can't run on a GPU. The later a reason is checked, the closer it came.
struct Misfit {
  enum class Kind : std::uint8_t { Shape, SharedMemory, Registers } kind;
  int excess = 0;
  std::string reason;
};
std::optional<Misfit> misfitOf(const Problem& problem, const Schedule& schedule, const Gpu& gpu);

} // namespace attnc
