// The skeleton of every consumer. It owns the work items, the ports, the ping-pong, the GEMMs and
// the hand-overs; a subclass only says in which order an item and an iteration use them.
#pragma once

#include "compiler/schedule/hopper/Hopper.h"

namespace attnc {

/// Starts `a b + addend`, where either operand may be transposed.
Value startGemm(Builder& b, llvm::StringRef name, Value a, Value matrix, bool transposeB,
                Value addend, bool transposeA = false);

/// The first three words of the message that came with a slot, and whether the fourth is set.
Values fetchMessage(Builder& b, llvm::StringRef name, llvm::StringRef flag, Value port, Value slot);

/// `count` columns of a matrix in shared memory.
Value sharedColumns(Builder& b, Value matrix, Value first, int64_t count);

class Consumer {
public:
  /// The consumer is the `instance` of its role, and has the rows and columns of instance `owner`.
  Consumer(Builder& b, const HopperPlan& plan, Value instance, Value owner);
  Consumer(const Consumer&) = delete;
  Consumer& operator=(const Consumer&) = delete;
  virtual ~Consumer() = default;

protected:
  /// Lists of values that go through a loop as one.
  using State = llvm::SmallVector<Values*>;
  static Values flatten(const State& state);
  static void unflatten(const State& state, mlir::ValueRange all);

  // ---- Work items ----

  /// Awaits the next item's place, with the first `count` of its stationary operands.
  void receiveItem(size_t count);
  /// Runs `body` with each item in `place_`.
  void forEachItem(llvm::function_ref<void()> body);
  Item currentItem();
  Item ownBand(Item item);
  void nameItem();
  /// Awaits those that didn't come with the item.
  void awaitStationary();
  void releaseStationary();
  /// Clones the ops after the loop, with stores by TMA where the schedule has them. Leaves out what
  /// takes the loop's result `foreign`.
  void cloneEpilogue(Value foreign = {});
  void finishStores();

  // ---- Iterations ----

  /// The values of the original loop that a consumer carries, at each point of its own loop.
  struct Carried {
    Values initial, inBody, yielded, results;
  };
  /// From `begin` to `end`, or as long as the producer's messages say. `isFirst` means that the
  /// item has had no iteration yet. `next_` goes round too, after `more`.
  void forEachIteration(Value begin, Value end, bool isFirst, const Carried& carried,
                        const State& more, llvm::function_ref<void(Value)> body);
  /// The index with which an item's iterations begin.
  Value firstIndex(Item item);
  /// Clones what an iteration can work out without its products, so that look-ups run under those.
  void cloneScalars(Value index, llvm::function_ref<Value()> isFirst);
  /// Whether an op of the loop is part of the softmax: no scalar, load or GEMM.
  [[nodiscard]] bool isSoftmax(mlir::Operation& op) const;

  // ---- Streamed operands ----

  Value await(llvm::StringRef name, Value port) {
    return b_.make<tile::AwaitOp>(name, port, 0, false);
  }
  Values await(llvm::ArrayRef<Channel> channels);
  void release(llvm::ArrayRef<Channel> channels, mlir::ValueRange slots);
  /// Awaits the first `count` early operands of the next iteration, which may be the next item's.
  void awaitNext(size_t count);
  /// The message that came with the first of those.
  tile::FetchOp fetchNext(llvm::StringRef name);
  /// Makes those the early operands that GEMMs read.
  void takeNext();
  /// The place among the early operands of the one that `gemm` reads.
  [[nodiscard]] size_t streamOf(tile::MatmulOp gemm) const;
  /// These await an early operand if no one has yet.
  Value slotOf(size_t stream);
  Value blockOf(tile::MatmulOp gemm);
  void releaseStream(size_t stream) { release(plan_.early[stream], early_[stream]); }

  // ---- GEMMs ----

  /// While one consumer issues GEMMs, the others run their softmax.
  void pingPong(llvm::function_ref<void()> issue);
  [[nodiscard]] size_t stationaryOf(Value matrix) const;
  Value stationaryView(size_t n);
  /// Gives the product in flight.
  Value start(tile::MatmulOp gemm);
  /// Gives the whole product, with `leaving` newer GEMMs still in flight.
  Value finish(Value pending, size_t leaving);
  /// The same, with the products in the band's mapping. One that another continues isn't waited
  /// for.
  void issue(llvm::ArrayRef<tile::MatmulOp> gemms);
  void wait(llvm::ArrayRef<tile::MatmulOp> gemms, size_t leaving);

  // ---- Hand-overs ----

  /// One consumer passes its copies of these tiles to the other.
  void handOver(bool sends, mlir::ValueRange originals);
  /// Writes the dS of each dQ product into a slot of `dsPort_`.
  tile::WriteOp writeDs(Value slot);
  tile::RowOp readStatistic(tile::MapOp original, Value slot);

  Builder& b_;
  const HopperPlan& plan_;
  const KernelParts& parts_;
  const Schedule& schedule_;
  mlir::scf::ForOp loop_;
  Value instance_;
  Band band_;
  llvm::SmallVector<const Channel*> stationary_;
  Values stationaryPorts_;
  Value statisticsPort_, dsPort_;

  // What the consumer holds at the point being built.
  Values place_, hasItem_; ///< the item's batch, head and row, and where its height varies, its end
  Values stationarySlots_, stationaryTiles_;
  Values early_, late_; ///< slots of this iteration; null until awaited
  /// What has come of the next iteration. Only a filtered one has an index, and says whether it
  /// continues the item.
  struct {
    Values slots, index, statistics, continues;
    State state() { return {&slots, &index, &statistics, &continues}; }
  } next_;

private:
  [[nodiscard]] bool isScalarWork(mlir::Operation& op) const;
  void awaitNextStationary();

  llvm::DenseMap<Value, Value> streamPorts_;
  Value pingPong_, pPort_;
};

} // namespace attnc
