// The protocol of a ring of buffers. Whatever breaks it throws Fault. Free of MLIR.
//
// Slots are numbered from 0 in the order of acquiring, without end; slot n uses buffer n % depth.
// Every rule is about the order of events that the program itself enforces, so a fault doesn't
// depend on which instance happens to run first.
#pragma once

#include "compiler/interpreter/Tensor.h"

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace attnc::interpreter {

class Port;

struct MatrixType {
  std::int64_t rows = 0, columns = 0;
  DType element = DType::F16;
  bool operator==(const MatrixType&) const = default;
};

struct Copy {
  const void* source = nullptr; ///< only tells one from another
  Tensor::Corner corner;
  std::array<std::int64_t, 2> bounds{};
  MatrixType type;
  bool operator==(const Copy&) const = default;
};

using Message = std::array<std::int64_t, 4>;

/// One bank of a ring, as all the instances of a block see it.
struct Bank {
  struct Buffer {
    std::int64_t slot = -1;
    bool published = false, hasParts = false;
    /// Threads wrote it, and since then the writer has had no fence, or its lanes haven't met.
    bool lacksFence = false, lacksConvergence = false;
    std::int64_t copies = 0, awaits = 0, releases = 0;
    std::int64_t releasedAfter = 0; ///< the most barriers that a reader had passed on releasing
    Copy copy;
    Array contents;
    std::optional<Message> message;
    std::vector<std::pair<MatrixType, Array>> tiles;
  };

  std::string name;
  std::vector<Buffer> buffers;
  std::int64_t readers = 0;
  bool lockstep = false;
  const Port* writer = nullptr;
};

/// How far an instance has come, over all its lockstep rings.
struct Progress {
  std::int64_t barriers = 0;
  std::int64_t published = 0, completed = 0; ///< slots
  std::int64_t seen = 0;                     ///< those that were published before the last barrier
};

struct Slot {
  Port* port = nullptr;
  std::int64_t number = 0;
  bool operator==(const Slot&) const = default;
};

/// One instance's position in a bank.
class Port {
public:
  Port(Bank& bank, Progress& progress);

  [[nodiscard]] const Bank& bank() const { return bank_; }

  /// A slot may be used only with the port that gave it.
  void checkOwn(Slot slot) const;

  /// Gives nothing while the slot's last readers still have it.
  std::optional<Slot> acquire();
  /// Calls `load` for the first of the instances that make the copy.
  void copy(Slot slot, const Copy& copy, const std::function<Array()>& load);
  /// Each instance in lockstep gives one part of a matrix.
  void writePart(Slot slot, MatrixType whole, std::int64_t row, std::int64_t column,
                 const Array& part);
  void post(Slot slot, const Message& message);
  /// Gives the tile's index in the slot. Instances in lockstep put the same tiles.
  std::size_t put(Slot slot, MatrixType type, const Array& tile);
  /// Notes that threads, and no copy, wrote to the slot.
  void writeByThreads(Slot slot);
  void publish(Slot slot, bool converged);

  /// A proxy fence, for the slots that the instance is writing or holds.
  void fence();
  /// Throws Fault unless an asynchronous matmul would see what was written.
  void checkVisible(Slot slot) const;

  /// Does what precedes the barrier of a lockstep await.
  void completeCopies(std::int64_t leaving);
  /// Throws Fault unless the last barrier covered the next slot.
  void checkCovered() const;
  /// Gives nothing while the slot isn't published.
  std::optional<Slot> await();
  [[nodiscard]] Array read(Slot slot, MatrixType type) const;
  [[nodiscard]] Message fetch(Slot slot) const;
  /// The tile that was put `index`-th.
  [[nodiscard]] Array get(Slot slot, std::size_t index, MatrixType type) const;
  void release(Slot slot);

  /// What an `acquire` or `await` that gave nothing is waiting for.
  [[nodiscard]] std::string describeAcquire() const;
  [[nodiscard]] std::string describeAwait() const;
  [[nodiscard]] std::string describe(std::int64_t slot) const;

private:
  [[nodiscard]] Bank::Buffer& bufferOf(std::int64_t slot) const;
  [[nodiscard]] Bank::Buffer& acquired(Slot slot) const;
  [[nodiscard]] Bank::Buffer& held(Slot slot, const char* verb) const;

  Bank& bank_;
  Progress& progress_;
  std::int64_t acquired_ = 0, published_ = 0, awaited_ = 0;
  std::size_t puts_ = 0; ///< into the newest slot
  std::set<std::int64_t> held_, fenced_;
  /// For each buffer of a lockstep ring, its slot's place among all that the instance published.
  std::vector<std::int64_t> places_;
};

} // namespace attnc::interpreter
