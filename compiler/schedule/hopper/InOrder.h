// A consumer that runs each round in order. A gradient's accumulators and products fill its
// registers, which leaves none to hold one round's weights beside the next one's products. So a
// round takes two turns on the tensor cores, and the other consumer's turns hide what lies between
// them. This class goes through the items and rounds; HopperWhole.cpp, HopperStaggered.cpp and
// HopperDivided.cpp each fill a round.
#pragma once

#include "compiler/schedule/hopper/Hopper.h"

namespace attnc {

class InOrder {
public:
  InOrder(Builder& b, const HopperPlan& plan, Value instance);
  InOrder(const InOrder&) = delete;
  InOrder& operator=(const InOrder&) = delete;
  virtual ~InOrder() = default;

  void run();

protected:
  /// Gives the original values that go round the loop beside its own.
  virtual Values beginItem() { return {}; }
  /// Starts from `first_`, and ends with the next.
  virtual void round(Value index, Value begin) = 0;
  virtual void endItem() {}
  /// A result of the loop that another consumer works out and stores.
  virtual Value foreignResult() { return {}; }

  /// The first operand of the next round, which may be the next item's. Where rounds are filtered,
  /// it says which round that is, and whether it continues the item.
  virtual void awaitFirst();

  [[nodiscard]] size_t residentOf(Value matrix) const;
  [[nodiscard]] size_t streamOf(tile::MatmulOp matmul) const;
  Value portOf(size_t stream) { return streamPorts_[plan_.early[stream].ring]; }
  Value await(llvm::StringRef name, Value port) { return b_.make<tile::AwaitOp>(name, port, 0); }
  Value slotOf(size_t stream);
  Value residentView(size_t n);
  /// The whole of the streamed operand that a matmul reads.
  Value blockOf(tile::MatmulOp matmul);
  void takeTurn();
  void passTurn();

  /// Takes `first_` as the round's first slot.
  void beginRound();
  void cloneScalars(Value index, Value begin);
  [[nodiscard]] bool isInMiddle(mlir::Operation& op) const;
  tile::RowOp readColumns(tile::MapOp value, Value slot);

  tile::PendingType pending(int64_t columns);
  void issue(tile::MatmulOp matmul);
  /// Waits for those that no other continues.
  void wait(llvm::ArrayRef<tile::MatmulOp> matmuls, size_t leaving);
  /// Writes the crossed products' weights into a slot of `sharePort_`.
  tile::WriteOp share(Value slot);

  Builder& b_;
  const HopperPlan& plan_;
  const KernelParts& parts_;
  mlir::scf::ForOp loop_;
  Value instance_;
  Band band_;
  llvm::SmallVector<const Channel*> residents_;
  Values residentPorts_;
  Value columnPort_, sharePort_;

  // What the consumer holds at the point being built.
  Values first_, residentSlots_, slots_;

private:
  [[nodiscard]] bool isScalarWork(mlir::Operation& op) const;
  /// `first_`, then the first resident slot, the item's batch, head and row, and whether there is
  /// one.
  Values receiveItem();
  void runItem(mlir::ValueRange held);

  llvm::DenseMap<Value, Value> streamPorts_;
  Value turns_;
};

} // namespace attnc
