#include "tests/compiler/RandomGraph.h"

#include "tests/compiler/RandomMask.h"

#include <fmt/format.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>

namespace attnc::test {
namespace {

/// From the batches in reverse, or by a table of rows of which a few lie outside.
Node gatherAtRandom(GraphWriter& graph, Random& random, const Node& rows) {
  const int64_t count = graph.sizeOf("N");
  return graph.gather(rows, rows.shape, [&](const Indices& at) -> Terms {
    if (random.oneIn(2)) return {graph.dim("B") - 1 - at.b, at.h, at.i};
    const Node table = graph.input("rows", {"B", "N"}, DType::I32,
                                   [&, shift = random.between(0, count)](int64_t n) {
                                     return n % 50 == 49 ? -1 : (n + shift) % count;
                                   });
    return {at.b, at.h, graph.lookUp(table, {at.b, at.i})};
  });
}

Term exp(const Term& x) { return math("exp", x); }
Term sigmoid(const Term& x) { return 1 / (1 + exp(0 - x)); }
Term difference(const Terms& x) { return x[0] - x[1]; }
Term product(const Terms& x) { return x[0] * x[1]; }
Term quotient(const Terms& x) { return x[0] / x[1]; }
Term sum(const Terms& x) { return x[0] + x[1]; }
Term shiftedExp(const Terms& x) { return exp(x[0] - x[1]); }

std::map<std::string, int64_t> randomSymbols(Random& random) {
  const int64_t queries = random.oneIn(10) ? 1 : random.between(2, 200);
  return {{"B", random.pick({1, 1, 2})},
          {"H", random.pick({1, 1, 2})},
          {"M", queries},
          {"N", random.oneIn(3) ? queries : random.between(1, 330)}};
}

class VariantWriter {
public:
  VariantWriter(Random& random, bool cached)
      : random_(random), cached_(cached), graph_(randomSymbols(random)),
        type_(random.pick({DType::F16, DType::BF16})), group_(random.pick({1, 1, 2, 3})),
        keySize_(random.pick({16, 32, 64, 64, 72, 128})),
        valueSize_(random.oneIn(3) ? random.pick({8, 32, 64, 96}) : keySize_),
        heads_(group_ == 1 ? "H" : fmt::format("{}*H", group_)) {}

  /// Throws Overflow if a mask does, and leaves `result` as it is if the inputs are too many.
  void write(RandomGraph& result) {
    if (maybe("fixed-sizes", 5))
      for (const char* symbol : {"B", "M", "N"})
        if (!random_.oneIn(3)) graph_.fix(symbol);
    if (cached_) graph_.hint("M", random_.pick({1, 4, 128}));
    const bool ragged = cached_ && graph_.sizeOf("M") > 1 && maybe("ragged", 2);
    auto output = [&](const Node& rows) { return ragged ? keepFirstRows(rows) : rows; };
    const Node out = output(finish(attend()));
    std::optional<Node> lse;
    if (lastScores_ && random_.oneIn(3)) lse = output(graph_.reduce("logsumexp", *lastScores_));
    if (graph_.inputCount() > kMaxArguments - 2) return;
    result.graph = graph_.finish(out, lse);
    result.call = graph_.call();
    result.recipe = recipe_;
    result.width = valueSize_;
    result.tolerance = roundings_ * (type_ == DType::BF16 ? 0x1p-8 : 0x1p-11);
  }

private:
  /// Weights, and what their product with the values still needs.
  struct Weights {
    Node values;
    std::function<Node(const Node&)> afterwards = [](const Node& mixed) { return mixed; };
  };

  /// Picks a part of the graph, and notes it in the recipe.
  std::string_view choose(std::initializer_list<std::string_view> parts) {
    const std::string_view part = random_.pick(parts);
    if (!part.empty()) recipe_ += fmt::format("{} ", part);
    return part;
  }
  bool maybe(std::string_view part, int64_t oneIn) {
    return random_.oneIn(oneIn) && !choose({part}).empty();
  }

  /// Multiples of 1/64, from `low` to `high`.
  Node tensor(const std::string& name, const Shape& shape, DType type, double low = -2,
              double high = 2) {
    return graph_.input(name, shape, type, [&](int64_t) {
      return static_cast<double>(random_.between(std::lround(low * 64), std::lround(high * 64))) /
             64;
    });
  }
  DType anyFloat() { return random_.pick({type_, DType::F32}); }
  Node perHead(const std::string& name, double low, double high) {
    return tensor(name, {"1", heads_, "1", "1"}, anyFloat(), low, high);
  }

  // ---- Before the first matmul -----------------------------------------------------------------

  Node keysOrValues(const std::string& name, int64_t width) {
    const Node rows = tensor(name, {"B", "H", "N", std::to_string(width)}, type_);
    return cached_ ? gatherAtRandom(graph_, random_, rows) : rows;
  }

  Node normalize(const Node& x) {
    const auto width = static_cast<double>(graph_.sizeOf(x.shape[3]));
    const Node squares =
        graph_.reduce("sum", graph_.map({x}, [](const Terms& e) { return e[0] * e[0]; }));
    return graph_.map(
        {x, squares, tensor("gain", {"1", "1", "1", x.shape[3]}, anyFloat(), 0.5, 1.5)},
        [&](const Terms& e) { return e[0] * math("rsqrt", e[1] / width + 0.01) * e[2]; });
  }

  Node rotate(const Node& whole, bool interleaved, bool partial) {
    const int64_t half = keySize_ / (partial ? 4 : 2), step = interleaved ? 2 : 1;
    const Shape angles{"1", "1", whole.shape[2], std::to_string(half)};
    const std::vector<Node> parts{
        graph_.slice(whole, 0, half, step), graph_.slice(whole, interleaved ? 1 : half, half, step),
        tensor("cos", angles, anyFloat(), -1, 1), tensor("sin", angles, anyFloat(), -1, 1)};
    Node rotated =
        graph_.concat({graph_.map(parts, [](const Terms& x) { return x[0] * x[2] - x[1] * x[3]; }),
                       graph_.map(parts, [](const Terms& x) { return x[1] * x[2] + x[0] * x[3]; })},
                      interleaved);
    if (!partial) return rotated;
    return graph_.concat(
        {graph_.cast(rotated, whole.type), graph_.slice(whole, 2 * half, keySize_ - 2 * half)});
  }

  /// The queries and the keys.
  std::array<Node, 2> operands(bool plain) {
    const std::string width = std::to_string(keySize_);
    std::array both{tensor("q", {"B", heads_, "M", width}, type_), keysOrValues("k", keySize_)};
    if (plain) return both;
    const bool normalized = maybe("qk-norm", 5);
    const std::string_view rope = choose({"", "", "", "", "rope", "interleaved-rope"});
    const bool partial = !rope.empty() && maybe("partial", 3);
    if (maybe("scaled-q", 8))
      both[0] = graph_.map({both[0]}, [](const Terms& x) { return x[0] * 0.75; });
    for (Node& x : both) {
      if (normalized) x = normalize(x);
      if (!rope.empty()) x = rotate(x, rope != "rope", partial);
      x = graph_.cast(x, type_);
    }
    // The two sides may round an operand differently, which moves the scores.
    if (normalized || !rope.empty()) roundings_ += 6;
    return both;
  }

  Node values() {
    const Node v = keysOrValues("v", valueSize_);
    return graph_.repeatHeads(maybe("v-norm", 10) ? graph_.cast(normalize(v), type_) : v, group_);
  }

  // ---- Scores ----------------------------------------------------------------------------------

  Node scale(const Node& s, double sharpness) {
    const double factor = sharpness * (keySize_ <= 32 ? 0.1875 : 0.09375);
    const std::string_view kind =
        choose({"positive-scale", "signed-scale", "fixed-scale", "divided"});
    return graph_.map({s}, [&](const Terms& x) {
      if (kind == "positive-scale") return x[0] * graph_.scalar(factor, DType::F32, true);
      if (kind == "signed-scale")
        return x[0] * graph_.scalar(random_.pick({factor, -factor}), DType::F32);
      return kind == "divided" ? x[0] / (8 / sharpness) : x[0] * factor;
    });
  }

  Node modify(const Node& s) {
    const std::string_view kind = choose(
        {"softcap", "alibi", "bias", "key-bias", "relative-bias", "temperature", "row-scale"});
    if (kind == "bias")
      return graph_.map({s, tensor("bias", {"1", heads_, "M", "N"}, anyFloat())}, sum);
    if (kind == "key-bias")
      return graph_.map({s, tensor("bias", {"B", "1", "1", "N"}, anyFloat())}, sum);
    if (kind == "temperature") return graph_.map({s, perHead("temperature", 0.75, 2)}, quotient);
    if (kind == "row-scale")
      return graph_.map({s, tensor("factor", {"B", "1", "M", "1"}, anyFloat(), -1, 1)}, product);
    return graph_.map({s}, [&](const Terms& x) {
      if (kind == "softcap") {
        const Term cap = random_.oneIn(2) ? Term(3) : graph_.scalar(3, DType::F32);
        return cap * math("tanh", x[0] / cap);
      }
      const Indices at = graph_.indices();
      if (kind == "relative-bias")
        return x[0] + graph_.lookUp(tensor("relative", {heads_, "65"}, anyFloat()),
                                    {at.h, min(max(at.j - at.i, -32), 32) + 32});
      const Term slope = graph_.lookUp(tensor("slopes", {heads_}, DType::F32, 0, 1), {at.h}) / 32;
      return x[0] +
             slope * convert(random_.oneIn(2) ? at.j - at.i : 0 - abs(at.j - at.i), DType::F32);
    });
  }

  Node mask(const Node& s, double hidden) {
    if (random_.oneIn(4)) return s;
    const auto& [name, rule] =
        *std::next(familiarMasks().begin(), random_.between(0, std::ssize(familiarMasks()) - 1));
    const bool familiar = choose({name, name, name, "random-mask"}) == name;
    const Masked masked = applyMask(graph_, random_, s, familiar ? rule : randomCondition, hidden);
    hasEmptyRows_ |= std::ranges::any_of(visibleKeys(graph_, masked),
                                         [](const auto& row) { return row.empty(); });
    return masked.scores;
  }

  Node keepLargest(const Node& s) {
    const auto count = static_cast<double>(random_.pick({1, 4, 16, 100, 500}));
    const Term k =
        random_.oneIn(2) ? graph_.constant(count, DType::I32) : graph_.scalar(count, DType::I32);
    return graph_.map({s, graph_.reduce("kth_largest", s, ", " + k.name)}, [](const Terms& x) {
      return select(compare(x[0], "lt", x[1]), -kInf, x[0]);
    });
  }

  Node scores() {
    // Rounding must not decide which scores are the largest.
    const bool topK = maybe("top-k", 8);
    isSharp_ = maybe("sharp", 8);
    const auto [q, k] = operands(topK || isSharp_);
    Node s = scale(graph_.matmul(q, graph_.repeatHeads(k, group_), true), isSharp_ ? 64 : 1);
    for (int64_t n = topK ? 0 : random_.pick({0, 0, 1, 1, 2}); n > 0; --n) s = modify(s);
    // KV splits merge by their LSEs, which beside a huge score can't hold how many keys have
    // it.
    const std::string_view hidden =
        cached_ ? "" : choose({"", "", "", "", "", "minus-1e9", "lowest-float"});
    s = mask(s, hidden.empty() ? -kInf : hidden == "minus-1e9" ? -1e9 : -FLT_MAX);
    if (hidden.empty() && maybe("scaled-after-mask", 6))
      s = graph_.map({s},
                     [&](const Terms& x) { return x[0] * graph_.scalar(0.5, DType::F32, true); });
    return topK ? keepLargest(s) : s;
  }

  // ---- Weights ---------------------------------------------------------------------------------

  /// `powers / total`, before or after the second matmul.
  Weights divide(const Node& powers, const Node& total) {
    const std::string_view kind = choose({"", "", "reciprocal", "divided-late"});
    if (kind == "divided-late")
      return {powers,
              [this, total](const Node& mixed) { return graph_.map({mixed, total}, quotient); }};
    if (kind.empty()) return {graph_.map({powers, total}, quotient)};
    return {graph_.map({powers, graph_.map({total}, [](const Terms& x) { return 1 / x[0]; })},
                       product)};
  }

  /// Gives NaN for a row with no visible key.
  Weights spelledOut(const Node& s) {
    const std::string_view kind = choose(
        {"spelled-out", "spelled-out", "exp2", isSharp_ ? "exp2" : "unshifted", "minus-lse"});
    if (kind == "minus-lse")
      return {graph_.map({s, graph_.reduce("logsumexp", s, " keepdim")}, shiftedExp)};
    Node powers;
    if (kind == "unshifted")
      powers = graph_.map({s}, [](const Terms& x) { return exp(x[0]); });
    else
      powers = graph_.map({s, graph_.reduce("max", s)}, [&](const Terms& x) {
        return kind == "exp2" ? math("exp2", difference(x) * std::numbers::log2e) : shiftedExp(x);
      });
    return divide(powers, graph_.reduce("sum", powers));
  }

  Weights withSinks(const Node& s) {
    const Node sinks = perHead("sinks", -1, 4);
    if (maybe("gated-by-lse", 3))
      return {graph_.softmax(s),
              [this, sinks, lse = graph_.reduce("logsumexp", s, " keepdim")](const Node& mixed) {
                return graph_.map({mixed, lse, sinks},
                                  [](const Terms& x) { return x[0] * sigmoid(x[1] - x[2]); });
              }};
    const Node shift = graph_.map({graph_.reduce("max", s), sinks},
                                  [](const Terms& x) { return max(x[0], x[1]); });
    const Node powers = graph_.map({s, shift}, shiftedExp);
    return divide(
        powers,
        graph_.map({graph_.reduce("sum", powers), graph_.map({sinks, shift}, shiftedExp)}, sum));
  }

  Weights pointwise(const Node& s) {
    const std::string_view kind = choose({"sigmoid", "sigmoid", "relu", "relu-squared"});
    const Node w = graph_.map({s}, [&](const Terms& x) {
      if (kind == "sigmoid") return sigmoid(x[0] - 2);
      const Term positive = max(x[0], 0);
      return kind == "relu" ? positive / convert(graph_.dim("N"), DType::F32) : positive * positive;
    });
    if (!maybe("normalized", 4)) return {w};
    return divide(w,
                  graph_.map({graph_.reduce("sum", w)}, [](const Terms& x) { return x[0] + 0.5; }));
  }

  Node workOnProbabilities(const Node& p) {
    const std::string_view kind =
        choose({"key-gate", "dropout", "clipped", "squared", "masked-after", "head-mask"});
    if (kind == "key-gate")
      return graph_.map({p, tensor("keep", {"B", "1", "1", "N"}, anyFloat(), 0, 1)}, product);
    if (kind == "head-mask") return graph_.map({p, perHead("keep", 0, 1)}, product);
    if (kind == "masked-after") return mask(p, 0);
    return graph_.map({p}, [&](const Terms& x) {
      if (kind == "squared") return x[0] * x[0];
      if (kind == "clipped") return min(max(x[0] * 1.25 - 0.001, 0), 1);
      const Indices at = graph_.indices();
      return select(compare((at.i * 31 + at.j * 17 + at.h) % 5, "eq", 0), 0, x[0] / 0.8);
    });
  }

  Weights weights() {
    const Node s = scores();
    lastScores_ = s;
    const std::string_view kind = choose({"softmax", "softmax", "", "", "sinks", "pointwise"});
    Weights result = kind == "sinks"                  ? withSinks(s)
                     : kind == "pointwise"            ? pointwise(s)
                     : kind.empty() && !hasEmptyRows_ ? spelledOut(s)
                                                      : Weights{graph_.softmax(s)};
    if (kind == "softmax" && random_.oneIn(2)) result.values = workOnProbabilities(result.values);
    if (kind == "softmax" && maybe("rounded", 3)) result.values = graph_.cast(result.values, type_);
    return result;
  }

  // ---- The second matmul, and after ------------------------------------------------------------

  /// One softmax over two sets of keys, from the attention over each.
  Node merged() {
    std::vector<Node> parts;
    for (int n = 0; n < 2; ++n) {
      const Node s = scores(), p = graph_.softmax(s);
      parts.push_back(graph_.matmul(p, values()));
      parts.push_back(graph_.reduce("logsumexp", s, " keepdim"));
    }
    return graph_.map(parts, [](const Terms& x) {
      const Term share = sigmoid(max(x[1], -1e4) - max(x[3], -1e4));
      return x[0] * share + x[2] * (1 - share);
    });
  }

  Node attend() {
    const std::string_view kind =
        choose({"", "", "", "", "", "", "differential", "two-attentions", "merged"});
    auto mix = [&](const Weights& w, const Node& v) {
      return w.afterwards(graph_.matmul(w.values, v));
    };
    auto subtract = [&](const Node& a, const Node& b) {
      roundings_ += 2;
      return graph_.map(
          {a, b}, [&](const Terms& x) { return x[0] - graph_.scalar(0.375, DType::F32) * x[1]; });
    };
    if (kind == "differential") {
      const Node first = graph_.softmax(scores()), second = graph_.softmax(scores());
      return mix({subtract(first, second)}, values());
    }
    if (kind == "merged") return merged();
    const Weights first = weights();
    const Node v = values(), mixed = mix(first, v);
    return kind.empty() ? mixed : subtract(mixed, mix(weights(), v));
  }

  Node keepFirstRows(const Node& rows) {
    const int64_t length = graph_.sizeOf("M") / graph_.sizeOf("B");
    Node kept{"", rows.shape, rows.type};
    kept.shape[2] = std::to_string(length);
    return graph_.scatter(rows, kept, [&](const Indices& at) {
      return Terms{at.b, at.h, at.i, graph_.constant(static_cast<double>(length), DType::I32)};
    });
  }

  Node finish(Node o) {
    if (maybe("output-norm", 6)) {
      o = normalize(o);
      roundings_ += 2;
    }
    const std::string_view kind = choose({"", "", "", "gate", "row-gate", "residual"});
    if (!kind.empty()) {
      Shape shape = o.shape;
      if (kind == "row-gate") shape[3] = "1";
      o = graph_.map({o, tensor("other", shape, anyFloat())}, [&](const Terms& x) {
        return kind == "residual" ? sum(x) : x[0] * sigmoid(x[1]);
      });
    }
    return maybe("f32", 6) ? o : graph_.cast(o, type_);
  }

  Random& random_;
  bool cached_;
  GraphWriter graph_;
  DType type_;
  int64_t group_, keySize_, valueSize_;
  std::string heads_, recipe_;
  std::optional<Node> lastScores_;
  bool hasEmptyRows_ = false, isSharp_ = false;
  double roundings_ = 3;
};

} // namespace

RandomGraph::RandomGraph(int seed, bool cached) {
  name = fmt::format("{}-{}", cached ? "cached" : "graph", seed);
  Random random(seed);
  while (graph.empty()) {
    try {
      VariantWriter(random, cached).write(*this);
    } catch (const Overflow&) {
      continue;
    }
  }
}

} // namespace attnc::test
