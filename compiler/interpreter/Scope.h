// What the IR's values stand for while it runs.
#pragma once

#include "compiler/Error.h"
#include "compiler/interpreter/Fault.h"
#include "compiler/interpreter/Ring.h"
#include "compiler/interpreter/Tables.h"
#include "dialect/tile/Tile.h"

#include <variant>

namespace attnc::interpreter {

/// Part of a slot's matrix. It is read when it is used, not when it is made.
struct SharedView {
  Slot slot;
  MatrixType whole;
  std::int64_t row = 0, column = 0;
};

struct PendingProduct {
  Array value;
  std::int64_t number = 0; ///< among its instance's matmuls
};

/// Tensor maps, gathers, rings, counters and the like are known by their ops.
using Item =
    std::variant<Array, const Tensor*, const Summary*, Port*, Slot, SharedView, PendingProduct>;

using Symbols = llvm::SmallDenseMap<mlir::StringAttr, std::int64_t, 8>;

/// Values bound here, and those of the scopes around. Many threads may share an outer scope.
class Scope {
public:
  explicit Scope(const Symbols& symbols) : symbols_(&symbols) {}
  [[nodiscard]] Scope inner() const;

  void bind(mlir::Value value, Item item) { items_[value] = std::move(item); }
  void unbind(mlir::Value value) { items_.erase(value); }

  /// The result is valid until the next `bind`. Null for a value that isn't bound.
  [[nodiscard]] const Item* find(mlir::Value value) const;
  [[nodiscard]] const Item& item(mlir::Value value) const;
  template <typename T> [[nodiscard]] const T& get(mlir::Value value) const {
    if (const T* found = std::get_if<T>(&item(value))) return *found;
    throw Fault("has an operand of the wrong kind");
  }
  [[nodiscard]] const Array& array(mlir::Value value) const { return get<Array>(value); }
  [[nodiscard]] const Tensor& tensor(mlir::Value value) const { return *get<const Tensor*>(value); }
  [[nodiscard]] std::int64_t integer(mlir::Value value) const { return array(value).integer(); }

  [[nodiscard]] std::int64_t symbol(mlir::StringAttr name) const;
  /// All of a value of tensor type.
  [[nodiscard]] Box boxOf(mlir::Value tensor) const;

private:
  const Symbols* symbols_;
  const Scope* outer_ = nullptr;
  llvm::SmallDenseMap<mlir::Value, Item, 16> items_;
};

/// Of a scalar, or of the elements of a tensor or matrix.
DType elementTypeOf(mlir::Type type);

/// `file:line:column`.
std::string placeOf(mlir::Operation* op);

/// `who` names the role and instance, if there is one.
Error errorAt(mlir::Operation* op, std::string_view cause, std::string_view who = {},
              Error::Kind kind = Error::Kind::InvalidGraph);

} // namespace attnc::interpreter
