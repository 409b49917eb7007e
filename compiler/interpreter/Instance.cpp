#include "compiler/interpreter/Instance.h"

#include "compiler/interpreter/Scalars.h"

#include "compiler/interpreter/Sums.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace attnc::interpreter {
namespace {

MatrixType matrixTypeOf(Type type) {
  const tile::Matrix matrix = tile::matrixOf(type);
  return {matrix.rows, matrix.columns, elementTypeOf(type)};
}

} // namespace

Instance::Instance(tile::KernelOp kernel, CtaState& cta, const Scope& outer)
    : TileTask(*kernel.getBody(), outer, {}, fmt::format("CTA {}", cta.index)), cta_(cta) {}

Instance::Instance(tile::RoleOp role, int64_t number, CtaState& cta, const Scope& outer)
    : TileTask(*role.getBody(), outer, number,
               fmt::format("role \"{}\", instance {} of CTA {},", role.getName().str(), number,
                           cta.index)),
      cta_(cta), role_(role), number_(number) {}

bool Instance::execute(Operation* op) {
  if (isa<tile::RoleOp>(op)) return false;
  if (isa<tile::AcquireOp>(op)) return receive(op, portOf(op).acquire());
  if (auto arrival = dyn_cast<tile::AwaitOp>(op)) return await(arrival);
  if (isa<tile::BarrierOp>(op)) return passBarrier();
  if (isa<tile::PingPongWaitOp>(op)) return waitForPingPong();
  if (auto wait = dyn_cast<tile::AwaitCountOp>(op)) return awaitCount(wait);
  perform(op);
  return true;
}

/// Does an op that never waits for another instance.
void Instance::perform(Operation* any) {
  llvm::TypeSwitch<Operation*>(any)
      .Case<tile::RingOp, tile::ScratchOp, tile::StartOp, tile::PrefetchOp, tile::PrefetchRowsOp>(
          [](auto) {})
      .Case([&](tile::CtaOp op) { scope_.bind(op, Array::ofInteger(cta_.index)); })
      .Case([&](tile::NextWorkOp op) { nextWork(op); })
      .Case([&](tile::SignalOp op) { countOf(op) += static_cast<int32_t>(role_.getWarps()); })
      .Case([&](tile::CountOp op) { scope_.bind(op, Array::ofInteger(countOf(op))); })
      .Case([&](tile::OpenOp op) { open(op); })
      .Case([&](tile::CopyOp op) {
        const Copy copy{op.getSource().getAsOpaquePointer(), cornerOf(op), boundsOf(op.getBounds()),
                        matrixTypeOf(op.getMatrix())};
        portOf(op).copy(slotOf(op), copy, [&] { return load(op, op.getMatrix()); });
      })
      .Case([&](tile::PostOp op) {
        Message message{};
        for (auto [word, value] : llvm::zip_equal(message, op.getMessage()))
          word = scope_.integer(value);
        portOf(op).post(slotOf(op), message);
      })
      .Case([&](tile::PublishOp op) { portOf(op).publish(slotOf(op), op.getConverged()); })
      .Case([&](tile::FenceOp) { llvm::for_each(ports_, std::mem_fn(&Port::fence)); })
      .Case([&](tile::FetchOp op) {
        for (auto [word, value] : llvm::zip_equal(portOf(op).fetch(slotOf(op)), op.getResults()))
          scope_.bind(value, Array::ofInteger(word));
      })
      .Case([&](tile::PutOp op) {
        for (const Value tile : op.getTiles())
          portOf(op).put(slotOf(op), matrixTypeOf(tile.getType()), scope_.array(tile));
      })
      .Case([&](tile::GetOp op) {
        for (auto [index, tile] : llvm::enumerate(op.getTiles()))
          scope_.bind(tile, portOf(op).get(slotOf(op), index, matrixTypeOf(tile.getType())));
      })
      .Case([&](tile::WriteOp op) { write(op); })
      .Case([&](tile::WritePartOp op) {
        portOf(op).writePart(slotOf(op), matrixTypeOf(op.getMatrix()), scope_.integer(op.getRow()),
                             scope_.integer(op.getColumn()), scope_.array(op.getValue()));
      })
      .Case([&](tile::AddProductOp op) {
        if (number_ == peers() - 1) TileTask::execute(op); // for them all
      })
      .Case<tile::SelectOp, tile::StoreSelectedOp, tile::StoreKthOp>([&](Operation* op) {
        if (number_ == 0) TileTask::execute(op); // for them all
      })
      .Case([&](tile::TabulateOp op) { tabulate(op); })
      .Case([&](tile::RowOp op) { readRow(op); })
      .Case([&](tile::AddOp op) {
        Tensor::Corner corner = cornerOf(op);
        corner.column = scope_.integer(op.getColumn());
        if (corner.column % 16 != 0)
          throw Fault("is misaligned: column {} must be a multiple of 16", corner.column);
        addTile(scope_.tensor(op.getSums()), corner, scope_.integer(op.getEnd()),
                scope_.array(op.getValue()));
      })
      .Case([&](tile::ViewOp op) {
        portOf(op).checkOwn(slotOf(op));
        scope_.bind(op, SharedView{slotOf(op), matrixTypeOf(op.getType())});
      })
      .Case([&](tile::SplitFloatsOp op) { scope_.bind(op, scope_.get<SharedView>(op.getInput())); })
      .Case([&](tile::ReleaseOp op) { release(op); })
      .Case([&](tile::StoreAsyncOp op) { storeAsync(op); })
      .Case([&](tile::FinishStoresOp) { unfinishedStore_ = nullptr; })
      .Case([&](tile::MatmulAsyncOp op) { startMatmul(op); })
      .Case([&](tile::WaitOp op) { wait(op); })
      .Case([&](tile::PingPongOp) { playsPingPong_ = true; })
      .Case([&](tile::PingPongSignalOp) { signalPingPong(); })
      .Default([&](Operation* op) { TileTask::execute(op); });
}

int64_t Instance::bankOf(Value bank, uint64_t banks) const {
  const int64_t index = scope_.integer(bank);
  if (index < 0 || index >= static_cast<int64_t>(banks))
    throw Fault("uses bank {}, which is out of range: there are {}", index, banks);
  return index;
}

int64_t Instance::peers() const { return static_cast<int64_t>(tile::RoleOp(role_).getCount()); }

void Instance::nextWork(tile::NextWorkOp op) {
  WorkCounter& taken = cta_.counters[op.getCounter()];
  const int64_t total = scope_.integer(op.getTotal());
  if (taken.latest && total != taken.total)
    throw Fault("gives a total of {}, but an earlier tile.next_work gave {}", total, taken.total);
  if (taken.count >= total) throw Fault("takes more than the total of {} work indices", total);
  scope_.bind(op, Array::ofInteger(taken.count));
  taken = {op, taken.count + 1, total};
}

int32_t& Instance::countOf(Operation* op) const {
  return countAt(scope_.tensor(op->getOperand(0)), scope_.integer(op->getOperand(1)));
}

bool Instance::awaitCount(tile::AwaitCountOp op) {
  if (countOf(op) < scope_.integer(op.getLeast())) return false;
  scope_.bind(op, scope_.array(op.getPassed()));
  return true;
}

// ---- Rings -------------------------------------------------------------------------------------

void Instance::open(tile::OpenOp op) {
  tile::RingOp ring = tile::ringOf(op);
  const int64_t index = bankOf(op.getBank(), ring.getBanks());
  Bank& bank = cta_.banks[{ring, index}];
  if (bank.buffers.empty()) {
    const auto readers = static_cast<int64_t>(ring.getReaders());
    bank = {.name = fmt::format("bank {} of the ring at {}", index, placeOf(ring)),
            .buffers = std::vector<Bank::Buffer>(ring.getDepth()),
            .readers = ring.getLockstep() ? peers() : readers,
            .lockstep = ring.getLockstep()};
  }
  scope_.bind(op, &ports_.emplace_back(bank, progress_));
}

bool Instance::receive(Operation* op, std::optional<Slot> slot) {
  if (slot) scope_.bind(op->getResult(0), *slot);
  return slot.has_value();
}

bool Instance::passBarrier() {
  if (!atBarrier_) ++progress_.barriers;
  atBarrier_ = llvm::any_of(cta_.instances, [&](const std::unique_ptr<Instance>& other) {
    return other->role_ == role_ && other->progress_.barriers < progress_.barriers;
  });
  return !atBarrier_;
}

bool Instance::await(tile::AwaitOp op) {
  Port& port = portOf(op);
  if (op.getCovered()) {
    port.checkCovered();
  } else if (port.bank().lockstep) {
    if (!atBarrier_) port.completeCopies(static_cast<int64_t>(op.getLeaving()));
    if (!passBarrier()) return false;
  }
  return receive(op, port.await());
}

void Instance::write(tile::WriteOp op) {
  const MatrixType type = matrixTypeOf(op.getMatrix());
  Array whole(DType::F32, type.rows, type.columns);
  Array::Columns columns{.count = tile::kPanelColumns};
  for (const Value tile : op.getTiles()) {
    whole.copyColumns(scope_.array(tile), columns);
    columns.to += columns.count;
  }
  portOf(op).copy(slotOf(op), {.type = type}, [&] { return whole; });
  portOf(op).writeByThreads(slotOf(op));
}

void Instance::tabulate(tile::TabulateOp op) {
  const MatrixType type = matrixTypeOf(op.getRow());
  const Array columns = Array::iota(scope_.integer(op.getFirst()), 1, type.columns);
  const size_t index = portOf(op).put(
      slotOf(op), type,
      evaluateRegion(op.getBodyRegion(), columns, {2, {}, {1, type.columns}}, scope_));
  portOf(op).writeByThreads(slotOf(op));
  if (index != op.getIndex())
    throw Fault("gives row {} of its slot, where row {} is next", op.getIndex(), index);
}

void Instance::readRow(tile::RowOp op) {
  MatrixType whole = matrixTypeOf(op.getType());
  const int64_t columns = whole.columns, half = op.getHalf() ? bankOf(op.getHalf(), 2) : 0;
  if (op.getHalf()) whole.columns *= 2;
  scope_.bind(
      op, portOf(op).get(slotOf(op), op.getIndex(), whole).slice(0, half * columns, 1, columns));
}

void Instance::release(tile::ReleaseOp op) {
  const Slot slot = slotOf(op);
  for (const MatmulInFlight& matmul : inFlight_)
    if (llvm::is_contained(matmul.slots, slot))
      throw Fault("releases {}, which the matmul in flight from {} still reads",
                  slot.port->describe(slot.number), placeOf(matmul.op));
  portOf(op).release(slot);
}

// ---- Asynchronous stores and matmuls -----------------------------------------------------------
// They take effect at once. The checks see to it that no program can tell.

void Instance::storeAsync(tile::StoreAsyncOp op) {
  auto scratch = op.getScratch().getDefiningOp<tile::ScratchOp>();
  const int64_t bank = bankOf(op.getBank(), scratch.getBanks());
  const Instance* owner = cta_.scratchOwners.try_emplace({scratch, bank}, this).first->second;
  if (owner != this) throw Fault("uses scratch bank {}, which {} also uses", bank, owner->who());
  store(op);
  unfinishedStore_ = op;
}

void Instance::startMatmul(tile::MatmulAsyncOp op) {
  Array product =
      multiply(op.getA(), op.getB(), op.getTransposeB(), op.getAddend(), op.getTransposeA());
  MatmulInFlight matmul{matmuls_, op};
  for (const Value operand : op->getOperands())
    if (const auto* view = std::get_if<SharedView>(&scope_.item(operand)))
      matmul.slots.push_back(view->slot);
    else if (auto row = operand.getDefiningOp<tile::RowOp>())
      matmul.slots.push_back(slotOf(row));
  for (const Slot slot : matmul.slots) slot.port->checkVisible(slot);
  inFlight_.push_back(std::move(matmul));
  scope_.bind(op, PendingProduct{std::move(product), matmuls_++});
}

void Instance::wait(tile::WaitOp op) {
  while (inFlight_.size() > op.getLeaving()) inFlight_.pop_front();
  const auto& pending = scope_.get<PendingProduct>(op.getInput());
  if (!inFlight_.empty() && inFlight_.front().number <= pending.number)
    throw Fault("leaves {} in flight, which doesn't cover its matmul; it can leave at most {}",
                op.getLeaving(), matmuls_ - pending.number - 1);
  scope_.bind(op, pending.value);
}

// ---- Ping-pong ---------------------------------------------------------------------------------

bool Instance::waitForPingPong() {
  if (isIssuing_) throw Fault("waits in the ping-pong again before it has signalled");
  isIssuing_ = cta_.signals % peers() == number_;
  return isIssuing_;
}

void Instance::signalPingPong() {
  if (!isIssuing_) throw Fault("signals in the ping-pong without having waited");
  isIssuing_ = false;
  ++signalled_;
  ++cta_.signals;
}

// ---- Reports -----------------------------------------------------------------------------------

std::string Instance::describeWait() const {
  if (isa<tile::AcquireOp>(next())) return portOf(next()).describeAcquire();
  if (atBarrier_) return "waits for the other instances at a barrier";
  if (isa<tile::AwaitOp>(next())) return portOf(next()).describeAwait();
  if (auto wait = dyn_cast<tile::AwaitCountOp>(next()))
    return fmt::format("waits for a count of {}, which only later CTAs could raise from {}",
                       scope_.integer(wait.getLeast()), countOf(wait));
  const int64_t holder = cta_.signals % peers();
  const bool gone = llvm::any_of(cta_.instances, [&](const std::unique_ptr<Instance>& other) {
    return other->role_ == role_ && other->number_ == holder && !other->next();
  });
  return fmt::format("waits for instance {} to signal in the ping-pong{}", holder,
                     gone ? ", but that has ended; all must wait equally often" : "");
}

void Instance::checkEnd() const {
  if (!inFlight_.empty())
    throw errorAt(inFlight_.front().op, "is still in flight when the role ends", who());
  if (unfinishedStore_)
    throw errorAt(unfinishedStore_, "has no tile.finish_stores before the role ends", who());
  if (isIssuing_) throw errorAt(role_, "ends without its last signal in the ping-pong", who());
  if (playsPingPong_ && signalled_ * peers() != cta_.signals)
    throw errorAt(
        role_,
        fmt::format(
            "gives {} of the ping-pong's {} signals; all {} instances must wait equally often",
            signalled_, cta_.signals, peers()),
        who());
}

} // namespace attnc::interpreter
