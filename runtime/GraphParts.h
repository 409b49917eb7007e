// The steps of a standard graph that its options shape. Each writes nothing where it has no work,
// and gives the name of its result.
#pragma once

#include "runtime/StandardGraph.h"

#include <fmt/format.h>

namespace attnc {

/// A standard graph's text so far, and the types in it.
struct GraphText {
  const StandardGraph& graph;
  std::int64_t queryHeads; ///< for each unit of H
  std::string text;

  template <typename... Values> void line(std::string_view format, const Values&... values) {
    text += fmt::format(fmt::runtime(format), values...) + '\n';
  }

  /// Of a tensor that has one head for each `group` query heads.
  [[nodiscard]] std::string heads(std::int64_t group) const {
    return queryHeads == group ? "H" : fmt::format("{}*H", queryHeads / group);
  }
  [[nodiscard]] std::string shape(std::int64_t group, std::string_view rest) const {
    return fmt::format("[B, {}, {}]", heads(group), rest);
  }
  [[nodiscard]] std::string operand(std::int64_t group, std::string_view length,
                                    std::int64_t size) const {
    return fmt::format("{} {}", shape(group, fmt::format("{}, {}", length, size)),
                       nameOf(graph.type));
  }
  [[nodiscard]] std::string scores() const { return shape(1, "M, N") + " f32"; }
  [[nodiscard]] std::string headTable() const { return fmt::format("[{}] f32", heads(1)); }
  [[nodiscard]] std::int64_t rotarySize() const {
    return graph.rotarySize.value_or(graph.headSize);
  }
  [[nodiscard]] std::string angleTable() const {
    return fmt::format("[P, {}] f32", rotarySize() / 2);
  }
};

/// %m and %n, for a graph that aligns bottom-right. Comes before the other steps.
void writeLengths(GraphText& out);

/// Turns the rows of `input`, whose length is the symbol `length`.
std::string writeRotary(GraphText& out, const std::string& input, std::int64_t group,
                        std::string_view length);

/// From %products: the scale, the soft cap, ALiBi and the score formula.
std::string writeScores(GraphText& out);

/// The causal mask, the window, the chunks and the mask formula.
std::string writeMasks(GraphText& out, std::string scores);

/// %weights and %lse, with the sinks.
void writeWeights(GraphText& out, std::string_view logits);
void writeLse(GraphText& out, std::string_view logits);

} // namespace attnc
