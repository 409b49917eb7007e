#include "compiler/interpreter/GraphOps.h"

#include "compiler/interpreter/Elementwise.h"
#include "compiler/interpreter/Floats.h"
#include "compiler/interpreter/Layouts.h"
#include "compiler/interpreter/Product.h"
#include "compiler/interpreter/Rows.h"
#include "compiler/interpreter/Scalars.h"
#include "compiler/interpreter/Selection.h"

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

/// `box`, with `count` heads for each of its own.
Box withSummedHeads(const Box& box, int64_t count) {
  return box.with(kHead, count * box.begin[kHead], count * box.sizes[kHead]);
}

/// How many of the heads of `all` share each head of `fewer`, or 1 if that has more.
int64_t groupOf(Value all, Value fewer) {
  auto heads = [](Value value) { return cast<attn::TensorType>(value.getType()).getDim(kHead); };
  return std::max<int64_t>(1, heads(all).factor / heads(fewer).factor);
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

/// For each head of `box`, the sum of `count` heads of `terms`.
Array addHeads(const Piece& terms, const Box& box, int64_t count) {
  Array total;
  for (int64_t member = 0; member < count; ++member) {
    const Array own =
        gatherRows(terms, box, [&](Index& index) { index[kHead] = index[kHead] * count + member; });
    total = member == 0 ? own
                        : applyElementwise({attn::ScalarKind::AddF, DType::F32},
                                           std::array{&std::as_const(total), &own});
  }
  return total;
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

SmallVector<Array> indicesOf(const Box& box) {
  SmallVector<Array> indices;
  for (int axis = 0; axis < box.rank; ++axis) indices.push_back(box.positions(axis));
  return indices;
}

/// Runs a region that takes `leading`, and then the four indices.
Array evaluateWithIndices(Region& region, ArrayRef<Array> leading, const Box& box,
                          const Scope& scope) {
  SmallVector<Array> arguments(leading);
  arguments.append(indicesOf(box));
  return evaluateRegion(region, arguments, box, scope);
}

/// `values` where `visible` holds, and `hidden` elsewhere.
Array hide(const Array& values, const Array& visible, float hidden) {
  const Array elsewhere = Array::ofFloat(hidden);
  return applyElementwise({attn::ScalarKind::Select, DType::F32},
                          std::array{&visible, &values, &elsewhere});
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
    return withSharedHeads(withSummedHeads(of, op.getSummedHeads()),
                           groupOf(op.getQuery(), operand))
        .with(kRow, 0, scope.boxOf(operand).sizes[kRow]);
  };
  Boxes boxes{query, allKeys(query, op.getKey())};
  if (const ValueRange pair = op.getDp(); !pair.empty()) {
    const Box rows = withWholeRows(box, scope.boxOf(pair[0]));
    boxes.append({rows, allKeys(rows, pair[1])});
  }
  if (box.rank == 4 && op.getValue())
    boxes.push_back(allKeys(box, op.getValue())); // A statistic needs no values.
  return boxes;
}

Array statisticOf(attn::AttentionOp op, const Array& scores) {
  switch (op.getReduction()) {
  case attn::Reduction::Softmax: return logSumExp(scores);
  case attn::Reduction::Sum: return total(scores);
  case attn::Reduction::Max: return largestOrNan(scores);
  }
  llvm_unreachable("every reduction has a case");
}

/// `scores`, with minus infinity wherever `before` has that.
Array keepHidden(const Array& scores, const Array& before) {
  Array result(DType::F32, scores.rows(), scores.columns());
  for (int64_t n = 0; n < result.size(); ++n)
    result.row<float>()[n] =
        before.row<float>()[n] == -kInfinity ? -kInfinity : scores.row<float>()[n];
  return result;
}

Array computeAttention(attn::AttentionOp op, const Box& box, ArrayRef<Piece> operands,
                       const Scope& scope) {
  const int64_t summed = op.getSummedHeads();
  auto forEachHead = [&](const Piece& rows) {
    const Box all = withSummedHeads(rows.box, summed);
    return Piece{all, gatherRows(rows, all, [&](Index& index) { index[kHead] /= summed; })};
  };
  const Piece query = forEachHead(operands[0]), &key = operands[1];
  const Box pairs = query.box.with(kColumn, 0, key.box.sizes[kRow]);
  const Array products = multiply(query, key, true, pairs, groupOf(op.getQuery(), op.getKey()));
  const Array visible = evaluateWithIndices(op.getMask(), {}, pairs, scope);
  const bool isSum = op.getReduction() == attn::Reduction::Sum;
  SmallVector<Array> leading{products};
  if (!op.getDp().empty())
    leading.push_back(multiply(forEachHead(operands[2]), operands[3], true, pairs,
                               groupOf(op.getQuery(), op.getDp()[1])));
  Array weights = hide(evaluateWithIndices(op.getScore(), leading, pairs, scope), visible,
                       isSum ? 0 : -kInfinity);
  if (!op.getCheck().empty()) {
    const Array checked = hide(weights, evaluateWithIndices(op.getCheck(), {}, pairs, scope), kNan);
    weights = keepHidden(checked, weights);
  }
  const Array statistic = statisticOf(op, weights);
  if (box.rank == 3) return statistic.reshaped(box.rows(), box.columns());
  if (!op.getValue()) return weights.slice(0, box.begin[kColumn], box.rows(), box.columns());
  if (!isSum) {
    const Array shares = softmax(weights);
    const Array factors = evaluateWithIndices(op.getWeight(), products, pairs, scope);
    weights =
        hide(applyElementwise({attn::ScalarKind::MulF, DType::F32}, std::array{&shares, &factors}),
             visible, 0);
  }
  const Box all = withSummedHeads(box, summed);
  const Array mixed = multiply({pairs, weights}, operands.back(), false, all,
                               groupOf(op.getQuery(), op.getValue()));
  return evaluateWithIndices(op.getEpilogue(), {addHeads({all, mixed}, box, summed), statistic},
                             box, scope);
}

Boxes selectionBoxes(attn::SelectionOp op, const Box& box, const Scope& scope) {
  const Box query =
      withSummedHeads(withWholeRows(box, scope.boxOf(op.getQuery())), op.getSummedHeads());
  return {query, withSharedHeads(query, groupOf(op.getQuery(), op.getKey()))
                     .with(kRow, 0, scope.boxOf(op.getKey()).sizes[kRow])};
}

/// Gives whole rows.
Array computeSelection(OpResult result, const Box& box, ArrayRef<Piece> operands,
                       const Scope& scope) {
  auto op = cast<attn::SelectionOp>(result.getOwner());
  const Box pairs = operands[0].box.with(kColumn, 0, operands[1].box.sizes[kRow]);
  const Box rows = withWholeRows(box, pairs);
  const Array products =
      multiply(operands[0], operands[1], true, pairs, groupOf(op.getQuery(), op.getKey()));
  const Array totals = addHeads({pairs, evaluateWithIndices(op.getTerm(), products, pairs, scope)},
                                rows, op.getSummedHeads());
  const Array scores = hide(evaluateWithIndices(op.getScore(), totals, rows, scope),
                            evaluateWithIndices(op.getMask(), {}, rows, scope), -kInfinity);
  if (op.getRank())
    return kthRanked(scores, scope.integer(op.getRank())).reshaped(box.rows(), box.columns());
  const Box whole = withWholeRows(box, scope.boxOf(result));
  return evaluateWithIndices(op.getEpilogues()[result.getResultNumber()],
                             topK(scores, whole.columns(), op.getSorted()), whole, scope);
}

Array computeRows(attn::RowsOp op, const Box& box, const Scope& scope) {
  Box last = box;
  last.rank = 4;
  if (box.rank == 3) last = last.with(kColumn, 0, 1);
  SmallVector<Array> reduced;
  auto evaluate = [&](Region& region, const Box& over) {
    SmallVector<Array> arguments = indicesOf(over);
    arguments.append(reduced);
    return evaluateRegion(region, arguments, over, scope);
  };
  for (auto [region, extent] : llvm::zip(op.getBodies(), op.getExtents())) {
    const Array terms = evaluate(region, last.with(kColumn, 0, std::abs(extent)));
    reduced.push_back(extent > 0 ? total(terms) : largestOrNan(terms));
  }
  return evaluate(op.getBodies().back(), last).reshaped(box.rows(), box.columns());
}

Array computeSlice(attn::SliceOp op, const Box& box, const Array& input) {
  const auto from = static_cast<int64_t>(op.getFrom()), step = static_cast<int64_t>(op.getStep());
  Array result(input.type(), box.rows(), box.columns());
  result.copyColumns(
      input,
      {.count = box.columns(), .from = from + box.begin[box.rank - 1] * step, .fromStep = step});
  return result;
}

/// Gives whole rows.
Array computeConcat(attn::ConcatOp op, ArrayRef<Piece> inputs) {
  const Array& first = inputs.front().values;
  Array result(first.type(), first.rows(), op.getType().getShape().back().factor);
  Array::Columns columns{.toStep = op.getInterleaved() ? std::ssize(inputs) : 1};
  for (const Piece& input : inputs) {
    columns.count = input.values.columns();
    result.copyColumns(input.values, columns);
    columns.to += op.getInterleaved() ? 1 : columns.count;
  }
  return result;
}

Array computeGather(attn::GatherOp op, const Box& box, const Scope& scope) {
  const Places places(op, box, scope);
  if (box.rank == 3) return places.read(0, INT64_MAX, 1).reshaped(box.rows(), box.columns());
  return places.read(0, INT64_MAX, box.begin[kColumn] + box.columns())
      .slice(0, box.begin[kColumn], box.rows(), box.columns());
}

} // namespace

Boxes operandBoxes(Value result, const Box& box, const Scope& scope) {
  return llvm::TypeSwitch<Operation*, Boxes>(result.getDefiningOp())
      .Case<attn::CastOp, attn::MaskOp>([&](auto) { return Boxes{box}; })
      .Case<attn::SoftmaxOp, attn::LogSumExpOp, attn::SumOp, attn::MaxOp, attn::KthLargestOp,
            attn::TopKOp, attn::SliceOp>(
          [&](auto op) { return Boxes{withWholeRows(box, scope.boxOf(op.getInput()))}; })
      .Case([&](attn::RepeatHeadsOp op) {
        return Boxes{withSharedHeads(box, groupOf(op, op.getInput()))};
      })
      .Case([&](attn::SumHeadsOp op) {
        return Boxes{withSummedHeads(box, groupOf(op.getInput(), op))};
      })
      .Case([&](attn::SelectionOp op) { return selectionBoxes(op, box, scope); })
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
      .Case<attn::ConcatOp, attn::DequantizeOp>([&](auto op) {
        Boxes boxes;
        for (const Value input : op->getOperands())
          boxes.push_back(withWholeRows(box, scope.boxOf(input)));
        return boxes;
      })
      .Case<attn::RowsOp, attn::GatherOp>([](auto) { return Boxes(); })
      .Case([&](attn::AttentionOp op) { return attentionBoxes(op, box, scope); })
      .Default([](Operation*) -> Boxes { throw Fault("can't be interpreted"); });
}

Array computeBox(Value result, const Box& box, ArrayRef<Piece> operands, const Scope& scope) {
  const Piece first = operands.empty() ? Piece() : operands.front();
  auto ownColumns = [&](const Array& wholeRows) {
    return wholeRows.slice(0, box.begin[box.rank - 1], box.rows(), box.columns());
  };
  const Array exact =
      llvm::TypeSwitch<Operation*, Array>(result.getDefiningOp())
          .Case([&](attn::CastOp) { return first.values; })
          .Case([&](attn::MaskOp op) {
            return hide(first.values, evaluateWithIndices(op.getBodyRegion(), {}, box, scope),
                        -kInfinity);
          })
          .Case([&](attn::SoftmaxOp) { return ownColumns(softmax(first.values)); })
          .Case([&](attn::SumOp) { return total(first.values); })
          .Case([&](attn::MaxOp op) {
            return (op.getPropagateNan() ? largestOrNan : largest)(first.values);
          })
          .Case([&](attn::KthLargestOp op) {
            return kthLargest(first.values, scope.integer(op.getK()));
          })
          .Case(
              [&](attn::SumHeadsOp op) { return addHeads(first, box, groupOf(op.getInput(), op)); })
          .Case([&](attn::TopKOp op) {
            return ownColumns(topK(first.values, static_cast<int64_t>(op.getCount()),
                                   op.getSorted())[cast<OpResult>(result).getResultNumber()]);
          })
          .Case([&](attn::SelectionOp op) {
            const Array rows = computeSelection(cast<OpResult>(result), box, operands, scope);
            return op.getRank() ? rows : ownColumns(rows);
          })
          .Case([&](attn::SliceOp op) { return computeSlice(op, box, first.values); })
          .Case([&](attn::ConcatOp op) { return ownColumns(computeConcat(op, operands)); })
          .Case([&](attn::GatherOp op) { return computeGather(op, box, scope); })
          .Case([&](attn::DequantizeOp op) {
            return ownColumns(dequantize(
                op, llvm::map_to_vector(operands, [](const Piece& x) { return x.values; })));
          })
          .Case([&](attn::RowsOp op) { return computeRows(op, box, scope); })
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
