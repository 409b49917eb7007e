// The one builder of standard attention graphs, for the CLI, the C API and Python.
#pragma once

#include "compiler/Signature.h"

#include <cstdint>
#include <optional>
#include <string>

namespace attnc {

enum class Causal : std::uint8_t { None, TopLeft, BottomRight };

/// Which columns of a head rotate together: c with c + size / 2, or 2c with 2c + 1.
enum class Rotary : std::uint8_t { None, Half, Interleaved };

/// Where a request's keys and values lie.
enum class KeyLayout : std::uint8_t {
  Dense,  ///< [B, H, N, size], all in use
  Cache,  ///< [B, H, N, size], in use up to a length
  Paged,  ///< [C, H, pageSize, size], through page_table [B, W]
  Packed, ///< [1, H, N, size], from key_starts[b] to key_ends[b]
  Chosen, ///< [1, H, N, size] or [C, H, pageSize, size], at the slots indices[b, h, j]
};

/// How a cache, paged or not, is told how many keys each request has in it.
enum class KeyLengths : std::uint8_t {
  Each,    ///< key_lengths[b]
  Offsets, ///< key_ends[b] - key_starts[b]
  Same,    ///< the scalar key_length; by default, the cache is full
};

/// How queries, keys or values are stored. An element is its code times its scale.
struct CacheFormat {
  /// Plain is the graph's own type. Int4 and Int6 are packed into ui8.
  enum class Codes : std::uint8_t { Plain, E4M3, E5M2, Int8, Int6, Int4 };
  enum class Scales : std::uint8_t {
    None,
    Tensor, ///< the scalar k_scale or v_scale
    Head,   ///< k_scales or v_scales, [B, H]
    Token,  ///< the same, with the cache's first three sizes and then 1
    Group,  ///< and then size / groupSize
    Block,  ///< [B, heads, blocks], with one for each groupSize tokens
  };

  Codes codes = Codes::Plain;
  Scales scales = Scales::None;
  std::optional<std::int64_t> groupSize; ///< for Scales::Block, or a multiple of 16 for Group
  DType scaleType = DType::F32;

  [[nodiscard]] bool hasRowScales() const {
    return scales == Scales::Token || scales == Scales::Group;
  }
  bool operator==(const CacheFormat&) const = default;
};

/// attnc.h lists its tensors and scalars, and says more of each option. Its symbols are B
/// (requests), H (heads of K and V), M (queries), N (keys), P (rows of cos and sin), C (pages or
/// slots of a cache), W (pages or chosen keys of a request), R (rows of a page table with slots), S
/// (new keys), and Q, K and V (blocks with a scale).
struct StandardGraph {
  std::string name = "attention"; ///< an identifier
  DType type = DType::BF16;
  std::int64_t headSize = 128;
  std::optional<std::int64_t> valueSize;      ///< else headSize
  std::int64_t groupSize = 1;                 ///< query heads for each head of K
  std::optional<std::int64_t> valueGroupSize; ///< for each head of V; else groupSize
  Causal causal = Causal::None;
  std::optional<double> scale; ///< else 1 / sqrt(headSize)
  bool returnsLse = false;

  /// The features below place the last query at the last key. Causal::BottomRight implies it.
  bool alignsBottomRight = false;
  std::optional<std::int64_t> windowLeft;  ///< visible keys before a query's own; else all
  std::optional<std::int64_t> windowRight; ///< and after it
  std::optional<std::int64_t> chunkSize;   ///< a query sees only its own chunk of keys
  Rotary rotary = Rotary::None;
  std::optional<std::int64_t> rotarySize; ///< the leading columns that rotate; else headSize
  // After the scale, in this order:
  std::optional<double> softCap;
  bool alibi = false;
  std::optional<std::string> scoreFormula;
  std::optional<std::string> maskFormula;
  bool sinks = false;
  std::optional<double> dropout;

  bool slopesByRequest = false; ///< slopes is [B, heads]
  DType sinkType = DType::F32;
  DType angleType = DType::F32; ///< of cos and sin
  /// Stage 1 text: declarations for the end of the inputs, and the ops of regions that follow the
  /// formulas. They may use %b, %h, %i, %j, the lengths %m and %n, and in a score %s.
  std::optional<std::string> extraInputs;
  std::optional<std::string> scoreRegion;
  std::optional<std::string> maskRegion;

  // Serving. Indices and lengths in all the features above are then each request's own.
  KeyLayout keyLayout = KeyLayout::Dense;
  std::optional<std::int64_t> pageSize;     ///< for KeyLayout::Paged, and optional for Chosen
  KeyLengths keyLengths = KeyLengths::Each; ///< for KeyLayout::Cache and Paged
  bool hasSlots = false;     ///< request b uses entry slots[b] of the cache, or of the page table
  bool hasLeftPads = false;  ///< its keys begin at left_pads[b], which its length counts
  bool packsQueries = false; ///< q is [1, heads, M, size], from query_starts[b] to query_ends[b]
  CacheFormat keyFormat;
  CacheFormat valueFormat;
  bool appends = false; ///< k_new and v_new go into the cache first, after each request's length
  bool holdsQueryPositions = false; ///< with appends, every query rotates as the first new key does
  bool isLatent = false;            ///< MLA: the values are the keys' first valueSize columns
  bool returnsKeyWeights = false;
  bool isBatchInvariant = false;
  bool hasUsedQueries = false; ///< only the first queries_used[b] of its packed queries count
  bool hasUsedKeys = false;    ///< and the first keys_used[b] of its packed keys
  bool packsNewKeys = false;   ///< k_new is [1, H, S, size], from new_starts[b] to new_ends[b]
  bool appendsCodes = false;   ///< k_new and v_new aren't divided by their scales

  std::optional<std::int64_t> tailSize; ///< the keys' last columns, which k_tail holds unquantized
  bool isLikeFlashMla = false;          ///< in its padding, and its LSE
  bool returnsMaxScores = false;

  CacheFormat queryFormat;      ///< plain or e4m3; its scales by head are [B, H] too
  bool hasInt8Products = false; ///< Q and K are quantized first, with a scale for each row

  std::optional<std::int64_t> batchHint;
  std::optional<std::int64_t> headsHint;       ///< query heads
  std::optional<std::int64_t> queryLengthHint; ///< of the longest request
  std::optional<std::int64_t> keyLengthHint;   ///< likewise, in keys and not in pages

  [[nodiscard]] bool hasCache() const {
    return keyLayout == KeyLayout::Cache || keyLayout == KeyLayout::Paged;
  }
  [[nodiscard]] bool isBottomRight() const {
    return alignsBottomRight || causal == Causal::BottomRight;
  }
};

/// Two classes of the number of lists of chosen keys. Few must have their keys split to fill a GPU.
inline constexpr std::int64_t kFewLists = 64, kManyLists = 512;

/// Joins attentions of the same queries to disjoint sets of keys. Its tensors are part0, lse0,
/// part1, lse1 and so on, then out and lse: [B, H, M, valueSize] and [B, H, M] f32.
struct MergeGraph {
  std::string name = "merge"; ///< an identifier
  DType type = DType::BF16;   ///< or F16 or F32
  std::int64_t valueSize = 128;
  std::int64_t parts = 2;
};

/// Writes k_new and v_new, [B, H, M, size], to the pools k and v, [C, H, N, size]. Row i of batch b
/// goes to row slots[b, i] % N of page slots[b, i] / N, if there is one.
struct WriteGraph {
  std::string name = "write"; ///< an identifier
  DType type = DType::BF16;
  std::int64_t headSize = 128;
  std::optional<std::int64_t> valueSize; ///< else headSize
  CacheFormat keyFormat;
  CacheFormat valueFormat;
  bool isLatent = false; ///< there are only keys
  DType slotType = DType::I32;
};

/// The graph as stage 1 text. Runs no MLIR. Throws Error for an impossible shape or a
/// wrong formula.
std::string buildGraph(const StandardGraph& graph);
std::string buildMerge(const MergeGraph& graph);
std::string buildWrite(const WriteGraph& graph);

/// The length that stands for `length`'s class: decode, short or long.
std::int64_t lengthClass(std::int64_t length);

/// The same for the queries of a graph whose keys aren't dense: a power of two up to 64.
std::int64_t queryLengthClass(std::int64_t length);

} // namespace attnc
