#include "compiler/schedule/hopper/Interleaving.h"

#include "compiler/support/Launches.h"
#include "compiler/support/Places.h"

using namespace mlir;

namespace attnc {
namespace {

constexpr int64_t kRows = 64, kWarps = 4, kSixteenths = 16;
/// With fewer queries, items are too short to hide the waits for counts.
constexpr int64_t kLeastRows = 512;

/// The pairs that come with so many work indices.
Value pairsAt(Builder& b, Value rate, Value count) {
  return b.div(b.mul(rate, count), b.i32(kSixteenths));
}

/// Those of a pointwise kernel that goes over plain tiles of a warpgroup's height.
tile::ItemsOp plainItemsOf(Operation* launch) {
  auto kernel = dyn_cast<tile::KernelOp>(launch);
  if (!kernel || !kernel.getSchedule().getFields().empty() ||
      !llvm::hasSingleElement(*kernel.getBody()))
    return {};
  auto items = dyn_cast<tile::ItemsOp>(kernel.getBody()->front());
  return items && !items.getListed() && items.getStep() == kRows ? items : nullptr;
}

/// Whether all that `items` writes is its own rows of buffers, whose other users `isAllowed`.
bool storesOwnRows(tile::ItemsOp items, function_ref<bool(Operation*)> isAllowed) {
  const ValueRange own = items.getBody()->getArguments().take_front(3);
  auto differs = [&](Operation* op) {
    auto store = dyn_cast<tile::StoreOp>(op);
    if (!store) return WalkResult(failure(isa<tile::AtomicAddOp>(op)));
    const Value buffer = tile::storageOf(store.getTarget());
    return WalkResult(success(
        buffer.getDefiningOp<tile::BufferOp>() && llvm::equal(op->getOperands().slice(2, 3), own) &&
        llvm::all_of(buffer.getUsers(), [&](Operation* user) {
          return user == op || user == store.getTarget().getDefiningOp() || isAllowed(user);
        })));
  };
  return !items.walk(differs).wasInterrupted();
}

/// Whether `items` uses anything that `kernel` stores to.
bool needsResultOf(tile::ItemsOp items, Operation* kernel) {
  auto isUsed = [&](tile::StoreOp store) {
    return WalkResult(failure(llvm::any_of(tile::storageOf(store.getTarget()).getUsers(),
                                           [&](Operation* op) { return items->isAncestor(op); })));
  };
  return kernel->walk(isUsed).wasInterrupted();
}

/// All that writes nothing comes first, so that the loads of both are in flight at once.
void cloneItems(Builder& b, tile::ItemsOp items, const std::array<Item, 2>& pair) {
  std::array<IRMapping, 2> mappings;
  for (auto [mapping, item] : llvm::zip(mappings, pair))
    mapping.map(items.getBody()->getArguments(), item.values());
  auto isStore = [](tile::StoreOp) { return WalkResult::interrupt(); };
  for (const bool stores : {false, true})
    for (Operation& op : *items.getBody())
      for (IRMapping& mapping : mappings)
        if (op.walk(isStore).wasInterrupted() == stores) b.clone(op, mapping);
}

/// A stage 3 kernel like that of `model`, with `count` work items.
void makeKernel(Builder& host, tile::ItemsOp model, Value count, function_ref<void(Value)> body) {
  const Builder::Guard guard(host);
  const Value one = host.i32(1), rows = host.i32(kRows);
  auto kernel =
      tile::KernelOp::create(host, model.getParentOp().getSchedule(), Value(), 1, IntegerAttr());
  host.enter(kernel.getBodyRegion());
  auto items = tile::ItemsOp::create(host, count, one, rows, kRows, Value(), Value(), Value());
  body(host.enter(items.getBodyRegion(), {"tile", "", "", ""})->getArgument(0));
}

} // namespace

Interleaving::Interleaving(const KernelParts& parts, Value sums, tile::KernelOp post)
    : items_(parts.items), tiles_(plainItemsOf(post)), sums_(sums) {}

std::optional<Interleaving> Interleaving::of(Builder& host, const KernelParts& parts,
                                             const WorkOrder& order, Value ctas) {
  if (parts.dqProducts.empty() || !order.goesByHeads()) return std::nullopt;
  tile::AddProductOp dq = parts.dqProducts.front();
  Operation* const kernel = parts.kernel;
  const SmallVector<Operation*> launches = launchesOf(kernel->getParentOfType<attn::GraphOp>());
  const auto* const own = llvm::find(launches, kernel);
  if (own == launches.begin() || own + 1 == launches.end()) return std::nullopt;
  auto clear = dyn_cast<tile::ClearOp>(own[-1]);
  tile::ItemsOp post = plainItemsOf(own[1]);
  auto isLater = [&](Operation* user) {
    return kernel->isBeforeInBlock(kernel->getBlock()->findAncestorOpInBlock(*user));
  };
  if (!clear || clear.getBuffer() != dq.getSums() || !post ||
      post.getOps<tile::CollectOp>().empty() || !storesOwnRows(post, isLater) ||
      needsResultOf(post, kernel) ||
      dq.getBatch() != tile::ItemsOp(parts.items).getBody()->getArgument(0))
    return std::nullopt;

  Interleaving self(parts, dq.getSums(), post.getParentOp());
  auto readsOwnUnit = [&](Operation* user) {
    auto lookup = dyn_cast<attn::LookupOp>(user);
    if (!kernel->isAncestor(user)) return isLater(user) && !post->isAncestor(user);
    return lookup && lookup.getIndices()[0] == dq.getBatch() &&
           lookup.getIndices()[1] == dq.getHead();
  };
  for (Operation* launch : llvm::reverse(ArrayRef(launches.begin(), own - 1))) {
    tile::ItemsOp pre = plainItemsOf(launch);
    if (!pre || !llvm::equal(pre->getOperands(), post->getOperands()) ||
        !storesOwnRows(pre, readsOwnUnit))
      break;
    self.pre_.push_back(pre);
  }

  clear.erase();
  while (kernel->getNextNode() != own[1]) kernel->getNextNode()->moveBefore(kernel);
  self.ctas_ = ctas;
  self.share(host, order);
  self.cutKernels(host);
  return self;
}

// An item's pairs come at least two waves before it, so that it seldom waits. From the last heads'
// first item on, all are done, since those go together.
void Interleaving::share(Builder& host, const WorkOrder& order) {
  const Value zero = host.i32(0), one = host.i32(1);
  auto over = [&](Value a, Value b) { return host.div(a, host.max(b, one)); };
  auto upOver = [&](Value a, Value b) {
    return host.fold<arith::CeilDivSIOp>(a, host.max(b, one));
  };
  const Value heads =
      items_.getSplits() ? over(items_.getHeads(), items_.getSplits()) : Value(items_.getHeads());
  units_ = setName(host.mul(items_.getBatches(), heads), "units");
  itemsPerUnit_ = setName(over(order.total(), units_), "itemsPerUnit");
  pairsPerHead_ = setName(upOver(tiles_.getRows(), host.i32(2 * kRows)), "pairsPerHead");
  pairsPerUnit_ = setName(host.mul(over(tiles_.getHeads(), heads), pairsPerHead_), "pairsPerUnit");
  allPairs_ = setName(host.mul(units_, pairsPerUnit_), "allPairs");

  // The items that can take any.
  const Value isLong = host.min(over(tiles_.getRows(), host.i32(kLeastRows)), one);
  const Value waves = host.mul(ctas_, 2), span = host.add(order.span(host), itemsPerUnit_);
  lag_ = setName(host.add(ctas_, span), "lag");
  const Value early = host.mul(host.max(host.sub(order.inOrder(host), waves), zero), isLong);
  const Value late = host.mul(host.max(host.sub(order.total(), lag_), zero), isLong);

  const Value even = host.mul(pairsPerUnit_, kSixteenths), least = upOver(even, itemsPerUnit_);
  const Value first = host.add(pairsAt(host, least, host.add(waves, span)), 2); // for rounding
  const Value rest = host.mul(host.max(host.sub(allPairs_, first), zero), kSixteenths);
  preRate_ = setName(host.min(host.max(upOver(rest, early), least), host.mul(least, 2)), "preRate");
  ahead_ = setName(
      host.min(host.max(host.sub(allPairs_, pairsAt(host, preRate_, early)), first), allPairs_),
      "ahead");
  postRate_ = setName(over(even, itemsPerUnit_), "postRate");
  postEnd_ = setName(pairsAt(host, postRate_, late), "postEnd");

  const auto type = attn::TensorType::get(host.getContext(), attn::Dim{1}, host.getI32Type());
  counts_ = host.make<tile::BufferOp>("counts", type, host.add(host.mul(units_, 2), allPairs_));
}

void Interleaving::cutKernels(Builder& host) const {
  tile::ClearOp::create(host, counts_);
  makeKernel(host, tiles_, ahead_, [&](Value index) { preprocess(host, index); });
  Builder b(host.getLoc(), tile::ItemsOp(tiles_).getParentOp());
  // From the last, which are the likeliest to be left, and to be in the L2 cache.
  makeKernel(b, tiles_, allPairs_, [&](Value rank) {
    const Value index = setName(b.sub(b.add(allPairs_, -1), rank), "pair");
    const Value done = b.branch(b.less(index, postEnd_), b.i32(0), [&] {
      return Values{b.make<attn::LookupOp>("done", counts_, placeOf(b, kPostprocessed, index), 1)};
    })[0];
    b.when(b.less(done, b.i32(kWarps)), [&] { cloneItems(b, tiles_, pairAt(b, index)); });
  });
}

void Interleaving::finish() {
  for (tile::ItemsOp items : pre_) items.getParentOp().erase();
  tiles_.getParentOp().erase();
}

Value Interleaving::placeOf(Builder& b, Count count, Value index) const {
  return b.add(b.mul(units_, count), index);
}

Value Interleaving::unitOf(Builder& b, Value batch, Value head) const {
  tile::ItemsOp items = items_;
  const Value flat = b.add(b.mul(batch, items.getHeads()), head);
  return setName(items.getSplits() ? b.div(flat, items.getSplits()) : flat, "unit");
}

// Where a head's tiles are odd, the last is done twice.
std::array<Item, 2> Interleaving::pairAt(Builder& b, Value index) const {
  tile::ItemsOp tiles = tiles_;
  const Value flat = b.div(index, pairsPerHead_);
  const Value batch = setName(b.div(flat, tiles.getHeads()), "pairBatch");
  const Value head = setName(b.rem(flat, tiles.getHeads()), "pairHead");
  const Value first = setName(b.mul(b.rem(index, pairsPerHead_), 2 * kRows), "pairRow");
  const Value next = b.add(first, kRows);
  auto from = [&](Value row) {
    return Item{batch, head, row, b.min(b.add(row, kRows), tiles.getRows())};
  };
  return {from(first), from(b.select(b.less(next, tiles.getRows()), next, first))};
}

void Interleaving::preprocess(Builder& b, Value index) const {
  const std::array<Item, 2> pair = pairAt(b, index);
  for (const tile::ItemsOp items : pre_) cloneItems(b, items, pair);
  for (const Item& at : pair) tile::ClearRowsOp::create(b, sums_, at.batch, at.head, at.row);
}

Item Interleaving::awaitUnit(Builder& b, Item item) const {
  const Value unit = unitOf(b, item.batch, item.head);
  const Value pairs = b.min(b.sub(b.mul(b.add(unit, 1), pairsPerUnit_), ahead_), pairsPerUnit_);
  item.batch = b.make<tile::AwaitCountOp>("batch", counts_, placeOf(b, kPreprocessed, unit),
                                          b.mul(pairs, kWarps), item.batch);
  return item;
}

void Interleaving::signalAdded(Builder& b, Value batch, Value head) const {
  const Value unit = unitOf(b, batch, head);
  b.when(b.less(b.mul(unit, pairsPerUnit_), postEnd_),
         [&] { tile::SignalOp::create(b, counts_, placeOf(b, kAdded, unit), /*releases=*/true); });
}

// Either waits twice for memory, so each consumer takes one kind.
void Interleaving::runPairs(Builder& b, Value workIndex, Value instance, int adders) const {
  auto forEach = [&](Value turn, Value rate, Value first, Value end,
                     function_ref<void(Value)> body) {
    auto from = [&](Value n) { return b.add(pairsAt(b, rate, b.max(n, b.i32(0))), first); };
    return b.loop("pair", from(turn), b.min(from(b.add(turn, 1)), end), {},
                  [&](Value index, ValueRange) {
                    body(index);
                    return Values();
                  });
  };
  auto countOf = [&](Count count, Value index) {
    return placeOf(b, count, b.div(index, pairsPerUnit_));
  };
  auto pre = [&](Value index) {
    preprocess(b, index);
    tile::SignalOp::create(b, counts_, countOf(kPreprocessed, index), /*releases=*/true);
  };
  auto post = [&](Value index) {
    const Value added = b.make<tile::CountOp>("added", counts_, countOf(kAdded, index));
    b.when(b.equal(added, b.mul(itemsPerUnit_, adders * kWarps)), [&] {
      cloneItems(b, tiles_, pairAt(b, index));
      tile::SignalOp::create(b, counts_, placeOf(b, kPostprocessed, index), /*releases=*/false);
    });
  };
  const Value turn = setName(b.sub(workIndex, ctas_), "turn");
  b.choose(
      b.equal(instance, b.i32(0)), [&] { return forEach(turn, preRate_, ahead_, allPairs_, pre); },
      [&] { return forEach(b.sub(turn, lag_), postRate_, b.i32(0), postEnd_, post); });
}

} // namespace attnc
