// The warpgroup that takes a gradient's crossed products off the consumers. Those run down the rows
// of both bands, so the consumers leave their weights in shared memory, with the rows and the head
// that they are for, and end each item with an empty slot. The adder's matmuls fill the gaps
// between their turns, and it alone waits while the atomic adds drain.
#include "compiler/schedule/hopper/Hopper.h"

using namespace mlir;

namespace attnc {
namespace {

constexpr int64_t kPiece = tile::kPanelColumns;

class Adder {
public:
  Adder(Builder& b, const HopperPlan& plan) : b_(b), plan_(plan), resident_(plan.resident.front()) {
    for (int band = 0; band < plan.schedule.bands(); ++band) {
      residentPorts_.push_back(
          b_.make<tile::OpenOp>(resident_.name("Port"), resident_.ring, b_.i32(band)));
      sharePorts_.push_back(b_.make<tile::OpenOp>("sharePort", plan.shareRing, b_.i32(band)));
    }
  }

  void run() {
    b_.loopWhile(receive("item", residentPorts_), [&](ValueRange item) {
      const Values last = b_.loopWhile(receive("rows", sharePorts_), [&](ValueRange round) {
        addRound(item, round);
        return receive("rows", sharePorts_);
      });
      release(sharePorts_, last);
      release(residentPorts_, item);
      return receive("item", residentPorts_);
    });
  }

private:
  /// A slot of each band, the first three words of their message, and whether the fourth is set.
  Values receive(StringRef name, ValueRange ports) {
    Values held = llvm::map_to_vector(
        ports, [&](Value port) -> Value { return b_.make<tile::AwaitOp>("slot", port, 0); });
    llvm::append_range(held, b_.make<tile::FetchOp>(name, ports[0], held[0]).getResults());
    held.back() = setName(b_.compare(Builder::Predicate::ne, held.back(), b_.i32(0)), "found");
    return held;
  }

  void release(ValueRange ports, ValueRange held) {
    for (auto [port, slot] : llvm::zip(ports, held)) tile::ReleaseOp::create(b_, port, slot);
  }

  Value pieceOf(StringRef name, tile::SharedType whole, Value port, Value slot, int64_t column) {
    const auto type =
        tile::SharedType::get(b_.getContext(), whole.getRows(),
                              std::min(whole.getColumns(), kPiece), whole.getElementType());
    return b_.make<tile::SliceOp>(name, type, b_.make<tile::ViewOp>(name, whole, port, slot),
                                  b_.i32(0), b_.i32(column));
  }

  /// Two pieces of 64 rows: one for each crossing, or else for each half of its columns.
  void addRound(ValueRange item, ValueRange round) {
    const size_t bands = sharePorts_.size();
    const bool byRows = plan_.parts.crossings.size() > 1;
    const auto weights =
        tile::SharedType::get(b_.getContext(), plan_.schedule.bandRows, (byRows ? 2 : 1) * kPiece,
                              resident_.type.getElementType());
    for (const int64_t piece : {0, 1}) {
      const int64_t column = byRows ? 0 : piece * kPiece;
      Value product;
      for (size_t band = 0; band < bands; ++band) {
        const Value a =
            pieceOf("weights", weights, sharePorts_[band], round[band], piece * kPiece - column);
        const Value b =
            pieceOf(resident_.name(), resident_.type, residentPorts_[band], item[band], column);
        const auto type = tile::PendingType::get(b_.getContext(), kPiece, tile::matrixOf(b).columns,
                                                 b_.getF32Type());
        product = b_.make<tile::MatmulAsyncOp>("crossedSoon", type, a, b, /*transposeB=*/false,
                                               product, /*transposeA=*/true);
      }
      const Value sums = b_.make<tile::WaitOp>("crossed", product, 0);
      if (piece == 1) release(sharePorts_, round);
      tile::AddOp::create(b_, sums, tile::AddProductOp(plan_.parts.crossings.front()).getSums(),
                          item[bands], round[bands + 2], round[bands + (byRows ? piece : 0)],
                          b_.i32(column));
    }
  }

  Builder& b_;
  const HopperPlan& plan_;
  const Channel& resident_;
  Values residentPorts_, sharePorts_;
};

} // namespace

void buildAdder(Builder& b, const HopperPlan& plan) {
  Adder adder(b, plan);
  plan.order.whenBusy(b, [&] { adder.run(); });
}

} // namespace attnc
