#include "compiler/interpreter/Layouts.h"

#include "compiler/interpreter/Rows.h"
#include "compiler/interpreter/Scalars.h"

using namespace mlir;

namespace attnc::interpreter {
namespace {

/// Whole rows of a tensor in memory, or of its dequantization.
Array readRows(Value source, Tensor::Corner corner, int64_t count, const Scope& scope) {
  auto read = [&](Value stored) {
    const Tensor& tensor = scope.tensor(stored);
    return tensor.load(corner, count, tensor.rank == 3 ? 1 : tensor.view.sizes[attn::kColumn]);
  };
  auto op = source.getDefiningOp<attn::DequantizeOp>();
  if (!op) return read(source);
  return dequantize(op, llvm::map_to_vector(op->getOperands(), read));
}

} // namespace

Places::Places(Operation* move, const Box& box, const Scope& scope) : move_(move), scope_(scope) {
  Box rows = box.with(attn::kColumn, 0, 1);
  rows.rank = 4;
  indices_ = evaluateResults(
      move->getRegion(0), {rows.positions(0), rows.positions(1), rows.positions(2)}, rows, scope);
}

std::optional<int64_t> Places::length() const {
  return indices_.size() > 3 ? std::optional(indices_[3].integer()) : std::nullopt;
}

Tensor::Corner Places::at(int64_t row) const {
  return {*indices_[0].row<int32_t>(row), *indices_[1].row<int32_t>(row),
          *indices_[2].row<int32_t>(row)};
}

void Places::checkTogether(int64_t first, int64_t count) const {
  const Tensor::Corner start = at(first);
  for (int64_t n = 1; n < count; ++n) {
    const Tensor::Corner own = at(first + n);
    if (own != Tensor::Corner{start.batch, start.head, static_cast<int32_t>(start.row + n)})
      throw Fault("copies {} rows at once that don't lie together: the first is at [{}, {}, {}], "
                  "and row {} of them at [{}, {}, {}]",
                  count, start.batch, start.head, start.row, n, own.batch, own.head, own.row);
  }
}

void Places::forEachRun(const Tensor& tensor, int64_t begin, int64_t end, Visit visit) const {
  const Index& sizes = tensor.view.sizes;
  for (int64_t first = begin, count = 0; first < end; first += count) {
    const Tensor::Corner start = at(first);
    count = 1;
    if (std::min({start.batch, start.head, start.row}) < 0 || start.batch >= sizes[0] ||
        start.head >= sizes[1] || start.row >= sizes[2])
      continue;
    while (count < std::min(end - first, sizes[2] - start.row) &&
           at(first + count) == Tensor::Corner{start.batch, start.head, start.row + count})
      ++count;
    visit(first, count, start);
  }
}

Array Places::read(int64_t begin, int64_t end, int64_t columns) const {
  const Value source = move_->getOperand(0);
  auto decoded = source.getDefiningOp<attn::DequantizeOp>();
  Array result(DType::F32, indices_[0].rows(), columns);
  std::fill_n(result.row<float>(), result.size(), 0.0F);
  forEachRun(scope_.tensor(decoded ? decoded.getCodes() : source), std::max<int64_t>(begin, 0),
             std::min(end, result.rows()), [&](int64_t first, int64_t count, Tensor::Corner start) {
               const Array rows = readRows(source, start, count, scope_);
               for (int64_t r = 0; r < count; ++r)
                 std::copy_n(rows.row<float>(r), std::min(columns, rows.columns()),
                             result.row<float>(first + r));
             });
  return result;
}

void Places::write(const Array& rows, const Tensor& target, int64_t column) const {
  forEachRun(target, 0, rows.rows(), [&](int64_t first, int64_t count, Tensor::Corner start) {
    start.column = column;
    target.store(start, rows.slice(first, 0, count, rows.columns()));
  });
}

Array dequantize(attn::DequantizeOp op, ArrayRef<Array> operands) {
  const auto bits = static_cast<int>(op.getBits().value_or(8));
  Array numbers = bits == 8 ? operands[0] : unpackCodes(operands[0], bits);
  if (op.getScales()) {
    const bool isPower = op.getScales().getType().getElementType().isUnsignedInteger();
    numbers = scaleGroups(numbers, isPower ? powersOfTwo(operands[1]) : operands[1]);
  }
  numbers = numbers.rounded(elementTypeOf(op.getTo()));
  if (!op.getTail()) return numbers;
  Array whole(DType::F32, numbers.rows(), numbers.columns() + operands[2].columns());
  whole.copyColumns(numbers, {.count = numbers.columns()});
  whole.copyColumns(operands[2], {.count = operands[2].columns(), .to = numbers.columns()});
  return whole;
}

} // namespace attnc::interpreter
