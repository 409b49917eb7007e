// Runs the ops that stage 4 adds, as one instance of a role.
#pragma once

#include "compiler/interpreter/TileTask.h"

#include <deque>
#include <map>

namespace attnc::interpreter {

class Instance;

/// The work indices of one counter, over a launch.
struct WorkCounter {
  tile::NextWorkOp latest;
  std::int64_t count = 0, total = 0;
};

/// What the instances of a CTA share.
struct CtaState {
  std::int64_t index = 0;
  llvm::DenseMap<mlir::Value, WorkCounter>& counters;
  std::vector<std::unique_ptr<Instance>> instances;
  // By the op that declares the ring or scratch area, and the bank.
  std::map<std::pair<mlir::Operation*, std::int64_t>, Bank> banks;
  std::map<std::pair<mlir::Operation*, std::int64_t>, const Instance*> scratchOwners;
  std::int64_t signals = 0;
};

class Instance : public TileTask {
public:
  /// The whole CTA, which runs the ops before the first role and waits there.
  Instance(tile::KernelOp kernel, CtaState& cta, const Scope& outer);
  Instance(tile::RoleOp role, std::int64_t number, CtaState& cta, const Scope& outer);

  /// Why the instance can't get past `next()`.
  [[nodiscard]] std::string describeWait() const;
  /// Throws Error if the instance has left something unfinished. Needs the whole CTA to have
  /// ended.
  void checkEnd() const;

protected:
  bool execute(mlir::Operation* op) override;

private:
  struct MatmulInFlight {
    std::int64_t number = 0;
    mlir::Operation* op = nullptr;
    llvm::SmallVector<Slot, 2> slots;
  };

  [[nodiscard]] Port& portOf(mlir::Operation* op) const {
    return *scope_.get<Port*>(op->getOperand(0));
  }
  [[nodiscard]] Slot slotOf(mlir::Operation* op) const {
    return scope_.get<Slot>(op->getOperand(1));
  }
  [[nodiscard]] std::int32_t& countOf(mlir::Operation* op) const;
  [[nodiscard]] std::int64_t bankOf(mlir::Value bank, std::uint64_t banks) const;
  [[nodiscard]] std::int64_t peers() const;

  void perform(mlir::Operation* op);
  bool receive(mlir::Operation* op, std::optional<Slot> slot);
  bool passBarrier();
  bool await(tile::AwaitOp op);
  bool awaitCount(tile::AwaitCountOp op);
  bool waitForPingPong();
  void signalPingPong();
  void nextWork(tile::NextWorkOp op);
  void open(tile::OpenOp op);
  void write(tile::WriteOp op);
  void tabulate(tile::TabulateOp op);
  void readRow(tile::RowOp op);
  void release(tile::ReleaseOp op);
  void storeAsync(tile::StoreAsyncOp op);
  void startMatmul(tile::MatmulAsyncOp op);
  void wait(tile::WaitOp op);

  CtaState& cta_;
  tile::RoleOp role_;
  std::int64_t number_ = 0;
  std::deque<Port> ports_;
  Progress progress_;
  bool atBarrier_ = false;
  std::deque<MatmulInFlight> inFlight_;
  std::int64_t matmuls_ = 0;
  mlir::Operation* unfinishedStore_ = nullptr;
  bool playsPingPong_ = false, isIssuing_ = false;
  std::int64_t signalled_ = 0;
};

} // namespace attnc::interpreter
