// The scalar ops that regions and kernels may hold: the one list that the verifiers, the emitter
// and the interpreter all go by.
#pragma once

#include <mlir/IR/Operation.h>

#include <cstdint>
#include <optional>

namespace attnc::attn {

// X(enumerator, op's name)
#define ATTNC_SCALAR_OPS(X)                                                                        \
  X(Constant, "arith.constant")                                                                    \
  X(Select, "arith.select")                                                                        \
  X(CmpI, "arith.cmpi")                                                                            \
  X(CmpF, "arith.cmpf")                                                                            \
  X(AddI, "arith.addi")                                                                            \
  X(SubI, "arith.subi")                                                                            \
  X(MulI, "arith.muli")                                                                            \
  X(DivSI, "arith.divsi")                                                                          \
  X(DivUI, "arith.divui")                                                                          \
  X(RemSI, "arith.remsi")                                                                          \
  X(RemUI, "arith.remui")                                                                          \
  X(FloorDivSI, "arith.floordivsi")                                                                \
  X(CeilDivSI, "arith.ceildivsi")                                                                  \
  X(MinSI, "arith.minsi")                                                                          \
  X(MaxSI, "arith.maxsi")                                                                          \
  X(AndI, "arith.andi")                                                                            \
  X(OrI, "arith.ori")                                                                              \
  X(XOrI, "arith.xori")                                                                            \
  X(ShLI, "arith.shli")                                                                            \
  X(ShRSI, "arith.shrsi")                                                                          \
  X(ShRUI, "arith.shrui")                                                                          \
  X(Remainder, "attn.remainder")                                                                   \
  X(Random, "attn.random")                                                                         \
  X(NanIf, "attn.nan_if")                                                                          \
  X(Detach, "attn.detach")                                                                         \
  X(RoundF16, "attn.round_f16")                                                                    \
  X(RoundBf16, "attn.round_bf16")                                                                  \
  X(Bitcast, "arith.bitcast")                                                                      \
  X(AbsI, "math.absi")                                                                             \
  X(AddF, "arith.addf")                                                                            \
  X(SubF, "arith.subf")                                                                            \
  X(MulF, "arith.mulf")                                                                            \
  X(DivF, "arith.divf")                                                                            \
  X(NegF, "arith.negf")                                                                            \
  X(MinNumF, "arith.minnumf")                                                                      \
  X(MaxNumF, "arith.maxnumf")                                                                      \
  X(MinimumF, "arith.minimumf")                                                                    \
  X(MaximumF, "arith.maximumf")                                                                    \
  X(Fma, "math.fma")                                                                               \
  X(AbsF, "math.absf")                                                                             \
  X(Floor, "math.floor")                                                                           \
  X(Ceil, "math.ceil")                                                                             \
  X(Exp, "math.exp")                                                                               \
  X(Exp2, "math.exp2")                                                                             \
  X(Log, "math.log")                                                                               \
  X(Log2, "math.log2")                                                                             \
  X(PowF, "math.powf")                                                                             \
  X(Sqrt, "math.sqrt")                                                                             \
  X(Rsqrt, "math.rsqrt")                                                                           \
  X(Tanh, "math.tanh")                                                                             \
  X(Sin, "math.sin")                                                                               \
  X(Cos, "math.cos")                                                                               \
  X(Erf, "math.erf")                                                                               \
  X(ExtSI, "arith.extsi")                                                                          \
  X(ExtUI, "arith.extui")                                                                          \
  X(TruncI, "arith.trunci")                                                                        \
  X(SIToFP, "arith.sitofp")                                                                        \
  X(UIToFP, "arith.uitofp")                                                                        \
  X(FPToSI, "arith.fptosi")

enum class ScalarKind : std::uint8_t {
#define ATTNC_ENUMERATOR(kind, name) kind,
  ATTNC_SCALAR_OPS(ATTNC_ENUMERATOR)
#undef ATTNC_ENUMERATOR
};

/// Scalars are f32, i1, i32 or i64.
bool isScalar(mlir::Type type);

llvm::StringRef nameOf(ScalarKind kind);

/// Which listed op this is, if it is one and works on scalars.
std::optional<ScalarKind> scalarKindOf(mlir::Operation* op);

/// Reports an `arith` or `math` op that isn't listed, or isn't on scalars.
mlir::LogicalResult verifyScalarOp(mlir::Operation* op);

} // namespace attnc::attn
