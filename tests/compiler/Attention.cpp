#include "tests/compiler/Attention.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace attnc::test {

const std::vector<Mask>& allMasks() {
  static const std::vector<Mask> masks{
      {"none", "", [](Position) { return true; }},
      {"top-left", "%visible = arith.cmpi sle, %j, %i : i32",
       [](Position p) { return p.j <= p.i; }},
      {"bottom-right", R"(
        %extra = arith.subi %N, %M : i32
        %last = arith.addi %i, %extra : i32
        %visible = arith.cmpi sle, %j, %last : i32)",
       [](Position p) { return p.j <= p.i + p.lengths.keys - p.lengths.queries; }},
      {"window", R"(
        %back = arith.constant 70 : i32
        %ahead = arith.constant -9 : i32
        %distance = arith.subi %i, %j : i32
        %notOld = arith.cmpi slt, %distance, %back : i32
        %notNew = arith.cmpi sge, %distance, %ahead : i32
        %visible = arith.andi %notOld, %notNew : i1)",
       [](Position p) { return p.i - p.j < 70 && p.i - p.j >= -9; }},
      {"chunks", R"(
        %size = arith.constant 100 : i32
        %moved = arith.addi %i, %h : i32
        %own = arith.floordivsi %moved, %size : i32
        %other = arith.floordivsi %j, %size : i32
        %visible = arith.cmpi eq, %own, %other : i32)",
       [](Position p) { return (p.i + p.h) / 100 == p.j / 100; }},
      {"scattered", R"(
        %seven = arith.constant 7 : i32
        %product = arith.muli %i, %j : i32
        %rest = arith.remsi %product, %seven : i32
        %visible = arith.cmpi sgt, %rest, %b : i32)",
       [](Position p) { return p.i * p.j % 7 > p.b; }},
  };
  return masks;
}

const Mask& maskNamed(std::string_view name) {
  return allMasks().at(std::ranges::find(allMasks(), name, &Mask::name) - allMasks().begin());
}

Score cappedAndBiased() {
  return {R"(
        %cap = arith.constant 3.0 : f32
        %slope = arith.constant 0.015625 : f32
        %shrunk = arith.divf %scaled, %cap : f32
        %bent = math.tanh %shrunk : f32
        %capped = arith.mulf %bent, %cap : f32
        %distance = arith.subi %j, %i : i32
        %steps = arith.muli %distance, %h : i32
        %far = arith.sitofp %steps : i32 to f32
        %score = math.fma %far, %slope, %capped : f32)",
          [](double scaled, Position p) {
            return 3 * std::tanh(scaled / 3) + static_cast<double>((p.j - p.i) * p.h) / 64;
          }};
}

std::string Attention::graph() const {
  const int64_t heads = std::max(keyGroup, valueGroup);
  auto tensor = [&](int64_t group, std::string_view rest, DType element) {
    return fmt::format("[B, {}*H, {}] {}", heads / group, rest, nameOf(element));
  };
  const std::string keyRows = fmt::format("N, {}", keySize),
                    valueRows = fmt::format("N, {}", valueSize);
  const std::string outRows = fmt::format("M, {}", valueSize),
                    scores = tensor(1, "M, N", DType::F32);
  const std::string lse = tensor(1, "M", DType::F32);
  const std::string scoring = score.text.empty()
                                  ? "attn.yield %scaled : f32"
                                  : fmt::format("%h = attn.index 1\n%i = attn.index 2\n%j = "
                                                "attn.index 3{}\nattn.yield %score : f32",
                                                score.text);
  const std::string masking = mask.text.empty() ? ""
                                                : fmt::format(R"(
      %masked = attn.mask %scores : {} {{
      ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
        {}
        attn.yield %visible : i1
      }})",
                                                              scores, mask.text);
  using fmt::arg;
  return fmt::format(
      R"(
    attn.graph @attention(%q: {q}, %k: {k}, %v: {v}, %scale: f32 {positive}) -> ({names}) {{
      %M = attn.dim "M"
      %N = attn.dim "N"
      %keys = attn.repeat_heads %k by {keyGroup} : {k}
      %values = attn.repeat_heads %v by {valueGroup} : {v}
      %products = attn.matmul %q, %keys transpose_b : {q}, {keys}
      %scores = attn.map %products : {scores} -> f32 {{
      ^bb0(%s: f32):
        %scaled = arith.mulf %s, %scale : f32
        {scoring}
      }}{masking}
      %weights = attn.softmax {last} : {scores}
      %mixed = attn.matmul %weights, %values : {scores}, {values}
      %out = attn.cast %mixed : {mixed} to {type}
      %lse = attn.logsumexp {last} : {scores}
      attn.return {results} : {out}{lse}
    }})",
      arg("q", tensor(1, fmt::format("M, {}", keySize), type)),
      arg("k", tensor(keyGroup, keyRows, type)), arg("v", tensor(valueGroup, valueRows, type)),
      arg("keys", tensor(1, keyRows, type)), arg("values", tensor(1, valueRows, type)),
      arg("mixed", tensor(1, outRows, DType::F32)), arg("out", tensor(1, outRows, type)),
      arg("scores", scores), arg("type", nameOf(type)), arg("keyGroup", keyGroup),
      arg("valueGroup", valueGroup), arg("scoring", scoring), arg("masking", masking),
      arg("last", masking.empty() ? "%scores" : "%masked"),
      arg("positive", scale > 0 ? "{positive}" : ""), arg("names", returnsLse ? "out, lse" : "out"),
      arg("results", returnsLse ? "%out, %lse" : "%out"), arg("lse", returnsLse ? ", " + lse : ""));
}

Call Attention::randomCall(Lengths lengths) const {
  const int64_t heads = batches * groups * std::max(keyGroup, valueGroup);
  return {{{"B", batches}, {"H", groups}, {"M", lengths.queries}, {"N", lengths.keys}},
          {{"q", randomValues(heads * lengths.queries * keySize, 1)},
           {"k", randomValues(heads / keyGroup * lengths.keys * keySize, 2)},
           {"v", randomValues(heads / valueGroup * lengths.keys * valueSize, 3)},
           {"scale", {scale}}}};
}

NamedValues Attention::expected(const Call& call) const {
  const Lengths lengths{call.symbols.at("M"), call.symbols.at("N")};
  const int64_t heads = groups * std::max(keyGroup, valueGroup);
  const Values &q = call.inputs.at("q"), &k = call.inputs.at("k"), &v = call.inputs.at("v");
  Values out(batches * heads * lengths.queries * valueSize), lse;
  for (int64_t row = 0; row < batches * heads * lengths.queries; ++row) {
    const int64_t head = row / lengths.queries;
    std::map<int64_t, double> scores;
    double largest = -kInf, sum = 0;
    for (int64_t j = 0; j < lengths.keys; ++j) {
      const Position at{head / heads, head % heads, row % lengths.queries, j, lengths};
      if (!mask.visible(at)) continue;
      const double *query = &q[row * keySize],
                   *key = &k[(head / keyGroup * lengths.keys + j) * keySize];
      const double scaled = scale * std::inner_product(query, query + keySize, key, 0.0);
      scores[j] = score.apply ? score.apply(scaled, at) : scaled;
      largest = std::max(largest, scores[j]);
    }
    for (auto& [j, value] : scores) sum += value = std::exp(value - largest);
    for (const auto& [j, value] : scores)
      for (int64_t c = 0; c < valueSize; ++c)
        out[row * valueSize + c] +=
            value / sum * v[(head / valueGroup * lengths.keys + j) * valueSize + c];
    lse.push_back(largest + std::log(sum));
  }
  return {{"out", out}, {"lse", lse}};
}

void Attention::requireClose(const NamedValues& actual, const NamedValues& expected,
                             double roundings) const {
  const double rounding = type == DType::BF16 ? 0x1p-8 : type == DType::F16 ? 0x1p-11 : 0x1p-24;
  requireRowsClose(actual.at("out"), expected.at("out"), valueSize, roundings * rounding);
  INFO("in lse");
  if (returnsLse) requireRowsClose(actual.at("lse"), expected.at("lse"), 1, 1e-5);
}

} // namespace attnc::test
