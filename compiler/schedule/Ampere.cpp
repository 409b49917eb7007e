// The Ampere family. A CTA takes one work item, and each of its warps a band. The warps fill one
// ring together, with the streamed operands in turn, and run in lockstep: the barrier that brings
// an operand also frees the previous one's slot for the next copy. Codes that are converted on the
// way can't be copied ahead, so each such copy starts the next one's loads. Where an iteration
// holds all its operands to the end, they arrive, and are freed, together.
//
// Weights that other warps need go through a further ring: dS for dQ, which runs down all the
// bands, and P too where two warps share a band.
#include "compiler/choose/AmpereSpec.h"
#include "compiler/schedule/Band.h"
#include "compiler/schedule/Families.h"
#include "compiler/schedule/RowStatistics.h"
#include "compiler/support/Places.h"

#include <llvm/ADT/SetVector.h>

using namespace mlir;

namespace attnc {
namespace {

class AmpereScheduler {
public:
  AmpereScheduler(Builder& b, const KernelParts& parts, const Schedule& schedule)
      : b_(b), parts_(parts), schedule_(schedule), loop_(parts.loop),
        streams_(static_cast<int64_t>(parts.streamed.size())),
        held_(parts.holdsBlocks ? streams_ : 1),
        depth_(std::max<int64_t>(2 * held_,
                                 lockstepSlots(schedule, static_cast<int>(streams_),
                                               llvm::any_of(parts.streamed, [&](tile::LoadOp load) {
                                                 return converts(load);
                                               })))) {
    for (tile::MatmulOp matmul : parts.matmuls)
      if (schedule.splitsWeights() && !KernelParts::loadOf(matmul.getA()))
        exchanged_.insert(matmul.getA());
    for (tile::AddProductOp op : parts.dqProducts) exchanged_.insert(op.getA());
    if (isBackward(schedule.loop)) statistics_ = rowStatisticsOf(parts);
    statistics_.truncate(
        std::min<size_t>(statistics_.size(), kLockstepStatisticsBytes / 4 / schedule.blockN));
  }

  void run(const WorkOrder& order, const Gpu& gpu) {
    auto kernel = tile::KernelOp::create(b_, tile::KernelOp(parts_.kernel).getSchedule(),
                                         order.total(), schedule_.resident, IntegerAttr());
    b_.enter(kernel.getBodyRegion());
    Values rings;
    for (tile::LoadOp load : parts_.stationary)
      rings.push_back(ring(nameOf(load), 1, sharedTypeOf(load).getBytes()));
    int64_t slotBytes = 0;
    for (const tile::LoadOp load : parts_.streamed)
      slotBytes = std::max(slotBytes, slotTypeOf(load).getBytes());
    rings.push_back(ring("block", depth_, slotBytes));
    if (!exchanged_.empty())
      rings.push_back(ring("weights", std::ssize(exchanged_), wholeOf(exchanged_[0]).getBytes()));
    int64_t spare = sharedRoom(schedule_, gpu);
    for (const Value each : rings) spare -= each.getDefiningOp<tile::RingOp>().getBufferBytes();
    if (spare < 2 * int64_t{kLockstepStatisticsBytes}) statistics_.clear();
    if (!statistics_.empty()) rings.push_back(ring("statistics", 2, kLockstepStatisticsBytes));
    if (gpu.family == Family::Hopper) tile::StartOp::create(b_);

    auto role = tile::RoleOp::create(b_, "warp", schedule_.instances(), 1, IntegerAttr(), false);
    Band band(b_, parts_, schedule_, b_.enter(role.getBodyRegion(), {"warp"})->getArgument(0));
    Values ports;
    for (const Value ring : rings) {
      const std::string name = nameOf(ring).drop_back(strlen("Ring")).str() + "Port";
      ports.push_back(b_.make<tile::OpenOp>(name, ring, b_.i32(0)));
    }
    if (!statistics_.empty()) statisticsPort_ = ports.pop_back_val();
    if (!exchanged_.empty()) weightsPort_ = ports.pop_back_val();
    port_ = ports.pop_back_val();
    order.whenBusy(b_, [&] { runItem(band, order, ports); });
  }

private:
  void runItem(Band& band, const WorkOrder& order, ValueRange ports) {
    item_ = order.item(b_, b_.make<tile::CtaOp>("workIndex"));
    end_ = parts_.recompute(b_, loop_.getUpperBound(), parts_.at(item_));
    search_ = parts_.firstIteration(b_, item_, end_);
    begin_ = search_.front();

    for (auto [load, port] : llvm::zip(parts_.stationary, ports))
      fill(port, load, Value(), hasWork());
    const Values iterations = iterationsFrom({begin_});
    for (int64_t position = 0; position < depth_ - held_; ++position)
      fillStream(iterations, position);
    sendStatistics(begin_);
    band.begin(item_, order.rowsFrom(b_, item_.batch, item_.head,
                                     b_.add(item_.row, band.rowOffset()), schedule_.bandRows));
    for (auto [load, port] : llvm::zip(parts_.stationary, ports))
      receiveStationary(band, load, port);

    Values results = runIterations(band, iterations);
    for (auto [result, yielded] : llvm::zip(results, loop_.getYieldedValues()))
      if (takesCodes(yielded.getDefiningOp()))
        result = b_.make<tile::UnstrideOp>(nameOf(yielded), result);
    band.map(loop_.getResults(), results);
    for (Operation* op = loop_->getNextNode(); op != nullptr; op = op->getNextNode())
      band.clone(*op);
  }

  /// An item whose iterations are all filtered out loads nothing.
  Value hasWork() { return parts_.filter ? b_.less(begin_, end_) : b_.boolean(true); }

  /// What a slot holds of a load.
  [[nodiscard]] tile::SharedType slotTypeOf(tile::LoadOp load) const {
    const tile::SharedType type = sharedTypeOf(load);
    const Type codes = tile::codeOf(load.getSource());
    if (schedule_.keepsCodes == 0 || !codes || !llvm::is_contained(parts_.streamed, load))
      return type;
    return tile::SharedType::get(type.getContext(), type.getRows(), type.getColumns(), codes);
  }
  [[nodiscard]] bool converts(tile::LoadOp load) const {
    return isDequantized(load.getSource()) && attn::isHalf(slotTypeOf(load).getElementType());
  }

  [[nodiscard]] bool takesCodes(Operation* op) const {
    auto matmul = dyn_cast_if_present<tile::MatmulOp>(op);
    return matmul &&
           isa<tile::CodeType>(slotTypeOf(KernelParts::loadOf(matmul.getB())).getElementType());
  }

  Value ring(StringRef name, int64_t depth, int64_t bytes) {
    return b_.make<tile::RingOp>((name + "Ring").str(), depth, bytes, 1, schedule_.instances(),
                                 /*lockstep=*/true, IntegerAttr(), IntegerAttr());
  }

  /// A slot is published even when empty, so that each await has as many copies behind it.
  void fill(Value port, tile::LoadOp load, Value iteration, Value wanted) {
    const Value slot = b_.make<tile::AcquireOp>("slot", port);
    b_.when(wanted, [&] {
      const Values place = parts_.coordinates(b_, load, parts_.at(item_, iteration));
      tile::CopyOp::create(b_, port, slot, load.getSource(), place[0], place[1], place[2],
                           ValueRange(place).drop_front(3), slotTypeOf(load),
                           iteration && place.size() > 3 && schedule_.readsOnce != 0);
    });
    tile::PublishOp::create(b_, port, slot);
    if (iteration && converts(load)) parts_.prepareAfter(b_, load, item_, iteration, end_);
  }

  /// Extends `iterations` to all those for which the first of them starts copies.
  Values iterationsFrom(Values iterations) {
    while (static_cast<int64_t>(iterations.size()) <= (streams_ - 1 + depth_ - held_) / streams_) {
      if (parts_.filter) search_ = parts_.seekAfter(b_, item_, search_, end_);
      iterations.push_back(parts_.filter ? search_.front() : b_.add(iterations.back(), 1));
    }
    return iterations;
  }

  /// Starts the copy that lies `position` operands after the first of the first iteration.
  void fillStream(ValueRange iterations, int64_t position) {
    const Value iteration = iterations[position / streams_];
    fill(port_, parts_.streamed[position % streams_], iteration,
         position < streams_ && !parts_.filter ? b_.boolean(true) : b_.less(iteration, end_));
  }

  void sendStatistics(Value iteration) {
    if (!statisticsPort_) return;
    const Value slot = b_.make<tile::AcquireOp>("slot", statisticsPort_);
    tabulate(b_, parts_, statistics_, parts_.at(item_, iteration), statisticsPort_, slot);
    tile::PublishOp::create(b_, statisticsPort_, slot);
  }

  /// Only the first of slots that arrive together needs a barrier.
  Value await(StringRef name, Value port, int64_t leaving, bool isFirst) {
    return b_.make<tile::AwaitOp>(name, port, isFirst ? leaving : 0, /*covered=*/!isFirst);
  }

  Values runIterations(Band& band, const Values& first) {
    Values state = band.lookup(loop_.getInitArgs());
    const size_t carried = state.size();
    if (!parts_.filter)
      return b_.loop("block", begin_, end_, state, [&](Value iteration, ValueRange values) {
        return body(band, iterationsFrom({iteration}), values);
      });
    // Finding an iteration takes work, so those that are known go round the loop too.
    state.append(first);
    state.append(search_.begin() + 1, search_.end());
    state.push_back(hasWork());
    state = b_.loopWhile(state, [&](ValueRange values) {
      const ValueRange iterations = values.slice(carried, first.size());
      Values later(iterations);
      later.append(
          parts_.seekAfter(b_, item_, values.drop_front(carried + first.size() - 1), end_));
      Values next = body(band, iterations, values.take_front(carried));
      next.append(later.begin() + 1, later.end());
      next.push_back(b_.less(later[1], end_));
      return next;
    });
    state.truncate(carried);
    return state;
  }

  Value view(tile::LoadOp load, Value port, Value slot) {
    const tile::SharedType type = slotTypeOf(load);
    const Value whole = b_.make<tile::ViewOp>(nameOf(load), type, port, slot);
    if (!type.getElementType().isF32()) return whole;
    return b_.make<tile::SplitFloatsOp>(nameOf(load), whole);
  }

  void receiveStationary(Band& band, tile::LoadOp load, Value port) {
    const Value slot = await("slot", port, depth_ - held_, load == parts_.stationary.front());
    const Value whole = view(load, port, slot);
    Value rows = b_.make<tile::SliceOp>(nameOf(load), sharedTypeOf(load, schedule_.bandRows), whole,
                                        band.rowOffset(), b_.i32(0));
    if (schedule_.queryInRegisters != 0 &&
        (!schedule_.splitsWeights() || load == parts_.stationary.front()))
      rows = b_.make<tile::ReadOp>(
          nameOf(load), rows,
          llvm::any_of(load->getUsers(), [&](Operation* user) { return takesCodes(user); }));
    band.map(load.getResult(), rows);
    wholes_[load] = whole;
  }

  static tile::SharedType wholeOf(Value weights) {
    const tile::Matrix m = tile::matrixOf(weights);
    return tile::SharedType::get(weights.getContext(), m.rows, m.columns, m.elementType);
  }

  void sendWeights(Band& band, Value weights) {
    const tile::SharedType type = wholeOf(weights);
    const Value slot = b_.make<tile::AcquireOp>("slot", weightsPort_);
    tile::WritePartOp::create(b_, weightsPort_, slot, band.rowOffset(),
                              band.columnOffset(b_, type.getColumns()), band.lookup(weights), type);
    tile::PublishOp::create(b_, weightsPort_, slot);
  }

  /// Awaits all the weights, when the first is wanted. The next blocks' copies stay in flight.
  Value received(Value weights) {
    for (const Value each : ArrayRef(exchanged_.getArrayRef()).drop_front(weightsSlots_.size())) {
      weightsSlots_.push_back(await("weightsSlot", weightsPort_,
                                    depth_ - held_ + 1 + std::ssize(exchanged_),
                                    weightsSlots_.empty()));
      wholes_[each] =
          b_.make<tile::ViewOp>("weights", wholeOf(each), weightsPort_, weightsSlots_.back());
    }
    return wholes_[weights];
  }

  void multiply(Band& band, tile::MatmulOp matmul, Value block) {
    if (const Value a = matmul.getA(); schedule_.splitsWeights() && exchanged_.contains(a)) {
      const tile::SharedType whole = wholeOf(a);
      const auto type = tile::SharedType::get(b_.getContext(), schedule_.bandRows,
                                              whole.getColumns(), whole.getElementType());
      band.map(a, b_.make<tile::SliceOp>("weights", type, received(a), band.rowOffset(), b_.i32(0))
                      ->getResults());
    }
    band.map(matmul.getB(), band.streamedOperand(matmul, block));
    band.clone(*matmul);
  }

  Values body(Band& band, ValueRange iterations, ValueRange carried) {
    const Value iteration = iterations.front();
    band.map(loop_.getInductionVar(), iteration);
    band.map(loop_.getRegionIterArgs(), carried);
    Values slots;
    DenseMap<Operation*, Value> blocks;
    int64_t position = 0;
    size_t sent = 0;
    Value statistics;
    auto release = [&] {
      for (const Value slot : std::exchange(slots, {})) tile::ReleaseOp::create(b_, port_, slot);
    };
    for (Operation& op : loop_.getBody()->without_terminator()) {
      if (isa<tile::LoadOp>(op)) {
        if (blocks.contains(&op)) continue;
        release();
        const auto arriving = ArrayRef(parts_.streamed).slice(position, held_);
        for (tile::LoadOp load : arriving)
          slots.push_back(
              await((nameOf(load) + "Slot").str(), port_, depth_ - 2 * held_, slots.empty()));
        for (auto [load, slot] : llvm::zip(arriving, slots)) {
          fillStream(iterations, position++ + depth_ - held_);
          blocks[load] = view(load, port_, slot);
        }
        if (statisticsPort_ && !statistics) {
          statistics = await("statisticsSlot", statisticsPort_, 0, /*isFirst=*/false);
          sendStatistics(iterations[1]);
        }
      } else if (const auto* found = llvm::find(statistics_, dyn_cast<tile::MapOp>(op));
                 found != statistics_.end()) {
        const Value row = op.getResult(0);
        band.map(row, b_.make<tile::RowOp>(nameOf(row), band.ownPart(row.getType()),
                                           statisticsPort_, statistics, found - statistics_.begin(),
                                           schedule_.splitsWeights() ? band.columnPart() : Value())
                          ->getResults());
      } else if (auto matmul = dyn_cast<tile::MatmulOp>(op)) {
        multiply(band, matmul, blocks[KernelParts::loadOf(matmul.getB())]);
      } else if (auto dq = dyn_cast<tile::AddProductOp>(op)) {
        const Values at = band.lookup(op.getOperands().drop_front(3));
        tile::AddProductOp::create(b_, received(dq.getA()), wholes_[dq.getB()], dq.getSums(), at[0],
                                   at[1], at[2], at[3]);
      } else if (parts_.testsForFirst(op)) {
        band.map(op.getResult(0), setName(b_.equal(iteration, begin_), "isFirst"));
      } else if (!isa<tile::SliceOp>(op) || !KernelParts::loadOf(op.getResult(0))) {
        band.clone(op);
      }
      for (; sent < exchanged_.size() && !op.isBeforeInBlock(exchanged_[sent].getDefiningOp());
           ++sent)
        sendWeights(band, exchanged_[sent]);
    }
    release();
    if (statistics) tile::ReleaseOp::create(b_, statisticsPort_, statistics);
    for (const Value slot : std::exchange(weightsSlots_, {}))
      tile::ReleaseOp::create(b_, weightsPort_, slot);
    return band.lookup(loop_.getYieldedValues());
  }

  Builder& b_;
  const KernelParts& parts_;
  Schedule schedule_;
  scf::ForOp loop_;
  int64_t streams_, held_, depth_;
  Item item_;
  Value port_, weightsPort_, statisticsPort_, begin_, end_;
  llvm::SetVector<Value> exchanged_; ///< of the original's weights
  Values search_;                    ///< for the latest iteration that is known
  Values weightsSlots_;
  SmallVector<tile::MapOp> statistics_;
  DenseMap<Value, Value> wholes_; ///< in shared memory, of those and of the stationary operands
};

} // namespace

void scheduleForAmpere(Builder& b, const KernelParts& parts, const Schedule& schedule,
                       const WorkOrder& order, const Gpu& gpu) {
  AmpereScheduler(b, parts, schedule).run(order, gpu);
}

} // namespace attnc
