// An op builder that lets passes write arithmetic and control flow as they would think of it.
#pragma once

#include "compiler/support/Names.h"
#include "compiler/support/Tensors.h"

#include <mlir/IR/IRMapping.h>

namespace attnc {

using mlir::Value;
using Values = llvm::SmallVector<Value>;

class Builder : public mlir::ImplicitLocOpBuilder {
public:
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;
  using Predicate = mlir::arith::CmpIPredicate;
  using Guard = mlir::OpBuilder::InsertionGuard;

  /// Creates an op, and names its results.
  template <typename Op, typename... Args> Op make(llvm::StringRef name, Args&&... args) {
    return Op::create(*this, named(name, getLoc()), std::forward<Args>(args)...);
  }
  /// Creates a scalar op, or gives what it folds to.
  template <typename Op, typename... Args> Value fold(Args&&... args) {
    return OpBuilder::createOrFold<Op>(getLoc(), std::forward<Args>(args)...);
  }

  Value integer(int64_t value, mlir::Type type);
  Value i32(int64_t value) { return integer(value, getI32Type()); }
  Value boolean(bool value) { return integer(value ? 1 : 0, getI1Type()); }
  Value f32(float value);
  /// The value of a size.
  Value size(attn::Dim dim);

  Value add(Value a, Value b) { return fold<mlir::arith::AddIOp>(a, b); }
  Value add(Value a, int64_t b) { return add(a, integer(b, a.getType())); }
  Value sub(Value a, Value b) { return fold<mlir::arith::SubIOp>(a, b); }
  Value mul(Value a, Value b) { return fold<mlir::arith::MulIOp>(a, b); }
  Value mul(Value a, int64_t b) { return mul(a, integer(b, a.getType())); }
  Value min(Value a, Value b) { return fold<mlir::arith::MinSIOp>(a, b); }
  Value max(Value a, Value b) { return fold<mlir::arith::MaxSIOp>(a, b); }
  /// These three are for operands that aren't negative.
  Value div(Value a, Value b) { return fold<mlir::arith::DivUIOp>(a, b); }
  Value rem(Value a, Value b) { return fold<mlir::arith::RemUIOp>(a, b); }
  Value ceilDiv(Value a, Value b) { return div(add(a, add(b, -1)), b); }

  Value compare(Predicate how, Value a, Value b) { return fold<mlir::arith::CmpIOp>(how, a, b); }
  Value less(Value a, Value b) { return compare(Predicate::slt, a, b); }
  Value equal(Value a, Value b) { return compare(Predicate::eq, a, b); }
  Value both(Value a, Value b) { return fold<mlir::arith::AndIOp>(a, b); }
  Value either(Value a, Value b) { return fold<mlir::arith::OrIOp>(a, b); }
  Value negate(Value a) { return fold<mlir::arith::XOrIOp>(a, boolean(true)); }
  Value select(Value condition, Value a, Value b) {
    return fold<mlir::arith::SelectOp>(condition, a, b);
  }
  /// Sign-extends or truncates.
  Value convert(Value integer, mlir::Type type);

  /// `condition ? body() : otherwise`, with no branch where the condition is constant.
  Values branch(Value condition, mlir::ValueRange otherwise, llvm::function_ref<Values()> body);
  void when(Value condition, llvm::function_ref<void()> body);
  Values choose(Value condition, llvm::function_ref<Values()> yes, llvm::function_ref<Values()> no);

  /// An scf.for in steps of 1. The body gets the index and the carried values.
  Values loop(llvm::StringRef indexName, Value begin, Value end, mlir::ValueRange initial,
              llvm::function_ref<Values(Value, mlir::ValueRange)> body);

  /// A while loop, which goes on as long as the last carried value is true.
  Values loopWhile(mlir::ValueRange initial, llvm::function_ref<Values(mlir::ValueRange)> body);

  /// A do-while loop. The body gives the next carried values, and last whether to go round again.
  Values repeat(mlir::ValueRange initial, llvm::function_ref<Values(mlir::ValueRange)> body);

  tile::TileType tileType(int64_t rows, int64_t columns, mlir::Type element) {
    return tile::TileType::get(getContext(), rows, columns, element);
  }
  /// `count` columns of a tile in registers.
  Value columnsOf(Value tile, int64_t first, int64_t count);

  using ElementFunction = llvm::function_ref<Value(mlir::ValueRange)>;
  /// A tile.map; with `addend`, one that also sums. `element` defaults to the yielded type.
  tile::MapOp map(llvm::StringRef name, mlir::ValueRange inputs, ElementFunction body,
                  mlir::Type element = {}, Value addend = {});

  /// Clones the ops in `root`'s block that `root` is computed from, where `mapping` lacks them.
  Value cloneSlice(Value root, mlir::Block& block, mlir::IRMapping& mapping);

  /// Gives a region its block, with named i32 arguments, and continues in it.
  mlir::Block* enter(mlir::Region& region, llvm::ArrayRef<llvm::StringRef> arguments = {});
};

/// Whether `value` is computed from any of `sources`, through operands alone, and not through a
/// value that `replaced` maps.
bool dependsOn(Value value, mlir::ValueRange sources, const mlir::IRMapping* replaced = nullptr);

/// What a scalar region yields.
inline Value yielded(mlir::Region& region) { return region.front().back().getOperand(0); }

/// The conditions that a region joins by `and`.
Values termsOf(mlir::Region& mask);

/// Whether `value` is a scalar input that the graph promises to be positive.
bool isPromisedPositive(Value value);

} // namespace attnc
