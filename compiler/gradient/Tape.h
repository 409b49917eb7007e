// The state of a backward sweep over fused ops: which tensors need a gradient, the terms that each
// has been given so far, and where new ops go.
#pragma once

#include "compiler/gradient/Derivative.h"

#include <functional>

namespace attnc::gradient {

/// A value at the arguments of a region. For a tensor's element, those are (b, h, i, c).
using Element = std::function<Value(Builder&, mlir::ValueRange)>;

/// The element at as many of `at` as the tensor's rank takes. Null for a null tensor.
Value read(Builder& b, Value tensor, mlir::ValueRange at);

/// Gives an empty region `floats` f32 arguments and the four indices, and a body.
void fill(mlir::Region& region, mlir::Location location, int floats, const Element& body);

class Tape {
public:
  /// New ops go just before the graph's return.
  Tape(attn::GraphOp graph, mlir::ValueRange wanted);

  /// Whether a tensor is computed from a wanted input.
  [[nodiscard]] bool isActive(Value tensor) const { return active_.contains(tensor); }
  [[nodiscard]] bool hasGradient(Value tensor) const {
    return terms_.contains(tensor) || placed_.contains(tensor);
  }

  /// Adds a term to the gradient of `tensor`. It may have `group` heads for each of the tensor's.
  void add(Value tensor, Element term, int64_t group);
  void add(Value tensor, Value term);
  /// Adds `terms`, each to the element of its table that `lookup` reads at the term's indices. They
  /// are the last four arguments of the look-up's region.
  void addByPlace(attn::LookupOp lookup, Value terms);
  /// Adds each row of `terms` to the row of its source that a gather of chosen rows reads there.
  /// They may have several heads for each of the gather's.
  void addByRow(attn::GatherOp gather, Value terms);
  /// The sum of the terms, or null if there are none.
  Value gradient(Value tensor, mlir::Type element);

  /// How many heads of `domain` share each row that `lookup` reads, where `at` are its region's
  /// indices. Zero for a table that any other rows share, or that an attn.rows can't give.
  static int64_t sharersOf(attn::LookupOp lookup, attn::TensorType domain, mlir::ValueRange at);
  /// For a message: an input's name, or what is computed.
  [[nodiscard]] std::string describe(Value tensor) const;

  Builder host;

private:
  struct Term {
    Element element;
    int64_t group = 1;
    Value stored;
  };

  /// Terms, and the indices in a table of the element that each goes to.
  struct Placed {
    Value terms;
    std::function<Values(Builder&, mlir::ValueRange)> indices;
    bool mayMiss = false; ///< a negative first index stands for no element
  };

  Value scatterAdd(Value table, mlir::Type element);

  attn::GraphOp graph_;
  llvm::DenseSet<Value> active_;
  llvm::DenseMap<Value, llvm::SmallVector<Term, 2>> terms_;
  llvm::DenseMap<Value, llvm::SmallVector<Placed, 1>> placed_;
};

inline bool isReturned(Value tensor) {
  return tensor && llvm::any_of(tensor.getUsers(), llvm::IsaPred<attn::ReturnOp>);
}

/// Whether an attn.rows can give this type.
bool fitsRows(attn::TensorType type);
/// Whether `build`, in a region that is then dropped, gives anything but zero.
bool isNonzero(mlir::Location location, int floats, const Element& build);

/// An attn.rows with these elements.
Value rows(Builder& host, llvm::StringRef name, attn::TensorType type, const Element& element);
/// A tensor of any type that holds zeros.
Value zeros(Builder& host, attn::TensorType type);
/// An attn.rows with one f32 for each row: the sum of `term` over `width` columns, less `offset`.
Value rowSums(Builder& host, llvm::StringRef name, attn::TensorType type, int64_t width,
              const Element& term, Value offset = {});

/// Each leaves ops of the simplest form, for which the gradients below are written: an attention
/// with no epilogue but a SinkKey's, and rows with at most one reduction, which then is their
/// result.
void separateEpilogue(attn::AttentionOp op);
void separateReductions(attn::RowsOp op);

/// Each passes the gradients of an op's results on to the tensors that it reads.
void differentiate(Tape& tape, attn::AttentionOp op);
void differentiate(Tape& tape, attn::RowsOp op);

} // namespace attnc::gradient
