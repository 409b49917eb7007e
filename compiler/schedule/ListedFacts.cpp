// An item of a listed request looks the request up, then its offsets, and clamps and checks those.
// Each role would do that for each item, with the tensor cores idle. So the tile scheduler does it
// once, and lists the results beside the request, where an item finds them in one round of loads.
#include "compiler/analysis/Likeness.h"
#include "compiler/schedule/Families.h"
#include "dialect/attn/ScalarOps.h"

#include <llvm/ADT/SetVector.h>
#include <mlir/Dialect/Utils/StaticValueUtils.h>

using namespace mlir;

namespace attnc {
namespace {

constexpr size_t kMostFacts = 28;

/// The scalars that follow from one request and the graph's inputs alone.
class RequestScalars {
public:
  explicit RequestScalars(Value request) : kinds_{{request, Kind::Plain}} {
    llvm::SetVector<Value> reached;
    reached.insert(request);
    for (size_t n = 0; n < reached.size(); ++n)
      for (Operation* user : reached[n].getUsers())
        if (user->getNumResults() == 1 && kindOf(user->getResult(0)) != Kind::Other)
          reached.insert(user->getResult(0));
        else
          want(reached[n]);
  }

  /// Those that take a look-up, and that other work starts from.
  llvm::SetVector<Value> wanted;

private:
  enum class Kind : std::uint8_t { Plain, LookedUp, Other };

  Kind kindOf(Value value) {
    if (const auto found = kinds_.find(value); found != kinds_.end()) return found->second;
    Operation* op = value.getDefiningOp();
    if (op == nullptr)
      return isa<attn::GraphOp>(value.getParentRegion()->getParentOp()) ? Kind::Plain : Kind::Other;
    Kind kind = isa<attn::LookupOp>(op)                          ? Kind::LookedUp
                : isa<attn::DimOp>(op) || attn::scalarKindOf(op) ? Kind::Plain
                                                                 : Kind::Other;
    for (const Value operand : op->getOperands())
      if (kind != Kind::Other) kind = std::max(kind, kindOf(operand));
    return kinds_[value] = kind;
  }

  void want(Value value) {
    if (kindOf(value) != Kind::LookedUp || !seen_.insert(value).second) return;
    if (value.getType().isInteger(32) || value.getType().isInteger(1))
      wanted.insert(value);
    else
      for (const Value operand : value.getDefiningOp()->getOperands()) want(operand);
  }

  DenseMap<Value, Kind> kinds_;
  DenseSet<Value> seen_;
};

Value cloneWhole(Builder& b, Value value, IRMapping& mapping) {
  Operation* op = value.getDefiningOp();
  if (op == nullptr || mapping.contains(value)) return mapping.lookupOrDefault(value);
  for (const Value operand : op->getOperands()) cloneWhole(b, operand, mapping);
  return b.clone(*op, mapping)->getResult(0);
}

class FactLister {
public:
  explicit FactLister(tile::SchedulerOp scheduler) : scheduler_(scheduler) {}

  void run() {
    SmallVector<std::pair<Value, Value>> replacements;
    for (Operation* user : llvm::to_vector(scheduler_.getList().getUsers())) {
      auto request = dyn_cast<attn::LookupOp>(user);
      if (!request || !isZeroInteger(request.getIndices()[1]) ||
          getConstantIntValue(request.getIndices()[0]))
        continue;
      Builder b(named("", request.getLoc()), request);
      for (const Value value : RequestScalars(request).wanted)
        if (const size_t n = placeOf(value, request); n < kMostFacts)
          replacements.emplace_back(value, read(b, request, n, value));
    }
    if (facts_.empty()) return;
    addRegions();
    for (auto [value, listed] : replacements) value.replaceAllUsesWith(listed);
  }

private:
  struct Fact {
    Value value, request;
  };

  size_t placeOf(Value value, Value request) {
    const Fact* found = llvm::find_if(facts_, [&](const Fact& fact) {
      Likeness alike;
      alike.equate(fact.request, request);
      return alike(fact.value, value);
    });
    const size_t place = found - facts_.begin();
    if (place == facts_.size() && place < kMostFacts) facts_.push_back({value, request});
    return place;
  }

  static Value read(Builder& b, attn::LookupOp request, size_t place, Value like) {
    const Value column = b.i32(tile::kListColumns + static_cast<int64_t>(place));
    const Value word = b.make<attn::LookupOp>(
        nameOf(like).empty() || like.getType().isInteger(1) ? "fact" : nameOf(like),
        request.getTable(), Values{request.getIndices()[0], column}, 1);
    return like.getType().isInteger(1) ? setName(b.less(b.i32(0), word), nameOf(like)) : word;
  }

  void addRegions() {
    Builder b(scheduler_.getLoc(), scheduler_);
    Value list = scheduler_.getList();
    list.setType(resized(typeOf(list), 1, {tile::kListColumns + std::ssize(facts_)}));
    auto wider = tile::SchedulerOp::create(b, scheduler_.getBatches(), list, scheduler_.getPacked(),
                                           scheduler_.getFront(), facts_.size());
    for (auto [from, to] : llvm::zip(scheduler_->getRegions(), wider->getRegions()))
      to.takeBody(from);
    for (auto [fact, region] : llvm::zip(facts_, wider.getFacts())) {
      IRMapping mapping;
      mapping.map(fact.request, b.enter(region, {"batch"})->getArgument(0));
      const Value value = cloneWhole(b, fact.value, mapping);
      tile::YieldOp::create(b, value.getType().isInteger(1) ? b.select(value, b.i32(1), b.i32(0))
                                                            : value);
    }
    scheduler_.erase();
  }

  tile::SchedulerOp scheduler_;
  SmallVector<Fact> facts_;
};

} // namespace

void listFacts(attn::GraphOp graph) {
  for (tile::SchedulerOp op : llvm::to_vector(graph.getOps<tile::SchedulerOp>()))
    if (op.getFacts().empty()) FactLister(op).run();
}

} // namespace attnc
