#include "compiler/interpreter/Merge.h"

#include "compiler/interpreter/Elementwise.h"
#include "compiler/interpreter/Layouts.h"
#include "compiler/interpreter/Lists.h"
#include "compiler/interpreter/Parallel.h"
#include "compiler/interpreter/Scalars.h"

#include <cfloat>
#include <cmath>

using namespace mlir;

namespace attnc::interpreter {
namespace {

Array byRow(int64_t rows, function_ref<float(int64_t)> value) {
  Array column(DType::F32, rows, 1);
  for (int64_t r = 0; r < rows; ++r) *column.row<float>(r) = value(r);
  return column;
}

float at(const Array& column, int64_t row) { return *column.row<float>(row); }

/// Sums of outputs and of weights, both counted from `top`.
struct Mixture {
  Array top, total, sum;

  explicit Mixture(int64_t rows)
      : top(Array::ofFloat(-FLT_MAX).broadcast(rows, 1)),
        total(Array::ofFloat(0).broadcast(rows, 1)) {}

  /// An output that `isMean` has been divided by its `own` total.
  void add(const Array& output, const Array& shift, const Array& own, bool isMean) {
    const int64_t rows = top.rows();
    const Array higher =
        byRow(rows, [&](int64_t r) { return std::fmax(at(top, r), at(shift, r)); });
    const Array weight =
        byRow(rows, [&](int64_t r) { return std::exp(at(shift, r) - at(higher, r)); });
    const Array earlier = byRow(rows, [&](int64_t r) {
      return at(total, r) == 0 ? 0 : std::exp(at(top, r) - at(higher, r));
    });
    const Array added = byRow(rows, [&](int64_t r) { return at(own, r) * at(weight, r); });
    sum = folded(sum, earlier, output, isMean ? added : weight);
    total = byRow(rows,
                  [&](int64_t r) { return std::fma(at(total, r), at(earlier, r), at(added, r)); });
    top = higher;
  }
};

void mergeRows(tile::MergeOp op, const Entry& entry, int64_t head, const Scope& scope) {
  const auto [batch, firstRow, place, splits] = entry;
  const Tensor &outputs = scope.tensor(op.getOutputs()), &shifts = scope.tensor(op.getShifts()),
               &totals = scope.tensor(op.getTotals());
  const int64_t height = outputs.view.sizes[attn::kRow], width = outputs.view.sizes[attn::kColumn];
  const int64_t first = place / height, row = place % height;
  const int64_t rows = std::min(scope.integer(op.getRows()), height - row);
  const int64_t room =
      std::min({outputs.view.sizes[0], shifts.view.sizes[0], totals.view.sizes[0]});
  if (splits < 1 || rows <= 0 || place < 0 || first + splits > room) return;

  Mixture mixed(rows);
  for (int64_t n = first; n < first + splits; ++n)
    mixed.add(outputs.load({n, head, row}, rows, width), shifts.load({n, head, row}, rows, 1),
              totals.load({n, head, row}, rows, 1), !op.getFolds());
  const Array inverse =
      byRow(rows, [&](int64_t r) { return at(mixed.total, r) == 0 ? 0 : 1 / at(mixed.total, r); });
  const Array lse =
      byRow(rows, [&](int64_t r) { return at(mixed.top, r) + std::log(at(mixed.total, r)); });
  const Array residual = byRow(rows, [&](int64_t r) {
    return std::isfinite(at(lse, r)) ? at(mixed.top, r) - at(lse, r) + std::log(at(mixed.total, r))
                                     : 0;
  });

  const Box box{4, {batch, head, firstRow}, {1, 1, rows, width}};
  const Array result =
      evaluateRegion(op.getEpilogue(),
                     {scaledRows(mixed.sum, inverse), lse, residual, box.positions(0),
                      box.positions(1), box.positions(2), box.positions(3)},
                     box, scope);
  for (const Value target : op.getTargets()) {
    auto gather = target.getDefiningOp<attn::GatherOp>();
    Places(gather, box, scope)
        .write(gather.getType().getRank() == 3 ? lse : result, scope.tensor(gather.getSource()));
  }
}

} // namespace

Array scaledRows(const Array& matrix, const Array& factors) {
  return applyElementwise({attn::ScalarKind::MulF, DType::F32}, std::array{&matrix, &factors});
}

Array folded(const Array& outer, const Array& earlier, const Array& input, const Array& own) {
  const bool isFilled = outer.rows() == input.rows() && outer.columns() == input.columns();
  Array result = scaledRows(input, own);
  for (int64_t r = 0; r < result.rows(); ++r) {
    const float factor = at(earlier, r);
    if (factor != 0 && !isFilled) throw Fault("reads an outer accumulator that no fold has filled");
    for (auto [c, x] : llvm::enumerate(MutableArrayRef(result.row<float>(r), result.columns())))
      x = std::fma(factor == 0 ? 0 : outer.row<float>(r)[c], factor, x);
  }
  return result;
}

void merge(tile::MergeOp op, const Scope& scope) {
  const Tensor& merges = scope.tensor(op.getMerges());
  const int64_t heads = scope.tensor(op.getOutputs()).view.sizes[attn::kHead];
  if (heads == 0) return;
  if (!op.getPacked().empty()) {
    const Coverage coverage(op, scope);
    const int64_t listed = entryOf(merges, 0)[1];
    for (auto [row, batch] : llvm::enumerate(coverage.earliest))
      if (batch >= listed)
        fillRow(op.getPacked(), static_cast<int64_t>(row), batch == Coverage::kNone ? 0 : NAN,
                scope);
  }
  runInParallel(lengthOfList(merges) * heads, [&]() -> Worker {
    return [&](int64_t step) {
      mergeRows(op, entryOf(merges, 1 + step / heads), step % heads, scope);
    };
  });
}

} // namespace attnc::interpreter
