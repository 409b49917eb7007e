// A standard graph's text so far, and the types in it.
#pragma once

#include "compiler/frontend/standard/StandardGraph.h"

#include <fmt/format.h>

#include <utility>

namespace attnc::graph {

/// A value of the graph: [batch, heads, rows, columns], or without the columns if they are empty.
struct Tensor {
  std::string name, batch, heads, rows, columns, element;

  [[nodiscard]] std::string shape() const {
    return fmt::format("[{}, {}, {}{}{}]", batch, heads, rows, columns.empty() ? "" : ", ",
                       columns);
  }
  [[nodiscard]] std::string type() const { return fmt::format("{} {}", shape(), element); }
  [[nodiscard]] std::int64_t width() const { return std::stoll(columns); }

  /// Another value, which differs in the fields that `changes` sets.
  [[nodiscard]] Tensor with(Tensor changes) const {
    for (const auto field : {&Tensor::name, &Tensor::batch, &Tensor::heads, &Tensor::rows,
                             &Tensor::columns, &Tensor::element})
      if ((changes.*field).empty()) changes.*field = this->*field;
    return changes;
  }
};

enum class Rows : std::uint8_t { Queries, Keys, NewKeys };

/// The queries, the keys or the values.
struct Operand {
  char letter; ///< with which the names of its inputs begin
  CacheFormat format;
  std::int64_t group; ///< query heads for each of its own
  std::int64_t size;
  std::int64_t tail = 0; ///< of those columns, the last, which aren't codes

  [[nodiscard]] std::string name(std::string_view suffix = "") const {
    return fmt::format("%{}{}", letter, suffix);
  }
  /// The input that a scale by tensor is.
  [[nodiscard]] std::string scalarScale() const {
    return name("_scale: f32 {default = 1.0, positive}");
  }
};

/// Of one code, where several share a byte; else 0.
constexpr int packedBits(CacheFormat::Codes codes) {
  return codes == CacheFormat::Codes::Int4 ? 4 : codes == CacheFormat::Codes::Int6 ? 6 : 0;
}

struct Text {
  const StandardGraph& graph;
  Operand queries, keys, values;
  std::int64_t queryHeads; ///< for each unit of H
  std::string text;

  template <typename... Values> void line(std::string_view format, const Values&... arguments) {
    text += fmt::format(fmt::runtime(format), arguments...) + '\n';
  }
  void yield(std::string_view value, std::string_view type = "f32") {
    line("    attn.yield {} : {}", value, type);
    line("  }}");
  }

  /// Of a tensor that has one head for each `group` query heads.
  [[nodiscard]] std::string heads(std::int64_t group) const {
    return queryHeads == group ? "H" : fmt::format("{}*H", queryHeads / group);
  }
  /// The most keys that a request can have.
  [[nodiscard]] std::string capacity() const {
    if (graph.keyLayout == KeyLayout::Chosen) return "W";
    if (graph.keyLayout != KeyLayout::Paged) return "N";
    return graph.pageSize == 1 ? "W" : fmt::format("{}*W", graph.pageSize.value_or(0));
  }
  /// Whether %m and %n are the same for all requests, and stand at the top of the graph.
  [[nodiscard]] bool sharesLengths() const {
    return graph.isBottomRight() && graph.keyLayout == KeyLayout::Dense && !graph.packsQueries;
  }
  [[nodiscard]] bool packs(Rows rows) const {
    if (rows == Rows::NewKeys) return graph.packsNewKeys || graph.packsQueries;
    return rows == Rows::Queries ? graph.packsQueries : graph.keyLayout == KeyLayout::Packed;
  }
  [[nodiscard]] std::int64_t rotarySize() const {
    return graph.rotarySize.value_or(graph.headSize);
  }

  // The graph's inputs.
  [[nodiscard]] Tensor query() const;
  [[nodiscard]] Tensor stored(const Operand& operand) const;
  [[nodiscard]] Tensor rowScales(const Operand& operand) const;
  [[nodiscard]] Tensor tail() const;
  [[nodiscard]] Tensor fresh(const Operand& operand) const;
  [[nodiscard]] std::string headScales(const Operand& operand) const;
  [[nodiscard]] std::string blockScales(const Operand& operand) const;
  [[nodiscard]] std::string pageTable() const;
  [[nodiscard]] std::string lists() const;
  [[nodiscard]] std::string slopeTable() const;
  [[nodiscard]] std::string sinkTable() const;
  [[nodiscard]] std::string angleTable() const;
};

} // namespace attnc::graph
