// The element of a tensor as an expression of its indices. Equal expressions are one node, so the
// algebra of fusion compares them by address.
#pragma once

#include "compiler/support/Builder.h"
#include "compiler/support/Refusal.h"
#include "compiler/support/Tensors.h"
#include "dialect/attn/ScalarOps.h"

#include <deque>
#include <map>

namespace attnc::fusion {

using Op = attn::ScalarKind;
struct Node;
using Expr = const Node*;
using Exprs = llvm::SmallVector<Expr, 4>;

/// What an expression depends on. The first five are the indices.
enum Use : std::uint8_t {
  kBatch = 1,
  kHead = 2,
  kQuery = 4,
  kKey = 8,
  kColumn = 16,
  kScores = 32,
  kStatistics = 64,
  kTensors = 128,
};

/// A reduction along each row, over the keys if it has a `product`, and otherwise over `width`
/// columns. Its expressions are in terms of the plain indices.
struct RowPass {
  attn::Reduction reduction = attn::Reduction::Sum;
  attn::TensorType domain; ///< of what is reduced
  attn::MatmulOp product;
  Expr score = nullptr;
  Expr rank = nullptr; ///< of a maximum that counts down from the largest
  /// Set where the pass also multiplies by values, giving a tensor of the type `output`.
  Expr weight = nullptr;
  Value values;
  attn::TensorType output;
};

struct Node {
  enum class Kind : std::uint8_t {
    Constant,  ///< `attribute`
    Outer,     ///< `value`, a scalar input or a size
    Index,     ///< the one in `uses`
    Scalar,    ///< `op` on the operands, with `attribute` as a comparison's predicate
    Element,   ///< of the leaf `value`, at operands that are in range wherever it counts
    Lookup,    ///< of the input `value`, at any operands
    Product,   ///< of queries and keys: the matmul or attn.sum_heads `value`, at the operands
    Statistic, ///< of `pass`, for the row at the operands
    Output,    ///< of `pass`, at the operands
  };

  Kind kind = Kind::Constant;
  mlir::Type type;
  Exprs operands;
  Op op = Op::Constant;
  mlir::Attribute attribute;
  Value value;
  const RowPass* pass = nullptr;
  unsigned uses = 0;
  unsigned id = 0, depth = 0; ///< an operand has a lower id

  [[nodiscard]] bool is(Op which) const { return kind == Kind::Scalar && op == which; }
  [[nodiscard]] bool usesAny(unsigned mask) const { return (uses & mask) != 0; }
  /// Whether this is the constant `number`. True is 1.
  [[nodiscard]] bool equals(double number) const;
};

/// Owns nodes, and simplifies them as they are made.
class Pool {
public:
  explicit Pool(mlir::Location location)
      : location_(location), b_(location, location.getContext()) {}

  /// Where a refusal for size points.
  void setLocation(mlir::Location location) { location_ = location; }

  Expr constant(mlir::Attribute value);
  Expr real(float value) { return constant(b_.getF32FloatAttr(value)); }
  Expr integer(int64_t value) {
    return constant(b_.getI32IntegerAttr(static_cast<int32_t>(value)));
  }
  Expr boolean(bool value) { return constant(b_.getBoolAttr(value)); }
  Expr index(Use which);
  Expr make(Node node);
  /// `type` defaults to that of the last operand.
  Expr scalar(Op op, llvm::ArrayRef<Expr> operands, mlir::Type type = {},
              mlir::Attribute predicate = {});
  Expr compare(mlir::arith::CmpIPredicate predicate, Expr a, Expr b);
  Expr compare(mlir::arith::CmpFPredicate predicate, Expr a, Expr b);
  Expr negate(Expr condition);
  const RowPass* pass(const RowPass& pass);

  /// Rebuilds `root` from the leaves up. `before` may replace a node whole, and `after` the node
  /// that its new operands give. Each gives null to leave it.
  using Rule = llvm::function_ref<Expr(Expr)>;
  Expr rewrite(Expr root, Rule before, Rule after = nullptr);
  Expr replace(Expr root, Expr old, Expr fresh);

private:
  Expr intern(Node node);
  Expr simplify(const Node& node);
  Expr simplifyLogic(const Node& node);
  Expr simplifyArithmetic(const Node& node);
  Expr compareAsIntegers(const Node& node);
  Expr foldConstants(const Node& node);

  mlir::Location location_;
  Builder b_;
  std::deque<Node> nodes_;
  std::deque<RowPass> passes_;
  std::map<std::vector<uintptr_t>, Expr> known_;
};

/// The nodes under `root`, operands first. It doesn't enter passes.
llvm::SmallVector<Expr> nodesOf(Expr root);
bool contains(Expr root, Expr part);

/// Creates a Scalar node's op.
mlir::Operation* createScalarOp(Builder& b, const Node& node, mlir::ValueRange operands);

} // namespace attnc::fusion
