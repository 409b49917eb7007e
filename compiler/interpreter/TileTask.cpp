#include "compiler/interpreter/TileTask.h"

#include "compiler/interpreter/Sums.h"

#include "compiler/interpreter/Floats.h"
#include "compiler/interpreter/Layouts.h"
#include "compiler/interpreter/Lists.h"
#include "compiler/interpreter/Merge.h"
#include "compiler/interpreter/Narrow.h"
#include "compiler/interpreter/Parallel.h"
#include "compiler/interpreter/Product.h"
#include "compiler/interpreter/Rows.h"
#include "compiler/interpreter/Scalars.h"
#include "compiler/interpreter/Selection.h"
#include "compiler/interpreter/Tables.h"

#include <llvm/ADT/TypeSwitch.h>

#include <bit>

using namespace mlir;

namespace attnc::interpreter {
namespace {

/// To nearest, and ties away from zero.
Array inTf32(const Array& floats) {
  Array result(DType::F32, floats.rows(), floats.columns());
  std::transform(
      floats.row<float>(), floats.row<float>() + floats.size(), result.row<float>(), [](float x) {
        return std::isnan(x)
                   ? x
                   : std::bit_cast<float>((std::bit_cast<uint32_t>(x) + 0x1000) & ~0x1fffU);
      });
  return result;
}

Value tensorBehind(Value source) {
  auto map = source.getDefiningOp<tile::TensorMapOp>();
  return map ? map.getTensor() : source;
}

/// What an access at `corner` can reach. A packed map takes an end in the batch's place.
Tensor reach(Value source, const Scope& scope, Tensor::Corner& corner) {
  const Tensor& whole = scope.tensor(tensorBehind(source));
  auto map = source.getDefiningOp<tile::TensorMapOp>();
  return map && map.getPacked() ? rowsBefore(whole, corner.row, std::exchange(corner.batch, 0))
                                : whole;
}

Box rowsAt(Tensor::Corner corner, int64_t count) {
  return {3, {corner.batch, corner.head, corner.row}, {1, 1, count}};
}

} // namespace

bool TileTask::execute(Operation* op) {
  if (auto items = dyn_cast<tile::ItemsOp>(op))
    runItems(items);
  else if (auto pointwise = dyn_cast<tile::MapOp>(op))
    map(pointwise);
  else if (auto write = dyn_cast<tile::StoreOp>(op))
    store(write);
  else if (auto dqProduct = dyn_cast<tile::AddProductOp>(op))
    addTile(scope_.tensor(dqProduct.getSums()), cornerOf(dqProduct),
            scope_.integer(dqProduct.getEnd()),
            multiply(dqProduct.getA(), dqProduct.getB(), false, Value(), /*transposeA=*/true));
  else if (auto terms = dyn_cast<tile::AtomicAddOp>(op))
    scatterAdd(scope_.array(terms.getValues()), scope_.array(terms.getPlaces()),
               scope_.tensor(terms.getSums()),
               terms.getLargest() ? &scope_.tensor(terms.getLargest()) : nullptr);
  else if (auto aside = dyn_cast<tile::PromoteOp>(op))
    promote(aside);
  else if (isa<tile::SpillOp>(op))
    outer_ = Array();
  else if (auto chunk = dyn_cast<tile::FoldOp>(op))
    scope_.bind(chunk, fold(chunk));
  else if (auto own = dyn_cast<tile::PlanOp>(op))
    plan(own, scope_);
  else if (auto entry = dyn_cast<tile::EntryOp>(op))
    readEntry(entry, scope_);
  else if (auto search = dyn_cast<tile::SeekOp>(op))
    scope_.bind(search, Array::ofInteger(seek(search.getBodyRegion(),
                                              {.tested = scope_.integer(search.getBegin())},
                                              scope_.integer(search.getEnd()))
                                             .next));
  else if (auto further = dyn_cast<tile::SeekOnOp>(op))
    seekOn(further);
  else if (auto rows = dyn_cast<tile::ClearRowsOp>(op))
    clearRows(scope_.tensor(rows.getSums()), cornerOf(rows));
  else if (auto range = dyn_cast<tile::LeastOp>(op))
    scope_.bind(range, Array::ofFloat(least(range)));
  else if (isa<tile::StoreScoresOp, tile::SelectOp, tile::StoreSelectedOp, tile::StoreKthOp>(op))
    runSelectionOp(op, scope_);
  else if (op->getNumResults() == 1)
    scope_.bind(op->getResult(0), compute(op));
  else
    throw Fault("can't be interpreted here");
  return true;
}

Item TileTask::compute(Operation* any) const {
  const tile::Matrix shape = tile::matrixOf(any->getResult(0));
  auto optional = [&](Value value) { return value ? &scope_.array(value) : nullptr; };
  return llvm::TypeSwitch<Operation*, Item>(any)
      .Case([&](tile::LoadOp op) { return load(op, op.getType()); })
      .Case([&](tile::CollectOp op) {
        return scope_.tensor(op.getSums()).load(cornerOf(op), shape.rows, shape.columns);
      })
      .Case([&](tile::LookupOp op) { return lookUpTile(op); })
      .Case<tile::ArrangeOp, tile::UnstrideOp>([&](auto op) { return scope_.array(op.getInput()); })
      .Case([&](tile::FillOp op) {
        return scope_.array(op.getValue()).broadcast(shape.rows, shape.columns);
      })
      .Case([&](tile::ResidueOp op) {
        return addScaledRows(Array::ofFloat(-1).broadcast(shape.rows, 1),
                             scope_.array(op.getRounded()), scope_.array(op.getExact()))
            .rounded(DType::BF16);
      })
      .Case([&](tile::RestoreOp op) {
        return addScaledRows(Array::ofFloat(1).broadcast(shape.rows, 1),
                             scope_.array(op.getRounded()), scope_.array(op.getResidue()));
      })
      .Case([&](tile::IotaOp op) {
        return Array::iota(scope_.integer(op.getFirst()), shape.rows, shape.columns);
      })
      .Case([&](tile::RowMaxOp op) {
        return (op.getPropagateNan() ? largestOrNan : rowMax)(scope_.array(op.getInput()));
      })
      .Case([&](tile::RowSumOp op) { return rowSum(scope_.array(op.getInput())); })
      .Case([&](tile::AnyOp op) {
        const Array& input = scope_.array(op.getInput());
        return Array::ofInteger(
            llvm::is_contained(ArrayRef(input.row<int32_t>(), input.size()), -1), DType::Bool);
      })
      .Case([&](tile::MostOp op) {
        const Array& input = scope_.array(op.getInput());
        const ArrayRef flags(input.row<int32_t>(), input.size());
        return Array::ofInteger(2 * llvm::count(flags, -1) > std::ssize(flags), DType::Bool);
      })
      .Case([&](tile::KeepColumnsOp op) {
        return keepColumns(scope_.array(op.getInput()), optional(op.getBegin()),
                           optional(op.getEnd()), op.getZeros() ? 0 : -kInfinity);
      })
      .Case([&](tile::AddOuterOp op) { return withOuter(op.getInput(), op.getWorth()); })
      .Case([&](tile::SliceOp op) { return slice(op); })
      .Case([&](tile::ReadOp op) { return read(op.getInput()); })
      .Case([&](tile::MatmulOp op) {
        return multiply(op.getA(), op.getB(), op.getTransposeB(), op.getAddend());
      })
      .Default([](Operation*) -> Item { throw Fault("can't be interpreted here"); });
}

Array TileTask::lookUpTile(tile::LookupOp op) const {
  const tile::Matrix shape = tile::matrixOf(op.getType());
  SmallVector<Array> indices;
  for (auto [axis, first] : llvm::enumerate(op.getIndices()))
    indices.push_back(Array::iota(scope_.integer(first), axis == op.getRowAxis() ? shape.rows : 1,
                                  axis == op.getColumnAxis() ? shape.columns : 1));
  Array found = lookUp(scope_.tensor(op.getTable()),
                       llvm::to_vector_of<const Array*>(llvm::make_pointer_range(indices)))
                    .broadcast(shape.rows, shape.columns);
  if (found.type() != DType::Bool) return found;
  Array numbers(DType::F32, shape.rows, shape.columns);
  std::transform(found.row<int32_t>(), found.row<int32_t>() + found.size(), numbers.row<float>(),
                 [](int32_t flag) { return flag != 0 ? 1.0F : 0.0F; });
  return numbers;
}

std::array<int64_t, 2> TileTask::boundsOf(ValueRange bounds) const {
  if (bounds.empty()) return {INT32_MIN, INT32_MAX};
  return {scope_.integer(bounds[0]), scope_.integer(bounds[1])};
}

Array TileTask::load(Value source, Tensor::Corner corner, ValueRange bounds,
                     tile::Matrix shape) const {
  const Value tensor = tensorBehind(source);
  auto gather = tensor.getDefiningOp<attn::GatherOp>();
  if (!gather) {
    const Tensor rows = reach(source, scope_, corner);
    return rows.load(corner, shape.rows, shape.columns);
  }
  const Places places(gather, rowsAt(corner, shape.rows), scope_);
  const auto [low, high] = boundsOf(bounds);
  const int64_t begin = low - corner.row, end = std::min(high - corner.row, shape.rows);
  if (auto map = source.getDefiningOp<tile::TensorMapOp>()) {
    const auto run = static_cast<int64_t>(map.getRows());
    for (int64_t first = 0; first + run <= end; first += run)
      if (first >= begin) places.checkTogether(first, run);
  }
  return places.read(begin, end, shape.columns);
}

void TileTask::store(Value target, Tensor::Corner corner, const Array& tile) const {
  const Value tensor = tensorBehind(target);
  if (auto gather = tensor.getDefiningOp<attn::GatherOp>())
    return Places(gather, rowsAt(corner, tile.rows()), scope_)
        .write(tile, scope_.tensor(gather.getSource()), corner.column);
  const Tensor rows = reach(target, scope_, corner);
  rows.store(corner, tile);
}

Array TileTask::read(Value matrix) const {
  const Item& item = scope_.item(matrix);
  if (const auto* pending = std::get_if<PendingProduct>(&item)) return pending->value;
  const auto* view = std::get_if<SharedView>(&item);
  if (!view) return scope_.array(matrix);
  const tile::Matrix shape = tile::matrixOf(matrix);
  return view->slot.port->read(view->slot, view->whole)
      .slice(view->row, view->column, shape.rows, shape.columns);
}

Array TileTask::multiply(Value a, Value b, bool transposeB, Value addend, bool transposeA) const {
  auto operand = [&](Value matrix) {
    const std::optional<Type> products =
        matrix.getParentRegion()->getParentOfType<attn::GraphOp>().getProducts();
    return products && products->isTF32() ? inTf32(read(matrix)) : read(matrix);
  };
  const Array left = transposeA ? transposed(operand(a)) : operand(a), right = operand(b);
  Array result(DType::F32, left.rows(), transposeB ? right.rows() : right.columns());
  const Array start = addend ? read(addend).broadcast(result.rows(), result.columns()) : Array();
  Product{.a = left.row<float>(),
          .b = right.row<float>(),
          .addend = addend ? start.row<float>() : nullptr,
          .result = result.row<float>(),
          .rows = result.rows(),
          .depth = left.columns(),
          .columns = result.columns(),
          .transposeB = transposeB}
      .computeInFloat();
  return result;
}

Item TileTask::slice(tile::SliceOp op) const {
  const tile::Matrix whole = tile::matrixOf(op.getInput()), part = tile::matrixOf(op.getType());
  const int64_t row = scope_.integer(op.getRow()), column = scope_.integer(op.getColumn());
  if (row < 0 || column < 0 || row + part.rows > whole.rows ||
      column + part.columns > whole.columns)
    throw Fault("is out of range: {}x{} at row {}, column {} of {}x{}", part.rows, part.columns,
                row, column, whole.rows, whole.columns);
  if (isa<tile::TileType>(op.getType()))
    return scope_.array(op.getInput()).slice(row, column, part.rows, part.columns);
  if (row % tile::kWarpRows != 0 || column % tile::kPanelColumns != 0)
    throw Fault("is misaligned: row {} and column {} must be multiples of {} and {}", row, column,
                tile::kWarpRows, tile::kPanelColumns);
  SharedView view = scope_.get<SharedView>(op.getInput());
  view.row += row;
  view.column += column;
  return view;
}

TileTask::Search TileTask::seek(Region& test, Search from, int64_t end) const {
  constexpr int64_t kAtOnce = 32;
  auto [next, tested, passed] = from;
  for (; passed == 0 && tested < end; tested += kAtOnce) {
    const int64_t count = std::min(kAtOnce, end - tested);
    const Array holds =
        evaluateRegion(test, Array::iota(tested, 1, count), {2, {}, {1, count}}, scope_);
    for (int64_t n = 0; n < count; ++n) passed |= holds.row<int32_t>()[n] != 0 ? 1U << n : 0;
  }
  next = passed == 0 ? end : tested - kAtOnce + std::countr_zero(passed);
  return {next, tested, passed & (passed - 1)};
}

void TileTask::seekOn(tile::SeekOnOp op) {
  const Search found = seek(op.getBodyRegion(),
                            {.tested = scope_.integer(op.getTested()),
                             .passed = static_cast<uint32_t>(scope_.integer(op.getPassed()))},
                            scope_.integer(op.getEnd()));
  scope_.bind(op.getNext(), Array::ofInteger(found.next));
  scope_.bind(op.getNowTested(), Array::ofInteger(found.tested));
  scope_.bind(op.getNowPassed(), Array::ofInteger(static_cast<int32_t>(found.passed)));
}

float TileTask::least(tile::LeastOp op) const {
  const int64_t first = scope_.integer(op.getBegin());
  const int64_t count = std::min(scope_.integer(op.getEnd()) - first, kMaxSize);
  float least = kInfinity;
  if (count <= 0) return least;
  const Array all =
      evaluateRegion(op.getBodyRegion(), Array::iota(first, 1, count), {2, {}, {1, count}}, scope_);
  for (const float x : ArrayRef(all.row<float>(), count))
    least = std::isnan(x) ? x : std::min(least, x);
  return least;
}

void TileTask::map(tile::MapOp op) {
  SmallVector<Array, 4> inputs;
  for (const Value input : op.getInputs()) inputs.push_back(scope_.array(input));
  const tile::Matrix shape = tile::matrixOf(op.getResult());
  const Array exact =
      evaluateRegion(op.getBodyRegion(), inputs, {2, {}, {shape.rows, shape.columns}}, scope_);
  scope_.bind(op.getResult(), exact.rounded(elementTypeOf(shape.elementType)));
  if (op.getSums()) scope_.bind(op.getSums(), addPartialSums(exact, scope_.array(op.getAddend())));
}

Array TileTask::withOuter(Value input, Value worth) const {
  const Array& sums = scope_.array(input);
  if (outer_.rows() != sums.rows() || outer_.columns() != sums.columns())
    throw Fault("reads an outer accumulator that no tile.promote of this shape has filled");
  return addScaledRows(scope_.array(worth), outer_, sums);
}

void TileTask::promote(tile::PromoteOp op) {
  const Array whole = scope_.integer(op.getFilled()) != 0 ? withOuter(op.getInput(), op.getWorth())
                                                          : scope_.array(op.getInput());
  const Array zeros = Array::ofFloat(0).broadcast(whole.rows(), whole.columns());
  outer_ = addScaledRows(scope_.array(op.getGain()), whole, zeros).rounded(DType::F16);
  scope_.bind(op, addScaledRows(scope_.array(op.getNewWorth()), outer_, whole, -1));
}

Array TileTask::fold(tile::FoldOp op) {
  const Array &input = scope_.array(op.getInput()), &own = scope_.array(op.getOwn());
  if (op.getWhen() && scope_.integer(op.getWhen()) == 0) return scaledRows(input, own);
  Array sum = folded(outer_, scope_.array(op.getEarlier()), input, own);
  if (!op.getWhen()) return sum;
  outer_ = std::move(sum);
  return Array::ofFloat(0).broadcast(input.rows(), input.columns());
}

void TileTask::runItems(tile::ItemsOp op) const {
  auto count = [&](Value value) { return std::max<int64_t>(scope_.integer(value), 0); };
  const int64_t heads = count(op.getHeads()), rows = count(op.getRows());
  const auto step = static_cast<int64_t>(op.getStep());
  const int64_t runs = llvm::divideCeilSigned(rows, step);
  int64_t batches = count(op.getBatches()), items = 0;
  if (const Value list = op.getListed())
    batches = std::min(batches, lengthOfList(scope_.tensor(list)));
  if (llvm::MulOverflow(batches * heads, runs, items)) throw Fault("has too many items");
  runInParallel(items, [&]() -> Worker {
    return [&](int64_t item) {
      const int64_t row = item % runs * step, matrix = item / runs;
      TileTask(*op.getBody(), scope_,
               {matrix / heads, matrix % heads, row, std::min(row + step, rows)})
          .run();
    };
  });
}

} // namespace attnc::interpreter
