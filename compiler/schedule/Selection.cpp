// Kernels that choose keys, in both families. Each work item is a CTA. Its stationary operand is
// the `b` of its matmuls, which all its instances share, and its streamed one their `a`, of which
// each has a band. Then they select together.
//
// A role runs a copy of the whole item, loops and all. On Hopper the producer's keeps only the
// loads. The warps of the Ampere family make their own copies, some blocks ahead.
#include "compiler/choose/Attribute.h"
#include "compiler/schedule/Families.h"
#include "compiler/schedule/hopper/Consumer.h"
#include "compiler/support/Places.h"

#include <mlir/Dialect/Utils/StaticValueUtils.h>

using namespace mlir;

namespace attnc {
namespace {

/// Of a kernel that only selects.
constexpr int kSelectingWarps = 16;

bool selects(Operation* op) {
  return isa<tile::SelectOp, tile::StoreSelectedOp, tile::StoreKthOp>(op);
}

template <typename Op> SmallVector<Op> opsIn(Operation* root) {
  SmallVector<Op> ops;
  root->walk([&](Op op) { ops.push_back(op); });
  return ops;
}

/// The loads of a work item that has any, and the loop that the second streams through.
struct Loads {
  explicit Loads(Operation* root) {
    const SmallVector<tile::LoadOp> all = opsIn<tile::LoadOp>(root);
    if (all.size() != 2) return;
    stationary = all[0];
    streamed = all[1];
    loop = dyn_cast<scf::ForOp>(streamed->getParentOp());
  }

  tile::LoadOp stationary, streamed;
  scf::ForOp loop;
};

bool canSchedule(tile::ItemsOp items, const Schedule& schedule) {
  Loads loads(items);
  auto isPlain = [&](tile::MatmulOp op) {
    return op->getParentOp() == loads.loop && op.getA() == loads.streamed.getResult() &&
           KernelParts::loadOf(op.getB()) == loads.stationary && op.getTransposeB() &&
           !op.getAddend();
  };
  auto isMultiplied = [&](Operation* user) {
    return isa<tile::MatmulOp>(user) ||
           (isa<tile::SliceOp>(user) &&
            llvm::all_of(user->getUsers(), llvm::IsaPred<tile::MatmulOp>));
  };
  auto holdsTiles = [](Operation* op) {
    return isa<scf::SCFDialect>(op->getDialect()) &&
           llvm::any_of(op->getOperandTypes(), llvm::IsaPred<tile::TileType>);
  };
  const bool hopper = schedule.family == Family::Hopper;
  if (!isOneInteger(items.getHeads()) || getConstantIntValue(items.getRows()) != schedule.blockM ||
      std::cmp_not_equal(items.getStep(), schedule.blockM) || items.getListed() ||
      schedule.blockM % schedule.bandRows != 0 || schedule.stages < 2 ||
      (hopper ? schedule.bandRows != 64 || schedule.bands() > 2 : schedule.bandRows > 32) ||
      llvm::any_of(opsIn<Operation*>(items), holdsTiles))
    return false;
  if (opsIn<tile::LoadOp>(items).empty()) return opsIn<tile::MatmulOp>(items).empty();
  return loads.loop && loads.loop->getBlock() == loads.stationary->getBlock() &&
         isOneInteger(loads.loop.getStep()) && loads.loop.getNumResults() == 0 &&
         loads.streamed.getType().getRows() == schedule.blockM && !loads.streamed->use_empty() &&
         llvm::all_of(opsIn<tile::MatmulOp>(items), isPlain) &&
         llvm::all_of(loads.stationary->getUsers(), isMultiplied) &&
         llvm::all_of(loads.streamed->getUsers(), llvm::IsaPred<tile::MatmulOp>);
}

class Scheduler {
public:
  Scheduler(tile::ItemsOp items, const Schedule& schedule, const Gpu& gpu)
      : items_(items), schedule_(schedule), gpu_(gpu), hopper_(schedule.family == Family::Hopper),
        b_(named("", items.getLoc()), items.getParentOp()) {}

  void run() {
    Loads loads(items_);
    const int warps = hopper_ ? 4 : 1;
    const int instances = loads.loop ? schedule_.bands() : kSelectingWarps / warps;
    if (loads.loop && hopper_) findSources(loads);
    auto kernel =
        tile::KernelOp::create(b_, items_.getParentOp().getSchedule(), items_.getBatches(),
                               loads.loop ? schedule_.resident : 1, IntegerAttr());
    Block* body = b_.enter(kernel.getBodyRegion());
    auto ring = [&](tile::LoadOp load, int depth) -> Value {
      return b_.make<tile::RingOp>((nameOf(load) + "Ring").str(), depth,
                                   sharedTypeOf(load).getBytes(), 1, instances,
                                   /*lockstep=*/!hopper_, IntegerAttr(), IntegerAttr());
    };
    if (loads.loop)
      rings_ = {ring(loads.stationary, schedule_.queryBuffers),
                ring(loads.streamed, schedule_.stages)};
    const Value histograms = b_.make<tile::ScratchOp>(
        "histograms", int64_t{instances} * warps * tile::SelectOp::kHistogramBytes, 1,
        IntegerAttr());
    if (gpu_.family == Family::Hopper) tile::StartOp::create(b_);

    auto enterRole = [&](StringRef name, int count, int budget) {
      b_.setInsertionPointToEnd(body);
      auto role = tile::RoleOp::create(b_, name, count, warps,
                                       budget != 0 ? b_.getI64IntegerAttr(budget) : IntegerAttr(),
                                       /*solo=*/false);
      b_.enter(role.getBodyRegion(), {name});
      ports_.clear();
      for (const Value ring : rings_) {
        const std::string port = nameOf(ring).drop_back(strlen("Ring")).str() + "Port";
        ports_.push_back(b_.make<tile::OpenOp>(port, ring, b_.i32(0)));
      }
      return role;
    };
    RoleRegisters registers;
    if (loads.loop && hopper_) {
      const bool converts =
          isDequantized(loads.stationary.getSource()) || isDequantized(loads.streamed.getSource());
      registers = roleRegisters(schedule_, converts ? Needs::ForCodes : Needs::ForProducer);
      produce(enterRole("producer", 1, registers.producer));
    }
    tile::RoleOp role =
        enterRole(loads.loop ? "consumer" : "selector", instances, registers.consumer);
    if (loads.loop && hopper_ && instances > 1) pingPong_ = b_.make<tile::PingPongOp>("pingPong");
    const Value offset =
        setName(b_.mul(role.getBody()->getArgument(0), schedule_.bandRows), "bandOffset");
    cloneItem(offset, schedule_.bandRows);
    if (loads.loop) consume(role, offset);
    selectTogether(role, histograms);
    items_.getParentOp().erase();
  }

private:
  void findSources(Loads loads) {
    for (tile::LoadOp load : {loads.stationary, loads.streamed})
      sources_.push_back(isDequantized(load.getSource())
                             ? load.getSource()
                             : sourceOf(b_, load.getSource(), load.getType().getRows()));
  }

  void cloneItem(Value row, int64_t rows) {
    IRMapping mapping;
    mapping.map(items_.getBody()->getArguments(),
                Values{b_.make<tile::CtaOp>("worker"), b_.i32(0), row, b_.add(row, rows)});
    for (Operation& op : *items_.getBody()) b_.clone(op, mapping);
  }

  /// Fills the next slot of a port, if that is `wanted`, and publishes it in any case.
  void send(Value port, tile::LoadOp load, Value source, ValueRange place, Value wanted) {
    const Value slot = b_.make<tile::AcquireOp>("slot", port);
    b_.when(wanted, [&] {
      tile::CopyOp::create(b_, port, slot, source, place[0], place[1], place[2],
                           place.drop_front(3), sharedTypeOf(load));
    });
    tile::PublishOp::create(b_, port, slot);
  }

  void produce(tile::RoleOp role) {
    cloneItem(b_.i32(0), schedule_.blockM);
    const Loads loads(role);
    for (auto [load, port, source] :
         llvm::zip(std::array{loads.stationary, loads.streamed}, ports_, sources_)) {
      b_.setInsertionPoint(load);
      send(port, load, source, load->getOperands().drop_front(), b_.boolean(true));
    }
    auto isConsumers = [](Operation* op) { return selects(op) || isa<tile::StoreScoresOp>(op); };
    for (Operation* op : llvm::filter_to_vector(opsIn<Operation*>(role), isConsumers)) op->erase();
    eraseWithUsers(loads.streamed);
    eraseWithUsers(loads.stationary);
  }

  static void eraseWithUsers(Operation* op) {
    while (!op->use_empty()) eraseWithUsers(*op->user_begin());
    op->erase();
  }

  /// In lockstep, starts the copy for the iteration `ahead` after `index`.
  void sendAhead(Loads loads, Value index, int64_t ahead) {
    const Value later = b_.add(index, ahead);
    IRMapping mapping;
    mapping.map(loads.loop.getInductionVar(), later);
    const Values place =
        llvm::map_to_vector(loads.streamed->getOperands().drop_front(), [&](Value x) {
          return b_.cloneSlice(x, *loads.loop.getBody(), mapping);
        });
    send(ports_[1], loads.streamed, loads.streamed.getSource(), place,
         b_.less(later, loads.loop.getUpperBound()));
  }

  Value await(StringRef name, Value port, int64_t leaving) {
    return b_.make<tile::AwaitOp>((name + "Slot").str(), port, hopper_ ? 0 : leaving, false);
  }

  Value view(tile::LoadOp load, Value port, Value slot) {
    const Value whole = b_.make<tile::ViewOp>(nameOf(load), sharedTypeOf(load), port, slot);
    if (!load.getType().getElementType().isF32()) return whole;
    return b_.make<tile::SplitFloatsOp>(nameOf(load), whole);
  }

  void consume(tile::RoleOp role, Value offset) {
    Loads loads(role);
    const int64_t ahead = hopper_ ? 0 : schedule_.stages - 1;
    role.walk([&](Operation* op) {
      for (Value result : op->getResults())
        if (const auto type = dyn_cast<tile::TileType>(result.getType());
            type && type.getRows() > 1 && !KernelParts::loadOf(result))
          result.setType(b_.tileType(schedule_.bandRows, type.getColumns(), type.getElementType()));
    });

    if (!hopper_) {
      b_.setInsertionPoint(loads.stationary);
      send(ports_[0], loads.stationary, loads.stationary.getSource(),
           loads.stationary->getOperands().drop_front(), b_.boolean(true));
    }
    b_.setInsertionPoint(loads.loop);
    for (int64_t n = 0; n < ahead; ++n) sendAhead(loads, loads.loop.getLowerBound(), n);
    const Value held = await(nameOf(loads.stationary), ports_[0], ahead);
    const Value stationary = view(loads.stationary, ports_[0], held);

    b_.setInsertionPoint(loads.streamed);
    const Value slot = await(nameOf(loads.streamed), ports_[1], ahead - 1);
    if (!hopper_) sendAhead(loads, loads.loop.getInductionVar(), ahead);
    const Value band =
        b_.make<tile::SliceOp>("band", sharedTypeOf(loads.streamed, schedule_.bandRows),
                               view(loads.streamed, ports_[1], slot), offset, b_.i32(0));
    for (const tile::MatmulOp matmul : opsIn<tile::MatmulOp>(role))
      multiply(matmul, band, stationary);
    tile::ReleaseOp::create(b_, ports_[1], slot);

    // The barriers that take the empty slots also free the others for the next item's copies.
    b_.setInsertionPointAfter(loads.loop);
    tile::ReleaseOp::create(b_, ports_[0], held);
    for (int64_t n = 0; n < ahead; ++n)
      tile::ReleaseOp::create(b_, ports_[1], await("empty", ports_[1], 0));
    eraseWithUsers(loads.stationary);
    eraseWithUsers(loads.streamed);
  }

  /// Leaves the builder where the product is complete.
  void multiply(tile::MatmulOp matmul, Value band, Value stationary) {
    b_.setInsertionPoint(matmul);
    if (auto slice = matmul.getB().getDefiningOp<tile::SliceOp>()) {
      const tile::Matrix part = tile::matrixOf(slice.getType());
      stationary = b_.make<tile::SliceOp>(
          nameOf(slice),
          tile::SharedType::get(b_.getContext(), part.rows, part.columns, part.elementType),
          stationary, slice.getRow(), slice.getColumn());
    }
    if (!hopper_) {
      matmul->setOperands({band, stationary});
      return b_.setInsertionPointAfter(matmul);
    }
    if (pingPong_) tile::PingPongWaitOp::create(b_, pingPong_);
    const Value pending = startGemm(b_, nameOf(matmul), band, stationary, true, Value());
    if (pingPong_) tile::PingPongSignalOp::create(b_, pingPong_);
    auto product = b_.make<tile::WaitOp>(nameOf(matmul), pending, 0);
    matmul.replaceAllUsesWith(product.getResult());
    matmul.erase();
    b_.setInsertionPointAfter(product);
  }

  /// Each step reads what other warps have stored, and the next item's scores overwrite that.
  void selectTogether(tile::RoleOp role, Value histograms) {
    const bool scores = !rings_.empty();
    for (Operation* op : llvm::filter_to_vector(opsIn<Operation*>(role), selects)) {
      if (auto select = dyn_cast<tile::SelectOp>(op)) select.getScratchMutable().assign(histograms);
      if (auto kth = dyn_cast<tile::StoreKthOp>(op)) kth.getScratchMutable().assign(histograms);
      const bool stores = isa<tile::StoreSelectedOp>(op);
      b_.setInsertionPoint(op);
      if (scores && !stores) tile::BarrierOp::create(b_);
      b_.setInsertionPointAfter(op);
      if (isa<tile::SelectOp>(op) ||
          (scores && !(stores && isa_and_present<tile::StoreSelectedOp>(op->getNextNode()))))
        tile::BarrierOp::create(b_);
    }
  }

  tile::ItemsOp items_;
  Schedule schedule_;
  const Gpu& gpu_;
  bool hopper_;
  Builder b_;
  Values sources_, rings_, ports_; ///< for the stationary operand, and then the streamed one
  Value pingPong_;
};

} // namespace

bool choosesKeys(tile::KernelOp kernel) {
  return llvm::any_of(opsIn<Operation*>(kernel),
                      [](Operation* op) { return selects(op) || isa<tile::StoreScoresOp>(op); });
}

LogicalResult scheduleChoosing(tile::KernelOp kernel, const Gpu& gpu) {
  const std::optional<ChosenSchedule> chosen = readSchedule(kernel, kernel.getSchedule(), 0);
  if (!chosen) return failure();
  auto items = dyn_cast<tile::ItemsOp>(kernel.getBody()->front());
  if (!items || !llvm::hasSingleElement(*kernel.getBody()) ||
      (chosen->schedule.family == Family::Hopper && gpu.family != Family::Hopper) ||
      !canSchedule(items, chosen->schedule))
    return kernel.emitOpError(
        "can't be scheduled: to choose keys, an item has the schedule's blockM "
        "rows, and multiplies what it loads in a loop by what it loads before");
  Scheduler(items, chosen->schedule, gpu).run();
  return success();
}

} // namespace attnc
