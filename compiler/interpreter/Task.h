// One thread of control in the IR: scalar ops and `scf`. Subclasses add the other ops.
#pragma once

#include "compiler/interpreter/Scope.h"

namespace attnc::interpreter {

/// Its whole state is its scope and its next op, so it can stop at any op and go on later.
class Task {
public:
  /// `who` names the task in errors, and may be empty.
  Task(mlir::Block& body, const Scope& outer, llvm::ArrayRef<std::int64_t> arguments = {},
       std::string who = {});
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  /// Runs until the task ends or must wait, and says whether it got any further.
  bool run();

  /// The op at which the task waits, or null once it has ended.
  [[nodiscard]] mlir::Operation* next() const { return next_; }
  [[nodiscard]] const std::string& who() const { return who_; }
  [[nodiscard]] const Scope& scope() const { return scope_; }

protected:
  /// Does an op, or gives false if it must wait, to be called with that op again. Throws Fault.
  virtual bool execute(mlir::Operation* op) = 0;

  Scope scope_;

private:
  bool step(mlir::Operation* op);
  void forward(mlir::ValueRange from, mlir::ValueRange to);
  void enter(mlir::Region& region, mlir::ValueRange arguments);
  void leave(mlir::Operation* op, mlir::ValueRange results);
  void iterate(mlir::scf::ForOp loop, mlir::ValueRange carried, bool first);

  mlir::Operation* next_;
  std::string who_;
};

} // namespace attnc::interpreter
