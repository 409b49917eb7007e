#include "compiler/interpreter/Elementwise.h"

#include "compiler/interpreter/Fault.h"
#include "compiler/interpreter/Floats.h"
#include "compiler/interpreter/Vectorize.h"

#include <functional>

namespace attnc::interpreter {
namespace {

using Kind = attn::ScalarKind;
constexpr size_t kMaxOperands = 3;

/// Computes `count` elements from as many of each operand.
using Loop = llvm::function_ref<void(void* result, const void* const* operands, int64_t count)>;

/// Runs a loop over the rows of the broadcast operands.
Array runLoop(DType type, Arrays operands, Loop loop) {
  const auto [rows, columns] = broadcastShape(operands);
  Array result(type, rows, columns);
  if (result.size() == 0) return result;
  // A single column, or operands of one shape, can be taken as one long row.
  const bool flat = columns == 1 || llvm::all_of(operands, [&](const Array* operand) {
                      return operand->size() == result.size();
                    });
  const int64_t width = flat ? result.size() : columns;

  std::array<Array, kMaxOperands> spread; // a row of each operand that has one value in it
  std::array<const void*, kMaxOperands> pointers{};
  for (int64_t r = 0; r < (flat ? 1 : rows); ++r) {
    for (size_t n = 0; n < operands.size(); ++n) {
      const Array& operand = *operands[n];
      if ((flat ? operand.size() : operand.columns()) == width) {
        pointers[n] = operand.row<std::byte>(operand.rows() == 1 ? 0 : r);
      } else if (r == 0 || operand.rows() != 1) {
        if (r == 0) spread[n] = Array(operand.type(), 1, width);
        operand.spreadRow(r, width, spread[n].row<std::byte>());
        pointers[n] = spread[n].row<std::byte>();
      }
    }
    loop(result.row<std::byte>(r), pointers.data(), width);
  }
  return result;
}

/// Maps a function of elements, which are held as `In...`, to elements held as `Out`.
template <typename Out, typename... In, typename Function>
Array map(DType type, Arrays operands, Function function) {
  auto loop = [function](Out* __restrict result, int64_t count, const In*... inputs) {
    for (int64_t i = 0; i < count; ++i) result[i] = static_cast<Out>(function(inputs[i]...));
  };
  return runLoop(type, operands, [&](void* result, const void* const* inputs, int64_t count) {
    [&]<size_t... n>(std::index_sequence<n...>) {
      vectorized(
          [=] { loop(static_cast<Out*>(result), count, static_cast<const In*>(inputs[n])...); });
    }(std::index_sequence_for<In...>());
  });
}

/// Calls `visit` with a value of the C++ type in which integers of `type` are held.
template <typename Visit> Array withInteger(DType type, Visit visit) {
  return type == DType::I64 ? visit(int64_t{}) : visit(int32_t{});
}

template <typename T> Array compare(Comparison holds, Arrays operands) {
  const int less = -holds.less, equal = -holds.equal, greater = -holds.greater;
  const int unordered = -holds.unordered;
  return map<int32_t, T, T>(DType::Bool, operands, [=](T a, T b) {
    return a < b ? less : a == b ? equal : a > b ? greater : unordered;
  });
}

template <typename T> Array select(DType type, Arrays operands) {
  return map<T, int32_t, T, T>(type, operands, [](int32_t is, T a, T b) { return is ? a : b; });
}

template <typename T> T negate(T a) { return static_cast<T>(-std::make_unsigned_t<T>(a)); }
template <typename T> T quotient(T a, T b) { return b == 0 ? 0 : b == -1 ? negate(a) : a / b; }
template <typename T> T remainder(T a, T b) { return b == 0 || b == -1 ? 0 : a % b; }

template <typename T> T saturate(float x) {
  constexpr T kLeast = std::numeric_limits<T>::min(), kMost = std::numeric_limits<T>::max();
  constexpr auto kLimit = -static_cast<float>(kLeast);
  return std::isnan(x) ? 0 : x >= kLimit ? kMost : x < -kLimit ? kLeast : static_cast<T>(x);
}

/// Ops whose operands are integers held as `T`.
template <typename T> Array applyToIntegers(const ScalarOp& op, Arrays operands) {
  using U = std::make_unsigned_t<T>;
  static constexpr U kBits = std::numeric_limits<U>::digits;
  auto asSigned = [&](auto function) { return map<T, T, T>(op.result, operands, function); };
  auto asUnsigned = [&](auto function) { return map<U, U, U>(op.result, operands, function); };
  auto convert = [&](auto function) {
    return withInteger(
        op.result, [&]<typename Out>(Out) { return map<Out, T>(op.result, operands, function); });
  };
  const U bits = operands[0]->type() == DType::Bool ? 1 : ~U{0};
  switch (op.kind) {
  case Kind::CmpI:
    return op.comparison.isUnsigned ? compare<U>(op.comparison, operands)
                                    : compare<T>(op.comparison, operands);
  case Kind::AddI: return asUnsigned(std::plus());
  case Kind::SubI: return asUnsigned(std::minus());
  case Kind::MulI: return asUnsigned(std::multiplies());
  case Kind::AndI: return asUnsigned(std::bit_and());
  case Kind::OrI: return asUnsigned(std::bit_or());
  case Kind::XOrI: return asUnsigned(std::bit_xor());
  case Kind::DivUI: return asUnsigned([](U a, U b) { return b == 0 ? 0 : a / b; });
  case Kind::RemUI: return asUnsigned([](U a, U b) { return b == 0 ? 0 : a % b; });
  case Kind::DivSI: return asSigned(quotient<T>);
  case Kind::RemSI: return asSigned(remainder<T>);
  case Kind::FloorDivSI:
    return asSigned(
        [](T a, T b) { return quotient(a, b) - (remainder(a, b) != 0 && (a ^ b) < 0); });
  case Kind::CeilDivSI:
    return asSigned(
        [](T a, T b) { return quotient(a, b) + (remainder(a, b) != 0 && (a ^ b) >= 0); });
  case Kind::Remainder:
    return asSigned([](T a, T b) {
      const T rest = remainder(a, b);
      return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
    });
  case Kind::Random:
    return asUnsigned([](U key, U counter) -> U {
      auto x = static_cast<uint32_t>(key ^ (counter + 1) * 0x9e3779b9U);
      x = (x ^ x >> 16) * 0x85ebca6bU;
      x = (x ^ x >> 13) * 0xc2b2ae35U;
      return (x ^ x >> 16) >> 1;
    });
  case Kind::ShLI: return asUnsigned([](U a, U b) { return b < kBits ? a << b : 0; });
  case Kind::ShRUI: return asUnsigned([](U a, U b) { return b < kBits ? a >> b : 0; });
  case Kind::ShRSI: return asSigned([](T a, T b) { return a >> std::min<U>(b, kBits - 1); });
  case Kind::Bitcast:
    return map<float, int32_t>(op.result, operands, [](int32_t a) { return floatOf(a); });
  case Kind::MinSI: return asSigned([](T a, T b) { return std::min(a, b); });
  case Kind::MaxSI: return asSigned([](T a, T b) { return std::max(a, b); });
  case Kind::AbsI: return map<T, T>(op.result, operands, [](T a) { return a < 0 ? negate(a) : a; });
  case Kind::ExtSI:
  case Kind::TruncI: return convert([](T a) { return a; });
  case Kind::ExtUI: return convert([bits](T a) { return a & bits; });
  case Kind::SIToFP: return map<float, T>(op.result, operands, [](T a) { return a; });
  case Kind::UIToFP: return map<float, T>(op.result, operands, [bits](T a) { return a & bits; });
  default: throw Fault("has no meaning for integers");
  }
}

// Unlike maxNumber and minNumber, these keep NaN, and put -0 below +0.
float maximum(float a, float b) {
  return std::isunordered(a, b) ? kNan : a > b || (a == b && !std::signbit(a)) ? a : b;
}
float minimum(float a, float b) { return -maximum(-a, -b); }

Array applyToFloats(const ScalarOp& op, Arrays operands) {
  auto unary = [&](auto function) { return map<float, float>(op.result, operands, function); };
  auto binary = [&](auto function) {
    return map<float, float, float>(op.result, operands, function);
  };
  switch (op.kind) {
  case Kind::CmpF: return compare<float>(op.comparison, operands);
  case Kind::AddF: return binary(std::plus());
  case Kind::SubF: return binary(std::minus());
  case Kind::MulF: return binary(std::multiplies());
  case Kind::DivF: return binary(std::divides());
  case Kind::MinNumF: return binary([](float a, float b) { return minNumber(a, b); });
  case Kind::MaxNumF: return binary([](float a, float b) { return maxNumber(a, b); });
  case Kind::MinimumF: return binary([](float a, float b) { return minimum(a, b); });
  case Kind::MaximumF: return binary([](float a, float b) { return maximum(a, b); });
  case Kind::PowF: return binary([](float a, float b) { return std::pow(a, b); });
  case Kind::Fma:
    return map<float, float, float, float>(
        op.result, operands, [](float a, float b, float c) { return std::fma(a, b, c); });
  case Kind::NegF: return unary(std::negate());
  case Kind::AbsF: return unary([](float a) { return std::abs(a); });
  case Kind::RoundF16: return unary([](float a) { return roundToF16(a); });
  case Kind::RoundBf16: return unary([](float a) { return roundToBf16(a); });
  case Kind::Floor: return unary([](float a) { return std::floor(a); });
  case Kind::Ceil: return unary([](float a) { return std::ceil(a); });
  case Kind::Exp: return unary([](float a) { return std::exp(a); });
  case Kind::Exp2: return unary([](float a) { return flushingExp2(a); });
  case Kind::Log: return unary([](float a) { return std::log(a); });
  case Kind::Log2: return unary([](float a) { return std::log2(a); });
  case Kind::Sqrt: return unary([](float a) { return std::sqrt(a); });
  case Kind::Rsqrt: return unary([](float a) { return 1 / std::sqrt(a); });
  case Kind::Tanh: return unary([](float a) { return std::tanh(a); });
  case Kind::Sin: return unary([](float a) { return std::sin(a); });
  case Kind::Cos: return unary([](float a) { return std::cos(a); });
  case Kind::Erf: return unary([](float a) { return std::erf(a); });
  case Kind::Bitcast:
    return map<int32_t, float>(op.result, operands, [](float a) { return bitsOf(a); });
  case Kind::FPToSI:
    return withInteger(op.result, [&]<typename T>(T) {
      return map<T, float>(op.result, operands, [](float a) { return saturate<T>(a); });
    });
  default: throw Fault("has no meaning for floats");
  }
}

} // namespace

Array applyElementwise(const ScalarOp& op, Arrays operands) {
  if (op.kind == Kind::Select)
    return op.result == DType::F32 ? select<float>(op.result, operands)
                                   : withInteger(op.result, [&]<typename T>(T) {
                                       return select<T>(op.result, operands);
                                     });
  if (op.kind == Kind::NanIf)
    return map<float, int32_t, float>(op.result, operands,
                                      [](int32_t is, float a) { return is ? kNan : a; });
  const DType input = operands[0]->type();
  if (op.kind == Kind::Detach || (op.kind == Kind::Bitcast && op.result == input))
    return *operands[0];
  Array result =
      input == DType::F32
          ? applyToFloats(op, operands)
          : withInteger(input, [&]<typename T>(T) { return applyToIntegers<T>(op, operands); });
  if (op.result == DType::Bool)
    for (int32_t& bit : std::span(result.row<int32_t>(), result.size())) bit = -(bit & 1);
  return result;
}

} // namespace attnc::interpreter
