// What a graph takes and returns, and the values that one call binds to it. Free of MLIR.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace attnc {

inline constexpr int kMaxRank = 7; ///< a graph's tensors have up to 6 axes, and a summary one more
inline constexpr int kMaxArguments = 64; ///< of tensors, and of symbols
inline constexpr int kMaxScalars = 128;
inline constexpr std::int64_t kMaxHeadSize = 512;
/// Of queries and keys, where the values are the keys' leading columns.
inline constexpr std::int64_t kMaxLatentSize = 576;
/// Of any one dimension. Kernels index in 32 bits and address in 64.
inline constexpr std::int64_t kMaxSize = std::int64_t{1} << 29;

enum class DType : std::uint8_t { F16, BF16, F32, I32, I64, Bool, E4M3, E5M2, I8, U8 };

constexpr int byteSize(DType type) {
  constexpr std::array kBytes{2, 2, 4, 4, 8, 1, 1, 1, 1, 1};
  return kBytes[static_cast<int>(type)];
}

/// The type's name in a graph.
constexpr std::string_view nameOf(DType type) {
  constexpr std::array kNames{"f16", "bf16",     "f32",    "i32", "i64",
                              "i1",  "f8E4M3FN", "f8E5M2", "i8",  "ui8"};
  return kNames[static_cast<int>(type)];
}

/// A size: `factor`, times the value of a symbol if there is one.
struct Extent {
  std::int64_t factor = 1;
  int symbol = -1; ///< index into Signature::symbols, or -1
};

struct Signature {
  struct Symbol {
    std::string name;
    std::optional<std::int64_t> hint;
  };
  struct Tensor {
    std::string name;
    DType type = DType::F32;
    std::vector<Extent> shape;
    bool isOutput = false;
    bool isUpdated = false; ///< an input that a launch also writes to
  };
  struct Scalar {
    std::string name;
    DType type = DType::F32; ///< F32 or I32
    std::optional<double> defaultValue;
    bool positive = false; ///< the kernel relies on it, so a call must check it
  };

  std::string name;
  std::vector<Symbol> symbols; ///< in order of first appearance; each appears in an input
  std::vector<Tensor> tensors; ///< inputs in the graph's order, then outputs
  std::vector<Scalar> scalars;
  std::vector<std::string> conditions; ///< that a call must meet; see Condition.h
};

/// Memory that the caller owns. Strides count elements, and may be zero or negative.
struct TensorView {
  void* data = nullptr;
  std::array<std::int64_t, kMaxRank> sizes{};
  std::array<std::int64_t, kMaxRank> strides{};
};

/// One call's values, in the order of the Signature, and already checked against it.
struct Arguments {
  std::span<const std::int64_t> symbols;
  std::span<const TensorView> tensors;
  std::span<const double> scalars;
  bool isPlanned = false; ///< the workspace already holds the lists of work
};

} // namespace attnc
