// The producer: takes work items until none is left, and copies their operands into the rings.
#include "compiler/schedule/hopper/Hopper.h"
#include "compiler/support/Places.h"

#include <mlir/Transforms/RegionUtils.h>

using namespace mlir;

namespace attnc {
namespace {

class Producer {
public:
  Producer(Builder& b, const HopperPlan& plan)
      : b_(b), plan_(plan), parts_(plan.parts), streamPorts_(openStreams(b, plan)) {
    for (int band = 0; band < plan.schedule.bands(); ++band)
      for (const Channel& channel : plan.stationary)
        residentPorts_.push_back(
            b_.make<tile::OpenOp>(channel.name("Port"), channel.ring, b_.i32(band)));
    if (plan.statisticsRing)
      columnPort_ = b_.make<tile::OpenOp>("columnPort", plan.statisticsRing, b_.i32(0));
  }

  void run() {
    total_ = plan_.order.count(b_);
    b_.repeat(Values{b_.make<tile::BlockOp>("ticket")}, [&](ValueRange ticket) {
      const Value next = feed(ticket.front());
      return Values{next, b_.less(next, total_)};
    });
    start(std::nullopt, b_.i32(0));
  }

private:
  /// Fills the next slot of `port`, or, with no place to copy from, publishes it empty.
  void send(Value port, const Channel& channel, ValueRange place, ValueRange message = {}) {
    const Value slot = b_.make<tile::AcquireOp>("slot", port);
    if (!message.empty()) tile::PostOp::create(b_, port, slot, message);
    if (!place.empty())
      tile::CopyOp::create(b_, port, slot, channel.source, place[0], place[1], place[2],
                           place.drop_front(3), channel.type);
    tile::PublishOp::create(b_, port, slot);
  }

  void sendRound(ArrayRef<Channel> channels, std::optional<Item> item, Value round,
                 ValueRange message = {}) {
    for (const Channel& channel : channels) {
      send(streamPorts_[channel.ring], channel,
           item ? parts_.coordinates(b_, channel.load, parts_.at(*item, round)) : Values(),
           std::exchange(message, {}));
      if (item && plan_.findsAhead(channel) && !isDequantized(channel.source))
        parts_.prepareAfter(b_, channel.load, *item, round, end_);
    }
  }

  void sendColumnValues(Item item, Value round) {
    const Value slot = b_.make<tile::AcquireOp>("slot", columnPort_);
    for (auto [index, original] : llvm::enumerate(plan_.rowStatistics)) {
      tile::MapOp map = original;
      auto own = [&](Value value) { return parts_.recompute(b_, value, parts_.at(item, round)); };
      IRMapping mapping;
      visitUsedValuesDefinedAbove(
          map.getBodyRegion(), [&](OpOperand* use) { mapping.map(use->get(), own(use->get())); });
      auto op = tile::TabulateOp::create(
          b_, columnPort_, slot, own(map.getInputs()[0].getDefiningOp<tile::IotaOp>().getFirst()),
          index, map.getResult().getType());
      map.getBodyRegion().cloneInto(&op.getBodyRegion(), mapping);
    }
    if (plan_.addsStatistics()) tile::FenceOp::create(b_);
    tile::PublishOp::create(b_, columnPort_, slot, /*converged=*/plan_.addsStatistics());
  }

  void sendEarly(std::optional<Item> item, Value round, bool continues) {
    const Value zero = b_.i32(0);
    if (columnPort_ && (item || plan_.schedule.loop == Loop::DkDvDqWarpgroup))
      sendColumnValues(item.value_or(Item{zero, zero, zero, zero}), round);
    sendRound(plan_.early, item, round,
              parts_.filter ? Values{round, b_.i32(continues ? 1 : 0), zero, zero} : Values());
  }

  Values residentPlace(const Channel& channel, Item item, int64_t band) {
    item.row = b_.add(item.row, band * plan_.schedule.bandRows);
    return parts_.coordinates(b_, channel.load, parts_.at(item));
  }

  void sendResidents(std::optional<Item> item) {
    const Values message =
        item ? Values{item->batch, item->head, item->row, b_.i32(1)} : Values(4, b_.i32(0));
    const Value* port = residentPorts_.begin();
    for (int band = 0; band < plan_.schedule.bands(); ++band)
      for (const Channel& channel : plan_.stationary)
        send(*port++, channel, item ? residentPlace(channel, *item, band) : Values(),
             &channel == plan_.stationary.begin() ? message : Values());
  }

  /// Sends what the first heads of an item need; with no item, the signal to stop.
  void start(std::optional<Item> item, Value round) {
    if (plan_.stationaryComeEarly()) {
      sendResidents(item);
      sendEarly(item, round, /*continues=*/false);
      return;
    }
    // The previous item's are in use until its last round, so have the next ones near.
    for (int band = 0; item && band < plan_.schedule.bands(); ++band)
      for (const Channel& channel : plan_.stationary) {
        const Values place = residentPlace(channel, *item, band);
        if (place.size() == 3)
          tile::PrefetchOp::create(b_, channel.source, place[0], place[1], place[2]);
      }
    sendEarly(item, round, /*continues=*/false);
    sendResidents(item);
  }

  /// Each block starts on the item of its own number. Unequal items are then claimed, one for each
  /// that is done, and equal ones dealt round.
  Value nextTicket(Value ticket) {
    if (!plan_.counter) return b_.add(ticket, plan_.grid);
    const Value claimed = b_.branch(b_.less(plan_.grid, total_), b_.i32(0), [&] {
      return Values{b_.make<tile::ClaimOp>("claimed", plan_.counter, total_)};
    })[0];
    return b_.add(claimed, plan_.grid);
  }

  /// Sends each round after the first, with the tails' operands of the one before. Gives the last.
  Value sendLaterRounds(Item item, Value first, Value end) {
    auto send = [&](Value previous, Value round) {
      sendRound(plan_.late, item, previous);
      sendEarly(item, round, /*continues=*/true);
    };
    if (!parts_.filter) {
      b_.loop("block", b_.add(first, 1), end, {}, [&](Value round, ValueRange) {
        send(b_.add(round, -1), round);
        return Values();
      });
      return b_.add(end, -1);
    }
    auto after = [&](Value round) {
      const Value next = parts_.seek(b_, item, b_.add(round, 1), end);
      return Values{round, next, setName(b_.less(next, end), "found")};
    };
    return b_.loopWhile(after(first), [&](ValueRange rounds) {
      send(rounds[0], rounds[1]);
      return after(rounds[1]);
    })[0];
  }

  Value feed(Value ticket) {
    const Item item = plan_.order.item(b_, ticket);
    const Value end =
        parts_.recompute(b_, scf::ForOp(parts_.loop).getUpperBound(), parts_.at(item));
    end_ = end;
    const Value first = parts_.firstRound(b_, item, end);
    start(item, first);
    const Value last = sendLaterRounds(item, first, end);
    const Value next = nextTicket(ticket); // before the last copy, which waits for a slot anyway
    sendRound(plan_.late, item, last);
    return setName(next, "nextTicket");
  }

  Builder& b_;
  const HopperPlan& plan_;
  const KernelParts& parts_;
  DenseMap<Value, Value> streamPorts_;
  Values residentPorts_; ///< band by band
  Value columnPort_;
  Value total_, end_; ///< of the items, and of this one's rounds
};

} // namespace

void buildProducer(Builder& b, const HopperPlan& plan) {
  Producer producer(b, plan);
  plan.order.whenBusy(b, [&] { producer.run(); });
}

} // namespace attnc
