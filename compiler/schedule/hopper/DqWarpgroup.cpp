// The warpgroup that takes dQ off the consumers. dQ runs down the rows of both bands, so the
// consumers leave their dS in shared memory, with the iteration that it is of, and end
// each item with an empty slot. This warpgroup's GEMMs fill the gaps between theirs, and it alone
// waits while the atomic adds drain.
#include "compiler/schedule/hopper/Backward.h"

using namespace mlir;

namespace attnc {
namespace {

class DqWarpgroup {
public:
  DqWarpgroup(Builder& b, const HopperPlan& plan)
      : b_(b), plan_(plan), keys_(plan.stationary.front()) {
    for (int band = 0; band < plan.schedule.bands(); ++band) {
      keyPorts_.push_back(b_.make<tile::OpenOp>(keys_.name("Port"), keys_.ring, b_.i32(band)));
      dsPorts_.push_back(b_.make<tile::OpenOp>("dsPort", plan.dsRing, b_.i32(band)));
    }
  }

  void run() {
    b_.loopWhile(receive("item", keyPorts_), [&](ValueRange item) {
      const ValueRange place = item.drop_front(keyPorts_.size());
      scalars_ = plan_.parts.scalarsOf(
          b_, plan_.order.rowsFrom(b_, place[0], place[1], place[2], plan_.schedule.blockM));
      const Values last = b_.loopWhile(receive("block", dsPorts_), [&](ValueRange ds) {
        addDq(item, ds);
        return receive("block", dsPorts_);
      });
      release(dsPorts_, last);
      release(keyPorts_, item);
      if (plan_.interleaving) plan_.interleaving->signalAdded(b_, place[0], place[1]);
      return receive("item", keyPorts_);
    });
  }

private:
  /// A slot of each band, the first three words of their message, and whether the fourth is set.
  Values receive(StringRef name, ValueRange ports) {
    Values held = llvm::map_to_vector(
        ports, [&](Value port) -> Value { return b_.make<tile::AwaitOp>("slot", port, 0, false); });
    if (ports.front() == dsPorts_.front()) tile::FenceOp::create(b_);
    held.append(fetchMessage(b_, name, "found", ports[0], held[0]));
    return held;
  }

  void release(ValueRange ports, ValueRange held) {
    for (auto [port, slot] : llvm::zip(ports, held)) tile::ReleaseOp::create(b_, port, slot);
  }

  /// Two squares: one for each dQ product, or else for each panel of its columns.
  void addDq(ValueRange item, ValueRange ds) {
    const size_t bands = dsPorts_.size();
    const bool byRows = plan_.parts.dqProducts.size() > 1;
    const auto type =
        tile::SharedType::get(b_.getContext(), plan_.schedule.bandRows,
                              (byRows ? 2 : 1) * kDqSquare, keys_.type.getElementType());
    scf::ForOp loop = plan_.parts.loop;
    IRMapping at = scalars_;
    at.map(loop.getInductionVar(), ds[bands]);
    auto own = [&](Value scalar) { return b_.cloneSlice(scalar, *loop.getBody(), at); };
    for (const int64_t square : {0, 1}) {
      const int64_t column = byRows ? 0 : square * kDqSquare;
      Value product;
      for (size_t band = 0; band < bands; ++band) {
        const Value whole = b_.make<tile::ViewOp>("weights", type, dsPorts_[band], ds[band]);
        const Value weights = dqOperand(b_, whole, b_.i32(square * kDqSquare - column));
        const Value keys =
            b_.make<tile::ViewOp>(keys_.name(), keys_.type, keyPorts_[band], item[band]);
        product = startDq(b_, weights, dqOperand(b_, keys, b_.i32(column)), product);
      }
      tile::AddProductOp op = plan_.parts.dqProducts[byRows ? square : 0];
      const Values place{own(op.getBatch()), own(op.getHead()), own(op.getRow()), own(op.getEnd())};
      const Value sums = b_.make<tile::WaitOp>("dq", product, 0);
      if (square == 1) release(dsPorts_, ds);
      tile::AddOp::create(b_, sums, op.getSums(), place[0], place[1], place[2], b_.i32(column),
                          place[3]);
    }
  }

  Builder& b_;
  const HopperPlan& plan_;
  const Channel& keys_;
  Values keyPorts_, dsPorts_;
  IRMapping scalars_; ///< of the item
};

} // namespace

void buildDqWarpgroup(Builder& b, const HopperPlan& plan) {
  DqWarpgroup role(b, plan);
  plan.order.whenBusy(b, [&] { role.run(); });
}

} // namespace attnc
