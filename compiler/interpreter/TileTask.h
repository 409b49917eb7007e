// Runs the ops of stage 3.
#pragma once

#include "compiler/interpreter/Task.h"

namespace attnc::interpreter {

class TileTask : public Task {
public:
  using Task::Task;

protected:
  bool execute(mlir::Operation* op) override;

  /// The elements of a matrix in registers, in shared memory or in flight.
  [[nodiscard]] Array read(mlir::Value matrix) const;
  /// `addend` may be null.
  [[nodiscard]] Array multiply(mlir::Value a, mlir::Value b, bool transposeB, mlir::Value addend,
                               bool transposeA = false) const;

  template <typename Op> [[nodiscard]] Tensor::Corner cornerOf(Op op) const {
    return {scope_.integer(op.getBatch()), scope_.integer(op.getHead()),
            scope_.integer(op.getRow())};
  }
  /// All rows, where there are no bounds.
  [[nodiscard]] std::array<std::int64_t, 2> boundsOf(mlir::ValueRange bounds) const;
  template <typename Op> [[nodiscard]] Array load(Op op, mlir::Type matrix) const {
    return load(op.getSource(), cornerOf(op), op.getBounds(), tile::matrixOf(matrix));
  }
  template <typename Op> void store(Op op) const {
    Tensor::Corner corner = cornerOf(op);
    corner.column = scope_.integer(op.getColumn());
    store(op.getTarget(), corner, scope_.array(op.getValue()));
  }

private:
  [[nodiscard]] Array load(mlir::Value source, Tensor::Corner corner, mlir::ValueRange bounds,
                           tile::Matrix shape) const;
  void store(mlir::Value target, Tensor::Corner corner, const Array& tile) const;
  [[nodiscard]] Item compute(mlir::Operation* op) const;
  [[nodiscard]] Array lookUpTile(tile::LookupOp op) const;
  [[nodiscard]] Item slice(tile::SliceOp op) const;
  struct Search {
    std::int64_t next, tested;
    std::uint32_t passed;
  };
  [[nodiscard]] Search seek(mlir::Region& test, Search from, std::int64_t end) const;
  void seekOn(tile::SeekOnOp op);
  [[nodiscard]] float least(tile::LeastOp op) const;
  void map(tile::MapOp op);
  [[nodiscard]] Array withOuter(mlir::Value input, mlir::Value worth) const;
  void promote(tile::PromoteOp op);
  Array fold(tile::FoldOp op);
  void runItems(tile::ItemsOp op) const;

  Array outer_;
};

} // namespace attnc::interpreter
