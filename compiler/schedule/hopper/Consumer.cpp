#include "compiler/schedule/hopper/Consumer.h"

using namespace mlir;

namespace attnc {
namespace {

void storeByTma(Builder& b, const HopperPlan& plan, tile::StoreOp store, Value instance) {
  const Value map = plan.storeMaps.lookup(store.getTarget());
  if (!map) return;
  const tile::Matrix whole = tile::matrixOf(store.getValue());
  Place at{store.getBatch(), store.getHead(), store.getRow()};
  if (const std::optional<PackedRows> packed = PackedRows::of(store.getTarget())) {
    const PackedRows::Span span = packed->spanOf(b, at);
    at = {span.end, span.head, span.row};
  }
  for (int64_t column = 0; column < whole.columns; column += plan.schedule.storeColumns) {
    const int64_t columns = std::min<int64_t>(plan.schedule.storeColumns, whole.columns - column);
    const Value part = b.columnsOf(store.getValue(), column, columns);
    tile::StoreAsyncOp::create(b, part, map, at.batch, at.head, at.row,
                               b.add(store.getColumn(), column), plan.scratch, instance);
  }
  store.erase();
}

size_t placeIn(ArrayRef<Channel> channels, tile::MatmulOp gemm) {
  const tile::LoadOp load = KernelParts::loadOf(gemm.getB());
  return llvm::find_if(channels, [&](const Channel& c) { return c.load == load; }) -
         channels.begin();
}

Value isSet(Builder& b, Value word, StringRef name) {
  return setName(b.compare(Builder::Predicate::ne, word, b.i32(0)), name);
}

} // namespace

Value startGemm(Builder& b, StringRef name, Value a, Value matrix, bool transposeB, Value addend,
                bool transposeA) {
  const tile::Matrix left = tile::matrixOf(a), right = tile::matrixOf(matrix);
  const auto type = tile::PendingType::get(b.getContext(), transposeA ? left.columns : left.rows,
                                           transposeB ? right.rows : right.columns, b.getF32Type());
  return b.make<tile::MatmulAsyncOp>((name + "Soon").str(), type, a, matrix, transposeB, addend,
                                     transposeA);
}

Values fetchMessage(Builder& b, StringRef name, StringRef flag, Value port, Value slot) {
  Values words = b.make<tile::FetchOp>(name, port, slot).getResults();
  words.back() = isSet(b, words.back(), flag);
  return words;
}

Value sharedColumns(Builder& b, Value matrix, Value first, int64_t count) {
  const tile::Matrix whole = tile::matrixOf(matrix);
  const auto type = tile::SharedType::get(b.getContext(), whole.rows, count, whole.elementType);
  return b.make<tile::SliceOp>(nameOf(matrix), type, matrix, b.i32(0), first);
}

Consumer::Consumer(Builder& b, const HopperPlan& plan, Value instance, Value owner)
    : b_(b), plan_(plan), parts_(plan.parts), schedule_(plan.schedule), loop_(plan.parts.loop),
      instance_(instance), band_(b, plan.parts, plan.schedule, owner),
      streamPorts_(openStreams(b, plan)) {
  auto open = [&](StringRef name, Value ring, Value bank) {
    return ring ? b.make<tile::OpenOp>(name, ring, bank) : Value();
  };
  for (const Channel& channel : plan.stationary) {
    stationary_.push_back(&channel);
    stationaryPorts_.push_back(open(channel.name("Port"), channel.ring, band_.index()));
  }
  statisticsPort_ = open("statisticsPort", plan.statisticsRing, b.i32(0));
  dsPort_ = open("dsPort", plan.dsRing, instance);
  if (cast<tile::RoleOp>(instance.getParentRegion()->getParentOp()).getCount() > 1)
    pingPong_ = b.make<tile::PingPongOp>("pingPong");
  pPort_ = open("pPort", plan.pRing, b.i32(0));
}

Values Consumer::flatten(const State& state) {
  Values all;
  for (const Values* list : state) all.append(*list);
  return all;
}

void Consumer::unflatten(const State& state, ValueRange all) {
  for (Values* list : state) {
    *list = Values(all.take_front(list->size()));
    all = all.drop_front(list->size());
  }
}

// ---- Work items --------------------------------------------------------------------------------

void Consumer::awaitNextStationary() {
  const size_t n = stationarySlots_.size();
  stationarySlots_.push_back(await(stationary_[n]->name("Slot"), stationaryPorts_[n]));
  if (schedule_.queryInRegisters != 0)
    stationaryTiles_.push_back(b_.make<tile::ReadOp>(stationary_[n]->name(), stationaryView(n)));
}

void Consumer::receiveItem(size_t count) {
  stationarySlots_.clear();
  stationaryTiles_.clear();
  while (stationarySlots_.size() < count) awaitNextStationary();
  place_ = b_.make<tile::FetchOp>("item", stationaryPorts_[0], stationarySlots_[0]).getResults();
  hasItem_ = {isSet(b_, place_.back(), "hasItem")};
  if (!plan_.order.mayBeLower()) place_.pop_back();
}

void Consumer::forEachItem(function_ref<void()> body) {
  receiveItem(1);
  State state = next_.state();
  state.append({&stationarySlots_, &place_, &hasItem_});
  b_.loopWhile(flatten(state), [&](ValueRange carried) {
    unflatten(state, carried);
    body();
    receiveItem(1);
    return flatten(state);
  });
}

Item Consumer::currentItem() {
  if (plan_.order.mayBeLower()) return {place_[0], place_[1], place_[2], place_[3]};
  return plan_.order.rowsFrom(b_, place_[0], place_[1], place_[2], schedule_.blockM);
}

Item Consumer::ownBand(Item item) {
  const Value row = setName(b_.add(item.row, band_.rowOffset()), "bandRow");
  return plan_.order.rowsFrom(b_, item.batch, item.head, row, schedule_.bandRows);
}

void Consumer::nameItem() {
  for (auto [value, name] : llvm::zip(place_, std::array{"batch", "head", "row", "rowEnd"}))
    setName(value, name);
}

void Consumer::awaitStationary() {
  while (stationarySlots_.size() < stationary_.size()) awaitNextStationary();
}

void Consumer::releaseStationary() {
  for (auto [port, slot] : llvm::zip(stationaryPorts_, stationarySlots_))
    tile::ReleaseOp::create(b_, port, slot);
}

void Consumer::cloneEpilogue(Value foreign) {
  for (Operation* op = loop_->getNextNode(); op != nullptr; op = op->getNextNode()) {
    if (foreign && llvm::any_of(op->getOperands(), [&](Value x) { return dependsOn(x, foreign); }))
      continue;
    band_.clone(*op);
    if (isa<tile::StoreOp>(op))
      storeByTma(b_, plan_, cast<tile::StoreOp>(b_.getBlock()->back()), instance_);
  }
}

void Consumer::finishStores() {
  if (plan_.scratch) tile::FinishStoresOp::create(b_);
}

// ---- Iterations --------------------------------------------------------------------------------

void Consumer::forEachIteration(Value begin, Value end, bool isFirst, const Carried& carried,
                                const State& more, function_ref<void(Value)> body) {
  Values own = band_.lookup(carried.initial);
  State state{&own};
  state.append(more);
  state.append(next_.state());
  auto step = [&](Value index, ValueRange values) {
    unflatten(state, values);
    band_.map(carried.inBody, own);
    body(index ? index : next_.index.front());
    own = band_.lookup(carried.yielded);
    return flatten(state);
  };
  auto told = [&](ValueRange values) { return step({}, values); };
  auto toldAgain = [&](ValueRange values) {
    Values all = told(values);
    all.append(next_.continues);
    return all;
  };
  unflatten(state, !parts_.filter ? b_.loop("block", begin, end, flatten(state), step)
                   : isFirst      ? b_.repeat(flatten(state), toldAgain)
                                  : b_.loopWhile(flatten(state), told));
  band_.map(carried.results, own);
}

Value Consumer::firstIndex(Item item) {
  return parts_.filter ? next_.index.front()
                       : parts_.recompute(b_, loop_.getLowerBound(), parts_.at(item));
}

bool Consumer::isScalarWork(Operation& op) const {
  auto isPlain = [&](Value x) { return parts_.isPlainScalar(x); };
  if (auto lookup = dyn_cast<tile::LookupOp>(op)) return llvm::all_of(lookup.getIndices(), isPlain);
  return op.getNumResults() > 0 && parts_.isPlainScalar(op.getResult(0));
}

void Consumer::cloneScalars(Value index, function_ref<Value()> isFirst) {
  band_.map(loop_.getInductionVar(), index);
  for (Operation& op : loop_.getBody()->without_terminator())
    if (parts_.testsForFirst(op))
      band_.map(op.getResult(0), isFirst());
    else if (isScalarWork(op))
      band_.clone(op);
}

bool Consumer::isSoftmax(Operation& op) const {
  return !isa<tile::MatmulOp, tile::AddProductOp>(op) && !isScalarWork(op) &&
         !(op.getNumResults() == 1 && KernelParts::loadOf(op.getResult(0)));
}

// ---- Streamed operands -------------------------------------------------------------------------

Values Consumer::await(ArrayRef<Channel> channels) {
  return llvm::map_to_vector(channels, [&](const Channel& channel) {
    return await(channel.name("Slot"), streamPorts_[channel.ring]);
  });
}

void Consumer::release(ArrayRef<Channel> channels, ValueRange slots) {
  for (auto [channel, slot] : llvm::zip(channels, slots))
    tile::ReleaseOp::create(b_, streamPorts_[channel.ring], slot);
}

void Consumer::awaitNext(size_t count) {
  next_.slots = await(ArrayRef(plan_.early).take_front(count));
  if (!parts_.filter) return;
  tile::FetchOp message = fetchNext("nextBlock");
  next_.index = {message.getFirst()};
  next_.continues = {isSet(b_, message.getSecond(), "continues")};
}

tile::FetchOp Consumer::fetchNext(StringRef name) {
  return b_.make<tile::FetchOp>(name, streamPorts_[plan_.early.front().ring], next_.slots[0]);
}

void Consumer::takeNext() {
  early_ = next_.slots;
  early_.resize(plan_.early.size());
}

size_t Consumer::streamOf(tile::MatmulOp gemm) const { return placeIn(plan_.early, gemm); }

Value Consumer::slotOf(size_t stream) {
  if (!early_[stream]) early_[stream] = await(plan_.early[stream]).front();
  return early_[stream];
}

Value Consumer::blockOf(tile::MatmulOp gemm) {
  const size_t early = streamOf(gemm), late = placeIn(plan_.late, gemm);
  const bool isEarly = early < plan_.early.size();
  const Channel& channel = isEarly ? plan_.early[early] : plan_.late[late];
  return b_.make<tile::ViewOp>(channel.name(), channel.type, streamPorts_[channel.ring],
                               isEarly ? slotOf(early) : late_[late]);
}

// ---- GEMMs -------------------------------------------------------------------------------------

void Consumer::pingPong(function_ref<void()> issue) {
  if (pingPong_) tile::PingPongWaitOp::create(b_, pingPong_);
  issue();
  if (pingPong_) tile::PingPongSignalOp::create(b_, pingPong_);
}

size_t Consumer::stationaryOf(Value matrix) const {
  return llvm::find(parts_.stationary, KernelParts::loadOf(matrix)) - parts_.stationary.begin();
}

Value Consumer::stationaryView(size_t n) {
  return b_.make<tile::ViewOp>(stationary_[n]->name(), stationary_[n]->type, stationaryPorts_[n],
                               stationarySlots_[n]);
}

Value Consumer::start(tile::MatmulOp gemm) {
  const size_t n = stationaryOf(gemm.getA());
  const Value a = !KernelParts::loadOf(gemm.getA()) ? band_.lookup(gemm.getA())
                  : stationaryTiles_.empty()        ? stationaryView(n)
                                                    : stationaryTiles_[n];
  return startGemm(b_, nameOf(gemm), a, band_.streamedOperand(gemm, blockOf(gemm)),
                   gemm.getTransposeB(),
                   gemm.getAddend() ? band_.lookup(gemm.getAddend()) : Value());
}

Value Consumer::finish(Value pending, size_t leaving) {
  return b_.make<tile::WaitOp>(nameOf(pending).drop_back(strlen("Soon")), pending, leaving);
}

void Consumer::issue(ArrayRef<tile::MatmulOp> gemms) {
  for (tile::MatmulOp gemm : gemms) band_.map(gemm.getResult(), start(gemm));
}

void Consumer::wait(ArrayRef<tile::MatmulOp> gemms, size_t leaving) {
  for (tile::MatmulOp gemm : gemms)
    if (const Value product = band_.lookup(gemm.getResult()); product.use_empty())
      band_.map(gemm.getResult(), finish(product, leaving));
}

// ---- Hand-overs --------------------------------------------------------------------------------

void Consumer::handOver(bool sends, ValueRange originals) {
  if (sends) {
    const Value slot = b_.make<tile::AcquireOp>("slot", pPort_);
    tile::PutOp::create(b_, pPort_, slot, band_.lookup(originals));
    tile::PublishOp::create(b_, pPort_, slot);
    return;
  }
  const Value slot = await("slot", pPort_);
  const auto types =
      llvm::map_to_vector(originals.getTypes(), [&](Type type) { return band_.ownPart(type); });
  band_.map(originals, b_.make<tile::GetOp>("passed", types, pPort_, slot).getTiles());
  tile::ReleaseOp::create(b_, pPort_, slot);
}

tile::WriteOp Consumer::writeDs(Value slot) {
  auto dsOf = [&](tile::AddProductOp op) { return band_.lookup(op.getA()); };
  return tile::WriteOp::create(b_, dsPort_, slot, llvm::map_to_vector(parts_.dqProducts, dsOf));
}

tile::RowOp Consumer::readStatistic(tile::MapOp original, Value slot) {
  auto row = b_.make<tile::RowOp>(
      nameOf(original.getResult()), original.getResult().getType(), statisticsPort_, slot,
      llvm::find(plan_.rowStatistics, original) - plan_.rowStatistics.begin(), Value());
  band_.map(original.getResult(), row.getResult());
  return row;
}

} // namespace attnc
