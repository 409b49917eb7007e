// The `attn` dialect. AttnOps.td is its specification.
#pragma once

#include <mlir/Bytecode/BytecodeOpInterface.h>
#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/Dialect/Math/IR/Math.h>
#include <mlir/IR/Builders.h>
#include <mlir/IR/OpImplementation.h>
#include <mlir/Interfaces/InferTypeOpInterface.h>
#include <mlir/Interfaces/SideEffectInterfaces.h>

namespace attnc::attn {

/// The axes of a tensor of rank 4.
enum Axis : std::uint8_t { kBatch, kHead, kRow, kColumn };

/// A size: `factor`, times a symbol if there is one.
struct Dim {
  int64_t factor = 1;
  mlir::StringAttr symbol;

  [[nodiscard]] bool isStatic() const { return !symbol; }
  [[nodiscard]] bool isOne() const { return !symbol && factor == 1; }
  [[nodiscard]] std::string str() const;
  bool operator==(const Dim&) const = default;
};

inline llvm::hash_code hash_value(const Dim& dim) {
  return llvm::hash_combine(dim.factor, dim.symbol);
}

/// f16 or bf16.
inline bool isHalf(mlir::Type type) { return type.isF16() || type.isBF16(); }

/// An 8-bit float or integer.
inline bool isByte(mlir::Type type) {
  return llvm::isa<mlir::Float8E4M3FNType, mlir::Float8E5M2Type>(type) ||
         type.isSignlessInteger(8) || type.isUnsignedInteger(8);
}

/// What the tensor cores multiply: a 16-bit float, e4m3 or i8.
inline bool isMultipliable(mlir::Type type) {
  return isHalf(type) || llvm::isa<mlir::Float8E4M3FNType>(type) || type.isSignlessInteger(8);
}

/// The type in which a region sees an element.
inline mlir::Type scalarTypeOf(mlir::Type element) {
  return isHalf(element) || isByte(element) ? mlir::Float32Type::get(element.getContext())
                                            : element;
}

/// `leading`, and then the types of four indices.
llvm::SmallVector<mlir::Type> withIndices(mlir::MLIRContext* context,
                                          llvm::ArrayRef<mlir::Type> leading = {});

/// Marks a product, quotient or root on whose bits two kernels have to agree. So it isn't fused
/// into an addition, and has one spelling wherever it stands.
inline constexpr llvm::StringLiteral kExact = "attn.exact";

/// A list of tensor types in their short form.
mlir::ParseResult parseTensorTypes(mlir::OpAsmParser& parser,
                                   llvm::SmallVectorImpl<mlir::Type>& types);
void printTensorTypes(mlir::OpAsmPrinter& printer, mlir::Operation* op, mlir::TypeRange types);

/// A region, or a list of them. Refuses one that defines a value which an earlier op has used: if
/// parsing then failed, that op would be left pointing at freed memory.
mlir::ParseResult parseBody(mlir::OpAsmParser& parser, mlir::Region& region);
void printBody(mlir::OpAsmPrinter& printer, mlir::Operation* op, mlir::Region& region);
mlir::ParseResult parseBodies(mlir::OpAsmParser& parser,
                              llvm::SmallVectorImpl<std::unique_ptr<mlir::Region>>& regions);
void printBodies(mlir::OpAsmPrinter& printer, mlir::Operation* op,
                 llvm::MutableArrayRef<mlir::Region> regions);

/// Checks that a block holds only scalar ops, but for its terminator.
mlir::LogicalResult verifyScalarOps(mlir::Block& body);

/// Checks that a region takes `arguments`, holds only scalar ops, and yields a `result`.
mlir::LogicalResult verifyScalarRegion(mlir::Region& region, llvm::StringRef name,
                                       mlir::TypeRange arguments, mlir::Type result);

} // namespace attnc::attn

#include "dialect/attn/AttnDialect.h.inc"
#include "dialect/attn/AttnEnums.h.inc"
#define GET_TYPEDEF_CLASSES
#include "dialect/attn/AttnTypes.h.inc"
#define GET_OP_CLASSES
#include "dialect/attn/AttnOps.h.inc"

namespace attnc::attn {

/// The end of a verified gather's or scatter's region.
inline PlaceOp placeOf(mlir::Operation* op) {
  return llvm::cast<PlaceOp>(op->getRegion(0).front().back());
}

} // namespace attnc::attn
