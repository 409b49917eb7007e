// The steps of a standard graph that its options shape. Each writes nothing where it has no work,
// and gives its result.
#pragma once

#include "compiler/frontend/standard/Region.h"

#include <functional>
#include <optional>
#include <vector>

namespace attnc::graph {

// Inputs.cpp

/// Checks the options, and writes nothing yet.
Text checkedText(const StandardGraph& graph);

/// Checks the options, and writes the graph up to its opening brace.
Text openGraph(const StandardGraph& graph);

// Rotary.cpp

/// `input` has a batch for each request. Its keys are the new ones, if there is a cache.
Tensor writeRotary(Text& out, const Tensor& input, Rows rows);

// Layouts.cpp

/// From packed rows to a batch for each request, and back. Rows of no request become zeros.
Tensor writeUnpacked(Text& out, const Tensor& packed, std::string name, Rows rows);
Tensor writePacked(Text& out, const Tensor& unpacked, std::string name, Rows rows);

/// In a map over the scores: the page of the key %j.
std::string writePage(const Text& out, Region& region);

/// What `work` makes of `input`, under `name`. If the rows are packed, it gets those of each
/// request, and others become zeros.
Tensor writeByRequest(Text& out, const Tensor& input, std::string name, Rows rows,
                      const std::function<Tensor(const Tensor&, std::string)>& work);

/// The queries, rotated, with a batch for each request.
Tensor writeQueries(Text& out);

/// Keys or values in the caller's layout: rotated, appended to and dequantized.
Tensor writePool(Text& out, const Operand& operand);

/// A pool's rows, with a batch for each request.
Tensor writeGathered(Text& out, const Tensor& pool, std::string name);

/// The same with a head for each query head, and zeros for the keys that no query sees.
Tensor writeSeenKeys(Text& out, const Tensor& pool);

// Chosen.cpp

void checkChosen(const Text& out);

/// A pool's rows in the order of each list.
Tensor writeChosenRows(Text& out, const Tensor& pool, std::string name);

/// In a region over the scores: the slot that entry %j of the list names, and whether that counts.
std::string writeChosenKey(const Text& out, Region& region);
std::string writeIsListed(Text& out, Region& region);

/// Makes the scores of a slot past the pool NaN, if the keys are chosen.
Tensor writeListChecks(Text& out, const Tensor& products);

// Formats.cpp

struct Quantized {
  Tensor codes; ///< floats, which a scatter rounds
  std::optional<Tensor> scales;
};

Quantized writeQuantized(Text& out, const Tensor& input, const Operand& operand);
Tensor writeDequantized(Text& out, const Quantized& pool, const Operand& operand);

/// Multiplies by a scale by tensor or head. `input` has `group` heads for each of the operand's.
Tensor writeScaled(Text& out, const Tensor& input, const Operand& operand, std::int64_t group = 1);

// Narrow.cpp

/// The codes of Q and K, as numbers. writeDescaled() knows their scales and offsets.
struct Int8Operands {
  Tensor queries, keys;
};
Int8Operands writeAsInt8(Text& out, const Tensor& queries, const Tensor& keys);

/// In a map over the products, %s: the product times the scales that its operands haven't had.
std::string writeDescaled(Text& out, Region& region);

/// Scales by block, repeated for each row.
Tensor writeScalesByRow(Text& out, const Operand& operand);

// Scores.cpp

/// The scalars that the steps below share. Comes before them.
void writeScalars(Text& out);

/// From products of queries and keys: the scale, the soft cap, ALiBi, the formula and the region.
Tensor writeScores(Text& out, Tensor scores);

/// The lengths, the causal mask, the window, the chunks, the formula and the region.
Tensor writeMasks(Text& out, Tensor scores);

/// The softmax and the LSE, with the sinks. The LSE is in the caller's layout.
Tensor writeWeights(Text& out, const Tensor& logits);
Tensor writeLse(Text& out, const Tensor& logits);

Tensor writeDropout(Text& out, Tensor weights);

/// Each key's weights, summed over the queries, in the caller's layout.
Tensor writeKeyWeights(Text& out, const Tensor& pool, const Tensor& queries, const Tensor& logits,
                       const Tensor& lse);

// Checks.cpp

/// Makes each visible score NaN whose request has a length, offset, slot or page that is wrong.
Tensor writeChecks(Text& out, const Tensor& logits);

// Ops.cpp

/// Opens an attn.map, whose region gets each input's element under the name beside it.
void openMap(Text& out, const Tensor& result,
             const std::vector<std::pair<std::string, Tensor>>& inputs);
Tensor writeSlice(Text& out, const Tensor& input, std::string name, std::int64_t from,
                  std::int64_t count, std::int64_t step = 1);
Tensor writeConcat(Text& out, const std::vector<Tensor>& inputs, std::string name,
                   bool interleaved = false);
Tensor writeProducts(Text& out, const Tensor& rows, const Tensor& columns, std::string name);
/// A copy in memory, in the type `element`. Fusion doesn't look behind it.
Tensor writeStored(Text& out, const Tensor& input, std::string name, std::string element);
/// `op` is "max" or "sum".
Tensor writeReduced(Text& out, std::string_view op, const Tensor& input, std::string name);
/// Gives each of `group` query heads its own copy.
Tensor writeRepeated(Text& out, const Tensor& input, std::string name, std::int64_t group);

} // namespace attnc::graph
