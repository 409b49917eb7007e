#include "tests/compiler/RandomMask.h"

#include <algorithm>

namespace attnc::test {
namespace {

/// A constant, or a scalar input.
Term number(GraphWriter& graph, Random& random, int64_t value) {
  const bool hasRoom = std::ssize(graph.call().inputs) < kMaxArguments / 2;
  return hasRoom && random.oneIn(2) ? graph.scalar(static_cast<double>(value), DType::I32)
                                    : graph.constant(static_cast<double>(value), DType::I32);
}

Term numberBetween(GraphWriter& graph, Random& random, int64_t low, int64_t high) {
  return number(graph, random, random.between(low, high));
}

/// A table that rises from `first` by one, about once in `run` elements.
Node sortedTable(GraphWriter& graph, Random& random, const Shape& shape, DType type, int64_t first,
                 int64_t run) {
  const int64_t width = graph.sizeOf(shape.back());
  int64_t value = first;
  return graph.input("sorted", shape, type, [&](int64_t n) {
    value = n % width == 0 ? first : value + random.oneIn(run);
    return value;
  });
}

class ConditionWriter {
public:
  ConditionWriter(GraphWriter& graph, Random& random, const Indices& at)
      : graph_(graph), random_(random), at_(at) {}

  Term condition(int depth) {
    if (depth == 0 || random_.oneIn(4))
      return random_.oneIn(8) ? element(DType::Bool, 1) : comparison();
    const Term a = condition(depth - 1);
    if (random_.oneIn(6)) return ~a;
    const Term b = condition(depth - 1);
    switch (random_.between(0, 6)) {
    case 0: return a ^ b;
    case 1: return select(a, b, condition(0));
    case 2:
    case 3: return a | b;
    default: return a & b;
    }
  }

private:
  Term comparison() {
    const DType type = random_.pick({DType::I32, DType::I32, DType::I64});
    const Term a =
        integer(type, static_cast<int>(random_.between(0, 3)), random_.oneIn(4) ? at_.i : at_.j);
    const Term b = integer(type, static_cast<int>(random_.between(0, 2)), at_.i);
    const char* predicate =
        random_.pick({"lt", "le", "gt", "ge", "lt", "le", "gt", "ge", "eq", "ne"});
    return random_.oneIn(2) ? compare(a, predicate, b) : compare(b, predicate, a);
  }

  /// An expression that tends to follow `index`.
  Term integer(DType type, int depth, const Term& index) {
    if (depth == 0) return random_.oneIn(4) ? leaf(type) : convert(index, type);
    if (random_.oneIn(12))
      return convert(integer(type == DType::I64 ? DType::I32 : DType::I64, depth - 1, index), type);
    if (random_.oneIn(6)) return element(type, depth - 1);
    const Term a = integer(type, depth - 1, index);
    auto other = [&] { return random_.oneIn(3) ? integer(type, depth - 1, at_.i) : leaf(type); };
    switch (random_.between(0, 10)) {
    case 0: return a + other();
    case 1: return a - other();
    case 2: return other() - a;
    case 3:
      return a *
             (random_.oneIn(3) ? other() : convert(numberBetween(graph_, random_, -3, 3), type));
    case 4: return min(a, other());
    case 5: return max(a, other());
    case 6: return abs(a - other());
    case 7: return a % divisor(type);
    case 8: {
      const Term b = other();
      return select(condition(0), a, b);
    }
    default: return a / divisor(type);
    }
  }

  Term leaf(DType type) {
    if (type == DType::I64 && random_.oneIn(10))
      return graph_.constant(random_.pick({0x1p31, -0x1p32, 0x1p40, 0x1p62, -0x1p63}), type);
    return convert(narrowLeaf(), type);
  }

  Term narrowLeaf() {
    switch (random_.between(0, 9)) {
    case 0: return random_.oneIn(2) ? at_.b : at_.h;
    case 1: return at_.i;
    case 2: return at_.j;
    case 3: return graph_.dim(random_.pick({"M", "N"}));
    case 4:
      return number(
          graph_, random_,
          random_.pick({INT32_MAX, INT32_MIN, INT32_MAX - 700, INT32_MIN + 700, 1 << 30}));
    case 5:
    case 6: return numberBetween(graph_, random_, -4, 8);
    default: return numberBetween(graph_, random_, -150, 400);
    }
  }

  Term divisor(DType type) {
    if (random_.oneIn(6)) {
      const Term any = leaf(type);
      return random_.oneIn(2) ? max(any, 1) : min(any, -1);
    }
    const int64_t size = random_.pick({1, 2, 3, 7, 32, 64, 100, 128, 256, 333, INT32_MAX});
    return convert(number(graph_, random_, random_.oneIn(4) ? -size : size), type);
  }

  /// Reads a new table, at indices that may lie outside it.
  Term element(DType type, int depth) {
    if (std::ssize(graph_.call().inputs) >= kMaxArguments / 2)
      return type == DType::Bool ? comparison() : leaf(type);
    Shape shape;
    Terms indices;
    auto addAxis = [&](const Term& index, const char* size) {
      const bool inBlocks = random_.oneIn(3);
      shape.emplace_back(inBlocks ? random_.pick({"1", "5", "40"}) : size);
      indices.push_back(inBlocks ? index / number(graph_, random_, random_.pick({16, 64, 100, 128}))
                        : random_.oneIn(2) ? index
                                           : integer(DType::I32, depth, index));
    };
    if (random_.oneIn(3)) addAxis(at_.b, "B");
    if (random_.oneIn(4)) addAxis(at_.h, "H");
    const int64_t axes = random_.between(0, 3);
    if (axes <= 1) addAxis(at_.i, "M");
    if (axes >= 1) addAxis(at_.j, "N");
    return graph_.lookUp(table(shape, type), indices);
  }

  Node table(const Shape& shape, DType type) {
    const int64_t run = random_.pick({1, 2, 50, 200});
    if (type != DType::Bool && random_.oneIn(2))
      return sortedTable(graph_, random_, shape, type, random_.between(-3, 100), run);
    const double extreme = type == DType::I64 ? 0x1p40 : INT32_MAX;
    const bool hasExtremes = random_.oneIn(4);
    double value = 0;
    return graph_.input("unsorted", shape, type, [&](int64_t n) {
      if (n != 0 && !random_.oneIn(run)) return value;
      if (type == DType::Bool) return value = random_.oneIn(2);
      if (hasExtremes && random_.oneIn(4)) return value = random_.pick({extreme, -extreme - 1});
      return value = static_cast<double>(random_.between(-50, 400));
    });
  }

  GraphWriter& graph_;
  Random& random_;
  const Indices& at_;
};

Term causal(GraphWriter&, Random&, const Indices& at) { return compare(at.j, "le", at.i); }

Term bottomRight(GraphWriter& graph, Random&, const Indices& at) {
  return compare(at.j, "le", at.i + (graph.dim("N") - graph.dim("M")));
}

Term slidingWindow(GraphWriter& graph, Random& random, const Indices& at) {
  return causal(graph, random, at) &
         compare(at.i - at.j, "lt", numberBetween(graph, random, 1, 150));
}

Term band(GraphWriter& graph, Random& random, const Indices& at) {
  return compare(abs(at.i - at.j), "le", numberBetween(graph, random, 0, 100));
}

Term windowAndFirstKeys(GraphWriter& graph, Random& random, const Indices& at) {
  const Term recent = slidingWindow(graph, random, at);
  return recent | compare(at.j, "lt", numberBetween(graph, random, 1, 8));
}

Term prefix(GraphWriter& graph, Random& random, const Indices& at) {
  const Node lengths =
      graph.input("prefix", {"B"}, DType::I32, [&](int64_t) { return random.between(0, 300); });
  return causal(graph, random, at) | compare(at.j, "lt", graph.lookUp(lengths, {at.b}));
}

Term chunks(GraphWriter& graph, Random& random, const Indices& at) {
  const Term size = numberBetween(graph, random, 30, 200);
  return compare(at.i / size, "eq", at.j / size);
}

Term documents(GraphWriter& graph, Random& random, const Indices& at) {
  const Node ids =
      sortedTable(graph, random, {"B", "N"}, random.pick({DType::I32, DType::I64}), 0, 90);
  return compare(graph.lookUp(ids, {at.b, at.i}), "eq", graph.lookUp(ids, {at.b, at.j}));
}

Term causalDocuments(GraphWriter& graph, Random& random, const Indices& at) {
  return documents(graph, random, at) & causal(graph, random, at);
}

Term padding(GraphWriter& graph, Random& random, const Indices& at) {
  const int64_t keys = graph.sizeOf("N"), length = random.between(0, keys / 2);
  const Node kept =
      graph.input("kept", {"B", "N"}, DType::Bool, [&](int64_t n) { return n % keys < length; });
  return graph.lookUp(kept, {at.b, at.j});
}

Term blockTable(GraphWriter& graph, Random& random, const Indices& at) {
  const Node blocks = graph.input("blocks", {"B", "12", "12"}, DType::Bool,
                                  [&](int64_t) { return random.oneIn(3); });
  const double size = random.pick({64, 128});
  return graph.lookUp(blocks, {at.b, at.i / size, at.j / size});
}

Term blockList(GraphWriter& graph, Random& random, const Indices& at) {
  const Node chosen =
      graph.input("chosen", {"6", "2"}, DType::I32, [&](int64_t) { return random.between(-1, 9); });
  auto isChoice = [&](int n) {
    return compare(graph.lookUp(chosen, {at.i / 128, graph.constant(n, DType::I32)}), "eq",
                   at.j / 64);
  };
  return isChoice(0) | isChoice(1);
}

Term neighbourhood(GraphWriter& graph, Random& random, const Indices& at) {
  const Term width = number(graph, random, random.pick({16, 32}));
  const Term reach = numberBetween(graph, random, 1, 3);
  return compare(abs(at.i / width - at.j / width), "le", reach) &
         compare(abs(at.i % width - at.j % width), "le", reach);
}

} // namespace

const std::map<std::string, MaskRule>& familiarMasks() {
  static const std::map<std::string, MaskRule> masks{{"causal", causal},
                                                     {"bottom-right", bottomRight},
                                                     {"window", slidingWindow},
                                                     {"band", band},
                                                     {"window-and-first", windowAndFirstKeys},
                                                     {"prefix", prefix},
                                                     {"chunks", chunks},
                                                     {"documents", documents},
                                                     {"causal-documents", causalDocuments},
                                                     {"padding", padding},
                                                     {"block-table", blockTable},
                                                     {"block-list", blockList},
                                                     {"neighbourhood", neighbourhood}};
  return masks;
}

Term randomCondition(GraphWriter& graph, Random& random, const Indices& at) {
  return ConditionWriter(graph, random, at).condition(static_cast<int>(random.between(0, 2)));
}

Masked applyMask(GraphWriter& graph, Random& random, const Node& scores, const MaskRule& rule,
                 double hidden) {
  Masked masked;
  auto visible = [&](const Indices& at) {
    Term condition = rule(graph, random, at);
    masked.visible = condition.at;
    return condition;
  };
  auto here = [&] { return visible(graph.indices()); };
  switch (random.between(0, hidden == 0 ? 2 : 4)) {
  case 0:
    masked.scores =
        graph.map({scores}, [&](const Terms& x) { return select(here(), x[0], hidden); });
    break;
  case 1:
    masked.scores =
        graph.map({scores}, [&](const Terms& x) { return select(~here(), hidden, x[0]); });
    break;
  case 2:
    masked.scores = graph.map({scores, graph.map(
                                           {}, [&](const Terms&) { return here(); }, scores.shape)},
                              [&](const Terms& x) { return select(x[1], x[0], hidden); });
    break;
  case 3:
    masked.scores =
        graph.map({scores}, [&](const Terms& x) { return x[0] + select(here(), 0, hidden); });
    break;
  default: masked.scores = graph.mask(scores, visible);
  }
  return masked;
}

std::vector<std::vector<int64_t>> visibleKeys(const GraphWriter& graph, const Masked& masked) {
  const int64_t heads = graph.sizeOf(masked.scores.shape[1]), queries = graph.sizeOf("M"),
                keys = graph.sizeOf("N");
  std::vector<std::vector<int64_t>> rows(graph.sizeOf("B") * heads * queries);
  for (int64_t row = 0; row < std::ssize(rows); ++row)
    for (int64_t j = 0; j < keys; ++j)
      if (masked.visible({row / queries / heads, row / queries % heads, row % queries, j}) != 0)
        rows[row].push_back(j);
  return rows;
}

} // namespace attnc::test
