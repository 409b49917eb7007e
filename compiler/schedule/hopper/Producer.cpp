// The producer: takes work items until none is left, and copies their operands into the rings.
#include "compiler/schedule/RowStatistics.h"
#include "compiler/schedule/hopper/Hopper.h"
#include "compiler/support/Places.h"

using namespace mlir;

namespace attnc {
namespace {

class Producer {
public:
  Producer(Builder& b, const HopperPlan& plan, const WorkOrder& order)
      : b_(b), plan_(plan), order_(order), parts_(plan.parts), streamPorts_(openStreams(b, plan)) {
    for (int band = 0; band < plan.schedule.bands(); ++band)
      for (const Channel& channel : plan.stationary)
        stationaryPorts_.push_back(
            b_.make<tile::OpenOp>(channel.name("Port"), channel.ring, b_.i32(band)));
    if (plan.statisticsRing)
      statisticsPort_ = b_.make<tile::OpenOp>("statisticsPort", plan.statisticsRing, b_.i32(0));
  }

  void run() {
    total_ = order_.count(b_);
    const Values past =
        b_.repeat(Values{b_.make<tile::CtaOp>("workIndex")}, [&](ValueRange workIndex) {
          const Value next = feed(workIndex.front());
          return Values{next, b_.less(next, total_)};
        });
    start(std::nullopt, b_.i32(0), past.front());
  }

private:
  /// As tile.copy takes it.
  Values placeOf(const Channel& channel, const IRMapping& at) {
    Values x = parts_.coordinates(b_, channel.load, at);
    if (!channel.packed) return x;
    const PackedRows::Span span = channel.packed->spanOf(b_, {x[0], x[1], x[2]}, x[4]);
    return {span.end, span.head, span.row};
  }

  /// Fills the next slot of `port`, or, with no place to copy from, publishes it empty.
  void send(Value port, const Channel& channel, ValueRange place, ValueRange message = {}) {
    const Value slot = b_.make<tile::AcquireOp>("slot", port);
    if (!message.empty()) tile::PostOp::create(b_, port, slot, message);
    if (!place.empty())
      tile::CopyOp::create(b_, port, slot, channel.source, place[0], place[1], place[2],
                           place.drop_front(3), channel.type, /*once=*/false, /*keeps=*/0,
                           tile::LoadOp(channel.load).getTransposed());
    tile::PublishOp::create(b_, port, slot);
  }

  void prefetch(const Channel& channel, ValueRange place) {
    if (!channel.gathers())
      tile::PrefetchOp::create(b_, channel.source, place[0], place[1], place[2]);
  }

  void sendBlocks(ArrayRef<Channel> channels, std::optional<Item> item, Value iteration,
                  ValueRange message = {}) {
    for (const Channel& channel : channels) {
      send(streamPorts_[channel.ring], channel,
           item ? placeOf(channel, parts_.at(*item, iteration)) : Values(),
           std::exchange(message, {}));
      if (item && plan_.findsAhead(channel) && !channel.passesThrough())
        parts_.prepareAfter(b_, channel.load, *item, iteration, end_);
    }
  }

  void sendRowStatistics(Item item, Value iteration) {
    const Value slot = b_.make<tile::AcquireOp>("slot", statisticsPort_);
    tabulate(b_, parts_, plan_.rowStatistics, parts_.at(item, iteration), statisticsPort_, slot);
    if (plan_.addsStatistics()) tile::FenceOp::create(b_);
    tile::PublishOp::create(b_, statisticsPort_, slot, /*converged=*/plan_.addsStatistics());
  }

  /// With a work index, the iteration starts its item.
  void sendEarly(std::optional<Item> item, Value iteration, Value workIndex = {}) {
    const Value zero = b_.i32(0);
    if (statisticsPort_ && (item || plan_.schedule.loop == Loop::DkDvDqWarpgroup))
      sendRowStatistics(item.value_or(Item{zero, zero, zero, zero}), iteration);
    const bool tells = plan_.interleaving && workIndex;
    const Values message{iteration, b_.i32(workIndex ? 0 : 1), tells ? workIndex : zero, zero};
    sendBlocks(plan_.early, item, iteration, parts_.filter || tells ? message : Values());
  }

  Values stationaryPlace(const Channel& channel, Item item, int64_t band) {
    item.row = b_.add(item.row, band * plan_.schedule.bandRows);
    return placeOf(channel, parts_.at(item));
  }

  void sendStationary(std::optional<Item> item) {
    const Values message = item ? Values{item->batch, item->head, item->row,
                                         order_.mayBeLower() ? item->rowEnd : b_.i32(1)}
                                : Values(4, b_.i32(0));
    const Value* port = stationaryPorts_.begin();
    for (int band = 0; band < plan_.schedule.bands(); ++band)
      for (const Channel& channel : plan_.stationary)
        send(*port++, channel, item ? stationaryPlace(channel, *item, band) : Values(),
             &channel == plan_.stationary.begin() ? message : Values());
  }

  /// Sends what the first GEMMs of an item need; with no item, the signal to stop.
  void start(std::optional<Item> item, Value iteration, Value workIndex) {
    if (plan_.stationaryComeEarly()) {
      sendStationary(item);
      sendEarly(item, iteration, workIndex);
      return;
    }
    // The previous item's are in use until its last iteration, so have the next ones near.
    for (int band = 0; item && band < plan_.schedule.bands(); ++band)
      for (const Channel& channel : plan_.stationary)
        prefetch(channel, stationaryPlace(channel, *item, band));
    sendEarly(item, iteration, workIndex);
    sendStationary(item);
  }

  /// Each CTA starts on the item of its own number. Equal items then go round robin, and unequal
  /// ones come from a counter, one for each that is done.
  Value nextIndex(Value workIndex) {
    if (!plan_.counter) return b_.add(workIndex, plan_.grid);
    const Value counted = b_.branch(b_.less(plan_.grid, total_), b_.i32(0), [&] {
      return Values{b_.make<tile::NextWorkOp>("counted", plan_.counter, total_)};
    })[0];
    return b_.add(counted, plan_.grid);
  }

  /// Sends each iteration after the first, with the late operands of the one before. Gives the
  /// last.
  Value sendLaterIterations(Item item, const Values& found, Value end) {
    const Value first = found.front();
    auto send = [&](Value previous, Value iteration) {
      sendBlocks(plan_.late, item, previous);
      sendEarly(item, iteration);
    };
    if (!parts_.filter) {
      b_.loop("block", b_.add(first, 1), end, {}, [&](Value iteration, ValueRange) {
        send(b_.add(iteration, -1), iteration);
        return Values();
      });
      return b_.add(end, -1);
    }
    auto after = [&](ValueRange last) {
      Values next = parts_.seekAfter(b_, item, last, end);
      next.push_back(setName(b_.less(next.front(), end), "found"));
      next.insert(next.begin(), last.front());
      return next;
    };
    return b_.loopWhile(after(found), [&](ValueRange iterations) {
      send(iterations[0], iterations[1]);
      return after(iterations.drop_front());
    })[0];
  }

  Value feed(Value workIndex) {
    Item item = order_.item(b_, workIndex);
    if (plan_.interleaving) item = plan_.interleaving->awaitUnit(b_, item);
    const Value end =
        parts_.recompute(b_, scf::ForOp(parts_.loop).getUpperBound(), parts_.at(item));
    end_ = end;
    const Values first = parts_.firstIteration(b_, item, end);
    start(item, first.front(), workIndex);
    const Value last = sendLaterIterations(item, first, end);
    const Value next = nextIndex(workIndex); // before the last copy, which waits for a slot anyway
    sendBlocks(plan_.late, item, last);
    return setName(next, "nextIndex");
  }

  Builder& b_;
  const HopperPlan& plan_;
  const WorkOrder& order_;
  const KernelParts& parts_;
  DenseMap<Value, Value> streamPorts_;
  Values stationaryPorts_; ///< band by band
  Value statisticsPort_;
  Value total_, end_; ///< of the items, and of this one's iterations
};

} // namespace

void buildProducer(Builder& b, const HopperPlan& plan) {
  const WorkOrder order = plan.order.inRole(b);
  Producer producer(b, plan, order);
  order.whenBusy(b, [&] { producer.run(); });
}

} // namespace attnc
