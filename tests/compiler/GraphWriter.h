// Writes a stage 1 graph, and a call to go with it.
#pragma once

#include "tests/compiler/Term.h"

#include <optional>
#include <set>

namespace attnc::test {

/// Sizes, as in a graph: `64`, `N` or `4*H`.
using Shape = std::vector<std::string>;

struct Node {
  std::string name;
  Shape shape;
  DType type = DType::F32;

  [[nodiscard]] std::string typeText() const;
};

struct Indices {
  Term b, h, i, j;
};

using Terms = std::vector<Term>;

class GraphWriter {
public:
  /// The symbols' values are also the graph's hints.
  explicit GraphWriter(std::map<std::string, std::int64_t> symbols);

  /// Writes a symbol, of which no size is a multiple, as its value. Comes before any op.
  void fix(const std::string& symbol) { fixed_.insert(symbol); }

  /// Gives a symbol another hint than its value.
  void hint(const std::string& symbol, std::int64_t value) { hints_[symbol] = value; }
  void makeBatchInvariant() { batchInvariant_ = true; }

  [[nodiscard]] const Call& call() const { return call_; }
  /// Tensors and scalars.
  [[nodiscard]] std::int64_t inputCount() const { return std::ssize(inputs_); }
  [[nodiscard]] std::int64_t sizeOf(const std::string& size) const;
  /// The outputs are named `out` and `lse`.
  [[nodiscard]] std::string finish(const Node& out, const std::optional<Node>& lse = {}) const;

  /// `element` gets each position in row-major order. A number makes the name unique if need be.
  Node input(std::string name, const Shape& shape, DType type,
             const std::function<double(std::int64_t)>& element);
  /// An input whose default is `value`.
  Term scalar(double value, DType type, bool positive = false);
  Term constant(double value, DType type) { return Term::constant(body_, value, type); }
  Term dim(const std::string& symbol);

  // Inside a region.
  Term lookUp(const Node& table, const Terms& indices);
  /// Of the element that a map of rank 4 is computing.
  Indices indices();

  /// `least` is a shape to broadcast to. The result has the type of what `function` gives.
  Node map(const std::vector<Node>& inputs, const std::function<Term(const Terms&)>& function,
           Shape least = {});
  Node mask(const Node& scores, const std::function<Term(const Indices&)>& visible);
  Node matmul(const Node& a, const Node& b, bool transposeB = false);
  Node repeatHeads(const Node& input, std::int64_t count);
  Node cast(const Node& input, DType to);
  Node softmax(const Node& input);
  /// `op` is `sum`, `max`, `logsumexp` or `kth_largest`, and `rest` what follows its operand.
  Node reduce(const std::string& op, const Node& input, const std::string& rest = "");
  Node slice(const Node& input, std::int64_t from, std::int64_t count, std::int64_t step = 1);
  Node concat(const std::vector<Node>& inputs, bool interleaved = false);

  /// Gets the first three indices, and gives a place: three more, and perhaps a length.
  using Place = std::function<Terms(const Indices&)>;
  Node gather(const Node& source, const Shape& shape, const Place& place);
  /// A target with no name is a new tensor.
  Node scatter(const Node& input, const Node& target, const Place& place);
  Node dequantize(const Node& codes, const std::optional<Node>& scales, int bits, DType to);

private:
  Node move(const std::string& head, Node result, const Place& place);
  /// Writes a region's arguments and ops apart from the graph's, and gives them with its type.
  std::pair<std::string, DType> region(const Terms& arguments, const std::function<Term()>& body);
  Indices indicesNamed(const std::function<std::string(int axis)>& name);

  Call call_;
  std::map<std::string, std::int64_t> hints_;
  bool batchInvariant_ = false;
  std::set<std::string> fixed_;
  std::vector<std::string> inputs_;
  Listing body_;
};

} // namespace attnc::test
