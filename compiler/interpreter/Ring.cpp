#include "compiler/interpreter/Ring.h"

#include "compiler/interpreter/Fault.h"
#include "compiler/interpreter/Floats.h"

namespace attnc::interpreter {
namespace {

std::string spell(MatrixType type) {
  return fmt::format("{}x{}x{}", type.rows, type.columns, nameOf(type.element));
}

} // namespace

Port::Port(Bank& bank, Progress& progress)
    : bank_(bank), progress_(progress), places_(bank.buffers.size()) {}

std::optional<Slot> Port::acquire() {
  if (!bank_.lockstep && bank_.writer && bank_.writer != this)
    throw Fault("is a second writer of {}", bank_.name);
  bank_.writer = this;
  Bank::Buffer& buffer = bufferOf(acquired_);
  if (buffer.slot != acquired_) { // In lockstep, another instance may have come first.
    const bool free = buffer.slot < 0 || buffer.releases == bank_.readers;
    if (bank_.lockstep && buffer.slot >= 0 && (!free || buffer.releasedAfter >= progress_.barriers))
      throw Fault("reuses the buffer of {}, which not every instance had released before the last "
                  "barrier",
                  describe(buffer.slot));
    if (!free) return std::nullopt;
    buffer = {.slot = acquired_};
  }
  puts_ = 0;
  return Slot{this, acquired_++};
}

void Port::copy(Slot slot, const Copy& copy, const std::function<Array()>& load) {
  Bank::Buffer& buffer = acquired(slot);
  if (++buffer.copies > (bank_.lockstep ? bank_.readers : 1))
    throw Fault("fills {} a second time", describe(slot.number));
  if (buffer.copies == 1) {
    buffer.copy = copy;
    buffer.contents = load();
  } else if (buffer.copy != copy) {
    throw Fault("differs from another copy into {}; instances in lockstep make each copy together",
                describe(slot.number));
  }
}

void Port::writePart(Slot slot, MatrixType whole, int64_t row, int64_t column, const Array& part) {
  if (row < 0 || column < 0 || (row | column) % 16 != 0 || row + part.rows() > whole.rows ||
      column + part.columns() > whole.columns)
    throw Fault("is out of range or misaligned: row {}, column {} of {}", row, column,
                spell(whole));
  copy(slot, {.type = whole}, [&] {
    Array garbage(DType::F32, whole.rows, whole.columns);
    std::fill_n(garbage.row<float>(), garbage.size(), kNan);
    return garbage;
  });
  Bank::Buffer& buffer = acquired(slot);
  buffer.hasParts = true;
  for (int64_t r = 0; r < part.rows(); ++r)
    std::copy_n(part.row<float>(r), part.columns(), buffer.contents.row<float>(row + r) + column);
}

void Port::post(Slot slot, const Message& message) { acquired(slot).message = message; }

size_t Port::put(Slot slot, MatrixType type, const Array& tile) {
  auto& tiles = acquired(slot).tiles;
  if (!bank_.lockstep || puts_ == tiles.size()) tiles.emplace_back(type, tile);
  return bank_.lockstep ? puts_++ : tiles.size() - 1;
}

void Port::writeByThreads(Slot slot) {
  acquired(slot).lacksFence = acquired(slot).lacksConvergence = true;
}

void Port::fence() {
  for (int64_t slot = published_; slot < acquired_; ++slot) bufferOf(slot).lacksFence = false;
  fenced_ = held_;
}

void Port::checkVisible(Slot slot) const {
  const Bank::Buffer& buffer = held(slot, "reads");
  if (buffer.lacksFence && !fenced_.contains(slot.number))
    throw Fault("reads {}, which threads wrote, with no tile.fence before its publishing or after "
                "its awaiting",
                describe(slot.number));
  if (buffer.lacksConvergence)
    throw Fault("reads {}, which threads wrote and which wasn't published as converged",
                describe(slot.number));
}

void Port::publish(Slot slot, bool converged) {
  acquired(slot).published = true;
  if (converged) acquired(slot).lacksConvergence = false;
  if (slot.number != published_)
    throw Fault("publishes {} before slot {}; slots are published in the order of acquiring",
                describe(slot.number), published_);
  if (bank_.lockstep) places_[published_ % places_.size()] = progress_.published++;
  ++published_;
}

void Port::completeCopies(int64_t leaving) {
  progress_.completed = std::max(progress_.completed, progress_.published - leaving);
  progress_.seen = progress_.published;
  checkCovered();
}

void Port::checkCovered() const {
  const int64_t place = places_[awaited_ % places_.size()];
  if (awaited_ >= published_ || place >= progress_.seen)
    throw Fault("awaits {}, which this instance hasn't published before the barrier",
                describe(awaited_));
  const Bank::Buffer& buffer = bufferOf(awaited_);
  if (place >= progress_.completed && !buffer.hasParts && buffer.tiles.empty())
    throw Fault("leaves {} in flight, which doesn't cover {}; it can leave at most {}",
                progress_.seen - progress_.completed, describe(awaited_),
                progress_.seen - place - 1);
}

std::optional<Slot> Port::await() {
  Bank::Buffer& buffer = bufferOf(awaited_);
  if (buffer.slot < awaited_ || (buffer.slot == awaited_ && !buffer.published)) return std::nullopt;
  if (buffer.slot > awaited_ || ++buffer.awaits > bank_.readers)
    throw Fault("is one reader too many for {}, which has {}", describe(awaited_), bank_.readers);
  if (bank_.lockstep && buffer.copies % bank_.readers != 0)
    throw Fault("awaits {}, into which only {} of {} instances copied", describe(awaited_),
                buffer.copies, bank_.readers);
  held_.insert(awaited_);
  return Slot{this, awaited_++};
}

Array Port::read(Slot slot, MatrixType type) const {
  const Bank::Buffer& buffer = held(slot, "reads");
  if (buffer.copies == 0) return Array::ofFloat(kNan).broadcast(type.rows, type.columns);
  if (type != buffer.copy.type)
    throw Fault("views {} as {}, but it was filled as {}", describe(slot.number), spell(type),
                spell(buffer.copy.type));
  return buffer.contents;
}

Message Port::fetch(Slot slot) const {
  const std::optional<Message>& message = held(slot, "reads").message;
  if (!message) throw Fault("reads {}, to which nothing was posted", describe(slot.number));
  return *message;
}

Array Port::get(Slot slot, size_t index, MatrixType type) const {
  const auto& tiles = held(slot, "reads").tiles;
  if (index >= tiles.size() || tiles[index].first != type)
    throw Fault("reads a {} as tile {} of {}, where none was put", spell(type), index,
                describe(slot.number));
  return tiles[index].second;
}

void Port::release(Slot slot) {
  Bank::Buffer& buffer = held(slot, "releases");
  ++buffer.releases;
  buffer.releasedAfter = std::max(buffer.releasedAfter, progress_.barriers);
  held_.erase(slot.number);
}

std::string Port::describeAcquire() const {
  const Bank::Buffer& buffer = bufferOf(acquired_);
  return fmt::format("waits for {} of {} readers to release {}", bank_.readers - buffer.releases,
                     bank_.readers, describe(buffer.slot));
}

std::string Port::describeAwait() const {
  return fmt::format("waits for {} to be published", describe(awaited_));
}

std::string Port::describe(int64_t slot) const {
  return fmt::format("slot {} of {}", slot, bank_.name);
}

Bank::Buffer& Port::bufferOf(int64_t slot) const {
  return bank_.buffers[slot % bank_.buffers.size()];
}

void Port::checkOwn(Slot slot) const {
  if (slot.port != this)
    throw Fault("is given {}, which came from another port", slot.port->describe(slot.number));
}

Bank::Buffer& Port::acquired(Slot slot) const {
  checkOwn(slot);
  if (slot.number < published_ || slot.number >= acquired_)
    throw Fault("writes {}, which is not acquired: this instance {}", describe(slot.number),
                slot.number < published_ ? "has published it" : "only awaited it");
  return bufferOf(slot.number);
}

Bank::Buffer& Port::held(Slot slot, const char* verb) const {
  checkOwn(slot);
  if (!held_.contains(slot.number))
    throw Fault("{} {}, which this instance {}", verb, describe(slot.number),
                slot.number < awaited_ ? "has already released" : "hasn't awaited");
  return bufferOf(slot.number);
}

} // namespace attnc::interpreter
