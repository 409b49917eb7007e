#include "compiler/interpreter/GraphOps.h"

#include "compiler/interpreter/Elementwise.h"
#include "compiler/interpreter/Floats.h"
#include "compiler/interpreter/Product.h"
#include "compiler/interpreter/Rows.h"
#include "compiler/interpreter/Scalars.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace attnc::interpreter {
namespace {

using attn::kColumn, attn::kHead, attn::kRow;
using Boxes = SmallVector<Box, 3>;

/// `box`, with all of the last axis of `whole`, which `box` itself may lack.
Box withWholeRows(Box box, const Box& whole) {
  box.rank = whole.rank;
  return box.with(whole.rank - 1, 0, whole.columns());
}

/// `box`, with the heads that its own share in groups of `group`.
Box withSharedHeads(const Box& box, int64_t group) {
  const int64_t first = box.begin[kHead] / group;
  return box.with(kHead, first, (box.begin[kHead] + box.sizes[kHead] - 1) / group - first + 1);
}

/// How many of the heads of `all` share each head of `fewer`.
int64_t groupOf(Value all, Value fewer) {
  auto heads = [](Value value) { return cast<attn::TensorType>(value.getType()).getDim(kHead); };
  return heads(all).factor / heads(fewer).factor;
}

/// Makes each row of `box` from the row of `source` at the index that `move` leaves.
Array gatherRows(const Piece& source, const Box& box, function_ref<void(Index&)> move) {
  if (source.box.rows() == box.rows()) return source.values;
  Array result(source.values.type(), box.rows(), source.values.columns());
  for (int64_t r = 0; r < result.rows(); ++r) {
    Index index = box.indexOf(r);
    move(index);
    source.values.spreadRow(source.box.rowOf(index), result.columns(), result.row<std::byte>(r));
  }
  return result;
}

/// The product for each batch and head of `box`. Groups of `group` heads share one of `b`.
Array multiply(const Piece& a, const Piece& b, bool transposeB, const Box& box, int64_t group) {
  Array result(DType::F32, box.rows(), box.columns());
  for (int64_t r = 0; r < result.rows(); r += box.sizes[kRow]) {
    Index index = box.indexOf(r);
    index[kHead] /= group;
    index[kRow] = b.box.begin[kRow];
    Product{.a = a.values.row<float>(r),
            .b = b.values.row<float>(b.box.rowOf(index)),
            .result = result.row<float>(r),
            .rows = box.sizes[kRow],
            .depth = a.box.columns(),
            .columns = box.columns(),
            .transposeB = transposeB}
        .computeInDouble();
  }
  return result;
}

/// Runs a region that takes `leading`, and then the four indices.
Array evaluateWithIndices(Region& region, ArrayRef<Array> leading, const Box& box,
                          const Scope& scope) {
  SmallVector<Array, 5> arguments(leading);
  for (int axis = 0; axis < box.rank; ++axis) arguments.push_back(box.positions(axis));
  return evaluateRegion(region, arguments, box, scope);
}

Array applyMask(Region& mask, const Array& scores, const Box& box, const Scope& scope) {
  const Array visible = evaluateWithIndices(mask, {}, box, scope);
  const Array hidden = Array::ofFloat(-kInfinity);
  return applyElementwise({attn::ScalarKind::Select, DType::F32},
                          std::array{&visible, &scores, &hidden});
}

Array computeMap(attn::MapOp op, const Box& box, ArrayRef<Piece> inputs, const Scope& scope) {
  SmallVector<Array> arguments;
  for (const Piece& input : inputs)
    arguments.push_back(input.box.rows() == 1 ? input.values
                                              : gatherRows(input, box, [&](Index& index) {
                                                  for (int axis = 0; axis < box.rank; ++axis)
                                                    if (input.box.sizes[axis] == 1)
                                                      index[axis] = input.box.begin[axis];
                                                }));
  return evaluateRegion(op.getBodyRegion(), arguments, box, scope);
}

Boxes attentionBoxes(attn::AttentionOp op, const Box& box, const Scope& scope) {
  const Box query = withWholeRows(box, scope.boxOf(op.getQuery()));
  auto allKeys = [&](const Box& of, Value operand) {
    return withSharedHeads(of, groupOf(op.getQuery(), operand))
        .with(kRow, 0, scope.boxOf(operand).sizes[kRow]);
  };
  const Box noColumns = query.with(kColumn, 0, 0); // for `lse`, which needs no values
  return {query, allKeys(query, op.getKey()),
          allKeys(box.rank == 4 ? box : noColumns, op.getValue())};
}

Array computeAttention(attn::AttentionOp op, const Box& box, ArrayRef<Piece> operands,
                       const Scope& scope) {
  const Piece &query = operands[0], &key = operands[1], &value = operands[2];
  const Box pairs = query.box.with(kColumn, 0, key.box.sizes[kRow]);
  Array scores = multiply(query, key, true, pairs, groupOf(op.getQuery(), op.getKey()));
  scores = applyMask(op.getMask(), evaluateWithIndices(op.getScore(), scores, pairs, scope), pairs,
                     scope);
  if (box.rank == 3) return logSumExp(scores).reshaped(box.rows(), box.columns());
  const Array mixed =
      multiply({pairs, softmax(scores)}, value, false, box, groupOf(op.getQuery(), op.getValue()));
  return evaluateWithIndices(op.getEpilogue(), mixed, box, scope);
}

} // namespace

Boxes operandBoxes(Value result, const Box& box, const Scope& scope) {
  return llvm::TypeSwitch<Operation*, Boxes>(result.getDefiningOp())
      .Case<attn::CastOp, attn::MaskOp>([&](auto) { return Boxes{box}; })
      .Case<attn::SoftmaxOp, attn::LogSumExpOp>(
          [&](auto op) { return Boxes{withWholeRows(box, scope.boxOf(op.getInput()))}; })
      .Case([&](attn::RepeatHeadsOp op) {
        return Boxes{withSharedHeads(box, groupOf(op, op.getInput()))};
      })
      .Case([&](attn::MatmulOp op) {
        const Box a = withWholeRows(box, scope.boxOf(op.getA()));
        return Boxes{a, op.getTransposeB() ? a.with(kRow, box.begin[kColumn], box.columns())
                                           : box.with(kRow, 0, a.columns())};
      })
      .Case([&](attn::MapOp op) {
        Boxes boxes;
        for (const Value input : op.getInputs()) {
          const Box whole = scope.boxOf(input);
          Box& part = boxes.emplace_back(box);
          for (int axis = 0; axis < box.rank; ++axis)
            if (whole.sizes[axis] == 1) part = part.with(axis, 0, 1);
        }
        return boxes;
      })
      .Case([&](attn::AttentionOp op) { return attentionBoxes(op, box, scope); })
      .Default([](Operation*) -> Boxes { throw Fault("can't be interpreted"); });
}

Array computeBox(Value result, const Box& box, ArrayRef<Piece> operands, const Scope& scope) {
  const Piece& first = operands.front();
  const Array exact =
      llvm::TypeSwitch<Operation*, Array>(result.getDefiningOp())
          .Case([&](attn::CastOp) { return first.values; })
          .Case([&](attn::MaskOp op) {
            return applyMask(op.getBodyRegion(), first.values, box, scope);
          })
          .Case([&](attn::SoftmaxOp) {
            return softmax(first.values)
                .slice(0, box.begin[box.rank - 1], box.rows(), box.columns());
          })
          .Case([&](attn::LogSumExpOp) {
            return logSumExp(first.values).reshaped(box.rows(), box.columns());
          })
          .Case([&](attn::RepeatHeadsOp op) {
            const int64_t group = groupOf(op, op.getInput());
            return gatherRows(first, box, [&](Index& index) { index[kHead] /= group; });
          })
          .Case([&](attn::MatmulOp op) {
            return multiply(first, operands[1], op.getTransposeB(), box, 1);
          })
          .Case([&](attn::MapOp op) { return computeMap(op, box, operands, scope); })
          .Case([&](attn::AttentionOp op) { return computeAttention(op, box, operands, scope); });
  return exact.rounded(elementTypeOf(result.getType()));
}

} // namespace attnc::interpreter
