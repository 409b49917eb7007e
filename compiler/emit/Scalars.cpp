// Scalar ops as C++ expressions.
#include "compiler/emit/Statements.h"
#include "compiler/support/Builder.h"
#include "compiler/support/Names.h"
#include "dialect/attn/ScalarOps.h"

#include <mlir/IR/Matchers.h>

using namespace mlir;

namespace attnc {
namespace {

using Kind = attn::ScalarKind;

constexpr size_t kLongestInlined = 60;

/// Patterns use {0}, {1} and {2} for operands beside an operator, {3}, {4} and {5} for the same as
/// arguments, and {6} and {7} for the result's type and its unsigned twin. A pattern that needs
/// parentheses as an operand has them.
std::string integerComparison(arith::CmpIOp op) {
  constexpr std::array kOperators{"==", "!=", "<", "<=", ">", ">=", "<", "<=", ">", ">="};
  const auto index = static_cast<size_t>(op.getPredicate());
  const Type type = op.getLhs().getType();
  const bool isUnsigned = op.getPredicate() >= arith::CmpIPredicate::ult;
  std::string cast;
  if (isUnsigned && !type.isInteger(1)) cast = type.isInteger(32) ? "u32" : "u64";
  if (!isUnsigned && type.isInteger(1) && index >= 2) cast = "-int"; // true is -1 when signed
  if (cast.empty()) return fmt::format("({{0}} {} {{1}})", kOperators[index]);
  return fmt::format("({0}({{3}}) {1} {0}({{4}}))", cast, kOperators[index]);
}

std::string floatComparison(arith::CmpFOp op) {
  constexpr std::array kPatterns{"false",
                                 "({0} == {1})",
                                 "({0} > {1})",
                                 "({0} >= {1})",
                                 "({0} < {1})",
                                 "({0} <= {1})",
                                 "({0} < {1} || {0} > {1})",
                                 "({0} == {0} && {1} == {1})",
                                 "(!({0} < {1} || {0} > {1}))",
                                 "(!({0} <= {1}))",
                                 "(!({0} < {1}))",
                                 "(!({0} >= {1}))",
                                 "(!({0} > {1}))",
                                 "({0} != {1})",
                                 "({0} != {0} || {1} != {1})",
                                 "true"};
  return kPatterns[static_cast<size_t>(op.getPredicate())];
}

/// Of a divisor that is a constant power of two.
std::optional<unsigned> log2Of(Operation* op) {
  APInt divisor;
  if (!matchPattern(op->getOperand(1), m_ConstantInt(&divisor)) || !divisor.isPowerOf2() ||
      divisor.isNegative())
    return std::nullopt;
  return divisor.logBase2();
}

/// Whether an op may be an approximation.
bool isRough(Operation* op) {
  return arith::bitEnumContainsAny(
      cast<arith::ArithFastMathInterface>(op).getFastMathFlagsAttr().getValue(),
      arith::FastMathFlags::arcp | arith::FastMathFlags::afn);
}

/// Whether a map computes it alike for all elements. NVRTC then computes it once, if it is plain
/// C++.
bool isUniform(Operation* op) {
  return isa<tile::MapOp>(op->getParentOp()) && !op->hasAttr(attn::kExact) &&
         !dependsOn(op->getResult(0), op->getBlock()->getArguments());
}

std::string patternOf(Operation* op, Kind kind) {
  const bool fromBool = op->getNumOperands() > 0 && op->getOperand(0).getType().isInteger(1);
  const bool toBool = op->getResult(0).getType().isInteger(1);
  switch (kind) {
  case Kind::Constant: return {};
  case Kind::Select: return "({0} ? {1} : {2})";
  case Kind::CmpI: return integerComparison(cast<arith::CmpIOp>(op));
  case Kind::CmpF: return floatComparison(cast<arith::CmpFOp>(op));
  case Kind::AddI: return toBool ? "({0} != {1})" : "({0} + {1})";
  case Kind::SubI: return toBool ? "({0} != {1})" : "({0} - {1})";
  case Kind::AddF: return "({0} + {1})";
  case Kind::SubF: return "({0} - {1})";
  case Kind::MulI: return "({0} * {1})";
  case Kind::MulF: return op->hasAttr(attn::kExact) ? "__fmul_rn({3}, {4})" : "({0} * {1})";
  case Kind::DivSI: return "({0} / {1})";
  case Kind::RemSI: return "({0} % {1})";
  case Kind::DivUI: return "{6}({7}({3}) / {1})";
  case Kind::RemUI: return "{6}({7}({3}) % {1})";
  case Kind::FloorDivSI:
    return log2Of(op) ? fmt::format("({{0}} >> {})", log2Of(op).value_or(0))
                      : "floorDivide({3}, {4})";
  case Kind::Remainder: return log2Of(op) ? "({0} & ({1} - 1))" : "floorRemainder({3}, {4})";
  case Kind::Random: return "randomOf({3}, {4})";
  case Kind::NanIf: return "({0} ? __int_as_float(0x7fffffff) : {1})";
  case Kind::Detach: return "{0}";
  case Kind::RoundF16: return "roundedTo<f16>({3})";
  case Kind::RoundBf16: return "roundedTo<bf16>({3})";
  case Kind::ShLI: return "{6}({7}({3}) << {1})";
  case Kind::ShRSI: return "({0} >> {1})";
  case Kind::ShRUI: return "{6}({7}({3}) >> {1})";
  case Kind::Bitcast:
    if (op->getOperand(0).getType() == op->getResult(0).getType()) return "{0}";
    return op->getResult(0).getType().isF32() ? "__int_as_float({3})" : "__float_as_int({3})";
  case Kind::CeilDivSI: return "ceilDivide({3}, {4})";
  case Kind::MinSI: return toBool ? "({0} || {1})" : "min({3}, {4})";
  case Kind::MaxSI: return toBool ? "({0} && {1})" : "max({3}, {4})";
  case Kind::AndI: return toBool ? "bool({0} & {1})" : "({0} & {1})";
  case Kind::OrI: return toBool ? "bool({0} | {1})" : "({0} | {1})";
  case Kind::XOrI: return toBool ? "({0} != {1})" : "({0} ^ {1})";
  case Kind::AbsI: return "{6}(abs({3}))";
  case Kind::DivF:
    if (isRough(op) && op->hasAttr(attn::kExact)) return "__fmul_rn({3}, fastReciprocal({4}))";
    return isRough(op)     ? "({0} * fastReciprocal({4}))"
           : isUniform(op) ? "({0} / {1})"
                           : "quotientOf({3}, {4})";
  case Kind::NegF: return "(-{0})";
  case Kind::MinNumF: return "fminf({3}, {4})";
  case Kind::MaxNumF: return "fmaxf({3}, {4})";
  case Kind::MinimumF: return "minimumOf({3}, {4})";
  case Kind::MaximumF: return "maximumOf({3}, {4})";
  case Kind::Fma: return "fmaf({3}, {4}, {5})";
  case Kind::AbsF: return "fabsf({3})";
  case Kind::Floor: return "floorf({3})";
  case Kind::Ceil: return "ceilf({3})";
  case Kind::Exp: return "fastExp({3})";
  case Kind::Exp2: return "fastExp2({3})";
  case Kind::Log: return "fastLog({3})";
  case Kind::Log2: return "fastLog2({3})";
  case Kind::PowF: return isRough(op) ? "fastPow({3}, {4})" : "powf({3}, {4})";
  case Kind::Sqrt:
    return isRough(op) ? "fastSqrt({3})" : isUniform(op) ? "sqrtf({3})" : "rootOf({3})";
  case Kind::Rsqrt: return "rsqrtf({3})";
  case Kind::Tanh:
    return op->getParentOfType<attn::GraphOp>().getProducts() ? "tanhf({3})" : "fastTanh({3})";
  case Kind::Sin: return isRough(op) ? "fastSin({3})" : "sinf({3})";
  case Kind::Cos: return isRough(op) ? "fastCos({3})" : "cosf({3})";
  case Kind::Erf: return "erff({3})";
  case Kind::ExtSI:
  case Kind::SIToFP: return fromBool ? "{6}(-int({3}))" : "{6}({3})";
  case Kind::ExtUI:
  case Kind::UIToFP:
    if (fromBool) return "{6}({3})";
    return op->getOperand(0).getType().isInteger(32) ? "{6}(u32({3}))" : "{6}(u64({3}))";
  case Kind::TruncI: return toBool ? "bool({0} & 1)" : "{6}({3})";
  case Kind::FPToSI: return toBool ? "bool(int({3}) & 1)" : "{6}({3})";
  }
  return {};
}

/// A loop's variables change at its terminator, so nothing is evaluated that late.
bool mayBeInlined(Value result) {
  if (!nameOf(result).empty() || !result.hasOneUse()) return false;
  Operation* user = *result.user_begin();
  return user->getBlock() == result.getParentBlock() && !isa<scf::YieldOp, scf::ConditionOp>(user);
}

/// Inside `?:`, several fast functions make a branch, and one under a wgmma makes ptxas spill.
bool isLongArm(Operation* op) {
  const Value result = op->getResult(0);
  return result.getType().isF32() && isa<arith::SelectOp>(*result.user_begin()) &&
         llvm::any_of(op->getOperands(), [](Value operand) {
           return operand.getDefiningOp() && !matchPattern(operand, m_Constant()) &&
                  mayBeInlined(operand);
         });
}

} // namespace

void emitScalar(Source& out, Operation* op) {
  const Kind kind = attn::scalarKindOf(op).value_or(Kind::Constant);
  if (kind == Kind::Constant) return; // written as a literal at each use
  std::array<std::string, 3> operands, arguments;
  for (auto [n, value] : llvm::enumerate(op->getOperands())) {
    operands[n] = out.operand(value);
    arguments[n] = out[value];
  }
  const Value result = op->getResult(0);
  const std::string type = cppType(result.getType());
  const std::string text =
      fmt::format(fmt::runtime(patternOf(op, kind)), operands[0], operands[1], operands[2],
                  arguments[0], arguments[1], arguments[2], type, type == "i64" ? "u64" : "u32");
  out.bind(result, text);
  if (mayBeInlined(result) && !isLongArm(op) && text.size() <= kLongestInlined) return;
  const std::string bare = out[result];
  out.line("const {} {} = {};", type, out.declare(result), bare);
}

} // namespace attnc
