#include "runtime/StandardGraph.h"

#include "runtime/Refuse.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

namespace attnc {
namespace {

constexpr std::int64_t kMaxGroupSize = std::int64_t{1} << 20;

std::int64_t checked(std::string_view what, std::int64_t value, std::int64_t limit) {
  if (value < 1 || value > limit) refuse("{} is {}; it must be from 1 to {}", what, value, limit);
  return value;
}

/// MLIR wants a decimal point.
std::string floatLiteral(double value) {
  std::string text = fmt::format("{}", value);
  if (text.find('.') == std::string::npos) text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

class GraphWriter {
public:
  explicit GraphWriter(const StandardGraph& graph)
      : graph_(graph), type_(nameOf(graph.type)),
        headSize_(checked("the head size", graph.headSize, kMaxHeadSize)),
        valueSize_(checked("the value size", graph.valueSize.value_or(headSize_), kMaxHeadSize)),
        keyGroup_(checked("the group size", graph.groupSize, kMaxGroupSize)),
        valueGroup_(checked("the group size of the values",
                            graph.valueGroupSize.value_or(keyGroup_), kMaxGroupSize)),
        queryHeads_(checked("the least common multiple of the group sizes",
                            std::lcm(keyGroup_, valueGroup_), kMaxGroupSize)) {
    if (graph.type != DType::F16 && graph.type != DType::BF16)
      refuse("attention on {} is not supported; use f16 or bf16", type_);
  }

  std::string write() && {
    const std::string scores = shape(1, "M, N") + " f32";
    const std::string queries = operand(1, "M", headSize_);
    const std::string output = operand(1, "M", valueSize_);
    line("attn.graph @attention(");
    line("    %q: {},", queries);
    line("    %k: {},", operand(keyGroup_, "N", headSize_));
    line("    %v: {},", operand(valueGroup_, "N", valueSize_));
    line("    %scale: f32 {{{}}})", scaleAttributes());
    line("    -> ({}){} {{", graph_.returnsLse ? "out, lse" : "out", hints());
    const std::string_view keys = repeat("%k", "%keys", keyGroup_, headSize_);
    const std::string_view values = repeat("%v", "%values", valueGroup_, valueSize_);
    line("  %products = attn.matmul %q, {} transpose_b : {}, {}", keys, queries,
         operand(1, "N", headSize_));
    line("  %scores = attn.map %products : {} -> f32 {{", scores);
    line("  ^bb0(%s: f32):");
    line("    %scaled = arith.mulf %s, %scale : f32");
    line("    attn.yield %scaled : f32");
    line("  }}");
    const std::string_view logits = mask(scores);
    line("  %weights = attn.softmax {} : {}", logits, scores);
    line("  %mixed = attn.matmul %weights, {} : {}, {}", values, scores,
         operand(1, "N", valueSize_));
    line("  %out = attn.cast %mixed : {} f32 to {}", shape(1, fmt::format("M, {}", valueSize_)),
         type_);
    if (graph_.returnsLse) {
      line("  %lse = attn.logsumexp {} : {}", logits, scores);
      line("  attn.return %out, %lse : {}, {} f32", output, shape(1, "M"));
    } else {
      line("  attn.return %out : {}", output);
    }
    line("}}");
    return std::move(text_);
  }

private:
  template <typename... Values> void line(std::string_view format, const Values&... values) {
    text_ += fmt::format(fmt::runtime(format), values...) + '\n';
  }

  /// Of a tensor that has one head for each `group` query heads.
  [[nodiscard]] std::string shape(std::int64_t group, std::string_view rest) const {
    const std::int64_t factor = queryHeads_ / group;
    return fmt::format("[B, {}H, {}]", factor == 1 ? "" : fmt::format("{}*", factor), rest);
  }

  [[nodiscard]] std::string operand(std::int64_t group, std::string_view length,
                                    std::int64_t size) const {
    return fmt::format("{} {}", shape(group, fmt::format("{}, {}", length, size)), type_);
  }

  [[nodiscard]] std::string scaleAttributes() const {
    const double scale = graph_.scale.value_or(1 / std::sqrt(static_cast<double>(headSize_)));
    if (!(std::abs(scale) <= std::numeric_limits<float>::max()))
      refuse("the scale is {}; it must be finite as an f32", scale);
    const bool positive = scale >= std::numeric_limits<float>::min();
    return fmt::format("default = {}{}", floatLiteral(scale), positive ? ", positive" : "");
  }

  [[nodiscard]] std::string hints() const {
    std::vector<std::string> parts;
    const auto add = [&](char symbol, std::string_view what, std::optional<std::int64_t> hint,
                         std::int64_t factor) {
      if (!hint) return;
      const std::int64_t value = (checked(what, *hint, kMaxSize) + factor - 1) / factor;
      parts.push_back(fmt::format("{} = {}", symbol, value));
    };
    add('B', "the batch size", graph_.batchHint, 1);
    add('H', "the number of heads", graph_.headsHint, queryHeads_);
    add('M', "the query length", graph_.queryLengthHint, 1);
    add('N', "the key length", graph_.keyLengthHint, 1);
    return parts.empty() ? "" : fmt::format(" hints {{{}}}", fmt::join(parts, ", "));
  }

  /// Gives the value that has a head for each query head.
  std::string_view repeat(std::string_view source, std::string_view result, std::int64_t group,
                          std::int64_t size) {
    if (group == 1) return source;
    line("  {} = attn.repeat_heads {} by {} : {}", result, source, group,
         operand(group, "N", size));
    return result;
  }

  /// Gives the value that the softmax takes.
  std::string_view mask(std::string_view scores) {
    if (graph_.causal == Causal::None) return "%scores";
    const bool shifted = graph_.causal == Causal::BottomRight;
    if (shifted) {
      line("  %m = attn.dim \"M\"");
      line("  %n = attn.dim \"N\"");
    }
    line("  %masked = attn.mask %scores : {} {{", scores);
    line("  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):");
    if (shifted) {
      line("    %shift = arith.subi %n, %m : i32");
      line("    %last = arith.addi %i, %shift : i32");
    }
    line("    %visible = arith.cmpi sle, %j, {} : i32", shifted ? "%last" : "%i");
    line("    attn.yield %visible : i1");
    line("  }}");
    return "%masked";
  }

  const StandardGraph& graph_;
  std::string_view type_;
  std::int64_t headSize_;
  std::int64_t valueSize_;
  std::int64_t keyGroup_;
  std::int64_t valueGroup_;
  std::int64_t queryHeads_; ///< for each unit of H
  std::string text_;
};

} // namespace

std::string buildGraph(const StandardGraph& graph) { return GraphWriter(graph).write(); }

std::int64_t lengthClass(std::int64_t length) {
  constexpr std::int64_t kDecode = 64;
  constexpr std::int64_t kShort = 1024;
  constexpr std::int64_t kFirstLong = 2048;
  constexpr std::int64_t kLong = 8192;
  if (length <= kDecode) return kDecode;
  return length < kFirstLong ? kShort : kLong;
}

} // namespace attnc
