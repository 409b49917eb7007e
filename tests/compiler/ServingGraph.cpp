// Lays a Serving's requests out in tensors, and writes the graph that reads them.
#include "tests/compiler/GraphWriter.h"
#include "tests/compiler/Serving.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace attnc::test {
namespace {

/// A request, and one of its rows.
struct Token {
  const Request* request = nullptr;
  int64_t row = 0;
};

using Element = std::function<double(const Request&, int64_t head, int64_t row, int64_t column)>;

int64_t roundUpDivide(int64_t a, int64_t b) { return (a + b - 1) / b; }

std::map<std::string, int64_t> symbolsOf(const Serving& serving) {
  int64_t longest = 1, all = Serving::kSpareRows;
  for (const Request& request : serving.requests) {
    longest = std::max(longest, serving.heldKeys(request) + (serving.capacity ? 0 : 1));
    all += serving.heldKeys(request);
  }
  const int64_t batches = std::ssize(serving.requests);
  std::map<std::string, int64_t> symbols{
      {"B", batches}, {"H", serving.heads}, {"M", serving.queryRows()}};
  if (serving.layout == KeyLayout::Paged) {
    symbols["W"] = roundUpDivide(longest, serving.pageSize);
    symbols["P"] = batches + roundUpDivide(all, serving.pageSize);
  } else {
    symbols["N"] = serving.layout == KeyLayout::Packed ? all : longest;
  }
  return symbols;
}

class ServingWriter {
public:
  ServingWriter(const Serving& serving, double unused)
      : serving_(serving), unused_(unused), w_(symbolsOf(serving)),
        queryHeads_(fmt::format("{}*H", serving.group)) {}

  Generated write() {
    placeQueries();
    placeKeys();
    const Node q = queryTensor("q", queryHeads_, serving_.keySize, serving_.type,
                               [&](const Request& request, int64_t h, int64_t i, int64_t c) {
                                 return serving_.code(request, Role::Query, h, i, c);
                               });
    const Node k = cache(Role::Key);
    const Node v = serving_.latent ? w_.slice(k, 0, serving_.valueSize) : cache(Role::Value);
    const Node products = w_.matmul(q, w_.repeatHeads(k, serving_.group), true);
    const Node scores = mask(w_.map(
        {products}, [&](const Terms& x) { return x[0] * (1 / std::sqrt(serving_.keySize)); }));
    const Node out = output(
        w_.cast(w_.matmul(weights(scores), w_.repeatHeads(v, serving_.group)), serving_.type));
    std::optional<Node> lse;
    if (serving_.returnsLse) lse = output(w_.reduce("logsumexp", scores));
    if (serving_.batchInvariant) w_.makeBatchInvariant();
    return {"serving", w_.finish(out, lse), w_.call(), updated_};
  }

private:
  Node perRequest(const std::string& name, const Values& values) {
    return w_.input(name, {"B"}, DType::I32, [&](int64_t b) { return values[b]; });
  }

  void placeQueries() {
    Values starts, ends;
    int64_t longest = 1;
    for (const Request& request : serving_.requests) {
      starts.push_back(static_cast<double>(queries_.size()));
      for (int64_t i = 0; i < request.queries; ++i) queries_.push_back({&request, i});
      ends.push_back(static_cast<double>(queries_.size()));
      longest = std::max(longest, request.queries);
    }
    w_.hint("M", serving_.queryHint.value_or(longest));
    if (!serving_.packedQueries) return;
    queries_.resize(serving_.queryRows());
    queryStarts_ = perRequest("starts", starts);
    queryEnds_ = perRequest("ends", ends);
  }

  /// Gives each slot of the cache its token. Pages are dealt in a shuffled order.
  void placeKeys() {
    const bool paged = serving_.layout == KeyLayout::Paged;
    pool_ = {paged                                  ? "P"
             : serving_.layout == KeyLayout::Packed ? "1"
                                                    : "B",
             "H", paged ? std::to_string(serving_.pageSize) : "N"};
    const int64_t height = w_.sizeOf(pool_[2]), entries = paged ? w_.sizeOf("W") : 1;
    slots_.resize(w_.sizeOf(pool_[0]) * height);
    std::vector<int64_t> free(w_.sizeOf(pool_[0]));
    std::iota(free.begin(), free.end(), 0);
    std::ranges::shuffle(free, std::mt19937(static_cast<unsigned>(slots_.size())));
    const Values strays{-1, static_cast<double>(free.size()), INT32_MAX, INT32_MIN};

    Values pages(serving_.requests.size() * entries, -1), starts, lengths;
    int64_t start = 0;
    for (const Request& request : serving_.requests) {
      double* own = &pages[starts.size() * entries];
      for (int64_t j = 0; j < serving_.heldKeys(request); ++j) {
        const int64_t entry = j / height;
        if (!paged) {
          slots_[start + j] = {&request, j};
        } else if (serving_.isStray(entry)) {
          own[entry] = strays[(entry / 3 + starts.size()) % strays.size()];
        } else {
          if (j % height == 0) {
            own[entry] = static_cast<double>(free.back());
            free.pop_back();
          }
          slots_[static_cast<int64_t>(own[entry]) * height + j % height] = {&request, j};
        }
      }
      starts.push_back(static_cast<double>(start));
      lengths.push_back(static_cast<double>(request.keys));
      start += serving_.layout == KeyLayout::Packed ? serving_.heldKeys(request) : height;
    }
    lengths_ = perRequest("lengths", lengths);
    if (paged)
      where_ = w_.input("pages", {"B", "W"}, DType::I32, [&](int64_t n) { return pages[n]; });
    if (serving_.layout == KeyLayout::Packed) where_ = perRequest("keyStarts", starts);
  }

  Term queryCount(const Term& b) {
    return serving_.packedQueries ? w_.lookUp(queryEnds_, {b}) - w_.lookUp(queryStarts_, {b})
                                  : w_.dim("M");
  }

  Terms placeOfQuery(const Indices& at) {
    return {w_.constant(0, DType::I32), at.h, w_.lookUp(queryStarts_, {at.b}) + at.i};
  }

  Terms placeOfKey(const Term& b, const Term& h, const Term& j) {
    if (serving_.layout == KeyLayout::Unpaged) return {b, h, j};
    if (serving_.layout == KeyLayout::Packed)
      return {w_.constant(0, DType::I32), h, w_.lookUp(where_, {b}) + j};
    const auto size = static_cast<double>(serving_.pageSize);
    return {w_.lookUp(where_, {b, j / size}), h, j % size};
  }

  /// The elements of a tensor of rank 4 whose rows, over its batches, are `tokens`.
  Values layOut(const Shape& shape, const std::vector<Token>& tokens, double elsewhere,
                const Element& element) const {
    const int64_t heads = w_.sizeOf(shape[1]), rows = w_.sizeOf(shape[2]);
    const int64_t width = w_.sizeOf(shape[3]);
    Values values;
    for (int64_t n = 0; n < std::ssize(tokens) * heads; ++n) {
      const auto [request, row] = tokens[n / rows / heads * rows + n % rows];
      for (int64_t c = 0; c < width; ++c)
        values.push_back(request ? element(*request, n / rows % heads, row, c) : elsewhere);
    }
    return values;
  }

  /// An input with a row for each query, as `[B, heads, M, width]`.
  Node queryTensor(const std::string& name, const std::string& heads, int64_t width, DType type,
                   const Element& element) {
    Shape shape{serving_.packedQueries ? "1" : "B", heads, "M", std::to_string(width)};
    const Values values = layOut(shape, queries_, unused_, element);
    Node input = w_.input(name, shape, type, [&](int64_t n) { return values[n]; });
    if (!serving_.packedQueries) return input;
    shape[0] = "B";
    return w_.gather(input, shape, [&](const Indices& at) { return placeOfQuery(at); });
  }

  /// The same, for the keys that come with the queries.
  Node newRows(const std::string& name, int64_t width, DType type, const Element& element) {
    return queryTensor("new_" + name, "H", width, type,
                       [&](const Request& request, int64_t h, int64_t i, int64_t c) {
                         return element(request, h, request.keys - request.queries + i, c);
                       });
  }

  /// A tensor with a row for each slot, into which `fresh` is appended if there is one.
  Node pool(const std::string& name, int64_t width, DType type, const Element& element,
            const std::optional<Node>& fresh) {
    Shape shape = pool_;
    shape.push_back(std::to_string(width));
    const double garbage = type == DType::I8 || type == DType::U8 ? 119 : unused_;
    auto contents = [&](bool appended) {
      return layOut(shape, slots_, garbage,
                    [&](const Request& request, int64_t h, int64_t j, int64_t c) {
                      const int64_t past = request.keys - request.queries;
                      const bool used = request.queries > 0 && (appended || j < past) &&
                                        j >= past - serving_.window.value_or(past);
                      return used ? element(request, h, j, c) : garbage;
                    });
    };
    const Values before = contents(!fresh);
    Node input = w_.input(name, shape, type, [&](int64_t n) { return before[n]; });
    if (!fresh) return input;
    updated_[name] = contents(true);
    return w_.scatter(*fresh, input, [&](const Indices& at) {
      const Term count = queryCount(at.b);
      Terms place = placeOfKey(at.b, at.h, w_.lookUp(lengths_, {at.b}) - count + at.i);
      if (serving_.packedQueries) place.push_back(count);
      return place;
    });
  }

  /// What memory holds: a number, a code, or a byte of codes.
  Element stored(Role role) const {
    return [this, role](const Request& request, int64_t h, int64_t j, int64_t c) {
      if (serving_.bits == 8) return serving_.code(request, role, h, j, c);
      int byte = 0;
      for (int64_t bit = 8 * c; bit < 8 * c + 8; ++bit) {
        const auto code = static_cast<int>(serving_.code(request, role, h, j, bit / serving_.bits));
        byte |= (code >> bit % serving_.bits & 1) << bit % 8;
      }
      return static_cast<double>(byte);
    };
  }

  /// The new rows as a cache takes them. Whole codes come as numbers, to be divided by their scale.
  Node freshCodes(const std::string& name, Role role, const std::optional<Node>& scales) {
    const int64_t width = serving_.widthOf(role);
    if (serving_.bits < 8)
      return newRows(name, width * serving_.bits / 8, DType::F32, stored(role));
    if (!scales) return newRows(name, width, serving_.type, stored(role));
    const Node numbers = newRows(
        name, width, serving_.type, [&](const Request& request, int64_t h, int64_t j, int64_t c) {
          return serving_.code(request, role, h, j, c) * serving_.scale(request, role, h, j, c);
        });
    auto divide = [](const Terms& x) { return x[0] / x[1]; };
    if (serving_.scales != Scales::Group) return w_.map({numbers, *scales}, divide);
    std::vector<Node> groups;
    for (int64_t c = 0; c < width; c += Serving::kGroupSize)
      groups.push_back(w_.map({w_.slice(numbers, c, Serving::kGroupSize),
                               w_.slice(*scales, c / Serving::kGroupSize, 1)},
                              divide));
    return groups.size() == 1 ? groups.front() : w_.concat(groups);
  }

  /// Keys or values, as `[B, H, keys, width]`.
  Node cache(Role role) {
    const std::string name = role == Role::Key ? "k" : "v", scalesName = name + "_scales";
    const int64_t width = serving_.widthOf(role);
    std::optional<Node> scales, newScales, fresh;
    if (serving_.scales == Scales::Head) {
      scales = newScales = w_.input(scalesName, {"B", "H", "1", "1"}, DType::F32, [&](int64_t n) {
        return serving_.scale(serving_.requests[n / serving_.heads], role, n % serving_.heads, 0,
                              0);
      });
    } else if (serving_.scales != Scales::None) {
      const bool grouped = serving_.scales == Scales::Group;
      const int64_t count = grouped ? width / Serving::kGroupSize : 1;
      const DType type = grouped ? serving_.type : DType::F32;
      const Element scale = [&](const Request& request, int64_t h, int64_t j, int64_t c) {
        return serving_.scale(request, role, h, j, c * Serving::kGroupSize);
      };
      if (serving_.appends) newScales = newRows(scalesName, count, type, scale);
      scales = pool(scalesName, count, type, scale, newScales);
    }
    if (serving_.appends) fresh = freshCodes(name, role, newScales);
    Node rows = pool(name, width * serving_.bits / 8, serving_.codes.value_or(serving_.type),
                     stored(role), fresh);
    if (serving_.codes)
      rows = w_.dequantize(rows, serving_.scales > Scales::Head ? scales : std::nullopt,
                           serving_.bits, serving_.type);
    const std::string keys =
        serving_.layout == KeyLayout::Paged ? fmt::format("{}*W", serving_.pageSize) : "N";
    rows = w_.gather(rows, {"B", "H", keys, std::to_string(width)},
                     [&](const Indices& at) { return placeOfKey(at.b, at.h, at.i); });
    if (serving_.scales != Scales::Head) return rows;
    return w_.cast(w_.map({rows, *scales}, [](const Terms& x) { return x[0] * x[1]; }),
                   serving_.type);
  }

  Node mask(const Node& scores) {
    constexpr int64_t kSize = Serving::kTreeSize;
    Node tree;
    if (serving_.tree)
      tree = w_.input("tree", {"B", std::to_string(kSize), std::to_string(kSize)}, DType::Bool,
                      [&](int64_t n) {
                        return Serving::inTree(serving_.requests[n / kSize / kSize],
                                               n / kSize % kSize, n % kSize);
                      });
    return w_.mask(scores, [&](const Indices& at) {
      const Term length = w_.lookUp(lengths_, {at.b}), past = length - queryCount(at.b);
      Term visible = compare(at.j, "lt", length);
      if (serving_.causal) visible = visible & compare(at.j, "le", past + at.i);
      if (serving_.window)
        visible =
            visible & compare(at.j, "ge", past + at.i - static_cast<double>(*serving_.window));
      if (serving_.tree)
        visible =
            visible & (compare(at.j, "lt", past) | w_.lookUp(tree, {at.b, at.i, at.j - past}));
      return visible;
    });
  }

  Node weights(const Node& scores) {
    if (!serving_.sinks) return w_.softmax(scores);
    const Node sinks = w_.input("sinks", {"1", queryHeads_, "1", "1"}, DType::F32, Serving::sink);
    const Node shift =
        w_.map({w_.reduce("max", scores), sinks}, [](const Terms& x) { return max(x[0], x[1]); });
    const Node powers =
        w_.map({scores, shift}, [](const Terms& x) { return math("exp", x[0] - x[1]); });
    return w_.map({powers, w_.reduce("sum", powers), sinks, shift},
                  [](const Terms& x) { return x[0] / (x[1] + math("exp", x[2] - x[3])); });
  }

  Node output(const Node& result) {
    if (!serving_.packedQueries) return result;
    Node packed{"", result.shape, result.type};
    packed.shape[0] = "1";
    return w_.scatter(result, packed, [&](const Indices& at) {
      Terms place = placeOfQuery(at);
      place.push_back(queryCount(at.b));
      return place;
    });
  }

  const Serving& serving_;
  double unused_;
  GraphWriter w_;
  std::string queryHeads_;
  std::vector<Token> queries_, slots_;
  Shape pool_; ///< the first three sizes of a cache
  Node queryStarts_, queryEnds_, lengths_;
  Node where_; ///< the table of pages, or the starts of packed keys
  NamedValues updated_;
};

} // namespace

Generated Serving::generate(double unused) const { return ServingWriter(*this, unused).write(); }

} // namespace attnc::test
