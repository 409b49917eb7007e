#ifndef ATTNC_ATTN_TD
#define ATTNC_ATTN_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Attn_Dialect : Dialect {
  let name = "attn";
  let cppNamespace = "::attnc::attn";
  let summary = "Attention as plain math on whole tensors";
  let description = [{
    A graph of `attn` ops is what a user writes: the score matrix is an ordinary value. Fusion
    replaces it by `attn.attention`, which is internal to the compiler.

    Regions hold scalar `arith` and `math` ops, and may use the graph's scalars. Indices are `i32`,
    and integer arithmetic on them must not overflow.
  }];
  let useDefaultTypePrinterParser = 1;
  let hasConstantMaterializer = 1;
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::math::MathDialect"];
}

def Attn_Tensor : TypeDef<Attn_Dialect, "Tensor"> {
  let mnemonic = "tensor";
  let summary = "tensor with named sizes";
  let description = [{
    Each size is a number, a symbol, or a multiple of a symbol. Symbols get their values at launch,
    so a type says which sizes are equal without fixing them.

    ```mlir
    [B, 4*H, M, 128] bf16
    ```
  }];
  let parameters = (ins ArrayRefParameter<"Dim">:$shape, "::mlir::Type":$elementType);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    int64_t getRank() const { return static_cast<int64_t>(getShape().size()); }
    Dim getDim(int64_t axis) const { return getShape()[axis]; }
    TensorType withElementType(::mlir::Type type) const {
      return get(getContext(), getShape(), type);
    }
  }];
}

#endif
