#include "compiler/schedule/RowStatistics.h"

#include <llvm/ADT/SetVector.h>
#include <mlir/Transforms/RegionUtils.h>

using namespace mlir;

namespace attnc {
namespace {

bool isRowStatistic(const KernelParts& parts, tile::MapOp map) {
  const tile::Matrix row = tile::matrixOf(map.getResult());
  auto columns = map.getInputs()[0].getDefiningOp<tile::IotaOp>();
  if (row.rows != 1 || map.getInputs().size() != 1 || !columns ||
      !(row.elementType.isF32() || row.elementType.isInteger(32)))
    return false;
  llvm::SetVector<Value> scalars;
  scalars.insert(columns.getFirst());
  getUsedValuesDefinedAbove(map.getBodyRegion(), scalars);
  return llvm::all_of(scalars, [&](Value x) { return parts.isPlainScalar(x); });
}

} // namespace

SmallVector<tile::MapOp> rowStatisticsOf(const KernelParts& parts) {
  auto widthOf = [](tile::MapOp map) { return tile::matrixOf(map.getResult()).columns; };
  SmallVector<tile::MapOp> found;
  for (const tile::MapOp map : scf::ForOp(parts.loop).getOps<tile::MapOp>())
    if (isRowStatistic(parts, map) && (found.empty() || widthOf(map) == widthOf(found[0])))
      found.push_back(map);
  return found;
}

void tabulate(Builder& b, const KernelParts& parts, ArrayRef<tile::MapOp> statistics,
              const IRMapping& at, Value port, Value slot) {
  for (auto [index, original] : llvm::enumerate(statistics)) {
    tile::MapOp map = original;
    IRMapping mapping;
    visitUsedValuesDefinedAbove(map.getBodyRegion(), [&](OpOperand* use) {
      mapping.map(use->get(), parts.recompute(b, use->get(), at));
    });
    const Value first = map.getInputs()[0].getDefiningOp<tile::IotaOp>().getFirst();
    auto op = tile::TabulateOp::create(b, port, slot, parts.recompute(b, first, at), index,
                                       map.getResult().getType());
    map.getBodyRegion().cloneInto(&op.getBodyRegion(), mapping);
  }
}

} // namespace attnc
