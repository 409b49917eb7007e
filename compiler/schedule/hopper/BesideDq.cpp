// The consumers of Loop::DkDvDqWarpgroup. They issue GEMMs where the tiled loop has them, so that
// S and dP never take registers at once, which leaves some for the dQ warpgroup:
//
//     P | dP, dV | dS | dK, the next iteration's S
//
// That S is discarded where the next iteration is another item's. While any GEMM runs, a load from
// shared memory takes hundreds of cycles, so each comes where the loop waits for its own anyway.
#include "compiler/schedule/hopper/Backward.h"

using namespace mlir;

namespace attnc {
namespace {

/// GEMMs that are issued together, and what follows up to the next.
struct Phase {
  SmallVector<tile::MatmulOp> gemms;
  SmallVector<tile::MapOp> statistics;
  SmallVector<Operation*> softmax;
};

class BesideDq : public Backward {
public:
  BesideDq(Builder& b, const HopperPlan& plan, Value instance)
      : Backward(b, plan, instance, instance), phases_(1) {
    for (Operation& op : loop_.getBody()->without_terminator()) {
      if (auto gemm = dyn_cast<tile::MatmulOp>(op)) {
        if (gemm != plan.firstGemms.front() &&
            (phases_.size() == 1 || !phases_.back().softmax.empty()))
          phases_.emplace_back();
        phases_.back().gemms.push_back(gemm);
      } else if (isStatistic(op)) {
        if (!plan.addsStatistics()) phases_.back().statistics.push_back(cast<tile::MapOp>(op));
      } else if (isSoftmax(op)) {
        phases_.back().softmax.push_back(&op);
      }
    }
    if (phases_.size() > 1 && phases_.back().softmax.empty()) last_ = phases_.pop_back_val().gemms;
  }

protected:
  void awaitFirst() override {
    Backward::awaitFirst();
    if (statisticsPort_) next_.statistics = {await("statisticsSlot", statisticsPort_)};
  }

  Values beginItem() override {
    pingPong([&] { issueFirst(); });
    finishFirst();
    Values ahead = plan_.firstGemms.front()->getResults();
    for (tile::MapOp value : phases_.front().statistics) ahead.push_back(value.getResult());
    return ahead;
  }

  void iteration(Value index) override {
    cloneScalarsAt(index);
    Value dsSlot;
    auto acquireDs = [&] {
      if (!dsSlot) dsSlot = b_.make<tile::AcquireOp>("slot", dsPort_);
    };
    for (const Phase& phase : phases_) {
      if (&phase != phases_.begin()) {
        awaitOperands(phase.gemms);
        pingPong([&] { issueWithAddends(phase.gemms); });
        readStatistics(phase);
        acquireDs(); // its branch also keeps ptxas from starting on the softmax before the GEMMs
        wait(phase.gemms, 0);
      }
      releaseAfter(phase.gemms, early_);
      for (Operation* op : phase.softmax) band_.clone(*op);
    }
    if (statisticsPort_) tile::ReleaseOp::create(b_, statisticsPort_, next_.statistics[0]);
    // Before the GEMMs, or ptxas would put off finishing dS until they have begun.
    acquireDs();
    writeDs(dsSlot);
    publishDs(dsSlot, {index, b_.i32(0), b_.i32(0), b_.i32(1)});

    awaitOperands(last_);
    const Values inUse = early_;
    awaitFirst();
    pingPong([&] {
      issue(last_);
      issueFirst();
    });
    wait(last_, 1);
    releaseAfter(last_, inUse);
    finishFirst();
  }

  void endItem() override {
    publishDs(b_.make<tile::AcquireOp>("slot", dsPort_), Values(4, b_.i32(0)));
  }

private:
  void readStatistics(const Phase& phase) {
    for (const tile::MapOp value : phase.statistics) readStatistic(value, next_.statistics[0]);
  }

  void issueWithAddends(ArrayRef<tile::MatmulOp> gemms) {
    for (tile::MatmulOp gemm : gemms) {
      if (plan_.addsStatistics() && llvm::is_contained(plan_.firstGemms, gemm))
        readStatistic(gemm.getAddend().getDefiningOp<tile::MapOp>(), next_.statistics[0]);
      issue(gemm);
    }
  }

  void issueFirst() {
    takeNext();
    issueWithAddends(plan_.firstGemms.front());
  }

  void finishFirst() {
    readStatistics(phases_.front());
    wait(plan_.firstGemms.front(), 0);
  }

  /// Frees each streamed operand that no GEMM reads after these.
  void releaseAfter(ArrayRef<tile::MatmulOp> gemms, ValueRange slots) {
    for (auto [stream, channel] : llvm::enumerate(plan_.early)) {
      auto reads = [&](tile::MatmulOp gemm) { return streamOf(gemm) == stream; };
      if (llvm::is_contained(gemms, *llvm::find_if(llvm::reverse(parts_.matmuls), reads)))
        release(channel, slots[stream]);
    }
  }

  /// The fence is the reader's, since ours would wait for the stores.
  void publishDs(Value slot, const Values& message) {
    tile::PostOp::create(b_, dsPort_, slot, message);
    tile::PublishOp::create(b_, dsPort_, slot, /*converged=*/true);
  }

  SmallVector<Phase> phases_;        ///< the first one's GEMM is issued an iteration early,
  SmallVector<tile::MatmulOp> last_; ///< with these
};

} // namespace

LogicalResult verifyBesideDq(const HopperPlan& plan) {
  const KernelParts& parts = plan.parts;
  auto addsStatistic = [&](tile::MatmulOp gemm) {
    return gemm.getAddend() &&
           llvm::is_contained(plan.rowStatistics, gemm.getAddend().getDefiningOp<tile::MapOp>());
  };
  if (plan.addsStatistics() && (!llvm::all_of(plan.firstGemms, addsStatistic) ||
                                plan.rowStatistics.size() != plan.firstGemms.size()))
    return parts.kernel->emitOpError(
        "can't be scheduled: each first GEMM must add one row statistic, or none may");
  if (parts.dqProducts.empty() ||
      KernelParts::loadOf(tile::AddProductOp(parts.dqProducts.front()).getB()) !=
          plan.stationary.front().load)
    return parts.kernel->emitOpError(
        "can't be scheduled with a dQ warpgroup: it has no dQ from its first stationary operand");
  return success();
}

void buildBesideDq(Builder& b, const HopperPlan& plan, Value instance) {
  BesideDq consumer(b, plan, instance);
  plan.order.whenBusy(b, [&] { consumer.run(); });
}

} // namespace attnc
