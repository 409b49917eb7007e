#include "compiler/schedule/hopper/Interleaving.h"

#include "compiler/support/Launches.h"
#include "compiler/support/Places.h"

using namespace mlir;

namespace attnc {
namespace {

constexpr int64_t kRows = 64, kWarps = 4, kSixteenths = 16;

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

void cloneItem(Builder& b, tile::ItemsOp items, Item item) {
  IRMapping mapping;
  mapping.map(items.getBody()->getArguments(), item.values());
  for (Operation& op : *items.getBody()) b.clone(op, mapping);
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

// An item's tiles come at least two waves before it, so that it seldom waits. From the last heads'
// first item on, all are done, since those go together.
void Interleaving::share(Builder& host, const WorkOrder& order) {
  const Value zero = host.i32(0), one = host.i32(1);
  auto over = [&](Value a, Value b) { return host.div(a, host.max(b, one)); };
  auto upOver = [&](Value a, Value b) {
    return host.fold<arith::CeilDivSIOp>(a, host.max(b, one));
  };
  auto tilesAt = [&](Value rate, Value count) {
    return host.mul(host.div(host.mul(rate, count), host.i32(kSixteenths)), 2);
  };
  const Value heads =
      items_.getSplits() ? over(items_.getHeads(), items_.getSplits()) : Value(items_.getHeads());
  units_ = setName(host.mul(items_.getBatches(), heads), "units");
  itemsPerUnit_ = setName(over(order.total(), units_), "itemsPerUnit");
  tilesPerHead_ = setName(upOver(tiles_.getRows(), host.i32(kRows)), "tilesPerHead");
  tilesPerUnit_ = setName(host.mul(over(tiles_.getHeads(), heads), tilesPerHead_), "tilesPerUnit");
  allTiles_ = setName(host.mul(units_, tilesPerUnit_), "allTiles");

  const Value even = host.mul(tilesPerUnit_, kSixteenths / 2), waves = host.mul(ctas_, 2);
  const Value span = host.add(order.span(host), itemsPerUnit_);
  const Value least = upOver(even, itemsPerUnit_);
  const Value first = host.add(tilesAt(least, host.add(waves, span)), 4); // with room for rounding
  const Value window = host.max(host.sub(order.inOrder(host), waves), zero);
  const Value rest = host.mul(host.max(host.sub(allTiles_, first), zero), kSixteenths / 2);
  preRate_ =
      setName(host.min(host.max(upOver(rest, window), least), host.mul(least, 2)), "preRate");
  ahead_ =
      setName(host.min(host.max(host.sub(allTiles_, tilesAt(preRate_, window)), first), allTiles_),
              "ahead");

  lag_ = setName(host.add(ctas_, span), "lag");
  postRate_ = setName(over(even, itemsPerUnit_), "postRate");
  postEnd_ = setName(tilesAt(postRate_, host.max(host.sub(order.total(), lag_), zero)), "postEnd");

  const auto type = attn::TensorType::get(host.getContext(), attn::Dim{1}, host.getI32Type());
  counts_ = host.make<tile::BufferOp>("counts", type, host.add(host.mul(units_, 2), allTiles_));
}

void Interleaving::cutKernels(Builder& host) const {
  tile::ClearOp::create(host, counts_);
  makeKernel(host, tiles_, ahead_, [&](Value index) { preprocess(host, index); });
  Builder b(host.getLoc(), tile::ItemsOp(tiles_).getParentOp());
  // From the last, which are the likeliest to be left, and to be in the L2 cache.
  makeKernel(b, tiles_, allTiles_, [&](Value rank) {
    const Value index = setName(b.sub(b.add(allTiles_, -1), rank), "tile");
    const Value done = b.branch(b.less(index, postEnd_), b.i32(0), [&] {
      return Values{b.make<attn::LookupOp>("done", counts_, placeOf(b, kPostprocessed, index), 1)};
    })[0];
    b.when(b.less(done, b.i32(kWarps)), [&] { cloneItem(b, tiles_, tileAt(b, index)); });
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

Item Interleaving::tileAt(Builder& b, Value index) const {
  tile::ItemsOp tiles = tiles_;
  const Value flat = b.div(index, tilesPerHead_);
  const Value row = setName(b.mul(b.rem(index, tilesPerHead_), kRows), "tileRow");
  return {setName(b.div(flat, tiles.getHeads()), "tileBatch"),
          setName(b.rem(flat, tiles.getHeads()), "tileHead"), row,
          b.min(b.add(row, kRows), tiles.getRows())};
}

void Interleaving::preprocess(Builder& b, Value index) const {
  const Item at = tileAt(b, index);
  tile::ClearRowsOp::create(b, sums_, at.batch, at.head, at.row);
  for (const tile::ItemsOp items : pre_) cloneItem(b, items, at);
}

Item Interleaving::awaitUnit(Builder& b, Item item) const {
  const Value unit = unitOf(b, item.batch, item.head);
  const Value tiles = b.min(b.sub(b.mul(b.add(unit, 1), tilesPerUnit_), ahead_), tilesPerUnit_);
  item.batch = b.make<tile::AwaitCountOp>("batch", counts_, placeOf(b, kPreprocessed, unit),
                                          b.mul(tiles, kWarps), item.batch);
  return item;
}

void Interleaving::signalAdded(Builder& b, Value batch, Value head) const {
  const Value unit = unitOf(b, batch, head);
  b.when(b.less(b.mul(unit, tilesPerUnit_), postEnd_),
         [&] { tile::SignalOp::create(b, counts_, placeOf(b, kAdded, unit), /*releases=*/true); });
}

void Interleaving::runTiles(Builder& b, Value workIndex, Value instance, int adders) const {
  auto forOwn = [&](Value turn, Value rate, Value first, Value end,
                    function_ref<void(Value)> body) {
    auto pairs = [&](Value n) {
      return b.div(b.mul(b.max(n, b.i32(0)), rate), b.i32(kSixteenths));
    };
    b.loop("pair", pairs(turn), pairs(b.add(turn, 1)), {}, [&](Value pair, ValueRange) {
      const Value index = setName(b.add(b.add(b.mul(pair, 2), instance), first), "tile");
      b.when(b.less(index, end), [&] { body(index); });
      return Values();
    });
  };
  const Value turn = setName(b.sub(workIndex, ctas_), "turn");
  forOwn(turn, preRate_, ahead_, allTiles_, [&](Value index) {
    preprocess(b, index);
    tile::SignalOp::create(b, counts_, placeOf(b, kPreprocessed, b.div(index, tilesPerUnit_)),
                           /*releases=*/true);
  });
  forOwn(b.sub(turn, lag_), postRate_, b.i32(0), postEnd_, [&](Value index) {
    const Value added =
        b.make<tile::CountOp>("added", counts_, placeOf(b, kAdded, b.div(index, tilesPerUnit_)));
    b.when(b.equal(added, b.mul(itemsPerUnit_, adders * kWarps)), [&] {
      cloneItem(b, tiles_, tileAt(b, index));
      tile::SignalOp::create(b, counts_, placeOf(b, kPostprocessed, index), /*releases=*/false);
    });
  });
}

} // namespace attnc
