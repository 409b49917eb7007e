#include "compiler/interpreter/Reference.h"

#include "compiler/interpreter/Scalars.h"

#include "compiler/interpreter/Sums.h"

#include "compiler/interpreter/GraphOps.h"
#include "compiler/interpreter/Layouts.h"
#include "compiler/interpreter/Parallel.h"

#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>

using namespace mlir;

namespace attnc::interpreter {
namespace {

/// An output, cut into bands: runs along one axis, with single indices before it, and all of the
/// axes after it. Attention's output and its LSE are cut alike, so they share their scores.
class Bands {
public:
  Bands(const Box& whole, int64_t height)
      : whole_(whole), axis_(whole.rank > attn::kRow ? attn::kRow : 0), height_(height) {}

  [[nodiscard]] int64_t count() const {
    int64_t count = whole_.columns() == 0 || whole_.rows() == 0 ? 0 : runs();
    for (int axis = 0; axis < axis_; ++axis) count *= whole_.sizes[axis];
    return count;
  }

  Box operator[](int64_t band) const {
    const int64_t first = band % runs() * height_;
    Box box = whole_.with(axis_, first, std::min(height_, whole_.sizes[axis_] - first));
    band /= runs();
    for (int axis = axis_ - 1; axis >= 0; band /= whole_.sizes[axis--])
      box = box.with(axis, band % whole_.sizes[axis], 1);
    return box;
  }

private:
  [[nodiscard]] int64_t runs() const {
    return llvm::divideCeilSigned(whole_.sizes[axis_], height_);
  }

  Box whole_;
  int axis_;
  int64_t height_;
};

/// Rows in a band: enough to reuse a matmul's operands, few enough that long rows stay small.
int64_t bandHeight(attn::GraphOp graph, const Scope& scope) {
  constexpr int64_t kBandElements = 1 << 20, kLeast = 4, kMost = 64;
  int64_t longest = 1;
  for (const StringAttr symbol : graph.getSymbols())
    longest = std::max(longest, scope.symbol(symbol));
  return std::clamp(kBandElements / longest, kLeast, kMost);
}

/// One thread's pieces of tensors, computed on demand.
class PieceCache {
public:
  PieceCache(attn::GraphOp graph, const Scope& scope, std::atomic<int64_t>& heldBytes)
      : graph_(graph), scope_(scope), heldBytes_(heldBytes) {}

  /// A graph may be too long a chain for recursion, so this keeps its own stack.
  const Array& get(Value value, const Box& box) {
    std::vector<Request> stack{{value, box}};
    while (!stack.empty()) {
      const Request request = stack.back();
      Operation* op = request.value.getDefiningOp() ? request.value.getDefiningOp() : graph_;
      try {
        if (find(request) || tryToCompute(op, request, stack)) stack.pop_back();
      } catch (const Fault& fault) {
        throw errorAt(op, fault.what());
      }
    }
    return *find({value, box});
  }

  /// Drops what hasn't been used since the last call. A head's keys thus stay for all its bands.
  void sweep() {
    std::erase_if(entries_, [&](const auto& entry) {
      if (!entry.second.used) heldBytes_ -= entry.second.bytes;
      return !entry.second.used;
    });
    for (auto& [request, entry] : entries_) entry.used = false;
  }

private:
  struct Request {
    Value value;
    Box box;
    bool operator<(const Request& other) const {
      return value == other.value ? box < other.box
                                  : std::less()(value.getImpl(), other.value.getImpl());
    }
  };
  struct Entry {
    Array values;
    int64_t bytes = 0;
    bool used = true;
  };

  const Array* find(const Request& request) {
    const auto found = entries_.find(request);
    if (found == entries_.end()) return nullptr;
    found->second.used = true;
    return &found->second.values;
  }

  /// Computes a piece, or else asks for the operands that it still lacks.
  bool tryToCompute(Operation* op, const Request& request, std::vector<Request>& stack) {
    const auto& [value, box] = request;
    const DType type = elementTypeOf(value.getType());
    const int64_t bytes = checkFits(op, box, type == DType::I64 ? type : DType::F32, heldBytes_);
    const bool computed = bytes != 0 && !scope_.find(value);
    SmallVector<Piece, 3> operands;
    if (computed) {
      const SmallVector<Box, 3> parts = operandBoxes(value, box, scope_);
      for (auto [operand, part] : llvm::zip(op->getOperands(), parts)) {
        if (const Array* values = find({operand, part}))
          operands.push_back({part, *values});
        else
          stack.push_back({operand, part});
      }
      if (operands.size() < parts.size()) return false;
    }
    heldBytes_ += bytes;
    entries_[request] = {computed     ? computeBox(value, box, operands, scope_)
                         : bytes == 0 ? Array(type, box.rows(), box.columns())
                                      : scope_.tensor(value).read(box),
                         bytes};
    return true;
  }

  attn::GraphOp graph_;
  const Scope& scope_;
  std::atomic<int64_t>& heldBytes_; ///< by all threads
  std::map<Request, Entry> entries_;
};

} // namespace

int64_t checkFits(Operation* op, const Box& box, DType type, int64_t held) {
  static const double kLimit =
      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE)) / 2;
  double bytes = byteSize(type);
  for (int axis = 0; axis < box.rank; ++axis) bytes *= static_cast<double>(box.sizes[axis]);
  const double total = bytes + static_cast<double>(held);
  if (total <= kLimit) return static_cast<int64_t>(bytes);
  throw errorAt(op,
                fmt::format("needs {:.1f} GiB on the CPU, and may take {:.1f} GiB, half of the "
                            "machine's memory; use smaller sizes",
                            total / 0x1p30, kLimit / 0x1p30),
                {}, Error::Kind::InvalidArgument);
}

void evaluateTensors(attn::GraphOp graph, ArrayRef<Output> outputs, const Scope& scope) {
  SmallVector<Bands> bands;
  int64_t steps = 0;
  for (const Output& output : outputs)
    steps = std::max(
        steps, bands.emplace_back(scope.boxOf(output.value), bandHeight(graph, scope)).count());

  std::atomic<int64_t> heldBytes = 0;
  runInParallel(steps, [&]() -> Worker {
    return [&, cache = PieceCache(graph, scope, heldBytes)](int64_t step) mutable {
      for (auto [output, own] : llvm::zip_equal(outputs, bands))
        if (step < own.count()) output.target->write(own[step], cache.get(output.value, own[step]));
      cache.sweep();
    };
  });
}

void evaluateScatter(attn::ScatterOp op, const Tensor& target, const Scope& scope) {
  auto graph = op->getParentOfType<attn::GraphOp>();
  const Bands bands(scope.boxOf(op.getInput()), bandHeight(graph, scope));
  std::atomic<int64_t> heldBytes = 0;
  std::mutex writing; // Rows may share a place.
  runInParallel(bands.count(), [&]() -> Worker {
    return [&, cache = PieceCache(graph, scope, heldBytes)](int64_t step) mutable {
      Box box = bands[step];
      const Places places(op, box, scope);
      int64_t& count = box.sizes[attn::kRow];
      count = std::min(count, places.length().value_or(kMaxSize) - box.begin[attn::kRow]);
      if (count <= 0) return;
      const Array values = cache.get(op.getInput(), box);
      cache.sweep();
      const std::scoped_lock lock(writing);
      places.write(values.reshaped(count, values.size() / count), target);
    };
  });
}

void evaluateScatterAdd(attn::ScatterAddOp op, const Tensor& target, const Scope& scope) {
  auto graph = op->getParentOfType<attn::GraphOp>();
  const Box whole = scope.boxOf(op);
  std::vector<float> memory(checkFits(op, whole, DType::F32) / sizeof(float));
  Tensor sums{DType::F32, whole.rank, {memory.data(), whole.sizes}};
  int64_t stride = 1;
  for (int axis = whole.rank - 1; axis >= 0 && !memory.empty(); stride *= whole.sizes[axis--])
    sums.view.strides[axis] = stride;
  std::atomic<int64_t> heldBytes = 0;
  PieceCache cache(graph, scope, heldBytes);
  for (auto [terms, place] : llvm::zip(op.getTerms(), op.getPlaces())) {
    const Bands bands(scope.boxOf(terms), bandHeight(graph, scope));
    for (int64_t step = 0; step < bands.count(); ++step) {
      Box box = bands[step];
      const Array values = cache.get(terms, box);
      cache.sweep();
      if (std::exchange(box.rank, 4) == 3) box = box.with(attn::kColumn, 0, 1);
      const std::array indices{box.positions(0), box.positions(1), box.positions(2),
                               box.positions(3)};
      scatterAdd(values.reshaped(box.rows(), box.columns()),
                 evaluateRegion(place, indices, box, scope), sums, nullptr);
    }
  }
  convertSums(target, sums, nullptr);
}

} // namespace attnc::interpreter
