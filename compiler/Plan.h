// A plan says how to launch a graph's kernels, with no word about attention. Free of MLIR.
#pragma once

#include "compiler/Signature.h"

#include <cstdint>
#include <string>
#include <vector>

namespace attnc {

/// A number known at launch, as a postfix program. It is evaluated in doubles, which hold every
/// integer that can occur exactly.
struct Expression {
  enum class Op : std::uint8_t {
    Constant,   ///< pushes `value`
    Symbol,     ///< pushes Arguments::symbols[value]
    Scalar,     ///< pushes Arguments::scalars[value]
    Again,      ///< pushes what the term `value` places before this one gave
    Processors, ///< pushes the SM count of the device in use
    // Each of these pops b, then a, and pushes the result. Division by zero gives zero.
    Add,
    Subtract,
    Multiply,
    FloorDivide,
    CeilDivide,
    Min,
    Max,
  };
  struct Term {
    Op op = Op::Constant;
    double value = 0;
  };
  static constexpr int kMaxDepth = 32; ///< of the stack

  std::vector<Term> terms;
};

struct Parameter {
  enum class Kind : std::uint8_t {
    Int32,   ///< `value`; a launch is refused if it doesn't fit
    Float32, ///< `value`
    /// `tensor` as `struct { void* data; int64 strides[rank]; int32 sizes[rank]; }`, padded to a
    /// multiple of 8 bytes. Strides count elements. An empty tensor has a null `data`, and strides
    /// of zero.
    View,
    /// `tensor` (rank 4) as a CUtensorMap with its dimensions innermost first, boxes of
    /// {kBoxBytes of columns, boxRows, 1, 1}, 128-byte swizzle, 128-byte L2 promotion and zero
    /// fill. An empty tensor is described with sizes of 1: kernels then read only outside it.
    TensorMap,
    Workspace, ///< a pointer `offset` bytes into the workspace
    /// As TensorMap, of a tensor with one batch, in five dimensions: its columns, kFarRow rows, its
    /// heads, an end, and a correction. Row r of a sequence that ends at row e is at
    /// (kFarRow - e + r, e, kFarRow) in the second, fourth and fifth, so that later rows lie
    /// outside. The first two of those have the rows' stride, and the last what that lacks of a
    /// multiple of 2^34. So kFarRow drops out of a 64-bit address.
    PackedMap,
  };
  static constexpr int kBoxBytes = 128;
  static constexpr std::uint64_t kFarRow = 1 << 30;

  Kind kind = Kind::Int32;
  std::string name;
  Expression value;
  int tensor = -1; ///< index into Signature::tensors, and on from there into Plan::temporaries
  int boxRows = 0;
  std::int64_t offset = 0;
};

/// One kernel launch. It is skipped where the grid is empty.
struct Step {
  std::string kernel;
  Expression grid; ///< CTAs, in one dimension
  int threads = 0;
  int sharedBytes = 0; ///< all dynamic
  /// The kernel itself waits for the work before it in the stream, so it is launched with
  /// programmatic stream serialization.
  bool isDependentLaunch = false;
  /// It waits only before it ends, and relies on the last step that doesn't overlap to have waited
  /// for all before that. If that one was skipped, it is launched in the ordinary way.
  bool overlaps = false;
  /// It only lists work in the workspace, from sizes, lengths and offsets. No other step changes
  /// that.
  bool listsWork = false;
  std::vector<Parameter> parameters;
};

/// The steps reach `tensor` only through an aligned view: unit stride in the last dimension, and
/// an address and other strides that are non-negative multiples of kAlignment bytes (the stride of
/// a dimension of size 1 doesn't count). Any other view is replaced by an aligned copy in the
/// workspace, which `kernel` fills before the steps, for an input, or empties after, for an output.
///
/// `kernel` takes two Views of the tensor's rank, source first, and any grid of kThreads threads.
struct Staging {
  static constexpr int kAlignment = 16;
  static constexpr int kThreads = 256;

  int tensor = -1;
  std::string kernel;
};

/// A tensor in the workspace, aligned as a staged copy is, that one step writes and others read.
struct Temporary {
  static constexpr std::size_t kMost = 128;

  DType type = DType::F32;
  std::vector<Expression> sizes;
};

struct Plan {
  Signature signature;
  std::vector<Step> steps;
  std::vector<Staging> stagings;
  std::vector<Temporary> temporaries;
  /// Workspace that the steps use, before that of any temporary or staged copy. It may hold
  /// anything at launch.
  std::int64_t workspaceBytes = 0;
};

} // namespace attnc
